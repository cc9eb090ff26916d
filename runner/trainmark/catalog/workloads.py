"""Workloads: ours by name, and the user's by folder. Each is a workload.toml beside a script."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from trainmark import paths
from trainmark.catalog.stacks import Stack, all_stacks, find_stack
from trainmark.catalog.toml_files import did_you_mean, read_toml
from trainmark.errors import InputError
from trainmark.model.events import RatePattern
from trainmark.options import Count

Mode = Literal["reference", "tuned"]
Modes = Annotated[tuple[Mode, ...], Meta(min_length=1)]

PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
PLACEHOLDERS = ("batch_size", "global_batch_size", "world_size", "device", "mode", "preset", "data", "out")
_CODE = (".py", ".sh", ".c", ".cc", ".cpp", ".cu", ".h", ".yaml", ".yml")


class Dataset(Struct, frozen=True, forbid_unknown_fields=True):
    url: str
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", description="64 hex digits, in lower case")]


class StackVariant(Struct, frozen=True, forbid_unknown_fields=True):
    """What differs when the workload runs in another stack."""

    args: tuple[str, ...] = ()
    modes: Modes | None = None


class Declaration(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of workload.toml. docs/adding-a-workload.md explains them."""

    description: str = ""
    script: str = "train.py"
    stack: str = "pytorch"
    image: str | None = None
    python: str | None = None
    launcher: Literal["torchrun", "horovodrun", "python"] = "torchrun"
    # One process on each node is given all its GPUs, in place of a rank for each.
    one_process: bool = False
    modes: Modes = ("reference",)
    min_ranks: Count = 1
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    flags: tuple[str, ...] | None = None
    data: Dataset | None = None
    stacks: dict[str, StackVariant] = {}
    # The script leaves the GPU alone until it makes its `Run`, so its repeats may start ahead of their turn.
    starts_early: bool = False
    # For readings that are judged one by one, and gain nothing from repeats.
    runs_once: bool = False
    # Only on the host's network does the kernel show an RDMA port's counters.
    host_network: bool = False
    # These two are for a script that does not use the harness.
    figure: RatePattern | None = None
    batch_size: Count | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    folder: Path
    declared: Declaration

    @property
    def is_ours(self) -> bool:
        return self.folder.parent == paths.WORKLOADS

    @property
    def uses_harness(self) -> bool:
        return self.declared.figure is None

    @property
    def key(self) -> str:
        """A name that two workloads never share."""
        return self.name if self.is_ours else hashlib.sha256(bytes(self.folder)).hexdigest()[:12]

    def stack(self, named: str | None) -> Stack:
        """Its own, or the one that the user named in its place."""
        stack, needed = find_stack(named or self.declared.stack), find_stack(self.declared.stack).modules
        if not (set(needed) <= set(stack.modules) or stack.name in self.declared.stacks):
            message = f"{self.name} needs {' and '.join(needed)}, which {stack.name} lacks."
            raise InputError(message, fix=f"Use --stack {self.declared.stack}.")
        return stack

    def digest(self, skipping: Path) -> str:
        """Of its code and settings. Data and outputs may lie among them, and `skipping` is where ours go."""
        shared = [paths.WORKLOADS / "harness", paths.WORKLOADS / "kernels"] if self.is_ours else []
        files = {self.folder / "workload.toml", self.folder / self.declared.script}
        for root in (self.folder, *shared):
            for folder, inner, names in os.walk(root):
                inner[:] = [
                    name for name in inner if name[0] != "." and Path(folder, name) != skipping.resolve()
                ]
                files |= {Path(folder, name) for name in names if name.endswith(_CODE)}
        contents = (hashlib.sha256(file.read_bytes()).digest() for file in sorted(files) if file.is_file())
        return hashlib.sha256(b"".join(contents)).hexdigest()


def our_workloads() -> list[Workload]:
    return [_load(file.parent) for file in sorted(paths.WORKLOADS.glob("*/workload.toml"))]


def find_workload(reference: str) -> Workload:
    ours = {file.parent.name: file.parent for file in paths.WORKLOADS.glob("*/workload.toml")}
    if reference in ours:
        return _load(ours[reference])
    folder = Path(reference.removesuffix("workload.toml")).expanduser()
    if (folder / "workload.toml").is_file():
        return _load(folder.resolve())
    if "/" in reference or folder.is_dir():
        raise InputError(
            f"{reference} holds no workload.toml.", fix="`trainmark new NAME` writes an example."
        )
    raise InputError(f"There is no workload called {reference}.", fix=did_you_mean(reference, ours))


def _load(folder: Path) -> Workload:
    file = folder / "workload.toml"
    declared = read_toml(file, Declaration)
    if mistake := _mistake(folder, declared):
        raise InputError(f"{file}: {mistake}")
    return Workload(folder.name, folder, declared)


def _mistake(folder: Path, declared: Declaration) -> str | None:
    for stack in (declared.stack, *declared.stacks):
        if stack not in all_stacks():
            return f"`stack` names {stack}, which is not one of ours. {did_you_mean(stack, all_stacks())}"
    script = folder / declared.script
    # An absolute path is a script inside the user's image.
    if not Path(declared.script).is_absolute() and not (
        script.is_file() and script.resolve().is_relative_to(folder)
    ):
        return f"`script` names {declared.script}, which is not in this folder. Put it there, or correct the name."
    arguments = [*declared.args, *(arg for variant in declared.stacks.values() for arg in variant.args)]
    for name in PLACEHOLDER.findall(" ".join(arguments)):
        if name not in PLACEHOLDERS:
            return f"`args` holds {{{name}}}, which is no placeholder. {did_you_mean(name, PLACEHOLDERS)}"
        if name.endswith("batch_size") and not declared.batch_size:
            return f"`args` holds {{{name}}}, so give `batch_size` a default."
    values = "".join([*arguments, *declared.env.values()])
    if "\0" in values or any(not name or "=" in name for name in declared.env):
        return (
            "`env` or `args` holds a name or value that no process can be given. Remove the `=` or the NUL."
        )
    if declared.figure:
        try:
            if re.compile(declared.figure.pattern).groups != 1:
                return r"`figure.pattern` needs exactly one group, around the rate: 'Speed=([\d.]+)'."
        except re.error as error:
            return f"`figure.pattern` is no regular expression ({error}). Write it between single quotes."
    return None
