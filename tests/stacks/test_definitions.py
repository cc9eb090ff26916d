"""What the stacks' files promise each other."""

import re

import pytest

from support import ROOT
from trainmark.catalog.stacks import all_stacks, find_stack
from trainmark.engines.preflight import require_support
from trainmark.errors import TrainmarkError
from trainmark.launch import Card

DOCKER = ROOT / "docker"
each_stack = pytest.mark.parametrize("stack", all_stacks().values(), ids=all_stacks())


def instructions(name):
    text = (DOCKER / find_stack(name).dockerfile).read_text().replace("\\\n", "")
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def pins(file):
    return set(re.findall(r"(?m)^([\w.-]+)==([^\s;]+)", file.read_text()))


def test_smdebug_shares_every_layer_of_pytorch_but_the_sources():
    shared = instructions("pytorch")[:-1]
    assert instructions("pytorch-smdebug")[: len(shared)] == shared


@each_stack
def test_dockerfile_starts_from_its_base_and_copies_the_sources_last(stack):
    steps = instructions(stack.name)
    assert steps[:2] == [f"ARG BASE_IMAGE={stack.base('cpu')}", "FROM ${BASE_IMAGE}"]
    assert [step for step in steps if step.startswith("COPY . ")] == steps[-1:] == ["COPY . /opt/trainmark"]
    needed = ["runner/install", "ibverbs-providers", "TRAINMARK_PYTHON="]
    if stack.dockerfile != "pytorch/Dockerfile":
        needed.append(f"TRAINMARK_STACK={stack.name}")
    assert [part for part in needed if part not in " ".join(steps)] == []


@pytest.mark.parametrize("name", ["pytorch-cuda12", "pytorch-latest"])
def test_a_variant_installs_the_same_lock_in_an_image_and_locally(name):
    stack = find_stack(name)
    assert stack.locks == (stack.build_args["LOCK"],)
    version = dict(pins(DOCKER / stack.locks[0]))["torch"]
    assert f"PyTorch {version.rpartition('.')[0]} " in stack.description


@pytest.mark.parametrize(
    "wanted", sorted(DOCKER.glob("*/*.in")), ids=lambda file: str(file.relative_to(DOCKER))
)
def test_lock_holds_what_was_asked_for_and_moves_nothing_below_it(wanted):
    locked = pins(wanted.with_suffix(".txt"))
    assert pins(wanted) <= locked
    for constraint in re.findall(r"(?m)^-c (\S+)", wanted.read_text()):
        below = pins(wanted.parent / constraint)
        assert {pin for pin in locked if pin[0] in dict(below)} <= below


def test_an_older_driver_is_told_of_a_variant_that_accepts_it():
    card = Card(0, "GPU-0", "NVIDIA H100", 9.0, "535.183.01")
    with pytest.raises(TrainmarkError, match="--stack pytorch-cuda12"):
        require_support(find_stack("pytorch"), [card])
    require_support(find_stack("pytorch-cuda12"), [card])
    assert "nvidia-cuda-runtime-cu12" in dict(pins(DOCKER / find_stack("pytorch-cuda12").locks[0]))


@each_stack
def test_the_docs_table_gives_the_limits_that_are_enforced(stack):
    rows = (ROOT / "docs/images.md").read_text().splitlines()
    row = next(row for row in rows if row.startswith(f"| `{stack.name}` |"))
    lowest, highest = stack.compute_capability
    assert f"| {stack.min_driver} | {lowest} to {highest} |" in row
