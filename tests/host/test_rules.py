"""From machines in the shapes of published captures, through the real `health`, to findings."""

import copy
from datetime import datetime, timezone
from pathlib import Path

import pytest

from stand_in import Machine
from trainmark.model.acceptance import Acceptance, Record
from trainmark.model.readings import Copy, Health, Loopback, MemoryRate, Storage
from trainmark.model.spec import NodeSpec, Spec
from trainmark.model.summary import Rank, Repeat, Summary, Throughput
from trainmark.verdicts.evidence import Evidence
from trainmark.verdicts.judge import judge

NO_NVLINK = {"nvlinks": None, "fabric_state": None}
DOWN = {"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}


def evidence_of(*nodes, spec=None):
    """Each node is its summaries, oldest first."""
    record = Record(hosts={f"n{place}": "" for place in range(len(nodes))}, spec=spec or Spec())
    runs = {f"nodes/n{n}/run{r}": each for n, node in enumerate(nodes) for r, each in enumerate(node)}
    return Evidence.of_acceptance(Acceptance(Path(), record, runs))


def sheets(*nodes, spec=None):
    """Without the rules that ask for the other stages."""
    evidence = evidence_of(*nodes, spec=spec)
    only = lambda check: not check.function.__name__.startswith("_every")  # noqa: E731
    return judge(evidence, spec or Spec(), only).outcome.nodes


def found(*nodes, spec=None):
    return [
        sorted({f"{each.verdict} {each.rule}" for each in node.findings})
        for node in sheets(*nodes, spec=spec)
    ]


def measured(workload, **readings):
    summary = Summary(workload=workload, status="ok", throughput=Throughput(1, "GB/s"))
    summary.repeats = [Repeat(0, "ok", ranks=[Rank(0, health=Health(**readings))])]
    return summary


def machine_of(folder, model, cards, ports=0, virtual=False, **values):
    machine = Machine(folder, cards=cards, ports=ports, virtual=virtual)
    for card in range(cards):
        machine.set_card(card, name=model, **values)
    return machine


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("healthy"), cards=2, ports=2).run()


NODE_1 = "sys/devices/system/node/node1/meminfo"
CPU = "sys/devices/system/cpu"
ADAPTER, SWITCH = (f"sys/bus/pci/devices/{at}" for at in (Machine.port_address(1), Machine.uplink(1)[1]))
XID = "6,0,0,-;Linux\n4,1,5,-;NVRM: Xid (PCI:0000:1a:00): {}, and so on\n".format
# What is changed, the finding among healthy peers, and that of a lone node.
FAULTS = [
    ({NODE_1: "Node 1 MemTotal: 990829512 kB"}, "fail host-memory", "fail host-memory"),
    ({NODE_1: "Node 1 MemTotal: 1052000000 kB"}, None, None),
    (
        {NODE_1: "MemTotal: 528000000", NODE_1.replace("1", "0"): "MemTotal: 528000000"},
        "fail host-memory",
        None,
    ),
    ({"sys/devices/system/edac/mc/mc0/ue_count": 1}, "fail host-memory", "fail host-memory"),
    ({f"{CPU}/online": "0-111", f"{CPU}/smt/control": "off"}, "fail host-cpu", None),
    ({f"{CPU}/cpufreq/policy9/scaling_governor": "powersave"}, "warn cpu-governor", "warn cpu-governor"),
    ({"sys/class/dmi/id/bios_version": "1.1.3"}, "warn firmware", None),
    ({"sys/class/dmi/id/bios_version": "2.4", "sys/class/dmi/id/product_name": "XE9680"}, None, None),
    ({"sys/class/infiniband/mlx5_1/fw_ver": "28.36.1010"}, "warn firmware", "warn firmware"),
    ({f"{ADAPTER}/current_link_width": 8}, "fail pcie-width", "fail pcie-width"),
    ({f"{SWITCH}/current_link_speed": "16.0 GT/s PCIe"}, "fail pcie-generation", "warn pcie-generation"),
    ({f"{SWITCH}/aer_dev_fatal": "TOTAL_ERR_FATAL 1"}, "fail pcie-errors", "fail pcie-errors"),
    ({f"{SWITCH}/aer_dev_correctable": "TOTAL_ERR_COR 9000"}, None, None),
    ({"dev/kmsg": XID(109)}, "fail xid", "fail xid"),
    ({"dev/kmsg": XID("149, NETIR_LINK_EVT Fatal XC0")}, "fail xid", "fail xid"),
    ({"dev/kmsg": XID("145, RLW_RXPIPE Nonfatal XC0")}, "warn xid", "warn xid"),
    ({"dev/kmsg": XID(31)}, None, None),
    ({"sys/class/infiniband/mlx5_1/ports/1/counters/link_downed": 255}, "warn infiniband", "warn infiniband"),
]


@pytest.mark.parametrize(("files", "among_peers", "alone"), FAULTS)
def test_a_fault_of_the_host(tmp_path, healthy, files, among_peers, alone):
    machine = Machine(tmp_path, cards=2, ports=2)
    machine.set_files(files)
    own = [machine.run()]
    assert found(own, [healthy], [healthy]) == [[among_peers] if among_peers else [], [], []]
    assert found(own) == [[alone] if alone else []]


