"""Turns compose.yaml's services and the facts of a host into the text of compose.override.yaml."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.catalog.stacks import Stack, find_stack
from trainmark.catalog.workloads import find_workload

HEADER = "# Written by `make setup` for this host, and written anew each time.\n"
_CDI_REQUEST = {"driver": "cdi", "device_ids": ["nvidia.com/gpu=all"], "capabilities": ["gpu"]}
_BACKEND = "--backend local"


@dataclass(frozen=True)
class ComposeHost:
    device: str
    user: str
    cache: Path
    # What stands in for a stack's own base.
    bases: dict[str, str]
    # What the services on the pytorch stack get.
    pytorch: Stack
    build_arguments: dict[str, str]
    gpus_by_cdi: bool = False
    rootless: bool = False


def override(services: dict[str, Any], host: ComposeHost) -> str:
    lines = ["services:"]
    for name, service in services.items():
        lines += [f"  {name}:", *(f"    {key}: {value}" for key, value in _fitted(service, host).items())]
    return HEADER + "\n".join(lines) + "\n"


def _fitted(service: dict[str, Any], host: ComposeHost) -> dict[str, str]:
    """Each key's value as YAML. `!reset` and `!override` are Compose's way to take something back."""
    stack = find_stack(service["environment"]["TRAINMARK_STACK"])
    stack = host.pytorch if stack.name == "pytorch" else stack
    base = host.bases.get(stack.base(host.device), stack.base(host.device))
    arguments = {"BASE_IMAGE": base, **stack.build_args, **host.build_arguments}
    fitted = {
        "image": _literal(stack.image(host.device)),
        # The host's network reaches mirrors and proxies on loopback or behind its own resolver.
        "build": _literal({"network": "host", "args": arguments}),
        "environment": _literal({"TRAINMARK_USER": host.user, "TRAINMARK_STACK": stack.name}),
        "volumes": _literal([{"type": "bind", "source": str(host.cache), "target": "/cache"}]),
    }
    # Only a GPU needs the higher limits, and a rootless engine may not grant them.
    if host.device == "cpu" or host.rootless:
        fitted["ulimits"] = "!reset {}"
    if host.device == "cpu":
        fitted |= {"deploy": "!reset {}", "command": json.dumps(_cpu_command(service["command"]))}
        if not stack.runs_on_cpu:
            fitted |= _refusal(f"The {stack.name} stack needs a GPU. Run it on a host that has one.", host)
    elif host.gpus_by_cdi:
        fitted["deploy"] = "!override " + _literal(
            {"resources": {"reservations": {"devices": [_CDI_REQUEST]}}}
        )
    return fitted


def _cpu_command(command: str) -> str:
    workload = find_workload(command.split()[2])
    ranks = f" --nproc {workload.declared.min_ranks}" * (workload.declared.min_ranks > 1)
    return command.replace(_BACKEND, f"{_BACKEND} --device cpu{ranks}")


def _refusal(message: str, host: ComposeHost) -> dict[str, str]:
    """Says so at once, and not after pulling tens of gigabytes."""
    return {
        "image": _literal(host.bases[host.pytorch.base(host.device)]),
        "build": "!reset {}",
        "pull_policy": "missing",
        "command": _literal(["sh", "-c", f"echo {shlex.quote(message)} >&2; exit 2"]),
    }


def _literal(value: object) -> str:
    """JSON is YAML too, and Compose reads `$$` as a dollar sign."""
    return json.dumps(value, ensure_ascii=False).replace("$", "$$")
