"""One `trainmark accept`: what it is asked, joined with what its folder remembers, and what comes of it."""

import contextlib
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from trainmark import paths
from trainmark.acceptance.files import write_files
from trainmark.acceptance.folder import open_folder, require_same_fleet, require_same_work, save_record
from trainmark.acceptance.running import Call, Launcher
from trainmark.backends.base import Backend
from trainmark.errors import InputError
from trainmark.host_lists import fold_hosts, name_of, parse_hosts
from trainmark.masking import masked, masked_variables, masked_words
from trainmark.model.acceptance import LEVELS, Acceptance, Level, Record
from trainmark.model.outcome import Outcome
from trainmark.model.spec import Spec, node_folders
from trainmark.notices import say
from trainmark.options import flag, parse_duration, parse_pairs
from trainmark.run.options import RunOptions, given_options, make_options
from trainmark.run.site import site_spec, with_site_settings
from trainmark.store.acceptances import read_acceptance
from trainmark.verdicts.judge import judge
from trainmark.verdicts.loosening import loosened
from trainmark.verdicts.stages import stages_of

SOAK = "1h"


@dataclass
class AcceptRequest:
    """What is None or empty is taken from the folder, if it holds an acceptance."""

    folder: Path
    # Those of `run`'s options that were given.
    options: dict[str, Any]
    spec: Spec | None = None
    level: Level | None = None
    soak: str | None = None
    again: Sequence[str] = ()
    # Made-up nodes, in place of any that the options, the spec or the site's settings name.
    simulation: Backend[Any] | None = None
    storage: Sequence[str] = ()


def accept(request: AcceptRequest) -> Outcome:
    """After an interrupt, the outcome has no `ended_at`."""
    folder = request.folder
    busy = InputError(
        f"Another `trainmark accept` is at work in {folder}.",
        fix="Wait for it, or name another folder with --out.",
    )
    with contextlib.ExitStack() as stack:
        # A request that is refused leaves no new folder behind.
        if existed := folder.is_dir():
            stack.enter_context(paths.locked(folder / ".lock", busy))
        acceptance = open_folder(folder) if existed else Acceptance(folder, Record(), {})
        record = acceptance.record
        require_same_fleet(acceptance, request.simulation)
        level, spec, options, named = _settled(request, record)
        soak_s = _soak_seconds(request, level, record, options)
        launcher = Launcher(options, stages := stages_of(level, spec, soak_s), request.simulation)
        if strangers := [host for host in request.again if host not in launcher.hosts]:
            raise InputError(
                f"--again names {strangers[0]}, which is not among the nodes.", fix="Check its spelling."
            )
        if not existed:
            stack.enter_context(paths.locked(folder / ".lock", busy))
        require_same_work(acceptance, options)
        _update(record, launcher, options, level, spec, soak_s)
        # A repair's options, such as its reservation, are not for the calls after it.
        if not (request.again and record.options):
            record.options = _to_remember(options)

        say(f"Accepting into {folder}. To resume, run the same command with --out {shlex.quote(str(folder))}")
        wanted = {*map(name_of, named or launcher.hosts), *request.again}
        evidence = Call(acceptance, launcher, wanted).run(stages, request.again)
        outcome = judge(evidence, record.spec).outcome
        if record.ended_at:
            failures = {
                node.host: [each for each in node.findings if each.verdict == "fail"]
                for node in outcome.nodes
            }
            record.standing = {host: findings for host, findings in failures.items() if findings}
        save_record(acceptance)
        write_files(outcome, evidence, folder, _command(options, record))
    return outcome


def rehearse(request: AcceptRequest) -> str:
    """The hosts, the stages and the time that they may take. It asks the hosts for their GPUs, and writes nothing."""
    record = read_acceptance(request.folder).record if request.folder.is_dir() else Record()
    level, spec, options, named = _settled(request, record)
    stages = stages_of(level, spec, _soak_seconds(request, level, record, options))
    launcher = Launcher(options, stages, is_rehearsal=True)
    wanted = {*map(name_of, named or launcher.hosts), *request.again}
    hosts = {name: host for name, host in launcher.hosts.items() if name in wanted}
    has_several = (options.nproc or max(host.gpus or 0 for host in hosts.values())) > 1
    left_out = ["pairs", "site-pairs", "all-nodes"] if len(launcher.hosts) == 1 else []
    left_out += [] if has_several else ["all-gpus"]
    due = [
        each for each in stages if each.placement not in left_out and (launcher.on_gpu or not each.needs_gpu)
    ]
    waves = math.ceil(len(hosts) / launcher.at_once)
    lines = [
        f"Level {level} on {len(hosts)} node(s), by the {launcher.backend.name} backend: {fold_hosts(hosts)}"
    ]
    lines += [f"  {name}: {host.problem}" for name, host in hosts.items() if host.problem]
    lines += [f"  {each.name:<28}{each.placement:<12}{each.seconds:>6.0f} s" for each in due]
    minutes = math.ceil(waves * sum(each.seconds for each in due) / 60)
    lines.append(
        f"Health is read before and after. Expect about {minutes} min on nodes of 8 GPUs that have the image."
    )
    return "\n".join([*lines, "What the folder already holds is not run again."] if record.hosts else lines)


