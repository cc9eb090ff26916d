"""What the runs measured on each GPU, link and node, and how such a result is compared with its limits."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from trainmark.grouping import grouped
from trainmark.model.findings import VERDICTS, Subject, Verdict
from trainmark.model.outcome import Figure
from trainmark.model.peaks import BOARDS
from trainmark.model.spec import NOT_TRAINING
from trainmark.stats import two_groups
from trainmark.text import number
from trainmark.verdicts import baselines, rule
from trainmark.verdicts.devices import CardRecord
from trainmark.verdicts.evidence import Node
from trainmark.verdicts.rule import PEERS, THE_SPEC, Breach, Case, FleetRemarks, Limit, Unchecked
from trainmark.verdicts.runs import Run

ON_ALL_CARDS = " on all GPUs"
# Our own estimates have met no real fleet, so missing one drains no node.
ESTIMATE = "Trainmark's estimate"
_ESTIMATE_FIX = "If that is right for this model, give it a floor in the spec."
_SAME_WORK = ("mode", "batch_size", "size", "precision", "max_bytes", "collective")
_WORDS = {
    "memory-bandwidth": "A copy within its memory runs at",
    "host-copy": "Copies {detail} run at",
    "peer-copy": "Copies from {card} {detail} run at",
    "host-memory": "Copies {detail} run at",
    "loopback": "Its loopback runs at",
    "storage": "It {detail} a checkpoint at",
    "allreduce": "The all-reduce among its GPUs runs at",
}


class Measured(NamedTuple):
    node: Node
    run: Run
    figure: Figure
    # Those with equal keys should be equally fast.
    peers: tuple[object, ...]
    # The other end of a copy between two GPUs.
    other: Subject | None = None
    # What the hardware says that it can do at most.
    ceiling: float | None = None

    @property
    def card(self) -> CardRecord | None:
        return self.node.devices.card(self.figure.subject.uuid) if self.figure.subject else None


class Bar(NamedTuple):
    least: float
    # It ends the sentence "The limit is 5,700, ", and may have a place for `whole`.
    why: str
    source: str
    verdict: Verdict = "fail"
    # Healthy hardware may lie far above it.
    is_rough: bool = False
    whole: float = 0
    fix: str = ""

    def breach(self, what: str, value: float, unit: str) -> Breach:
        """`what` begins the sentence, as "Its clock reaches" does."""
        why = self.why.format(number(self.whole))
        message = f"{what} {number(value, unit)}. The limit is {number(self.least, unit)}, {why}."
        fix = _ESTIMATE_FIX if self.source == ESTIMATE else self.fix
        return Breach(self.verdict, message, value, Limit(self.least, unit, "floor", self.source), fix=fix)


# The limits of a result that do not come from its peers or a spec.
Limits = Callable[[Measured, Case], Iterable[Bar]]
# How far under its peers a result may be. That may depend on how they spread.
Shortfall = Limit | Callable[[Sequence[float]], Limit] | None


@functools.lru_cache(256)
def share_of(
    whole: float, percent: Limit, what: str, verdict: Verdict = "fail", is_rough: bool = False
) -> Bar:
    """`percent` is the least share, or as a ceiling the greatest shortfall. `what` has a place for the whole."""
    kept = percent.value if percent.bound == "floor" else 100 - percent.value
    if percent.source == ESTIMATE:
        verdict, is_rough = "inconclusive", True
    return Bar(whole * kept / 100, f"{kept:.3g}% of {what}", percent.source, verdict, is_rough, whole)


def as_estimate(limit: Limit) -> Limit:
    """Our limit, on hardware that we have not measured."""
    return limit if limit.source == THE_SPEC else limit._replace(source=ESTIMATE)


def all_measured(case: Case) -> dict[str, list[Measured]]:
    """By the figure's name."""
    measured = (each for node in case.evidence.nodes.values() for each in measurements(node))
    return grouped(measured, lambda each: each.figure.name)


