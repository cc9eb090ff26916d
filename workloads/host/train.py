"""Measure the host around the GPUs: each NUMA node's memory, each RDMA adapter's loopback, and storage.

The figure is the memory's GB/s over all NUMA nodes. With --storage, it is the slowest folder's write rate.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import harness
from health.inspection import Inspection
from host import loopback, memory, storage


def test_storage(run: Inspection, folder: str, is_named: bool) -> dict[str, Any]:
    with run.busy("storage"):
        most_bytes = run.choose(storage.MOST_BYTES, storage.MOST_BYTES, smoke=2**24)
        result = storage.measure(folder, most_bytes, is_named)
    if "refusal" in result and not is_named:
        run.unread("storage", f"{result['refusal']} Or name another folder with --storage.")
        return {}
    run.report("storage", [result])
    if "read_gb_per_s" in result:
        rates = f"writes {result['write_gb_per_s']:.2f} GB/s, reads {result['read_gb_per_s']:.2f} GB/s"
        run.say(f"{folder} ({result['filesystem']}): {rates}, over {result['tested_bytes'] / 1e9:.2f} GB")
    return result


def end_if_faulty(run: Inspection, disks: list[dict[str, Any]], loopbacks: list[dict[str, Any]]) -> None:
    for disk in disks:
        if disk.get("wrong_blocks") or "error" in disk:
            what = disk.get("error") or f"{disk['wrong_blocks']} blocks read back changed"
            run.invalidate(
                "storage-fault", f"In {disk['path']}: {what}.", "Suspect the drive or the file server."
            )
    for port in loopbacks:
        if "error" in port:
            run.invalidate("loopback-fault", f"On {port['port']}: {port['error']}.", "Suspect that adapter.")
    if refusals := [disk["refusal"] for disk in disks if "refusal" in disk]:
        run.invalidate("storage-unusable", " ".join(refusals), "Then run it again.")


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument(
        "--storage", action="append", metavar="PATH", help="test only this folder; repeatable"
    )
    run = Inspection("host", parser.parse_args())
    run.on_gpu = run.options.device == "cuda"
    run.announce({})
    if folders := run.options.storage:
        run.configure(storage=folders)
        disks = [test_storage(run, folder, is_named=True) for folder in folders]
        end_if_faulty(run, disks, [])
        figure = min(disk["write_gb_per_s"] for disk in disks)
    else:
        rates, loopbacks = [], []
        for rate in memory.measure(run.options.preset == "smoke", run.unread):
            rates.append(rate)
            run.say(
                f"NUMA node {rate['numa_node']}: {rate['gb_per_s']:.1f} GB/s on {rate['threads']} threads"
            )
        run.report("memory_rates", rates)
        for port in loopback.measure(run.unread):
            loopbacks.append(port)
            run.say(f"{port['port']}: " + (port.get("error") or f"{port['gbit_s']:.1f} Gb/s in loopback"))
        run.report("loopbacks", loopbacks)
        end_if_faulty(run, [test_storage(run, tempfile.gettempdir(), is_named=False)], loopbacks)
        figure = sum(rate["gb_per_s"] for rate in rates)
    # Where the memory could not be measured, the log has said why.
    run.emit("finish", samples=figure or 1, seconds=1, unit="GB/s" if figure else "hosts")


if __name__ == "__main__":
    main()
