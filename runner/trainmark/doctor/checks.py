"""Says whether this host can run each stack. It builds, pulls and writes nothing."""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from trainmark import paths
from trainmark.catalog.stacks import DEBIAN_BASE, Stack, all_stacks
from trainmark.catalog.workloads import our_workloads
from trainmark.doctor import health
from trainmark.engines import preflight
from trainmark.engines.base import NoEngineError, Runtime
from trainmark.engines.docker import Docker
from trainmark.engines.images.base import HOMEMADE, foresee_base
from trainmark.engines.images.environment import LACKING_MODULES, existing_python
from trainmark.engines.table import find_builder
from trainmark.errors import TrainmarkError
from trainmark.host import cuda, gpus
from trainmark.host.machine import Shell
from trainmark.launch import Card
from trainmark.logs.diagnosis import diagnose
from trainmark.model.spec import Spec
from trainmark.run.site import site_spec

# Images sure to have a shell, and the C library that nvidia-smi needs.
TRIAL_IMAGES = (HOMEMADE, "trainmark/", "debian:", "ubuntu:", "nvidia/cuda:", "nvcr.io/nvidia/")

Status = Literal["ok", "warning", "failed", "unavailable"]


class HostCheck(Struct):
    """`failed` is a fault of the host. `unavailable` is a stack that this host cannot run."""

    name: str
    status: Status
    message: str
    fix: str | None = None
    code: str | None = None


def examine() -> list[HostCheck]:
    engine, engine_check = _engine()
    cards, gpu_check = _gpus()
    checks = [engine_check]
    has_base = False
    if engine:
        checks += [
            _compose(engine),
            _attempt("base image", "warning", lambda: _find_base(engine, DEBIAN_BASE)),
        ]
        has_base = checks[-1].status == "ok"
    checks.append(gpu_check)
    gpu_usable = False
    if cards:
        checks += [_other_processes(cards), *_hardware(), _attempt("cuda", "failed", _start_cuda)]
        gpu_usable = checks[-1].status == "ok"
    if cards and engine:
        checks.append(_passthrough(engine, cards))
        gpu_usable &= checks[-1].status != "failed"
    folder = engine.storage if engine else _nearest_folder(paths.cache())
    stacks = [_stack(stack, engine, has_base, cards, gpu_usable) for stack in all_stacks().values()]
    return [*checks, _disk(folder), *stacks]


def is_healthy(checks: Sequence[HostCheck]) -> bool:
    stacks = [check for check in checks if check.name.startswith("stack ")]
    failed = any(check.status == "failed" for check in checks)
    return not failed and any(stack.status != "unavailable" for stack in stacks)


def _from_error(name: str, status: Status, error: TrainmarkError) -> HostCheck:
    return HostCheck(name, status, error.message, error.fix, error.code)


def _attempt(name: str, status: Status, attempt: Callable[[], str]) -> HostCheck:
    """`attempt` says what it found, or raises. `status` is that of its failure."""
    try:
        return HostCheck(name, "ok", attempt())
    except TrainmarkError as error:
        return _from_error(name, status, error)


def _engine() -> tuple[Docker | None, HostCheck]:
    try:
        engine = find_builder()
    except TrainmarkError as error:
        return None, _from_error("engine", "warning" if isinstance(error, NoEngineError) else "failed", error)
    return engine, HostCheck(
        "engine", "ok", f"{engine.name.capitalize()} {engine.version()} answers, and this user may use it."
    )


def _compose(engine: Docker) -> HostCheck:
    shown = engine.machine.ask("docker", "compose", "version", "--short")
    if shown.returncode:
        fix = "Install the docker-compose-plugin package; the old docker-compose will not do."
        return HostCheck(
            "compose", "warning", "There is no `docker compose`. Only compose.yaml needs it.", fix
        )
    return HostCheck("compose", "ok", f"Compose {shown.stdout.strip()}.")


def _find_base(engine: Docker, default: str) -> str:
    return foresee_base(engine.images, os.environ.get("TRAINMARK_BASE_IMAGE") or default)


def _gpus() -> tuple[list[Card], HostCheck]:
    try:
        cards = gpus.select_cards(gpus.find_cards(), None)
    except TrainmarkError as error:
        has_card = gpus.gpu_is_present() or error.code == "driver-mismatch"
        return [], _from_error("gpu", "failed" if has_card else "warning", error)
    models = [f"{card.name} (compute capability {card.compute_capability})" for card in cards]
    listing = ", ".join(f"{models.count(model)} x {model}" for model in dict.fromkeys(models))
    return cards, HostCheck("gpu", "ok", f"{listing}, driver {cards[0].driver}.")


def _start_cuda() -> str:
    return f"CUDA starts. The driver runs versions up to {cuda.start_cuda()}."


def _other_processes(cards: Sequence[Card]) -> HostCheck:
    import pynvml

    try:
        busy = [
            f"process {process.pid} on GPU {card.index}"
            for card in cards
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(
                pynvml.nvmlDeviceGetHandleByIndex(card.index)
            )
        ]
    except pynvml.NVMLError as error:
        return HostCheck(
            "processes", "warning", f"The driver does not list them ({error}).", "See nvidia-smi."
        )
    if busy:
        fix = "Stop them, or pick free GPUs with --gpus. A shared GPU gives a low result."
        return HostCheck("processes", "warning", f"In use by {', '.join(busy)}.", fix)
    return HostCheck("processes", "ok", "No other process is on a GPU.")


