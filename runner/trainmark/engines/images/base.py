"""Finds a base image: here already, in a registry, or made from a Debian mirror."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from trainmark import paths
from trainmark.catalog.stacks import DEBIAN_IMAGES
from trainmark.engines.base import NoImageError
from trainmark.engines.images.store import ImageStore
from trainmark.engines.images.tools import run_tool
from trainmark.errors import TrainmarkError
from trainmark.host import mirrors
from trainmark.notices import say

HOMEMADE = "trainmark/debian-base"
_RELEASES = {image: release for release, image in DEBIAN_IMAGES.items()}
REGISTRY_SECONDS = 15
_BRING_ONE = "Bring it with `docker load`, or name a copy with --base-image."
_MAKE_ONE = (
    "For a container, install mmdebstrap (apt install mmdebstrap), or name a Debian image with --base-image."
)


def _homemade(debian: str) -> str:
    return f"{HOMEMADE}:{_RELEASES[debian]}"


def base_at_hand(images: ImageStore, wanted: str) -> str | None:
    names = [wanted, _homemade(wanted)] if wanted in _RELEASES else [wanted]
    return next(filter(images.id_of, names), None)


def obtain_base(images: ImageStore, wanted: str) -> str:
    if images.id_of(wanted):
        return wanted
    if wanted not in _RELEASES:
        images.pull(_in_full(images, wanted), _BRING_ONE)
        return wanted
    homemade = _homemade(wanted)
    with paths.exclusively("debian-base"):
        if not images.id_of(homemade):
            with contextlib.suppress(TrainmarkError):
                images.pull(_in_full(images, wanted), "")
                return wanted
            _require_mmdebstrap()
            _bootstrap(images, _RELEASES[wanted], homemade)
    say(f"{wanted} cannot be pulled, so the base is {homemade}, made from a Debian mirror.")
    return homemade


def foresee_base(images: ImageStore, wanted: str) -> str:
    """Say where `obtain_base` would get it, and fetch nothing."""
    if image := base_at_hand(images, wanted):
        return f"{image} is on this host."
    if _is_in_registry(images, _in_full(images, wanted)):
        return f"{wanted} can be pulled."
    if wanted not in _RELEASES:
        raise NoImageError(
            f"{wanted} is not on this host, and no registry offers it.", "image-unavailable", fix=_BRING_ONE
        )
    _require_mmdebstrap()
    return "No registry is in reach, so mmdebstrap will make one from a Debian mirror."


def _in_full(images: ImageStore, image: str) -> str:
    """Podman guesses no registry."""
    return f"docker.io/library/{image}" if images.program != "docker" and "/" not in image else image


def _is_in_registry(images: ImageStore, image: str) -> bool:
    try:
        asked = images.machine.ask(
            images.program, "manifest", "inspect", "--", image, timeout=REGISTRY_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return asked.returncode == 0


def _require_mmdebstrap() -> None:
    if not shutil.which("mmdebstrap"):
        words = "No registry is in reach, and making a base image needs mmdebstrap."
        raise NoImageError(words, "image-unavailable", fix=_MAKE_ONE)


def _bootstrap(images: ImageStore, release: str, tag: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        archive, sources = Path(scratch, "base.tar"), Path(scratch, "sources.list")
        command = ["mmdebstrap", "--variant=apt", release, str(archive)]
        if mirror := mirrors.of_packages().get("DEBIAN_MIRROR"):
            sources.write_text(f"deb {mirror} {release} main\n")
            # The address may hold a credential, so the image keeps no sources; each build brings its own.
            command += [
                str(sources),
                '--customize-hook=rm -f "$1"/etc/apt/sources.list "$1"/etc/apt/sources.list.d/*',
            ]
        path = "--change=ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        shell = '--change=CMD ["bash"]'  # enroot cannot import an image that has no command
        fix = "For a container, set TRAINMARK_DEBIAN_MIRROR, or name a Debian image with --base-image."
        try:
            for words in (command, [images.program, "import", path, shell, str(archive), tag]):
                run_tool(
                    words,
                    "Making a base image",
                    "No registry is in reach, and no base image could be made",
                    fix,
                )
        except TrainmarkError as error:
            raise NoImageError(error.message, error.code, fix=error.fix) from None
