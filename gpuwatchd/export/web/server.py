"""The read-only HTTP server: routes, access, and the limits that keep one client from delaying another.

Tornado has no limit on connections, and they share the descriptors that the database and the workers need.
Each `Stage` has a connection limit of its own. So clients that have sent nothing evict only each other, and
those stuck in a handshake or a request never cost a scrape its connection.
"""

import asyncio
import logging
import resource
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from typing import get_args

from gpuwatchd.export.web.access import Access
from gpuwatchd.export.web.connection import Connection, Stage
from gpuwatchd.export.web.listener import Acceptor, bound_address, listening_socket
from gpuwatchd.export.web.messages import Reply, Request
from gpuwatchd.model.errors import UsageError

logger = logging.getLogger(__name__)

# Needs no credentials: a kubelet's probe has none, and the answer says nothing of the GPUs.
HEALTH_PATH = "/healthz"
_MAX_CLIENTS_PER_STAGE = 100
_MIN_CLIENTS_PER_STAGE = 4
# The rest are for the database, the sampler and the workers.
_SHARE_OF_DESCRIPTORS = 0.3
_SWEEP_SECONDS = 5
_REFUSAL_LOG_SECONDS = 60
_CHALLENGES = tuple(("WWW-Authenticate", f'{scheme} realm="gpuwatchd"') for scheme in ("Bearer", "Basic"))


class HttpServer:
    """Serves the routes on one address, which may change in a reload, as may the access rules."""

    def __init__(self, routes: Mapping[str, Callable[[Request], Reply]]) -> None:
        self.access = Access()
        self._routes = routes
        self._loop = asyncio.get_running_loop()
        self._acceptor: Acceptor | None = None
        # As configured. None while no port is open.
        self._address: str | None = None
        # Within a stage, the client that has gone longest without progress comes first.
        self._clients: dict[Stage, dict[Connection, None]] = {stage: {} for stage in get_args(Stage)}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_DESCRIPTORS
        limit = int(descriptors / len(self._clients))
        self._limit = max(_MIN_CLIENTS_PER_STAGE, min(limit, _MAX_CLIENTS_PER_STAGE))
        self._sweep: asyncio.TimerHandle | None = None
        self._next_refusal_log = 0.0

    @property
    def url(self) -> str | None:
        if self._acceptor is None:
            return None
        return f"{'https' if self.access.tls else 'http'}://{bound_address(self._acceptor.listener)}"

    def serve(self, address: str | None, access: Access, listener: socket.socket | None = None) -> None:
        """Start serving, or change the address or the access rules. If binding fails, nothing changes."""
        has_moved = address != self._address
        if has_moved:
            self._move(address, listener)
        # A client that an old certificate let in must not stay.
        if has_moved or access.tls or self.access.tls:
            for client in self._every_client():
                client.retire()
        self.access = access

    def close(self) -> None:
        self._stop_listening()
        for client in self._every_client():
            client.drop()

    def answer(self, request: Request, client: Connection) -> Reply:
        if self.access.tls and not client.uses_tls:
            return Reply(400, b"this port speaks TLS; use https://\n")
        path = request.path
        refusal = self._refusal(request, client)
        if refusal is None:
            self.set_stage(client, "admitted")
        elif path != HEALTH_PATH:
            self.note_refusal(client, refusal.body.decode().strip())
            return refusal
        route = self._routes.get(path)
        if route is None:
            return Reply(404, f"not found; try {', '.join(self._routes)}\n".encode())
        if request.method not in ("GET", "HEAD"):
            return Reply(405, b"this server is read-only\n")
        try:
            return route(request)
        except Exception:
            logger.exception("cannot answer %s", path)
            return Reply(500, b"gpuwatchd failed; see its log\n")

    def set_stage(self, client: Connection, stage: Stage | None) -> None:
        """Move a client to the end of `stage`, or forget it if that is None."""
        if client.stage:
            del self._clients[client.stage][client]
        client.stage = stage
        if stage is None:
            return
        others = self._clients[stage]
        if len(others) >= self._limit:
            # At the limit, the address with the most connections loses the one that has gone longest without
            # progress. So one host's flood costs no other host a connection.
            crowds = Counter(other.peer for other in others)
            max(others, key=lambda other: crowds[other.peer]).drop()
        others[client] = None

    def note_refusal(self, client: Connection, reason: str) -> None:
        if self._loop.time() >= self._next_refusal_log:
            self._next_refusal_log = self._loop.time() + _REFUSAL_LOG_SECONDS
            logger.info("turned away %s: %s (logged at most once a minute)", client.peer, reason)

    def _refusal(self, request: Request, client: Connection) -> Reply | None:
        if not self.access.accepts_certificate(client.certificate):
            if client.certificate:
                return Reply(403, b"the client certificate has none of the allowed names\n")
            return Reply(403, b"a client certificate is required\n")
        header = request.headers.get("Authorization", "").encode("latin-1")
        if not self.access.accepts_authorization(header):
            return Reply(401, b"the token is missing or wrong\n", headers=_CHALLENGES)
        return None

    def _move(self, address: str | None, listener: socket.socket | None) -> None:
        old, bound = self._address, self._acceptor and bound_address(self._acceptor.listener)
        # Closed first, because the new address may overlap the old one.
        self._stop_listening()
        try:
            if address:
                self._listen(address, listener or listening_socket(address))
        except UsageError:
            if old and bound:
                self._listen(old, listening_socket(bound))
            raise

    def _listen(self, address: str, listener: socket.socket) -> None:
        self._acceptor, self._address = Acceptor(listener, self._on_accept), address

    def _stop_listening(self) -> None:
        if self._acceptor:
            self._acceptor.close()
        self._acceptor = self._address = None

    def _on_accept(self, accepted: socket.socket, peer: str) -> None:
        client = Connection(self, accepted, peer)
        self.set_stage(client, "silent")
        self._sweep = self._sweep or self._loop.call_later(_SWEEP_SECONDS, self._drop_overdue)

    def _drop_overdue(self) -> None:
        for client in self._every_client():
            if client.deadline < self._loop.time():
                client.drop()
        remain = any(self._clients.values())
        self._sweep = self._loop.call_later(_SWEEP_SECONDS, self._drop_overdue) if remain else None

    def _every_client(self) -> list[Connection]:
        return [client for clients in self._clients.values() for client in clients]
