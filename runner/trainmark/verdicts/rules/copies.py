"""Rates within a node: copies to and from the host, within a GPU and between GPUs, and the collectives."""

from collections.abc import Callable, Iterator
from itertools import permutations

from trainmark.model.peaks import full_board
from trainmark.model.readings import CardHealth
from trainmark.model.spec import COLLECTIVES
from trainmark.verdicts import figures
from trainmark.verdicts.baselines import published
from trainmark.verdicts.evidence import Node
from trainmark.verdicts.figures import ESTIMATE, Bar, Limits, Measured, share_of
from trainmark.verdicts.rule import AZURE, OURS, Case, FleetRemarks, Limit, Remarks, Rule, Unchecked, gap
from trainmark.verdicts.rules.pcie import link_gb_per_s

HOST_COPY = Rule("host-copy", "Check the slot, the IOMMU and ACS settings, and that socket's memory.")
PEER_COPY = Rule("peer-copy", "Check `nvidia-smi nvlink -s` and `nvidia-smi topo -m` there.")
ALLREDUCE = Rule("allreduce", "Run it with --env NCCL_DEBUG=INFO, and see which paths NCCL takes.")
MEMORY_BANDWIDTH = Rule(
    "memory-bandwidth", "Check the memory's clock and temperature in `nvidia-smi -q`. Then call the vendor."
)

# Azure asks 76% of an H100's link and 67% of an A100's. A virtual machine can give less.
LEAST_OF_LINK = HOST_COPY.limit("host_copy_link_percent", 60, "%", bound="floor")
_IN_A_VIRTUAL_MACHINE = (
    "The virtual machine hides the rest of the path. Ask its provider for memory on the GPU's socket, and "
    "whether other guests share the link. If this rate is what you bought, set `floor.host-copy` in the spec."
)
MOST_SHORTFALL = HOST_COPY.limit("copy_shortfall_percent", 15, "%")
# Our H100s and H200s copy at 89% to 91%. Published copies on other models reach 76% and more.
LEAST_OF_BUS = MEMORY_BANDWIDTH.limit("memory_bus_percent", 65, "%", bound="floor")
# Azure's all-reduce is of 16 GiB and ours of half that, and its copies are timed by another program.
_OF_AZURES = Limit(95, "%", "floor", AZURE)
# Of the PCIe link, for GPUs that may have to go through the host's memory and share its root ports.
_OFF_A_BOARD = {"peer-copy": Limit(20, "%", "floor", ESTIMATE), "allreduce": Limit(5, "%", "floor", ESTIMATE)}
# One direction of one link since Volta. Blackwell's carry twice as much.
NVLINK_GB_PER_S = 25
# On a board that gpus.toml lacks. Our limits for copies on the H100's and the A100's are 71% and 75% of their links.
_OF_NVLINKS = {"peer-copy": Limit(70, "%", "floor", OURS), "allreduce": Limit(50, "%", "floor", ESTIMATE)}


def _limits(rule: Rule, *names: str) -> Callable[[Limits], Limits]:
    """Declares the limits of the results with these names, or with the rule's own."""

    def declare(limits: Limits) -> Limits:
        @rule.on_fleet("context")
        def check(case: Case) -> FleetRemarks:
            by_name, shortfall = case.once(figures.all_measured), MOST_SHORTFALL(case.spec)
            measured = [each for name in names or [rule.name] for each in by_name.get(name, [])]
            # Elsewhere `check` compares each collective's run with its peers, and knows which are experiments.
            has_peers = case.evidence.record or rule is not ALLREDUCE
            return figures.held(case, measured, limits, shortfall if has_peers else None)

        return limits

    return declare


def _card(each: Measured) -> CardHealth:
    card = each.card if each.figure.subject else next(iter(each.node.cards), None)
    return card.latest if card else CardHealth()


