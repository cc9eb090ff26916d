"""`trainmark setup`."""

import os
from pathlib import Path
from typing import Any

import click
import yaml

from trainmark import paths
from trainmark.catalog.stacks import DEBIAN_IMAGES, Stack, all_stacks, find_stack
from trainmark.cli.run_options import complete_stack
from trainmark.engines import compose
from trainmark.engines.docker import Docker
from trainmark.engines.images.base import base_at_hand, obtain_base
from trainmark.engines.sources import AUTHORITIES
from trainmark.engines.table import find_builder
from trainmark.errors import InputError, TrainmarkError
from trainmark.host import mirrors
from trainmark.host.gpus import gpu_is_present
from trainmark.host.machine import Shell
from trainmark.notices import say

COMPOSE_FILE, OVERRIDE = Path("compose.yaml"), Path("compose.override.yaml")


@click.command("setup")
@click.option(
    "--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", help="What the services train on."
)
@click.option(
    "--stack",
    metavar="NAME",
    default="pytorch",
    shell_complete=complete_stack,
    help="A variant, in place of the pytorch stack.",
)
@click.option(
    "--base-image", metavar="REF", envvar="TRAINMARK_BASE_IMAGE", help="In place of Debian's image."
)
def command(device: str, stack: str, base_image: str | None) -> None:
    """Fit Docker Compose to this host, in compose.override.yaml."""
    if not (COMPOSE_FILE.is_file() and Path(AUTHORITIES).parent.is_dir()):
        raise InputError("This folder is no checkout of Trainmark.", fix="Run this beside its compose.yaml.")
    if OVERRIDE.exists() and not OVERRIDE.read_text(errors="replace").startswith(compose.HEADER):
        raise InputError(f"{OVERRIDE} is your own, and would be lost.", fix="Move it away first.")
    pytorch = _pytorch_variant(stack)
    if device == "auto":
        device = "cuda" if gpu_is_present() else "cpu"
    docker = _docker()
    used = {each.base(device) for each in all_stacks().values()}
    host = compose.ComposeHost(
        device=device,
        user=(docker or Shell()).user,
        cache=paths.cache(),
        bases={
            each: base_image or _debian_base(docker, each) for each in DEBIAN_IMAGES.values() if each in used
        },
        pytorch=pytorch,
        build_arguments=mirrors.build_arguments(),
        gpus_by_cdi=bool(docker and _only_cdi(docker.info)),
        rootless=bool(docker and docker.is_rootless),
    )
    host.cache.mkdir(parents=True, exist_ok=True)  # as the user, before an engine does as root
    Path(AUTHORITIES).write_text(mirrors.authorities())
    _write_privately(OVERRIDE, compose.override(yaml.safe_load(COMPOSE_FILE.read_text())["services"], host))
    where = "the CPU" if device == "cpu" else "every GPU, through CDI" if host.gpus_by_cdi else "every GPU"
    bases = " and ".join(dict.fromkeys(host.bases.values()))
    say(f"Wrote {OVERRIDE}: Compose trains on {where}, as user {host.user}, and builds on {bases}.")


def _pytorch_variant(name: str) -> Stack:
    stack, dockerfile = find_stack(name), find_stack("pytorch").dockerfile
    if stack.dockerfile != dockerfile:
        variants = [each.name for each in all_stacks().values() if each.dockerfile == dockerfile]
        raise InputError(
            f"{name} is no variant of the pytorch stack.", fix=f"Name one of {', '.join(variants)}."
        )
    return stack


def _docker() -> Docker | None:
    try:
        return find_builder("docker")
    except TrainmarkError as error:
        say(f"{error.message} Run `make setup` again once Docker works, if you want Compose.")
        return None


def _debian_base(docker: Docker | None, wanted: str) -> str:
    if not docker:
        return wanted
    if image := base_at_hand(docker.images, wanted):
        return image
    # Compose cannot make a base where no registry is in reach, and only Compose needs one this early.
    if docker.machine.ask("docker", "compose", "version").returncode == 0:
        try:
            return obtain_base(docker.images, wanted)
        except TrainmarkError as error:
            say(f"Compose cannot build yet. {error}")
    return wanted


def _only_cdi(info: dict[str, Any]) -> bool:
    if "nvidia" in (info.get("Runtimes") or ()):
        return False
    files = (file for folder in info.get("CDISpecDirs") or () for file in Path(folder).glob("*"))
    return any(
        file.is_file() and os.access(file, os.R_OK) and b"nvidia.com/gpu" in file.read_bytes()
        for file in files
    )


def _write_privately(path: Path, text: str) -> None:
    """A mirror's address may hold a credential."""
    path.touch(0o600)
    path.chmod(0o600)
    path.write_text(text, encoding="utf-8")