def measurements(node: Node) -> Iterator[Measured]:
    for run in node.runs:
        summary, name = run.summary, run.workload
        if name == "bandwidth":
            yield from _copies(node, run)
        is_a_rate = name in ("integrity", "allreduce") or name not in NOT_TRAINING
        if not (summary.throughput and summary.repeats and is_a_rate) or run.is_soak:
            continue
        rate, unit, ranks = summary.throughput.value, summary.throughput.unit, summary.repeats[0].ranks
        work = (name, run.gpu_model, *(str(summary.config.get(key)) for key in _SAME_WORK))
        if name == "integrity":
            # Each rank did an equal share, in its own time.
            slowest = summary.metrics.get("step_time_s") or 1
            for rank in ranks:
                own = rate / len(ranks) * slowest / (rank.step_time_s or slowest)
                yield Measured(node, run, Figure(name, node.devices.subject(rank.gpu), own, unit), work)
        elif len(ranks) == 1:
            yield Measured(node, run, Figure(name, node.devices.subject(ranks[0].gpu), rate, unit), work)
        else:
            name = str(summary.config.get("collective", name)) if name == "allreduce" else name + ON_ALL_CARDS
            yield Measured(node, run, Figure(name, None, rate, unit), (*work, len(ranks)))


def all_reduce_rate(node: Node) -> float | None:
    own = (run for run in node.runs_of("allreduce") if "collective" not in run.summary.config)
    return next((run.rate for run in own if run.rate), None)


def _copies(node: Node, run: Run) -> Iterator[Measured]:
    model = node.model or run.gpu_model
    subjects = {card.identity.uuid: card.subject for card in node.devices.cards}
    is_switched = model in BOARDS or node.has_nvswitches
    for own in (copy for health in run.readings for copy in health.memory_copies):
        figure = Figure("memory-bandwidth", subjects.get(own.uuid), own.gb_per_s, "GB/s")
        yield Measured(node, run, figure, (model, own.bus_gb_per_s), ceiling=own.bus_gb_per_s)
    for copy in (copy for health in run.readings for copy in health.copies):
        source, target = subjects.get(copy.source), subjects.get(copy.target)
        if "host" in (copy.source, copy.target):
            way = "from the host" if copy.source == "host" else "to the host"
            figure = Figure("host-copy", source or target, copy.gb_per_s, "GB/s", way)
            yield Measured(node, run, figure, (model, way))
        elif source and target:
            figure = Figure("peer-copy", source, copy.gb_per_s, "GB/s", f"to {target.name}")
            # Behind NVSwitches all pairs are alike. Elsewhere a pair's rate depends on its place on the bus.
            place = None if is_switched else (source.name, target.name)
            yield Measured(node, run, figure, (model, len(subjects), place), target)


def held(case: Case, measured: Sequence[Measured], limits: Limits, shortfall: Shortfall) -> FleetRemarks:
    """Compares each result with the spec's floor or else its `limits`, and with a `shortfall` under its peers'."""
    slow, rough = list[tuple[Measured, Bar]](), set[tuple[Node, str]]()
    for peers in grouped(measured, lambda each: each.peers).values():
        usual, among_peers = _of_peers([each.figure.value for each in peers], shortfall)
        for each in peers:
            node, run, figure = each[:3]
            is_on_gpu = bool(node.cards or run.gpu_model)
            is_benchmark = is_on_gpu and not (run.is_smoke or run.summary.config.get("profile"))
            own = _floor(each, case) or (list(limits(each, case)) if is_benchmark else [])
            bars = own + among_peers if is_benchmark else own
            if own and not run.is_smoke:
                case.limited.add(run)
            if own and max(own).is_rough and not figure.name.endswith(ON_ALL_CARDS):
                rough.add((node, figure.name))
            figure.usual, figure.least = usual, max(bars).least if bars else None
            if figure.value < (figure.least or 0) and not case.has(node, "gpu-busy"):
                broken = (bar for bar in bars if figure.value < bar.least)
                slow.append((each, max(broken, key=lambda bar: (VERDICTS.index(bar.verdict), bar.least))))
            elif not is_on_gpu and not own:
                yield node, Unchecked("On CPUs, only a spec's floor limits a result.")
            elif is_benchmark and not own and case.evidence.record:
                fix = "Give it a floor in the spec. `trainmark spec` drafts one from a node that you know to be good."
                yield node, rule.gap(f"No limit is known for {figure.name} on the {node.model}.", fix)
    if case.evidence.record:
        yield from ((each.node, each.figure) for each in _shown(measured))
        for node, own_rough in grouped(rough, lambda each: each[0]).items():
            yield node, rough_limit(*sorted(name for _, name in own_rough))
    for own_slow in grouped(slow, lambda each: each[0].node).values():
        yield from _blamed(own_slow)


