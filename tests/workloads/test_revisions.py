"""`accept` passes over a shipped baseline of another revision, and so loses that limit."""

import json
from types import SimpleNamespace

import pytest

from llama.train import LlamaTraining
from moe.training import MoeTraining
from support import ROOT


@pytest.mark.parametrize(("workload", "kind"), [("llama", LlamaTraining), ("moe", MoeTraining)])
def test_the_shipped_baselines_have_todays_revision(workload, kind):
    files = ROOT.glob(f"baselines/*/{workload}-*tuned.json")
    shipped = {json.loads(file.read_text())["config"].get("kernels_revision") for file in files}
    assert shipped == {kind.revision(SimpleNamespace(sharded=False), micro_steps=1)}
