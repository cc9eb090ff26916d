"""`accept` on a test cluster's CPUs."""

import json

# What a sound node gets, since the smoke preset passes none.
ONLY_SMOKE = "inconclusive: smoke"


def accept_in_smoke(user, *options, **settings):
    return accept_on_cpus(user, "--preset=smoke", *options, **settings)


def accept_on_cpus(user, *options, spec="", expect=1):
    """Each node's verdict with its first reason, and the nodes that trained together."""
    (user.folder / "spec.toml").write_text(f'workloads = ["conv3d-upsample"]\n{spec}')
    done = user("accept", "--device=cpu", "--spec=spec.toml", "--out=out", *options)
    print(done.stdout, done.stderr)  # pytest shows it if the test fails
    assert done.returncode == expect
    outcome, verdicts = json.loads((user.folder / "out/verdicts.json").read_text()), {}
    for node in outcome["nodes"]:
        reasons = ["smoke" if each["value"] == "smoke" else each["rule"] for each in node["findings"]]
        verdicts[node["host"]] = ": ".join([node["verdict"], *sorted(reasons, key="smoke".__eq__)[:1]])
    return verdicts, [each["hosts"] for each in outcome["together"] if each["rate"]]