def rough_limit(*results: str) -> Unchecked:
    return rule.takes_a_spec(
        "The limit is rough, so a shortfall", "`, `".join(f"floor.{name}" for name in results)
    )


def _of_peers(values: list[float], shortfall: Shortfall) -> tuple[float | None, list[Bar]]:
    if not shortfall:
        return None, []
    usual = _usual(values, (shortfall(values) if callable(shortfall) else shortfall).value / 100)
    allowed = shortfall([each for each in values if each > 0.8 * usual]) if callable(shortfall) else shortfall
    allowed = allowed if allowed.source == THE_SPEC else allowed._replace(source=PEERS)
    return usual, [share_of(usual, allowed, "its peers' {}")] if len(values) > 1 else []


def _floor(each: Measured, case: Case) -> list[Bar]:
    """A floor is for the work that `accept` does: the fastest mode, at the usual batch and message size."""
    floor, summary = case.spec.floor.get(each.figure.name), each.run.summary
    if floor is not None and not case.evidence.record and each.run.gpu_model:
        is_slow_mode = summary.workload not in NOT_TRAINING and summary.config.get("mode") == "reference"
        if is_slow_mode or not baselines.is_usual_batch(summary) or has_small_message(each.run):
            return []
    return [] if floor is None else [Bar(floor, "the spec's floor", THE_SPEC)]


def has_small_message(run: Run) -> bool:
    size = run.summary.config.get("max_bytes")
    return isinstance(size, int) and size < 2**30


def _usual(values: Sequence[float], shortfall: float) -> float:
    """The median, or that of the faster group if there are two: the majority may be the slow one."""
    ranked = sorted(value for value in values if value > 0) or [0]
    if len(ranked) <= 2:
        return ranked[-1]  # their median would move halfway toward the slow one
    # Evenly spaced ones have the shape of them all.
    ranked = ranked[:: -max(1, len(ranked) // 2000)][::-1]
    cut = two_groups.below_the_fastest([math.log(value) for value in ranked], min(shortfall, 0.99))
    return statistics.median(ranked[cut:])


def _shown(measured: Sequence[Measured]) -> list[Measured]:
    """Eight GPUs have 56 copies among them. The verdict keeps each GPU's lowest, and the run's summary all."""
    copies = grouped((each for each in measured if each.other), lambda each: (each.node, each.figure.subject))
    lowest = [min(own, key=lambda each: each.figure.value) for own in copies.values()]
    return [each for each in measured if not each.other] + lowest


def _blamed(slow: list[tuple[Measured, Bar]]) -> FleetRemarks:
    """A GPU with a bad link is an end of many slow copies. It is named once, and its partners are not."""
    yield from ((each.node, _breach(each, bar)) for each, bar in slow if not each.other)
    copies = [(each, bar) for each, bar in slow if each.other]
    while copies:
        ends = [end for each, _ in copies for end in (each.figure.subject, each.other)]
        card = max(ends, key=ends.count)
        own = [(each, bar) for each, bar in copies if card in (each.figure.subject, each.other)]
        copies = [(each, bar) for each, bar in copies if card not in (each.figure.subject, each.other)]
        breach = _breach(*min(own, key=lambda copy: copy[0].figure.value))
        message = f"{breach.message} Slow copies to or from this GPU: {len(own)}."
        yield own[0][0].node, breach._replace(message=message, subject=card)


def _breach(each: Measured, bar: Bar) -> Breach:
    figure, words = each.figure, _WORDS.get(each.figure.name, "{name} runs at")
    what = words.format(name=figure.name, detail=figure.detail, card=figure.subject and figure.subject.name)
    return bar.breach(what, figure.value, figure.unit)._replace(subject=figure.subject, runs=[each.run])