def _settled(request: AcceptRequest, record: Record) -> tuple[Level, Spec, RunOptions, Sequence[str]]:
    level = request.level or (record.level if record.hosts else "standard")
    spec = request.spec or (record.spec if record.hosts and record.spec != Spec() else site_spec()) or Spec()
    storage = node_folders(request.storage) or spec.storage or record.spec.storage
    spec = msgspec.structs.replace(spec, storage=storage)
    return level, spec, *_options(request, record, request.spec or (Spec() if record.hosts else spec))


def _options(request: AcceptRequest, record: Record, spec: Spec) -> tuple[RunOptions, Sequence[str]]:
    """With every host that the folder knows, and apart from that the hosts that this call names."""
    if request.simulation:
        return RunOptions(out=str(request.folder)), ()
    given = request.options
    if "hosts" in given and spec.hosts:
        say("--hosts takes the place of the spec's hosts.")
    remembered = record.options if given.get("backend") in (None, record.options.get("backend")) else {}
    known = {name: host for name, host in record.hosts.items() if host}
    named = parse_hosts(given["hosts"]) if "hosts" in given else spec.hosts
    hosts = known | {name_of(host): host for host in named}
    values = remembered | given | ({"hosts": ",".join(hosts.values())} if hosts else {})
    return make_options(with_site_settings(values | {"out": str(request.folder)})), named


def _soak_seconds(request: AcceptRequest, level: Level, record: Record, options: RunOptions) -> float:
    if level != "burn-in":
        if request.soak:
            raise InputError(
                "--duration is the length of the soak.", fix="Add --level burn-in, or leave it out."
            )
        return record.soak_s
    seconds = parse_duration(request.soak) if request.soak else record.soak_s or parse_duration(SOAK)
    if options.timeout and seconds / 2 >= options.timeout:
        raise InputError("--timeout would stop the soak before it is over.", fix="Raise it.")
    return seconds


def _update(
    record: Record, launcher: Launcher, options: RunOptions, level: Level, spec: Spec, soak_s: float
) -> None:
    ways = loosened(record.spec, spec) if record.hosts else []
    if ways:
        record.standing = {}
    if soak_s < record.soak_s:
        ways.append(f"the soak went from {record.soak_s:g} s to {soak_s:g} s")
    if ways:
        record.amendments.append(
            f"On {datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC the spec was loosened: {'; '.join(ways)}."
        )
        say(record.amendments[-1])
    record.level = max(record.level, level, key=LEVELS.index)
    record.spec, record.soak_s = Spec(**msgspec.structs.asdict(spec)), soak_s
    with_login = {name_of(host): host for host in launcher.backend.named_hosts}
    record.hosts |= {
        name: "" if launcher.backend.is_this_host else with_login.get(name, name) for name in launcher.hosts
    }
    record.chose_cards = options.gpus not in (None, "all") or bool(options.nproc)


def _to_remember(options: RunOptions) -> dict[str, Any]:
    """Where the runs go. What holds a secret has to be given again."""
    where = {"backend", "engine", "registry", *options.for_backend}
    return {
        name: value
        for name, value in given_options(options).items()
        if name in where and masked(str(value)) == str(value)
    }


def _command(options: RunOptions, record: Record) -> list[str]:
    """As it is run on the node itself, where the vendor has neither our cluster nor our other hosts."""
    words = ["trainmark", "accept", "--level", record.level]
    words += ["--duration", f"{record.soak_s:.0f}s"] if record.level == "burn-in" else []
    for name, value in given_options(options).items():
        words += (
            [flag(name), str(value)]
            if name in ("device", "gpus", "nproc", "preset", "stack", "image")
            else []
        )
    for name, value in masked_variables(parse_pairs(options.env, "env")).items():
        words += ["--env", f"{name}={value}"]
    return list(masked_words(words))
