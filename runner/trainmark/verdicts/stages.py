"""The table of stages. `accept` runs it from the top, and the judge holds each node to having been through it."""

import zlib
from collections.abc import Callable
from typing import Literal, NamedTuple

from trainmark.model.acceptance import LEVELS, Level
from trainmark.model.peaks import full_board
from trainmark.model.spec import COLLECTIVES, Spec, version_numbers
from trainmark.verdicts.evidence import Node

# acceptance/placements.py has a function for each. `all-gpus` is for a node with more than one.
Placement = Literal["each-node", "each-gpu", "all-gpus", "pairs", "all-nodes", "site-pairs"]

# Small messages do not reach the rate that a board's floor is for.
BOARD_ALLREDUCE_BYTES = 2**33
# Enough to fill an Ethernet link, and so little that a pair with a slow one ends in a minute.
CPU_PAIR_BYTES = 2**22
OLDEST_PYTORCH_FOR_LLAMA = (2, 8)
# Under what a GPU of 24 GB reports.
LEAST_BYTES_FOR_LLAMA = 22e9


class Stage(NamedTuple):
    # Also that of its runs' folders, so a stored acceptance depends on it.
    name: str
    level: Level
    workload: str
    placement: Placement
    # Roughly what it takes one node of 8 GPUs, for the first estimate of the time left.
    seconds: float
    flags: Callable[[Node], tuple[str, ...]] = lambda _: ()
    # Why a node is left out. What its GPUs or software cannot run must not fail it.
    why_not: Callable[[Node], str | None] = lambda _: None
    duration: str | None = None
    # For a dry run, which has no readings to ask `why_not` about.
    needs_gpu: bool = False

    def names(self, ranks: int) -> list[str]:
        """Of the runs that a node with so many GPUs owes by itself."""
        if self.placement == "each-gpu":
            return [f"{self.name}-{card}" for card in range(ranks)]
        is_owed = self.placement == "each-node" or (self.placement == "all-gpus" and ranks > 1)
        return [self.name] if is_owed else []


def stages_of(level: Level, spec: Spec, soak_s: float) -> list[Stage]:
    """Without `health`, which every call reads first and last."""
    trainings = spec.trainings or ("vgg16",)
    half = f"{soak_s / 2:.1f}s"
    table = [
        Stage("integrity", "quick", "integrity", "each-node", 35),
        Stage("bandwidth", "quick", "bandwidth", "each-node", 20),
        Stage("host", "quick", "host", "each-node", 25, why_not=_why_no_host),
        Stage("allreduce", "standard", "allreduce", "all-gpus", 40, _board_message),
        *map(_collective, COLLECTIVES),
        *(stage for name in trainings for stage in _training(name)),
        *(() if spec.trainings else _llama()),
        *(
            Stage(
                f"site-{each.name}{'.gpu' if each.on == 'each-gpu' else ''}",
                each.level,
                each.workload,
                "site-pairs" if each.on == "pairs" else each.on,
                30,
            )
            for each in spec.stage
        ),
        Stage("pairs", "standard", "allreduce", "pairs", 650, _pair_message),
        Stage("together", "standard", trainings[0], "all-nodes", 70),
        *(
            Stage(f"soak-{name}-{half}", "burn-in", name, "each-node", soak_s / 2, duration=half)
            for name in ("integrity", trainings[0])
        ),
        # Last, since a folder that cannot be mounted ends a node's turn.
        *map(_storage, spec.storage),
    ]
    return [stage for stage in table if LEVELS.index(stage.level) <= LEVELS.index(level)]


def _training(workload: str) -> list[Stage]:
    return [
        Stage(f"{workload}-alone", "standard", workload, "each-gpu", 50),
        Stage(workload, "standard", workload, "all-gpus", 45),
    ]


def _llama() -> list[Stage]:
    alone, on_all = (stage._replace(why_not=_why_no_llama, needs_gpu=True) for stage in _training("llama"))
    return [alone, on_all._replace(flags=_at_one_cards_size)]


def _storage(path: str) -> Stage:
    name = f"storage-{zlib.crc32(path.encode()):08x}"
    return Stage(name, "quick", "host", "each-node", 15, lambda _: (f"--storage={path}",))


def _why_no_host(node: Node) -> str | None:
    return None if node.hosts else "the node's `health` is of a version that read nothing of the host"


def _board_message(node: Node) -> tuple[str, ...]:
    size = [f"--max-bytes={BOARD_ALLREDUCE_BYTES}"] if full_board(*node.kind) else []
    return "--headline-only", *size


def _collective(name: str) -> Stage:
    flags = ("--headline-only", f"--collective={name}")
    return Stage(name, "standard", "allreduce", "all-gpus", 25, lambda _: flags)


def _pair_message(node: Node) -> tuple[str, ...]:
    size = [] if node.cards or node.history[0].is_smoke else [f"--max-bytes={CPU_PAIR_BYTES}"]
    return "--headline-only", *size


def _why_no_llama(node: Node) -> str | None:
    if not node.cards:
        return "the node ran on CPUs"
    summary = next((run.summary for run in node.runs_of("integrity") if run.ranks), None)
    if not summary:
        return "integrity did not run"
    if "bf16" not in str(summary.config.get("precision")):
        return "the GPUs have no bf16"
    if version_numbers(str(summary.environment.get("torch"))) < OLDEST_PYTORCH_FOR_LLAMA:
        return "it needs PyTorch {}.{} or newer".format(*OLDEST_PYTORCH_FOR_LLAMA)
    if any((card.readings[0].memory_bytes or 0) < LEAST_BYTES_FOR_LLAMA for card in node.cards):
        return "it needs GPUs of 24 GB"
    return None


def _at_one_cards_size(node: Node) -> tuple[str, ...]:
    """A size that each GPU has trained alone is sure to fit."""
    size = next(filter(None, (run.summary.config.get("size") for run in node.runs_of("llama"))), None)
    return (f"--size={size}",) if size else ()
