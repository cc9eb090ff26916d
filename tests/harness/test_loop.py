"""The timing loop, against a clock that only the steps move."""

import contextlib
import itertools
import json

import pytest

import harness
from harness import loop, telemetry


class Clocked(harness.Run):
    on_gpu = True
    now = 0.0
    waits = 0

    def synchronize(self):
        self.waits += 1

    def gather(self, values):
        return [list(values)]


@pytest.fixture
def measure(monkeypatch, capfd):
    def measure(step_seconds, *flags, skips=(), **work):
        run = Clocked("clocked", harness.argument_parser("").parse_args(flags))
        monkeypatch.setattr(loop.time, "perf_counter", lambda: run.now)
        taken = itertools.count()
        skipped = []

        def step():
            index = next(taken)
            run.now += step_seconds(index)
            skipped.extend([index] * (index in skips))
            return 1.0

        try:
            harness.measure(run, harness.Work(step, 10, skipped_updates=lambda: len(skipped), **work))
        except SystemExit as stop:
            assert stop.code
        return run, json.loads(capfd.readouterr().out.splitlines()[-1].split(" ", 1)[1])

    return measure


def test_slow_first_steps_are_left_out(measure):
    run, finish = measure(lambda index: 20 if index == 0 else max(0.1, 0.5 - index / 100))
    assert finish["samples"] / finish["seconds"] == pytest.approx(100)
    assert finish["metrics"]["warmup_steps"] >= 40
    assert finish["warnings"] == []
    assert run.waits < finish["metrics"]["warmup_steps"] + finish["metrics"]["timed_steps"]


def test_warm_up_has_a_cap_and_says_when_it_hit_it(measure):
    _, finish = measure(lambda index: 1 + index % 2)
    assert "never settled" in finish["warnings"][0]


@pytest.mark.parametrize("steps", [1, 7, 23])
def test_exact_step_counts_are_kept(measure, steps):
    _, finish = measure(lambda _: 0.1, f"--steps={steps}", "--warmup-steps=4")
    assert (finish["metrics"]["warmup_steps"], finish["metrics"]["timed_steps"]) == (4, steps)


def test_the_first_epoch_is_warm_up(measure):
    _, finish = measure(lambda index: 9 if index < 5 else 1, epochs=3, steps_per_window=5)
    assert (finish["samples"], finish["seconds"]) == (100, 10)


def test_warm_up_lasts_until_the_loss_scale_settles(measure):
    _, finish = measure(lambda _: 0.1, "--preset=smoke", skips=range(8))
    assert (finish["metrics"]["warmup_steps"], finish["metrics"]["skipped_updates"]) == (9, 0)


@pytest.mark.parametrize(("skips", "valid"), [(range(50, 55), True), (range(50, 56), False)])
def test_over_five_percent_of_skipped_updates_is_invalid(measure, skips, valid):
    _, finish = measure(lambda _: 0.1, "--steps=100", "--warmup-steps=2", skips=skips)
    assert ("invalid" not in finish) == valid


def test_telemetry_leaves_null_what_the_card_does_not_report():
    readings = [
        telemetry.Reading(at, 100.0 + at, 1500, None, 60 + at, None, 0x24 if at else 0x04) for at in range(4)
    ]
    report = telemetry.summarise(readings, 0)
    assert (report["mean_power_w"], report["max_temperature_c"]) == (101.5, 63)
    assert (report["mean_memory_clock_mhz"], report["peak_memory_bytes"]) == (None, None)
    assert report["throttle_reasons"] == {"power_limit": 1.0, "thermal": 0.75}
    assert len(telemetry.summarise(readings * 5000, 0)["series"]) <= telemetry.SERIES_POINTS


def test_throttle_reasons_are_nvmls():
    import pynvml

    names = (
        "ApplicationsClocksSetting",
        "SwPowerCap",
        "HwSlowdown",
        "SwThermalSlowdown",
        "HwThermalSlowdown",
    )
    bits = [getattr(pynvml, f"nvmlClocksThrottleReason{name}") for name in (*names, "HwPowerBrakeSlowdown")]
    assert list(telemetry.THROTTLE_REASONS.values()) == bits


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--local_rank=3"], "0"), (["--local-rank", "3"], "0"), ([], "3")]
)
def test_the_local_rank_comes_in_any_spelling(monkeypatch, flags, variable):
    monkeypatch.setenv("LOCAL_RANK", variable)
    assert harness.argument_parser("").parse_args(flags).local_rank == 3


def test_a_steady_card_warms_up_for_little_over_a_second(measure):
    _, finish = measure(lambda index: 3 if index == 0 else 0.09, steps_per_window=10)
    assert 1.2 <= 0.09 * (finish["metrics"]["warmup_steps"] - 1) < 1.6
    assert finish["seconds"] >= 4 and finish["metrics"]["timed_steps"] % 10 == 0


def test_the_dips_of_a_card_at_its_power_limit_do_not_prolong_warm_up(measure):
    _, finish = measure(lambda index: 0.022 if index // 10 % 3 == 2 else 0.02, steps_per_window=10)
    assert 0.02 * finish["metrics"]["warmup_steps"] < 1.8 and finish["warnings"] == []


@pytest.mark.parametrize("change", [-0.015, 0.015])
def test_a_card_whose_speed_still_drifts_has_not_settled(measure, change):
    _, finish = measure(lambda index: 0.02 * (1 + change) ** (min(index, 200) / 10), steps_per_window=10)
    assert 200 <= finish["metrics"]["warmup_steps"] < 240


@pytest.mark.parametrize(("busy_percent", "warned"), [(99, False), (None, False), (55, True)])
def test_a_card_that_waits_for_the_host_says_so(measure, monkeypatch, busy_percent, warned):
    monkeypatch.setattr(
        loop, "watch", lambda *_, **__: contextlib.nullcontext({"busy_percent": busy_percent})
    )
    _, finish = measure(lambda _: 0.1)
    assert ["waited for the host's CPU" in warning for warning in finish["warnings"]] == [True] * warned


def test_too_short_a_timing_says_so(measure):
    _, finish = measure(lambda _: 0.01, epochs=5, steps_per_window=7)
    assert "--duration" in finish["warnings"][0]
