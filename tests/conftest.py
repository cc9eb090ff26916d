import functools
import gc
import os
import shutil
import subprocess
import sys

import docker
import pytest

from support import ROOT, Trainmark
from trainmark.catalog.stacks import DEBIAN_BASE, find_stack
from trainmark.engines.images.base import obtain_base
from trainmark.engines.table import find_builder
from trainmark.errors import TrainmarkError
from trainmark.host import mirrors
from trainmark.host.gpus import gpu_is_present

# `make test ARGS=...` exports these, and the tests start make and Compose, which read them.
for name in ("ARGS", "GPUS", "BATCH_SIZE", "MAKEFLAGS", "MAKELEVEL"):
    os.environ.pop(name, None)
# The tests start hundreds of interpreters, and uv installs no bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The settings of whoever runs the tests must not send them to a real cluster.
os.environ["TRAINMARK_SITE"] = ""
# Triton's interpreter must be chosen before any test imports Triton, as PyTorch's compiler does.
if not gpu_is_present():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--show", action="store_true", help="also run the tests that take minutes each")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--show"):
        long = [item for item in items if item.get_closest_marker("show")]
        config.hook.pytest_deselected(items=long)
        items[:] = [item for item in items if item not in long]


def pytest_collection_finish():
    """Each full collection would otherwise search all of PyTorch, which the test files have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_is_present():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("docker"):
        _engine_or_skip()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has everything but a GPU, so any other skip there is a test that silently did not run."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@functools.cache
def _why_no_docker():
    try:
        obtain_base(find_builder("docker").images, DEBIAN_BASE)
    except TrainmarkError as error:
        return str(error)
    return None


def _engine_or_skip():
    if reason := _why_no_docker():
        pytest.skip(f"needs Docker and a base image: {reason}")


@pytest.fixture
def trainmark(tmp_path):
    return Trainmark(tmp_path)


@pytest.fixture(scope="session")
def docker_api():
    """The SDK sees the engine apart from the runner, which uses the command line."""
    _engine_or_skip()
    return docker.APIClient(**docker.utils.kwargs_from_env(), timeout=300)


@pytest.fixture(scope="session")
def pytorch_image(docker_api):
    find_builder("docker").build(find_stack("pytorch"), "cpu")
    return find_stack("pytorch").image("cpu")


@pytest.fixture(scope="session")
def small_image(docker_api, tmp_path_factory):
    context = tmp_path_factory.mktemp("small-image")
    shutil.copytree(ROOT / "docker/host", context / "host")
    shutil.copy(ROOT / "tests/fixtures/Dockerfile", context)
    (context / "host/authorities.crt").write_text(mirrors.authorities())
    arguments = {
        "BASE_IMAGE": obtain_base(find_builder("docker").images, DEBIAN_BASE),
        **mirrors.build_arguments(),
    }
    command = ["docker", "build", "-q", "--network=host", "-t", "trainmark/test-small", context]
    subprocess.run(
        [*command, *(f"--build-arg={name}" for name in arguments)], env=os.environ | arguments, check=True
    )
    return "trainmark/test-small"
