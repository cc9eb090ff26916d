"""A Plan: what becomes one summary."""

import os
import shlex
from dataclasses import dataclass, replace
from typing import Any

from trainmark.backends.base import Backend
from trainmark.catalog.stacks import Stack
from trainmark.catalog.workloads import Mode, StackVariant, Workload
from trainmark.engines.base import Software
from trainmark.host.machine import host_name
from trainmark.host_lists import fold_hosts, name_of
from trainmark.launch import Card
from trainmark.masking import masked_words
from trainmark.options import parse_duration
from trainmark.run.options import RunOptions
from trainmark.stats.repeats import MIN_REPEATS


@dataclass(frozen=True)
class Plan:
    """One workload in one configuration, on one set of devices."""

    workload: Workload
    stack: Stack
    options: RunOptions
    backend: Backend[Any]
    mode: Mode
    device: str
    nproc: int
    # This host's cards. Elsewhere the backend picks them.
    cards: tuple[Card, ...] = ()
    # The hosts to run on, one for each node. If empty, the backend picks them.
    hosts: tuple[str, ...] = ()
    # For --each-gpu on another host: which card, and of how many.
    gpu_of: tuple[int, int] | None = None
    # Overrides the options' batch size, once `max` has been searched for.
    found_batch_size: int | None = None

    def on(self, *hosts: str) -> "Plan":
        """The same work as one training over these hosts."""
        return replace(self, hosts=hosts)

    @property
    def nodes(self) -> int:
        return len(self.hosts) or self.options.nodes

    @property
    def ranks_per_node(self) -> int:
        return 1 if self.workload.declared.one_process else self.nproc

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def host(self) -> str | None:
        """Of node 0, where it is known before the run."""
        return host_name() if self.backend.is_this_host else name_of(self.hosts[0]) if self.hosts else None

    @property
    def place(self) -> str:
        """For messages."""
        hosts = fold_hosts(map(name_of, self.hosts))
        if self.gpu_of or (self.options.each_gpu and self.cards):
            return f"{hosts} GPU {self.gpu_of[0] if self.gpu_of else self.cards[0].index}".lstrip()
        return hosts or self.device

    @property
    def batch_size(self) -> int | None:
        """None leaves it to the script."""
        asked = self.options.batch_size
        return self.found_batch_size or (
            asked if isinstance(asked, int) else self.workload.declared.batch_size
        )

    @property
    def own_image(self) -> str | None:
        return self.options.image or (None if self.options.stack else self.workload.declared.image)

    @property
    def software(self) -> Software:
        options = self.options
        return Software(
            stack=self.stack,
            device=self.device,
            image=self.own_image,
            base_image=options.base_image or os.environ.get("TRAINMARK_BASE_IMAGE"),
            registry=options.registry,
            python=self.workload.declared.python,
            is_stack_named=bool(options.stack),
            needs_container=bool(options.memory or options.cpus or self.nodes > 1),
            cards=self.cards,
        )

    @property
    def variant(self) -> StackVariant:
        return self.workload.declared.stacks.get(self.stack.name, StackVariant())

    @property
    def repeats(self) -> int | None:
        """None repeats until the interval is narrow."""
        options = self.options
        once = self.device == "cpu" or options.preset == "smoke" or options.duration or self.is_profiled
        if options.repeats or once or self.workload.declared.runs_once:
            return options.repeats or 1
        # Each node's runner would decide by itself when the interval is narrow enough.
        return MIN_REPEATS if self.nodes > 1 and self.backend.node_rank is not None else None

    @property
    def is_profiled(self) -> bool:
        return self.options.profile or bool(self.options.wrap)

    def config(self) -> dict[str, Any]:
        """What is known before the script speaks."""
        known = {"mode": self.mode, "device": self.device, "batch_size": self.batch_size}
        known |= {"world_size": self.world_size, "nodes": self.nodes}
        extra: dict[str, Any] = {"preset": self.options.preset, "profile": self.is_profiled}
        if self.options.duration:
            extra["duration_s"] = parse_duration(self.options.duration)
        if not self.workload.uses_harness:
            extra["arguments"] = shlex.join(
                masked_words([*self.workload.declared.args, *self.options.script_args])
            )
        return known | extra