def test_the_host_s_counters_are_judged_by_their_rise(tmp_path, healthy):
    machine = Machine(tmp_path, cards=2, ports=2)
    machine.set_files({f"{SWITCH}/aer_dev_correctable": "TOTAL_ERR_COR 900"})
    machine.set_files({"sys/devices/system/edac/mc/mc0/ce_count": 2})
    machine.set_files({f"{CPU}/cpu0/thermal_throttle/package_throttle_count": 40, "dev/kmsg": None})
    after = machine.run()
    assert found([healthy, after], [after, after]) == [
        ["warn host-cpu", "warn host-memory", "warn pcie-errors"],
        [],
    ]
    assert [note.rule for note in sheets([after])[0].not_checked if "dmesg" in note.reason] == ["xid"]


@pytest.mark.parametrize(("ahead", "words"), [(600, "ahead of"), (-600, "behind"), (-20, None), (110, None)])
def test_a_clock_is_blamed_only_for_what_the_run_s_length_cannot_explain(healthy, ahead, words):
    summary = copy.copy(healthy)
    start = summary.repeats[0].ranks[0].health.hosts[0].at - ahead
    summary.started_at, summary.ended_at = (
        datetime.fromtimestamp(at, timezone.utc).isoformat() for at in (start, start + 100)
    )
    assert [words in each.message for each in sheets([summary])[0].findings] == ([True] if words else [])


@pytest.mark.parametrize(
    ("readings", "finding"),
    [
        ({"memory_rates": [MemoryRate(0, 64, 230), MemoryRate(1, 64, 161)]}, "fail host-memory"),
        ({"memory_rates": [MemoryRate(0, 64, 230), MemoryRate(1, 64, 200)]}, None),
        ({"memory_rates": [MemoryRate(0, 64, 230), MemoryRate(1, 8, 70)]}, None),
        ({"loopbacks": [Loopback("mlx5_0:1", 235), Loopback("mlx5_1:1", 235)]}, "fail loopback"),
        ({"loopbacks": [Loopback("mlx5_0:1", 391), Loopback("mlx5_1:1", 300)]}, "fail loopback"),
        ({"loopbacks": [Loopback("mlx5_0:1", 391), Loopback("mlx5_1:1", 360)]}, None),
        ({"loopbacks": [Loopback("mlx5_0:1", error="it hung")]}, "fail loopback"),
        ({"storage": [Storage("/tmp", "xfs", False, False, 2**33, 5, 6, wrong_blocks=1)]}, "fail storage"),
        ({"storage": [Storage("/tmp", error="Input/output error")]}, "fail storage"),
        ({"storage": [Storage("/tmp", "xfs", False, False, 2**27, 0.03, 1)]}, "warn storage"),
    ],
)
def test_what_host_measures_on_a_lone_node(healthy, readings, finding):
    assert found([healthy, measured("host", **readings)]) == [[finding] if finding else []]


@pytest.mark.parametrize(
    ("is_shared", "floor", "last"), [(False, {}, True), (True, {}, False), (True, {"storage": 2}, True)]
)
def test_a_disk_is_compared_with_its_peers_and_a_shared_one_with_a_floor(healthy, is_shared, floor, last):
    disks = (Storage("/data", "xfs", is_shared, True, 2**33, rate, 6) for rate in (5, 4.1, 1.5))
    nodes = ([healthy, measured("host", storage=[disk])] for disk in disks)
    assert found(*nodes, spec=Spec(floor=floor)) == [[], [], ["fail storage"] if last else []]


def compute_ports(summary, **asked):
    (node,) = evidence_of([summary], spec=Spec(node=NodeSpec(**asked))).nodes.values()
    return [int(port.first.name[5:-2]) for port in node.compute_ports]


def test_roce_is_the_compute_network_beside_management_storage_and_idle_functions(tmp_path):
    machine = machine_of(tmp_path, "NVIDIA B200", cards=4, ports=5)
    for port in range(4):
        machine.set_port(port, link_layer="Ethernet")
    machine.add_port(5, board_id="MT_0000001121")
    machine.add_port(6, switch=0, function_of=0)
    machine.set_port(6, state="1: DOWN")
    summary = machine.run()
    assert (compute_ports(summary), found([summary])) == ([0, 1, 2, 3], [[]])
    assert compute_ports(summary, compute_ports=("mlx5_4:1",)) == [4]
    assert found([summary], spec=Spec(node=NodeSpec(compute_ports=("mlx5_9:1",)))) == [["fail infiniband"]]
    machine.set_port(2, state="1: DOWN", phys_state="3: Disabled")
    assert found([machine.run()]) == [["fail infiniband"]]


@pytest.mark.parametrize("change", [DOWN, {"rate": "200 Gb/sec (2X NDR)"}])
def test_storage_ports_do_not_make_up_for_a_compute_port(tmp_path, change):
    machine, spec = Machine(tmp_path, cards=4, ports=6), Spec(node=NodeSpec(infiniband_ports=4))
    whole = machine.run()
    machine.set_port(2, **change)
    short = machine.run()
    assert (compute_ports(whole), compute_ports(short)) == ([0, 1, 2, 3], [0, 1, 3])
    assert found([short]) == found([short], spec=spec) == [["fail infiniband"]]
    assert found([short], [whole], spec=spec) == [["fail infiniband"], []]