@_limits(HOST_COPY)
def _of_the_link(each: Measured, case: Case) -> Iterator[Bar]:
    if link := link_gb_per_s(card := _card(each)):
        bar = share_of(link, LEAST_OF_LINK(case.spec), "the link's {} GB/s", is_rough=True)
        is_hidden = card.slot_hidden and not card.pcie_path_gb_per_s
        yield bar._replace(verdict="inconclusive", fix=_IN_A_VIRTUAL_MACHINE) if is_hidden else bar


@_limits(ALLREDUCE)
@_limits(PEER_COPY)
def _between_cards(each: Measured, case: Case) -> Iterator[Bar]:
    name, summary, card = each.figure.name, each.run.summary, _card(each)
    if not case.evidence.record and (summary.environment.get("env") or figures.has_small_message(each.run)):
        return
    model = each.node.model or each.run.gpu_model
    if board := full_board(model, len(each.node.devices.cards if each.other else summary.repeats[0].ranks)):
        asked = board.peer_copy if each.other else board.allreduce
        what = "the {} that Azure asks of such a node, or an older one"
        yield share_of(asked, _OF_AZURES, what, is_rough=card.architecture == "Blackwell")
        if case.evidence.record and not each.other and (usual := published(model).allreduce_gb_per_s):
            what = "the {} published for such a node"
            yield share_of(usual, MOST_SHORTFALL(case.spec), what, "inconclusive")
    elif case.evidence.record and card.fabric and card.nvlinks_up:
        # Only behind NVSwitches does a GPU reach each other one over all its links.
        links = card.nvlinks_up * NVLINK_GB_PER_S
        yield share_of(links, _OF_NVLINKS[name], "its NVLinks' {} GB/s", "inconclusive", is_rough=True)
    elif case.evidence.record and (link := link_gb_per_s(card)):
        yield share_of(link, _OFF_A_BOARD[name], "the PCIe link's {} GB/s")


@_limits(ALLREDUCE, *COLLECTIVES)
def _of_its_all_reduce(each: Measured, case: Case) -> Iterator[Bar]:
    """NVSwitches speed up only the all-reduce, and over PCIe an all-to-all crowds the links between sockets."""
    if case.evidence.record and (rate := figures.all_reduce_rate(each.node)):
        share = Limit(15 if each.figure.name == "all-to-all" else 40, "%", "floor", ESTIMATE)
        yield share_of(rate, share, "its all-reduce's {}")


@_limits(MEMORY_BANDWIDTH)
def _of_the_bus(each: Measured, case: Case) -> Iterator[Bar]:
    if (usual := published(_card(each).name).copy_gb_per_s) and LEAST_OF_BUS.key not in case.spec.limit:
        yield share_of(usual, MOST_SHORTFALL(case.spec), "the {} that we measured on this model")
    elif each.ceiling:
        yield share_of(each.ceiling, LEAST_OF_BUS(case.spec), "its memory bus's {}")


@PEER_COPY.on_node("inventory", "acceptance")
def _every_copy(node: Node, _: Case) -> Remarks:
    if len(node.cards) == 1:
        yield Unchecked("The node has one GPU.")
    if not any(run.rate for run in node.runs_of("bandwidth")):
        return
    ends = {(copy.source, copy.target) for health in node.readings("bandwidth") for copy in health.copies}
    names = ["host", *(card.identity.uuid for card in node.cards)]
    if lacking := sum((source, target) not in ends for source, target in permutations(names, 2)):
        yield gap(f"Copies that the log of `bandwidth` lacks: {lacking}.")
    copied = {copy.uuid for health in node.readings("bandwidth") for copy in health.memory_copies}
    uncopied = gap("The log of `bandwidth` lacks the copy within it.", rule=MEMORY_BANDWIDTH.name)
    for card in node.cards:
        # A result with no `chip` is from before these copies, and `integrity` says so.
        if card.identity.uuid not in copied and any(test.chip for test in card.integrity):
            yield uncopied._replace(subject=card.subject)
