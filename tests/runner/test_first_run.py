"""A new machine: an engine with no image, no registry in reach, and perhaps nothing to make a base with."""

import json
import os
import shutil
import sys

import pytest

from support import ROOT, SLEEPER

pytestmark = pytest.mark.docker

STACKS = """
[pytorch]
description = ""
dockerfile = "Dockerfile"
locks = ["unused.txt"]
modules = ["json"]
min_driver = 0
compute_capability = [0, 0]
disk_gb = 1
"""


@pytest.fixture
def project(tmp_path):
    """A copy of the runner whose stack is small, with image names that no engine or registry has."""
    root, unique = tmp_path / "project", f"127.0.0.1:1/absent-{os.getpid()}"
    for part in ("runner", "docker/host", "workloads/harness", "workloads/gpt2"):
        shutil.copytree(ROOT / part, root / part)
    (root / "docker/stacks.toml").write_text(STACKS)
    for file, old, new in (
        ("catalog/stacks.py", "debian:trixie", f"{unique}/debian:trixie"),
        ("engines/images/base.py", "trainmark/debian-base", f"{unique}/base"),
        ("__init__.py", '__version__ = "', f'__version__ = "test{os.getpid()}-'),
    ):
        source = root / "runner/trainmark" / file
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new))
    # No mmdebstrap.
    (tmp_path / "bin").mkdir()
    for name, program in (("docker", shutil.which("docker")), ("python3", sys.executable)):
        (tmp_path / "bin" / name).symlink_to(program)
    return {
        "PYTHONPATH": str(root / "runner"),
        "PATH": str(tmp_path / "bin"),
        "TRAINMARK_CACHE": str(tmp_path / "cache"),
    }


def test_auto_trains_without_a_container_and_says_why_and_how(trainmark, project):
    done = trainmark("run", SLEEPER, "--device=cpu", "--json", env=project)
    (summary,) = json.loads(done.stdout)
    assert (done.returncode, summary["environment"]["backend"], summary["environment"]["engine"]) == (
        0,
        "local",
        "none",
    )
    assert "No registry is in reach" in done.stderr and "apt install mmdebstrap" in done.stderr

    checks = {check["name"]: check for check in json.loads(trainmark("doctor", "--json", env=project).stdout)}
    assert checks["base image"]["status"] == "warning"
    assert checks["stack pytorch"]["message"].endswith("without Docker.")


@pytest.mark.parametrize("option", ["--backend=docker", "--engine=docker", "--memory=1g"])
def test_whoever_asks_for_a_container_gets_one_or_an_error(trainmark, project, option):
    (summary,) = trainmark.run(SLEEPER, option, env=project, expect=1)
    assert (summary["failure"]["code"], "mmdebstrap" in summary["failure"]["fix"]) == (
        "image-unavailable",
        True,
    )


@pytest.mark.slow
def test_a_build_is_quiet_keeps_its_log_and_quotes_its_cause(trainmark, project, tmp_path, small_image):
    steps = "RUN seq 500 && echo 'E: Unable to locate package planted' && seq 3 && exit 100"
    (tmp_path / "project/docker/Dockerfile").write_text(f"ARG BASE_IMAGE\nFROM ${{BASE_IMAGE}}\n{steps}\n")
    done = trainmark(
        "run", SLEEPER, "--device=cpu", "--json", env=project | {"TRAINMARK_BASE_IMAGE": small_image}
    )

    failure = json.loads(done.stdout)[0]["failure"]
    assert failure["message"].endswith("could not be built: E: Unable to locate package planted.")
    assert done.stderr.count("\n") < 10
    (log,) = (tmp_path / "cache/logs").glob("building-*")
    assert str(log) in failure["fix"] and "\n499\n500\n" in log.read_text()
