"""Builds real images behind a mirror of the test's own, which has a private CA and wants a password."""

import base64
import contextlib
import io
import os
import shutil
import socket
import ssl
import subprocess
import tarfile
import threading
import urllib.error
import urllib.request
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import ROOT, wait_until
from trainmark import paths
from trainmark.catalog.stacks import Stack
from trainmark.engines.images.build import read_stamp
from trainmark.engines.table import find_builder
from trainmark.host import mirrors

pytestmark = [pytest.mark.docker, pytest.mark.slow]

PASSWORD = "s3cret-of-the-mirror"
DOCKERFILE = """
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY docker/host /opt/build/host
RUN sh /opt/build/host/with-settings apt python3-pip-whl \\
 && PYTHONPATH=$(echo /usr/share/python-wheels/pip-*.whl) \\
    sh /opt/build/host/with-settings python3 -m pip install --target /opt/site mirrored
COPY . /opt/trainmark
"""


def wheel():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("mirrored.py", "")
        files.writestr("mirrored-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mirrored\nVersion: 1\n")
        files.writestr(
            "mirrored-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        files.writestr("mirrored-1.dist-info/RECORD", "")
    return archive.getvalue()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Yields the paths that it served to those who knew the password."""
    upstream, served = mirrors.of_packages().get("DEBIAN_MIRROR"), []
    if not upstream:
        pytest.skip("needs a Debian mirror to stand in front of: set TRAINMARK_DEBIAN_MIRROR")
    plain = urllib.request.build_opener(urllib.request.HTTPSHandler(context=ssl.create_default_context()))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 401, b""
            if (
                self.headers["Authorization"]
                == "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
            ):
                served.append(self.path)
                status, body = self.answer()
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def finish(self):
            """apt 3 takes a TLS connection that ends with no closing alert for a truncated download."""
            super().finish()
            with contextlib.suppress(OSError):
                self.connection.unwrap()

        def answer(self):
            if self.path.startswith("/simple/"):
                return 200, wheel() if self.path.endswith(
                    ".whl"
                ) else b'<a href="mirrored-1-py3-none-any.whl">1</a>'
            try:
                return 200, plain.open(upstream.rstrip("/") + self.path.removeprefix("/debian")).read()
            except urllib.error.HTTPError as error:
                return error.code, b""

    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    certificate.write_text(key.read_text() + certificate.read_text())  # as careless bundles are
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"https://me:{PASSWORD}@localhost:{server.server_port}"
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {address}/simple\ncert = {certificate}\n")
        for name in ("PIP_CERT", "PIP_INDEX_URL"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        monkeypatch.setenv("TRAINMARK_DEBIAN_MIRROR", f"{address}/debian")
        yield served
        server.shutdown()


@pytest.fixture(params=["classic", "buildx"])
def builder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_BUILDKIT", "1" if request.param == "buildx" else "0")
    if request.param == "buildx":
        if plugins := os.environ.get("TRAINMARK_TEST_PLUGINS"):
            (tmp_path / "config/cli-plugins").mkdir(parents=True)
            (tmp_path / "config/cli-plugins/docker-buildx").symlink_to(f"{plugins}/docker-buildx")
            monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
        if subprocess.run(["docker", "buildx", "version"], capture_output=True, check=False).returncode:
            pytest.skip("needs Docker's buildx plugin")


def files_of(image):
    """Every file of every layer, and the image's own descriptions."""
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["docker", "save", image]))) as saved:
        return [saved.extractfile(member).read() for member in saved if member.isfile()]


def test_a_build_uses_the_hosts_mirrors_and_keeps_no_credential(
    docker_api, small_image, mirror, builder, tmp_path, monkeypatch
):
    shutil.copytree(ROOT / "docker/host", tmp_path / "docker/host")
    (tmp_path / "docker/Dockerfile").write_text(DOCKERFILE)
    (tmp_path / "workloads").mkdir()
    monkeypatch.setattr(paths, "DOCKER", tmp_path / "docker")
    monkeypatch.setattr(paths, "BASELINES", tmp_path / "baselines")
    monkeypatch.setattr(paths, "WORKLOADS", tmp_path / "workloads")
    facts = {"description": "", "modules": (), "min_driver": 0, "compute_capability": (0, 0), "disk_gb": 1}
    stack = Stack(name=f"test-{os.getpid()}", dockerfile="Dockerfile", **facts)

    engine = find_builder("docker")
    first = engine.build(stack, "cpu", small_image)
    assert any(path.endswith(".deb") for path in mirror)
    assert any(path.endswith(".whl") for path in mirror)
    carrier = mirrors.build_arguments()["FTP_PROXY"]
    key = (tmp_path / "key.pem").read_text().splitlines()[1]
    contents = files_of(first)
    assert any(b"mirrored-1.dist-info" in content for content in contents)
    assert not any(secret.encode() in content for secret in (PASSWORD, carrier, key) for content in contents)

    mirror.clear()
    assert engine.build(stack, "cpu") == first
    (tmp_path / "workloads/train.py").write_text("changed")
    second = engine.build(stack, "cpu")
    assert second != first
    assert mirror == []  # only the last layer was built again
    assert read_stamp(engine.images, second)["base"] == small_image
    for image in (second, first):
        docker_api.remove_image(image, force=True)


def test_push_publishes_to_a_registry(trainmark, docker_api, small_image, tmp_path):
    if not shutil.which("docker-registry"):
        pytest.skip("needs Debian's docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    storage = f"storage: {{filesystem: {{rootdirectory: {tmp_path}/registry}}}}"
    (tmp_path / "registry.yaml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{address}'}}\n")
    # A copy of the project whose one stack is small: pushing PyTorch's 6 GB would show nothing more.
    for part in ("runner", "docker/host"):
        shutil.copytree(ROOT / part, tmp_path / part)
    (tmp_path / "docker/Dockerfile").write_text("ARG BASE_IMAGE\nFROM ${BASE_IMAGE}\nCOPY . /opt/trainmark\n")
    (tmp_path / "docker/stacks.toml").write_text(
        '[test-push]\ndescription = ""\ndockerfile = "Dockerfile"\nmodules = []\nmin_driver = 0\n'
        "compute_capability = [0, 0]\ndisk_gb = 1\n"
    )
    with subprocess.Popen(
        ["docker-registry", "serve", tmp_path / "registry.yaml"], stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0)
            push = (
                "build",
                "test-push",
                "--base-image",
                small_image,
                "--push",
                "--registry",
                f"{address}/lab",
            )
            done = trainmark(*push, env={"PYTHONPATH": str(tmp_path / "runner")})
            assert done.returncode == 0, done.stderr
            published = done.stdout.strip()
            assert published.startswith(f"{address}/lab/trainmark/test-push:")
            image = docker_api.inspect_image(published)["Id"]
            docker_api.remove_image(image, force=True)
            subprocess.run(["docker", "pull", published], check=True)
            assert docker_api.inspect_image(published)["Id"] == image
            docker_api.remove_image(image, force=True)
        finally:
            server.terminate()
