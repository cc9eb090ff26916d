"""The software stacks, as docker/stacks.toml declares them."""

import functools
from typing import Literal

from msgspec import Struct, structs

from trainmark import __version__, paths
from trainmark.catalog.toml_files import did_you_mean, read_toml
from trainmark.errors import InputError

# Each release's image. One that cannot be pulled is made from a mirror.
DEBIAN_IMAGES = {"trixie": "debian:trixie-20250908-slim", "bookworm": "debian:bookworm-20250520-slim"}
# The first whose libmlx5 has what NCCL needs for Data Direct.
DEBIAN_BASE = DEBIAN_IMAGES["trixie"]


class Stack(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    description: str
    dockerfile: str
    build_args: dict[str, str] = {}
    debian: Literal["trixie", "bookworm"] = "trixie"
    # The image for a GPU, where Debian with wheels will not do.
    gpu_base: str | None = None
    runs_on_cpu: bool = True
    # What the local backend installs, in order. None of them: it cannot set this stack up.
    locks: tuple[str, ...] = ()
    modules: tuple[str, ...]
    min_driver: int
    older_driver_stack: str | None = None
    compute_capability: tuple[float, float]
    # Free space that a first build needs, with room for the downloads.
    disk_gb: int = 15

    def base(self, device: str) -> str:
        needs_gpu = device == "cuda" or not self.runs_on_cpu
        return self.gpu_base if self.gpu_base and needs_gpu else DEBIAN_IMAGES[self.debian]

    def image(self, device: str, registry: str | None = None) -> str:
        variant = "-cpu" if self.gpu_base and self.base(device) != self.gpu_base else ""
        prefix = f"{registry.rstrip('/')}/" if registry else ""
        return f"{prefix}trainmark/{self.name}:{__version__}{variant}"


@functools.cache
def all_stacks() -> dict[str, Stack]:
    declared = read_toml(paths.DOCKER / "stacks.toml", dict[str, Stack])
    return {name: structs.replace(stack, name=name) for name, stack in declared.items()}


def find_stack(name: str) -> Stack:
    if name not in all_stacks():
        raise InputError(f"There is no stack called {name}.", fix=did_you_mean(name, all_stacks()))
    return all_stacks()[name]
