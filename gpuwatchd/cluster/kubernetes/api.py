"""The few requests that gpuwatchd makes of Kubernetes' API server."""

import contextlib
import http.client
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Struct, field

from gpuwatchd.config.kubernetes import KubernetesSettings
from gpuwatchd.model.text import printable

_TIMEOUT_SECONDS = 10
_NODES_A_PAGE = 100
_MAX_ANSWER_BYTES = 32 << 20

T = TypeVar("T")


class ApiError(Exception):
    """The API server could not be reached, or refused a request."""


class Conflict(ApiError):
    """Someone else changed the node after it was read."""


class NodeCondition(Struct, rename="camel"):
    """One entry of a node's `status.conditions`."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None
    last_heartbeat_time: str | None = None


class _Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    annotations: dict[str, str] = {}
    next_page: str = field(default="", name="continue")


class _Spec(Struct):
    # Whole, since other people's taints are written back.
    taints: list[dict[str, Any]] = []


class _Status(Struct):
    conditions: list[NodeCondition] = []


class Node(Struct):
    """The parts of a Node that gpuwatchd reads."""

    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


class _NodeList(Struct):
    metadata: _Metadata
    items: list[Node]


class _Refusal(Struct):
    message: str


class NodeApi:
    """A client that reads all nodes and patches one."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self.name = settings.node or os.environ.get("NODE_NAME", "")
        self._settings = settings

    def get(self) -> Node:
        # Through the subresource, so that the condition alone needs no right to the nodes themselves.
        return self._ask("GET", f"{self._path}/status", Node)

    def list(self) -> Iterator[Node]:
        query = {"limit": str(_NODES_A_PAGE)}
        while True:
            page = self._ask("GET", f"/api/v1/nodes?{urlencode(query)}", _NodeList)
            yield from page.items
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    def set_condition(self, condition: NodeCondition) -> Node:
        return self._ask("PATCH", f"{self._path}/status", Node, {"status": {"conditions": [condition]}})

    def set_taints(self, read: Node, taints: object, annotations: dict[str, str | None]) -> Node:
        """A patch replaces the whole list, so it is refused if the node has changed since it was `read`."""
        metadata = {"resourceVersion": read.metadata.resource_version, "annotations": annotations}
        return self._ask("PATCH", self._path, Node, {"metadata": metadata, "spec": {"taints": taints}})

    @property
    def _path(self) -> str:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", self.name):
            raise ApiError(f"{self.name!r:.60} is no node's name; set kubernetes.node or NODE_NAME")
        return f"/api/v1/nodes/{self.name}"

    def _ask(self, method: str, path: str, kind: type[T], patch: object = None) -> T:
        try:
            # Read for each request, because the kubelet replaces it within the hour.
            token = Path(self._settings.token_file).read_text("utf-8-sig").strip()
            if not re.fullmatch(r"[!-~]+", token):
                raise ApiError(f"{self._settings.token_file} holds no token")
            headers = {
                "Authorization": f"Bearer {token}",
                "Content-Type": "application/strategic-merge-patch+json",
            }
            with contextlib.closing(self._connection()) as connection:
                connection.request(method, path, msgspec.json.encode(patch) if patch else None, headers)
                response = connection.getresponse()
                body = response.read(_MAX_ANSWER_BYTES)
            if response.status == http.client.OK:
                return msgspec.json.decode(body, type=kind)
        except (OSError, ValueError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise ApiError(printable(str(error), 300)) from None
        words = response.reason
        with contextlib.suppress(msgspec.DecodeError):
            words = msgspec.json.decode(body, type=_Refusal).message
        failure = Conflict if response.status == http.client.CONFLICT else ApiError
        raise failure(f"the API server answered {response.status}: {printable(words, 300)}")

    def _connection(self) -> http.client.HTTPSConnection:
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
        if self._settings.api_server:
            address = urlsplit(self._settings.api_server)
            host, port = address.hostname, str(address.port or "")
        if not host:
            raise ApiError("this is not a pod; set kubernetes.api_server")
        context = ssl.create_default_context(cadata=Path(self._settings.ca_file).read_text("utf-8-sig"))
        return http.client.HTTPSConnection(host, int(port or 443), timeout=_TIMEOUT_SECONDS, context=context)
