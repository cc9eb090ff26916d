"""One simulated node: what is wrong with it, how fast its parts are, and what they report."""

import random
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from trainmark.demo.profiles import HEALTHY, Kind, MachineProfile, Values

# Healthy GPUs, as a share of the one that was measured, and their standard deviation.
USUAL_SPEED, SPREAD = 0.98, 0.02
GT_PER_S = {2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
# The name of a node's only link, where it has no RDMA port.
ETHERNET = "eth0"


class Fault(NamedTuple):
    kind: Kind
    size: float
    card: int
    port: str


def link_gb_per_s(width: int, gt_per_s: float) -> float:
    return width * gt_per_s * 128 / 130 / 8


class SimulatedNode:
    """A part is a GPU's slot or a port's name. With no part, a fault anywhere in the node counts."""

    def __init__(self, machine: MachineProfile, number: int, switch: str, seed: int) -> None:
        self.machine, self.number, self.switch = machine, number, switch
        self.name, self.rack = f"gpu{number + 1:03}", number // machine.nodes_per_rack
        self.random = random.Random(f"{seed} {number}")
        self.speeds = [self.random.gauss(USUAL_SPEED, SPREAD) for _ in range(machine.gpus)]
        self.uuids = [f"GPU-{uuid.UUID(int=self.random.getrandbits(128))}" for _ in self.speeds]
        self.faults: list[Fault] = []
        # What it is doing now, in the words of a fault's `when`.
        self.doing: set[str] = set()
        # Each simulation starts the node anew, and so resets its counters.
        self.boot_id, self.uptime_s, self.loaded_s = str(uuid.uuid4()), 7200.0, 0.0
        self.is_down, self.link_uses = False, Counter[str]()
        self.logged_xids: dict[tuple[int, int], float] = {}

    def active(self, part: int | str | None = None) -> list[Fault]:
        past = {"always": True, "loaded": self.loaded_s > 0, "hours": self.loaded_s > 3 * 3600}
        now = [fault for fault in self.faults if past.get(fault.kind.when, fault.kind.when in self.doing)]
        return [fault for fault in now if part in (None, fault.card, fault.port)]

    def share(self, rate: str, part: int | str | None = None) -> float:
        if not self.faults:
            return 1
        return min((fault.size for fault in self.active(part) if fault.kind.reduces == rate), default=1)

    def does(self, behaviour: str, part: int | str | None = None) -> bool:
        return any(behaviour in fault.kind.does and fault in self.active(part) for fault in self.faults)

    def changed(self, table: str, reading: Values, part: int | str | None = None) -> Values:
        for fault in self.faults and self.active(part):
            if change := getattr(fault.kind, table):
                reading = change.applied(reading, self.loaded_s / 60)
        return reading

    def stamp(self) -> Values:
        at = time.time() + (600 if self.does("run-ahead") else 0)
        return {"at": round(at, 2), "uptime_s": round(self.uptime_s, 2), "boot_id": self.boot_id}

    def environment(self) -> Values:
        host = self.machine.host
        own = {"host": self.name, "cpu": host["cpu_model"], "cpu_cores": host["cpus_online"]}
        return self.changed("environment", own | HEALTHY["environment"])

    @property
    def slots(self) -> list[int]:
        """Of the GPUs that the driver lists."""
        return [slot for slot in range(self.machine.gpus) if not self.does("unlisted-card", slot)]

    def address(self, slot: int, offset: int = 0) -> str:
        return f"0000:{0x1B + 0x1C * slot + offset:02x}:00.0"

    def card(self, slot: int) -> Values:
        reading = self._cards[slot] | self.stamp()
        if "working" in self.doing:
            reading |= {"processes": 1, "temperature_c": 52}
        if "working" in self.doing and self.loaded_s:
            reading["pcie_generation_under_load"] = reading["max_pcie_generation"]
        if self.faults:
            reading = self.changed("card", reading | {"index": self.slots.index(slot)}, slot)
        return reading

    @cached_property
    def _cards(self) -> list[Values]:
        return [self._healthy_card(slot) for slot in range(self.machine.gpus)]

    def _healthy_card(self, slot: int) -> Values:
        machine, parts = self.machine, self.machine.parts
        card = machine.model.reading | HEALTHY["card"]
        card |= {"index": slot, "uuid": self.uuids[slot], "pci_address": self.address(slot)}
        card |= {"power_limit_w": card["default_power_limit_w"], "temperature_c": 33 + slot}
        card |= {"pcie_width": machine.pcie_width, "slot_hidden": "bare-metal" not in parts}
        own_link = link_gb_per_s(16, GT_PER_S[card["max_pcie_generation"]])
        above = machine.uplink
        uplink = link_gb_per_s(above["width"], GT_PER_S[above["generation"]]) if above else own_link
        links = machine.nvlinks if slot < (machine.bridged_gpus or machine.gpus) else 0
        by_part: dict[str, Values] = {
            "serial": {"serial": f"1650{self.number + 1:04}{slot:05}"},
            "ecc": HEALTHY["card-with-ecc"],
            "hbm": {"memory_temperature_c": 40 + slot},
            "mig": {"mig_enabled": False},
            "nvlink": {"nvlinks_up": links, "nvlink_errors": 0, "nvlink_crc_errors": 0},
            "bare-metal": {"pcie_path_gb_per_s": round(own_link, 2)},
            "pcie-switch": {"pcie_path_gb_per_s": round(min(own_link, uplink), 2)},
            "c2c": {"numa_node": 2 + 8 * slot},
        }
        for part, values in by_part.items():
            card |= values if part in parts else {}
        if "nvswitch" in parts and card["architecture"] != "Ampere":
            card |= {"fabric": "registered", "fabric_faults": []}
        if machine.nodes_per_rack > 1:
            card |= {"fabric_cluster": str(uuid.UUID(int=self.rack + 1)), "fabric_clique": 32766}
        return card

    @cached_property
    def rails(self) -> list[str]:
        """The links that trainings use."""
        return [name for name, (role, _) in self._ports.items() if role == "compute"] or [ETHERNET]

    def ports(self) -> dict[str, Values]:
        now = self.stamp() | {"can_open": not self.does("close-ports")}
        present = (name for name in self._ports if not self.does("no-adapter", name))
        return {name: self.changed("port", self._ports[name][1] | now, name) for name in present}

    @cached_property
    def _ports(self) -> dict[str, tuple[str, Values]]:
        machine, found = self.machine, dict[str, tuple[str, Values]]()
        for kind in machine.ports:
            for place, number in enumerate(kind.numbers):
                name = f"rdmap{number}s0:1" if kind.is_efa else f"mlx5_{number}:1"
                address, guid = f"0001:{number:02x}:00.0", f"a088:c203:{self.number:04x}:{number:04x}"
                port = HEALTHY["port"] | ({"is_efa": True} if kind.is_efa else HEALTHY["connectx"])
                port |= {"name": name, "pci_address": address, "guid": guid, "link_layer": kind.link_layer}
                port |= {"gbit_s": kind.gbit_s, "is_management": kind.role == "management"}
                if kind.role == "compute" and "pcie-switch" in machine.has:
                    port["near_cards"] = [self.address(place * machine.gpus // len(kind.numbers))]
                found[name] = kind.role, port
                for function in range(1, kind.virtual_functions + 1):
                    idle = {"name": f"mlx5_{number + function * len(kind.numbers)}:1", "state": "DOWN"}
                    idle |= {"pci_address": f"{address[:-1]}{function}", "virtual_function_of": address}
                    found[idle["name"]] = "idle", port | idle | {"guid": "0000:0000:0000:0000"}
        return found

    def _link(self, address: str, device: str, width: int, generation: int) -> Values:
        link: Values = {"pci_address": address, "device": device, "width": width, "max_width": width}
        link |= {"gt_per_s": GT_PER_S[generation], "max_gt_per_s": GT_PER_S[generation]}
        return link | (HEALTHY["link"] if "bare-metal" in self.machine.has else {"slot_hidden": True})

    def adapter_link(self, name: str) -> Values:
        """Sixteen lanes of the first generation that can carry the port's rate."""
        port = self._ports[name][1]
        generation = next(each for each, speed in GT_PER_S.items() if 16 * speed > port["gbit_s"])
        return self.changed("adapter_link", self._link(port["pci_address"], "adapter", 16, generation), name)

    def adapter_gb_per_s(self, port: Values) -> float:
        link = self.adapter_link(port["name"])
        # Packets' headers take an eighth of a PCIe link.
        most = min(port["gbit_s"] / 8, 0.88 * link_gb_per_s(link["width"], link["gt_per_s"]))
        return float(most * self.share("adapter", port["name"]))

    def links(self) -> Iterator[Values]:
        for slot in self.slots:
            card = self.card(slot)
            link = self._link(card["pci_address"], "card", 16, card["max_pcie_generation"])
            # An idle GPU with no HBM slows its link down.
            idle = {} if "hbm" in self.machine.parts else {"gt_per_s": 2.5}
            yield link | idle | {"width": card["pcie_width"]}
            if "pcie-switch" in self.machine.has:
                yield self._link(self.address(slot, -4), "switch", **self.machine.uplink)
        adapters = (name for name in self.ports() if self._ports[name][0] in ("compute", "storage"))
        yield from map(self.adapter_link, adapters)
        yield self._link("0002:01:00.0", "drive", 4, 4)

    def host(self) -> Values:
        machine = self.machine
        cpus = machine.host["cpus_online"] // machine.numa_nodes
        sizes = [machine.numa_gib << 30] * machine.numa_nodes
        # The kernel keeps some of the first node for itself.
        sizes[0] -= 600 << 20
        sizes[-1] -= sizes[-1] // 8 if self.does("empty-dimm-slot") else 0
        numa = [{"number": n, "cpus": cpus, "memory_bytes": size} for n, size in enumerate(sizes)]
        host = machine.host | self.stamp() | HEALTHY["host"] | {"numa_nodes": numa}
        if "bare-metal" not in machine.has:
            return self.changed("host", host | {"is_virtual": True, "iommu": "off"})
        host |= {"ethernet_gbit_s": machine.ethernet_gbit_s, "chassis_serial": f"SIM{self.number + 1:06}"}
        return self.changed("host", host | HEALTHY["bare-metal"])

    def raise_xids(self, slot: int) -> list[int]:
        codes = [fault.kind.xid for fault in self.active(slot) if fault.kind.xid]
        self.logged_xids |= {(slot, code): self.uptime_s for code in codes}
        return codes

    def kernel_log(self) -> Iterator[Values]:
        earlier = {(f.card, f.kind.xid or 0): 1800.0 for f in self.faults if f.kind.when == "before"}
        for (slot, code), uptime_s in (earlier | self.logged_xids).items():
            address = self.address(slot)
            line = f"NVRM: Xid (PCI:{address[:-2]}): {code}, pid=4242, name=python3"
            yield {"kind": "xid", "line": line, "uptime_s": uptime_s, "pci_address": address, "code": code}
