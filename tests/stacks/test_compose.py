"""compose.yaml and `trainmark setup`, in a copy of the checkout, through the real Compose."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support import ROOT, Trainmark
from trainmark.catalog.stacks import DEBIAN_BASE, find_stack
from trainmark.catalog.workloads import our_workloads
from trainmark.engines import compose

SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
SMOKE = "--preset smoke"


class Checkout:
    """As fresh from a clone. When root runs the tests it belongs to someone else, or ownership would prove nothing."""

    def __init__(self, scratch):
        self.folder = scratch / "checkout"
        for name in ("docker", "runner", "workloads"):
            shutil.copytree(
                ROOT / name, self.folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.crt")
            )
        shutil.copy(ROOT / "compose.yaml", self.folder)
        self.owner = os.getuid() or 4321
        os.chown(self.folder / "runner", self.owner, -1)
        self.environment = {
            "COMPOSE_PROJECT_NAME": f"trainmark-test-{secrets.token_hex(4)}",
            "TRAINMARK_CACHE": str(scratch / "cache"),
        }
        if plugins := os.environ.get("TRAINMARK_TEST_PLUGINS"):
            (scratch / "config").mkdir()
            (scratch / "config/cli-plugins").symlink_to(Path(plugins).absolute())
            self.environment["DOCKER_CONFIG"] = str(scratch / "config")

    def setup(self, *arguments, **environment):
        return Trainmark(self.folder)("setup", *arguments, env=self.environment | environment)

    def compose(self, *arguments, **environment):
        return subprocess.run(
            ["docker", "compose", *arguments],
            cwd=self.folder,
            env=os.environ | self.environment | environment,
            capture_output=True,
            text=True,
            timeout=1800,
        )

    def services(self, **environment):
        done = self.compose("--profile", "*", "config", "--format", "json", **environment)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["services"]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def project(checkout):
    if checkout.compose("version").returncode:
        pytest.skip("needs `docker compose`, or a folder that holds the plugin in TRAINMARK_TEST_PLUGINS")
    yield checkout
    checkout.compose("--profile", "*", "down", "--volumes")


def test_the_services_are_the_workloads_in_their_stacks():
    wanted = {"mxnet-horovod": ("alexnet-mxnet", "mxnet-horovod")}
    for workload in our_workloads():
        wanted[workload.name] = (workload.name, workload.declared.stack)
        for stack in workload.declared.stacks:
            wanted[f"{workload.name}-{stack.removeprefix('pytorch-')}"] = (workload.name, stack)
    found = {
        name: (service["command"].split()[2], service["environment"]["TRAINMARK_STACK"])
        for name, service in SERVICES.items()
    }
    assert found == wanted


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_builds_the_image_that_the_runner_would(name):
    service = SERVICES[name]
    stack = find_stack(service["environment"]["TRAINMARK_STACK"])
    assert service["image"] == stack.image("cuda")
    assert service["build"]["dockerfile"] == f"docker/{stack.dockerfile}"
    assert service["build"].get("args", {}).get("BASE_IMAGE", stack.base("cpu")) == stack.base("cuda")


def test_setup_needs_no_docker_and_keeps_a_mirror_login_private(checkout):
    absent = {"DOCKER_HOST": f"unix://{checkout.folder}/no.sock"}
    done = checkout.setup(**absent, PIP_INDEX_URL="https://me:secret@mirror.invalid/simple")
    assert done.returncode == 0, done.stderr
    assert "No Docker engine answers" in done.stderr
    assert (checkout.folder / "compose.override.yaml").stat().st_mode & 0o777 == 0o600
    assert (checkout.folder / "docker/host/authorities.crt").exists()
    assert checkout.setup(**absent).returncode == 0


def test_setup_leaves_the_users_own_override_alone(checkout):
    own = checkout.folder / "compose.override.yaml"
    own.write_text("services: {}\n")
    done = checkout.setup()
    assert (done.returncode, own.read_text()) == (2, "services: {}\n")
    assert "Move it away" in done.stderr


def test_setup_refuses_another_folder_and_a_stack_that_is_no_variant(checkout, trainmark):
    assert "no checkout of Trainmark" in trainmark("setup").stderr
    assert "pytorch-cuda12" in checkout.setup("--stack", "mxnet-horovod").stderr


@pytest.mark.docker
def test_gpus_are_the_default_and_a_bare_up_starts_one_service(project):
    assert project.compose("config", "--services").stdout.split() == ["vgg16"]
    for service in project.services().values():
        (request,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert (request["driver"], request["count"]) == ("nvidia", -1)


@pytest.mark.docker
def test_on_a_cpu_no_service_asks_for_a_gpu(project):
    project.setup("--device", "cpu", "--base-image", "local/base", "--stack", "pytorch-cuda12")
    services = project.services(TRAINMARK_DATA=str(project.folder))
    assert not any(service.get("deploy") or service.get("ulimits") for service in services.values())
    assert services["mxnet-horovod"]["build"]["args"]["BASE_IMAGE"] == "local/base"
    assert services["gpt2"]["build"]["args"]["LOCK"] == "pytorch/cuda12.txt"
    assert "--device cpu --nproc 2" in shlex.join(services["allreduce"]["command"])
    assert services["resnext101-cifar10"]["command"][-2:] == ["--data", "/data"]


@pytest.mark.docker
def test_a_host_with_only_cdi_gets_that_request_in_place_of_the_other(project):
    host = compose.ComposeHost(
        "cuda", "1:1", Path("/a$b"), {DEBIAN_BASE: DEBIAN_BASE}, find_stack("pytorch"), {}, gpus_by_cdi=True
    )
    (project.folder / "compose.override.yaml").write_text(compose.override(SERVICES, host))
    service = project.services()["mxnet-horovod"]
    (request,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert (request["driver"], request["device_ids"]) == ("cdi", ["nvidia.com/gpu=all"])
    assert service["build"]["args"]["BASE_IMAGE"] == find_stack("mxnet-horovod").gpu_base
    assert [mount["source"] for mount in service["volumes"] if mount["target"] == "/cache"] == ["/a$$b"]


@pytest.mark.docker
@pytest.mark.slow
@pytest.mark.usefixtures("mxnet_image")
def test_up_trains_and_leaves_a_summary_that_is_the_users(project):
    project.setup("--device", "cpu")
    override = project.folder / "compose.override.yaml"
    # With no id from setup, as on a GPU host that never ran it, the user is whoever owns the checkout.
    text, mine = override.read_text(), f'"TRAINMARK_USER": "{os.getuid()}:{os.getgid()}", '
    assert mine in text
    override.write_text(text.replace(mine, ""))

    done = project.compose("up", "mxnet-horovod", ARGS=SMOKE)
    assert "exited with code 0" in done.stdout + done.stderr, done.stdout + done.stderr
    (summary,) = Trainmark(project.folder).saved()
    assert (summary["workload"], summary["status"]) == ("alexnet-mxnet", "ok")
    assert (summary["environment"]["stack"], summary["environment"]["host"]) == (
        "mxnet-horovod",
        os.uname()[1],
    )
    results = project.folder / "results"
    assert {path.stat().st_uid for path in (results, *results.rglob("*"))} == {project.owner}
    (parsed,) = json.loads(Trainmark(project.folder)("parse", "--json", "-", input=done.stdout).stdout)
    assert parsed["throughput"] == summary["throughput"]


@pytest.mark.docker
@pytest.mark.slow
@pytest.mark.usefixtures("mxnet_image")
def test_the_runs_status_is_the_exit_code(project):
    project.setup("--device", "cpu")
    blows_up = f"{SMOKE} -- --lr 1e12"
    assert (
        project.compose("up", "--exit-code-from", "alexnet-mxnet", "alexnet-mxnet", ARGS=blows_up).returncode
        == 1
    )
    assert [summary["status"] for summary in Trainmark(project.folder).saved()] == ["invalid"]
    refused = project.compose("up", "--exit-code-from", "vgg16-apex", "vgg16-apex")
    assert (refused.returncode, "needs a GPU" in refused.stdout + refused.stderr) == (2, True)
