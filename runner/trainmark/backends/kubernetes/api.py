"""The API server, as plain JSON. The official client supplies the credentials and the connections."""

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import yaml

from trainmark.errors import InputError, TrainmarkError

Json = dict[str, Any]

# A stream that is silent for longer may have lost its connection unnoticed, and is opened again.
SILENCE_SECONDS = 90
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PASSING = (429, 500, 502, 503, 504)
_FIXES = {
    401: "Log in to the cluster again.",
    403: "Ask for the rights in k8s/rbac.yaml, or change --namespace.",
    404: "Check --namespace.",
}


class ApiError(TrainmarkError):
    """`status` is None where no answer came."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        self.status, self.may_pass = status, status is None or status in _PASSING
        fix = "Check the cluster with `kubectl get pods`." if self.may_pass else _FIXES.get(status or 0)
        code = "cluster-unreachable" if self.may_pass else "cluster-refused"
        super().__init__(cause.rstrip(".") + ".", code, fix=fix or "Correct that option, or --patch.")


class Api:
    def __init__(self, context: str | None) -> None:
        client, config = _official("client"), _official("config")
        settings = self._settings = client.Configuration()
        try:
            has_file = "KUBECONFIG" in os.environ or Path("~/.kube/config").expanduser().exists()
            if _OWN_NAMESPACE.exists() and not (has_file or context):
                config.load_incluster_config(settings)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(context=context, client_configuration=settings)
                contexts, current = config.list_kube_config_contexts()
                chosen = next((each for each in contexts if each["name"] == context), current)
                self.namespace = chosen["context"].get("namespace", "default")
        except (config.ConfigException, yaml.YAMLError) as error:
            raise InputError(
                f"The kubeconfig cannot be used ({' '.join(str(error).split())}).",
                fix="Check KUBECONFIG and --context with `kubectl config get-contexts`.",
            ) from None
        self._client = client.ApiClient(settings)
        self._connections = self._client.rest_client.pool_manager

    def call(self, method: str, path: str, body: Json | None = None, **query: object) -> Json:
        with self._request(method, path, body, query) as response:
            return dict(json.loads(response.read()))

    def lines(self, path: str, **query: object) -> Iterator[bytes]:
        """Whole lines as they come. What is left of a broken stream's last line is dropped."""
        with self._request("GET", path, None, query) as response:
            for line in response:
                if line.endswith(b"\n") or not query.get("follow"):
                    yield line.removesuffix(b"\n")

    def execute(self, namespace: str, pod: str, container: str, command: Sequence[str]) -> None:
        client, stream = _official("client"), _official("stream")
        # A client of its own, because `stream` swaps the transport of the one that it is given.
        pods = client.CoreV1Api(client.ApiClient(self._settings))
        call = functools.partial(stream.stream, pods.connect_get_namespaced_pod_exec, pod, namespace)
        try:
            call(container=container, command=list(command), stdout=True, stderr=True, _request_timeout=10)
        except (
            Exception
        ) as error:  # the client's own handler fails on a refusal, in ways that vary by version
            raise ApiError(f"No command could be run in {pod}", 403) from error

    @contextlib.contextmanager
    def _request(self, method: str, path: str, body: Json | None, query: Json) -> Iterator[Any]:
        import urllib3  # slow, and every command that runs something imports this module

        headers = {entry["key"]: entry["value"] for entry in self._settings.auth_settings().values()}
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        # Waits as long as a busy server's Retry-After asks. Each of our requests is safe to send twice.
        retries = urllib3.Retry(
            4, backoff_factor=0.5, allowed_methods=None, status_forcelist=_PASSING, raise_on_status=False
        )
        try:
            response = self._connections.request(
                method,
                f"{self._settings.host}{path}?{urlencode(query)}",
                body=body and json.dumps(body),
                headers=headers | {"User-Agent": "trainmark"},
                timeout=urllib3.Timeout(connect=5, read=SILENCE_SECONDS),
                retries=retries,
                preload_content=False,
            )
            with contextlib.closing(response):
                if response.status >= 300:
                    raise ApiError(f"The cluster answered: {_message(response.read())}", response.status)
                yield response
        except urllib3.exceptions.HTTPError as error:
            cause = str(getattr(error, "reason", error)).rpartition(": ")[2]
            raise ApiError(f"The cluster at {self._settings.host} does not answer ({cause})") from None


def _official(module: str) -> Any:
    """Imported late, because it is slow and `manifest` needs none of it. Its versions differ in what they annotate."""
    return importlib.import_module(f"kubernetes.{module}")


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body[:300].decode(errors="replace")


@functools.cache
def connect(context: str | None) -> Api:
    return Api(context)