def _hardware() -> list[HostCheck]:
    """A row for each finding, with its rule as the code, and one for what was checked."""
    (node,) = health.examine([health.read_this_host()], site_spec() or Spec()).nodes
    findings, unread = node.findings, node.not_checked
    checks = [
        HostCheck("health", "failed" if each.verdict == "fail" else "warning", str(each), each.fix, each.rule)
        for each in findings
    ]
    if any(finding.verdict == "inconclusive" for finding in findings):
        return checks
    left_out = f" Not checked: {', '.join(dict.fromkeys(note.rule for note in unread))}." if unread else ""
    other = "other " if findings else ""
    return [*checks, HostCheck("health", "ok", f"No {other}fault shows without a load.{left_out}")]


def _passthrough(engine: Docker, cards: Sequence[Card]) -> HostCheck:
    """Starts a container as a run would, and has it list its GPUs. The container removes itself."""
    tags = engine.images.tags()
    if not (image := next((tag for part in TRIAL_IMAGES for tag in tags if f"/{part}" in f"/{tag}"), None)):
        fix = f"Run `{engine.name} pull {DEBIAN_BASE}`, then `trainmark doctor` again."
        return HostCheck("passthrough", "warning", "Not tried: this host has no image to try it with.", fix)
    try:
        engine.find_passthrough(image, cards)
    except TrainmarkError as error:
        return _from_error("passthrough", "failed", error)
    code, output = engine.try_cards(image, cards, ["nvidia-smi", "-L"])
    if code == 0 and all(card.uuid in output for card in cards):
        return HostCheck("passthrough", "ok", f"A container of {image} saw every GPU.")
    failure = diagnose(output, code)
    if failure and failure.code != "crashed":
        return HostCheck("passthrough", "failed", failure.message, failure.fix, failure.code)
    message = f"A container did not see the GPUs. {failure.message if failure else ''}".strip()
    fix = "Reinstall the NVIDIA Container Toolkit, or generate its CDI spec again. Or use --backend local."
    return HostCheck("passthrough", "failed", message, fix, "no-gpu-runtime")


def _require_start(stack: Stack, engine: Docker | None, place: str, cards: Sequence[Card]) -> None:
    """Only a stack's own CUDA can tell that the driver is too old for it, or that a container lacks nvidia-uvm."""
    program = (
        f"from importlib.util import find_spec; [find_spec(m) or __import__(m) for m in {stack.modules}]"
    )
    program += "; import torch; torch.cuda.init()" * ("torch" in stack.modules)
    code, output = _try_program(engine, place, program, tuple(cards))
    if failure := code and diagnose(output, code):
        message = f"{place} cannot start it on a GPU. {failure.message}"
        if failure.code != "crashed":
            raise TrainmarkError(message, failure.code, fix=failure.fix)
        other = "Generate the CDI spec again" if engine else "Point TRAINMARK_PYTHON at a Python that can"
        raise TrainmarkError(message, "gpu-unreachable", fix=f"{other}, or pass --device cpu.")


@functools.cache
def _try_program(engine: Docker | None, place: str, program: str, cards: tuple[Card, ...]) -> tuple[int, str]:
    """`place` is an image or, with no engine, a Python, which several stacks may share."""
    if engine:
        return engine.try_cards(place, cards, (Runtime().python, "-c", program))
    try:
        done = Shell().ask(place, "-c", program, timeout=cuda.START_SECONDS)
    except subprocess.TimeoutExpired:
        return 1, f"TimeoutError: no answer in {cuda.START_SECONDS:g} s."
    return done.returncode, done.stderr


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _disk(folder: Path) -> HostCheck:
    try:
        return HostCheck("disk", "ok", f"{shutil.disk_usage(folder).free / 1e9:.0f} GB free in {folder}.")
    except OSError:
        return HostCheck("disk", "warning", f"{folder} cannot be seen from here.", "See `docker system df`.")


def _stack(
    stack: Stack, engine: Docker | None, has_base: bool, cards: Sequence[Card], gpu_usable: bool
) -> HostCheck:
    name, device = f"stack {stack.name}", "cuda" if gpu_usable else "cpu"
    if not (gpu_usable or stack.runs_on_cpu):
        return HostCheck(name, "unavailable", "It needs a GPU, and none is in reach.")
    is_built = bool(engine and engine.images.id_of(stack.image(device)))
    if not (is_built or has_base or stack.base(device) != DEBIAN_BASE):
        engine = None  # as a run would do
    # Only --stack reaches a stack that no workload declares, and a run then installs that stack's own versions.
    is_named = all(workload.declared.stack != stack.name for workload in our_workloads())
    try:
        ready = is_built if engine else existing_python(stack, locked=is_named and bool(stack.locks))
        if engine or not ready:  # a Python that is here already has needs of its own
            preflight.require_support(stack, cards)
        elif lacking := Shell().ask(str(ready), "-c", LACKING_MODULES, *stack.modules).stdout:
            fix = "Unset TRAINMARK_PYTHON, or point it at a Python that has this stack."
            raise TrainmarkError(f"{ready} lacks {' and '.join(lacking.split())}.", "broken-stack", fix=fix)
        if ready and gpu_usable:
            _require_start(stack, engine, stack.image(device) if engine else str(ready), cards)
        if not (ready or engine or stack.locks):
            fix = "See the engine and the base image above."
            return HostCheck(name, "unavailable", "It cannot be set up without a container.", fix)
        if not ready:
            preflight.require_disk_space(engine.storage if engine else _nearest_folder(paths.cache()), stack)
        if engine and not ready and stack.base(device) != DEBIAN_BASE:
            _find_base(engine, stack.base(device))
    except TrainmarkError as error:
        return _from_error(name, "unavailable", error)
    how = f"in {engine.name.capitalize()}" if engine else "without Docker"
    first_run = "" if ready else f" The first run sets it up, in about {stack.disk_gb} GB."
    return HostCheck(
        name, "ok", f"Runs {'on the GPU' if gpu_usable else 'on the CPU only'}, {how}.{first_run}"
    )