def test_an_adapter_that_is_not_even_listed_is_missed(tmp_path):
    short, whole = ([Machine(tmp_path / str(ports), cards=4, ports=ports).run()] for ports in (3, 4))
    assert found(short) == [["inconclusive infiniband"]]
    assert found(short, short, whole) == [["fail infiniband"], ["fail infiniband"], []]
    assert found(short, spec=Spec(node=NodeSpec(infiniband_ports=3))) == [[]]


def copying(machine, gb_per_s):
    return [machine.run(), measured("bandwidth", copies=[Copy("host", machine.uuid(0), gb_per_s)])]


def test_copies_are_limited_by_the_narrowest_link_to_the_host(tmp_path):
    p5, b300 = (
        Machine(tmp_path / "p5"),
        machine_of(tmp_path / "b300", "NVIDIA B300 SXM6 AC", 1, max_generation=6),
    )
    narrow = {"link_width": 8, "link_speed": "16.0 GT/s PCIe"}
    for address in p5.uplink(0):
        p5.set_device(
            address, **{f"{way}_{key}": narrow[key] for way in ("max", "current") for key in narrow}
        )
    assert found(copying(p5, 14.2)) == found(copying(b300, 55)) == [[]]
    assert found(copying(p5, 7)) == found(copying(b300, 28)) == [["fail host-copy"]]
    assert found(copying(Machine(tmp_path / "hidden", virtual=True), 14.2)) == [["inconclusive host-copy"]]
    hidden = copying(Machine(tmp_path / "guest", virtual=True), 30.2)
    assert found(hidden) == [["inconclusive host-copy"]]
    assert all("`floor.host-copy`" in finding.fix for finding in sheets(hidden)[0].findings)
    assert found(hidden, spec=Spec(floor={"host-copy": 28})) == [[]]


@pytest.mark.parametrize(
    ("virtual", "other", "verdict"), [(True, 8, "warn"), (True, 16, "fail"), (False, 8, "fail")]
)
def test_half_the_lanes_are_doubtful_only_in_a_hidden_slot(tmp_path, virtual, other, verdict):
    machine = machine_of(tmp_path, "NVIDIA L40S", 2, virtual=virtual, width=8, **NO_NVLINK)
    machine.set_card(1, width=other)
    (node,) = sheets([machine.run()])
    assert (node.verdict, {each.rule for each in node.findings}) == (verdict, {"pcie-width"})


def test_a_gpu_with_no_bridge_is_compared_with_its_own_slot(tmp_path):
    machine = machine_of(tmp_path, "NVIDIA A100 80GB PCIe", 3, nvlinks="1" * 12, fabric_state=None)
    machine.set_card(2, nvlinks="0" * 12)
    bridged = machine.run()
    for card in (0, 1):
        machine.set_card(card, nvlinks="0" * 12)
    assert found([bridged], [bridged], [machine.run()]) == [[], [], ["fail nvlink"]]


@pytest.mark.parametrize(
    ("model", "cards", "links", "finding"),
    [
        ("NVIDIA B200", 7, "1" * 18, "fail gpu-count"),
        ("NVIDIA GB300", 3, "1" * 18, "fail gpu-count"),
        ("NVIDIA GB200", 4, "0" * 18, "fail nvlink"),
        ("NVIDIA GB200", 4, None, "inconclusive nvlink"),
    ],
)
def test_blackwell_s_boards_are_known(tmp_path, model, cards, links, finding):
    assert found([machine_of(tmp_path, model, cards, nvlinks=links, fabric_state=None).run()]) == [[finding]]


def test_a_gpu_that_only_the_bus_lists_fails_unless_something_hides_it(tmp_path):
    machine = machine_of(tmp_path, "NVIDIA L40S", 4, **NO_NVLINK)
    machine.set_driver(count=3)
    assert found([machine.run()]) == [["fail gpu-count"]]
    machine.set_files({"dev/nvidia3": None})
    contained = machine.run()
    assert found([contained]) == [["inconclusive gpu-count"]]
    assert found([contained], spec=Spec(node=NodeSpec(gpus=3))) == [[]]
    machine.bind(machine.address(3), "vfio-pci")
    assert found([machine.run()]) == [[]]
    machine.set_driver(count=1)
    machine.set_files({"dev/nvidia1": None, "dev/nvidia2": None})
    assert found([machine.run()]) == [[]]


@pytest.mark.parametrize(("numa_node", "verdict"), [(None, "fail"), (2, "warn")])
def test_used_memory_may_be_the_host_s_where_the_gpu_is_a_numa_node(tmp_path, numa_node, verdict):
    machine = machine_of(tmp_path, "NVIDIA GB200", 1, used_memory=2**34, numa_node=numa_node)
    assert found([machine.run(), measured("bandwidth")]) == [[f"{verdict} gpu-busy"]]
