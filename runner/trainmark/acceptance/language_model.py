"""Whether a node gets `llama` without being asked. What its cards or software cannot run must not fail it."""

from trainmark.acceptance.evidence import Node
from trainmark.acceptance.spec import Spec, version_numbers

LLAMA = "llama"
OLDEST_PYTORCH = (2, 8)
# Under what a card of 24 GB reports.
LEAST_CARD_BYTES = 22e9


def why_not(node: Node, spec: Spec) -> str | None:
    if spec.names_trainings:
        return "the spec names other trainings"
    if not node.cards:
        return "the node ran on CPUs"
    summary = next((run.summary for run in node.runs_of("integrity") if run.ranks), None)
    if not summary:
        return "integrity did not run"
    if "bf16" not in str(summary.config.get("precision")):
        return "the cards have no bf16"
    if version_numbers(str(summary.environment.get("torch"))) < OLDEST_PYTORCH:
        return "it needs PyTorch {}.{} or newer".format(*OLDEST_PYTORCH)
    if any((card.readings[0].memory_bytes or 0) < LEAST_CARD_BYTES for card in node.cards):
        return "it needs cards of 24 GB"
    return None


def at_one_cards_size(node: Node) -> tuple[str, ...]:
    """Flags for all cards together. A size that each has trained alone is sure to fit."""
    size = next(filter(None, (run.summary.config.get("size") for run in node.runs_of(LLAMA))), None)
    return (f"--size={size}",) if size else ()
