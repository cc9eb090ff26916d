"""Read the health of this node's GPUs, RDMA ports and host. The figure is how many devices answer."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import harness
from harness import health, nvml, sysfs
from health import bus, kernel_log, machine
from health.inspection import Inspection


def read_cards(library: Any, passed_over: set[str]) -> Iterator[dict[str, Any]]:
    """The cards granted to this run, and every card that is lost. The others' addresses go into `passed_over`."""
    granted = os.environ.get("CUDA_VISIBLE_DEVICES")
    for index in range(library.nvmlDeviceGetCount()):
        try:
            card = nvml.Card(library, index)
        except library.NVMLError as error:
            # A scheduler keeps us from the cards of other jobs in this way.
            if error.value != library.NVML_ERROR_NO_PERMISSION:
                yield sysfs.stamp() | {"index": index, "lost": str(error)}
            continue
        if granted is None or card.lost or any(_names(card, index, name) for name in granted.split(",")):
            yield health.read(card) | {"index": index}
        else:
            passed_over.add(card.identity["pci_address"])


def _names(card: nvml.Card, index: int, name: str) -> bool:
    # A MIG slice's name does not say whose it is.
    return (
        name == str(index) or name.startswith("MIG-") or (name[:4] == "GPU-" and card.uuid.startswith(name))
    )


def name_the_lost(cards: list[dict[str, Any]], on_bus: list[str]) -> list[dict[str, Any]]:
    """NVML knows only a lost card's index, and a container may not list it at all. The bus knows its address."""
    listed = {card.get("pci_address") for card in cards}
    silent = [address for address in on_bus if address not in listed and bus.is_silent(address)]
    nameless = [card for card in cards if "pci_address" not in card and "lost" in card]
    if len(nameless) == len(silent):
        for card, address in zip(nameless, silent, strict=True):
            card["pci_address"] = address
        return cards
    gone = sysfs.stamp() | {"lost": "it has fallen off the PCI bus"}
    return cards + [gone | {"pci_address": address} for address in silent]


def main() -> None:
    run = Inspection("health", harness.argument_parser(__doc__).parse_args())
    on_bus, ports = bus.card_addresses(), sysfs.ports()
    # Before the driver is asked, since a sick card can block it, and the kernel's log then says why.
    run.report("hosts", [machine.read(on_bus, run.unread)])
    run.report("kernel_log", kernel_log.read(run.unread))
    run.report("links", bus.links(on_bus, ports, run.unread))

    cards, passed_over = [], set[str]()
    driver, problem = None, "the driver lists no GPU that answers."
    if run.options.device != "cpu":
        try:
            library = nvml.start()
            cards, driver = list(read_cards(library, passed_over)), library.nvmlSystemGetDriverVersion()
        except nvml.NoNvml as error:
            problem = str(error)
        cards = name_the_lost(cards, on_bus)
        listed = {card.get("pci_address") for card in cards}
        run.report("bus", [bus.read_card(each, each in listed, each in passed_over) for each in on_bus])
    answering = [card for card in cards if "lost" not in card]
    run.on_gpu = run.options.device == "cuda" or (run.options.device == "auto" and bool(cards or on_bus))
    run.announce({})
    run.emit("settings", workload="health", environment={"driver": driver})

    run.emit("readings", health={"cards_on_bus": len(on_bus)})
    run.report("cards", cards)
    for card in cards:
        identity = " ".join(str(card[key]) for key in ("name", "pci_address", "serial") if key in card)
        run.say(f"GPU {card.get('index', '?')}: {identity}{' does not answer' if 'lost' in card else ''}")
    run.report("ports", [port | bus.place_of(port["pci_address"], on_bus) for port in ports])
    for port in ports:
        run.say(f"{port['name']}: {port['link_layer']}, {port['state']}, {port['gbit_s']} Gb/s")
    if run.on_gpu and not answering:
        run.fail("gpu-unreachable", f"No GPU answers: {problem}", "Run `trainmark doctor` on that host.")
    count, unit = (len(answering), "GPUs") if run.on_gpu else (1, "hosts")
    run.emit("finish", samples=count, seconds=1, unit=unit)


if __name__ == "__main__":
    main()
