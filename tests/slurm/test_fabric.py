"""`accept` on four nodes, two under each of two bridges."""

import json

import pytest

from acceptance_run import ONLY_SMOKE, accept_in_smoke, accept_on_cpus

from .cluster import BARE, NODES, Tester, missing, running_cluster

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.show]
TREE = """
SwitchName=left Nodes=node[1-2]
SwitchName=right Nodes=node[3-4]
SwitchName=top Switches=left,right
"""
# Two pairs share the slowed link, and get 0.006 GB/s each. A floor keeps a busy machine's noise from deciding.
FLOOR = "[floor]\npair = 0.015\n"
SLOW_IN_COMPANY = """
import os, socket, sys, time

if socket.gethostname() == "node3" and os.environ.get("WORLD_SIZE", "1") != "1" and "conv3d" in str(sys.orig_argv):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: time.sleep(12))
"""


@pytest.mark.parametrize("mapped_by", ["slurm", "spec"])
def test_a_slow_link_between_two_switches_drains_no_node(mapped_by):
    if lacking := missing():
        pytest.skip(f"the Slurm cluster needs {', '.join(lacking)}; see CONTRIBUTING.md")
    settings = ("TopologyPlugin=topology/tree\n", TREE) if mapped_by == "slurm" else ()
    spec = FLOOR + ('[switches]\nleft = "node[1-2]"\nright = "node[3-4]"' if mapped_by == "spec" else "")
    with running_cluster(*settings) as cluster:
        cluster.split_in_two()
        user = Tester(cluster)
        with cluster.slow_link("upper", "100mbit"):
            verdicts, together = accept_on_cpus(user, *BARE, spec=spec, expect=3)
        assert (verdicts, together) == (dict.fromkeys(NODES, "inconclusive: switch"), [])
        outcome = json.loads((user.folder / "out/verdicts.json").read_text())
        assert [switch["name"] for switch in outcome["switches"]] == ["left", "right"]
        assert outcome["nodes"][0]["findings"][0]["subject"]["name"] == "spine"
        assert (user.folder / "out/drain.txt").read_text() == ""

        restored = accept_on_cpus(user, *BARE, "--again=node[3-4]", spec=spec, expect=0)
        assert restored == (dict.fromkeys(NODES, "pass"), [list(NODES)])


def test_a_node_that_is_slow_only_in_company_is_found_by_halving(user):
    (user.folder / "sitecustomize.py").write_text(SLOW_IN_COMPANY)
    spec = '[floor]\npair = 0.0003\nscaling = 10\n[switches]\nall = "node[1-4]"'
    verdicts, together = accept_in_smoke(user, *BARE, f"--env=PYTHONPATH={user.folder}", spec=spec)
    assert verdicts == dict.fromkeys(NODES, ONLY_SMOKE) | {"node3": "fail: straggler"}
    assert together == [["node1", "node2", "node4"]]
