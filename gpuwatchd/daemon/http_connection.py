"""One client of the HTTP server, driven by its socket's readiness.

asyncio's own transports would give each TLS client a buffer of 256 KiB before it has said a word, and hide it
from the server until its handshake is over.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import h11

from gpuwatchd.daemon.access import Access

# Elsewhere it is imported only for a TLS client: see without_openssl.py.
if TYPE_CHECKING:
    import ssl

# Also the most that a TLS record holds, so one read leaves nothing unseen inside OpenSSL.
_MAX_REQUEST_BYTES = 16 << 10
_EXCHANGE_SECONDS = 30
# Longer than any usual scrape interval, which saves Prometheus a handshake each time.
_IDLE_SECONDS = 330
_TLS_HANDSHAKE = b"\x16"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

# How far a client has come: it has sent nothing, has yet to make an allowed request, or has made one.
Stage = Literal["silent", "talking", "admitted"]


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()


class Server(Protocol):
    access: Access

    def answer(self, request: h11.Request, client: "Connection") -> Reply: ...
    def place(self, client: "Connection", stage: Stage | None) -> None: ...
    def note_refusal(self, client: "Connection", reason: str) -> None: ...


class Connection:
    def __init__(self, server: Server, client: socket.socket, peer: str) -> None:
        self.peer = peer
        self.stage: Stage | None = None
        # The client's, once TLS has verified it.
        self.certificate: dict[str, Any] | None = None
        self._server = server
        self._socket = client
        # The same socket, once it speaks TLS.
        self._tls: ssl.SSLSocket | None = None
        self._descriptor = client.fileno()
        self._loop = asyncio.get_running_loop()
        self.deadline = self._loop.time() + _EXCHANGE_SECONDS
        self._step: Callable[[], None] = self._greet
        self._awaits: Literal["read", "write"] | None = None
        self._parser = _new_parser()
        self._unsent: list[memoryview] = []
        self._is_last_request = False

    def advance(self) -> None:
        try:
            self._step()
        except OSError as error:
            if readiness := self._awaited_by(error):
                self._await(readiness)
            else:
                self.drop()
        except BaseException:
            self.drop()
            raise

    def retire(self) -> None:
        """Close as soon as that cuts no exchange short."""
        if self.stage == "admitted" and not self._unsent:
            self._finish()
        elif self.stage != "silent":
            self._is_last_request = True

    def drop(self) -> None:
        self._await(None)
        if self._unsent:
            # Or the kernel would keep what the client has not read.
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._socket.close()
        self._server.place(self, None)
        # The step refers back to us, which would leave the buffers to a garbage collection.
        self._step = lambda: None

    def _awaited_by(self, error: OSError) -> Literal["read", "write"] | None:
        """None if it is a real error."""
        must_wait = isinstance(error, BlockingIOError)
        if self._tls:
            import ssl

            if isinstance(error, ssl.SSLWantWriteError):
                return "write"
            must_wait |= isinstance(error, ssl.SSLWantReadError)
        if must_wait:
            return "write" if self._unsent else "read"
        return None

    def _await(self, readiness: Literal["read", "write"] | None) -> None:
        if readiness == self._awaits:
            return
        if self._awaits:
            (self._loop.remove_reader if self._awaits == "read" else self._loop.remove_writer)(
                self._descriptor
            )
        if readiness:
            watch = self._loop.add_reader if readiness == "read" else self._loop.add_writer
            watch(self._descriptor, self.advance)
        self._awaits = readiness

    def _go_on(self, step: Callable[[], None]) -> None:
        self._step = step
        step()

    def _greet(self) -> None:
        first = self._socket.recv(1, socket.MSG_PEEK)
        if not first:
            self.drop()
            return
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._server.place(self, "talking")
        tls = self._server.access.tls
        if tls is None:
            self._go_on(self._read)
        elif first == _TLS_HANDSHAKE:
            self._socket = self._tls = tls.wrap_socket(
                self._socket, server_side=True, do_handshake_on_connect=False
            )
            self._go_on(self._shake_hands)
        else:
            self._socket.recv(_MAX_REQUEST_BYTES)
            self._respond(Reply(400, b"this port speaks TLS; use https://\n"), is_last=True)

    def _shake_hands(self) -> None:
        import ssl

        assert self._tls
        try:
            self._tls.do_handshake()
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, ssl.SSLEOFError):
            raise
        except ssl.SSLError as error:
            reason = getattr(error, "verify_message", None) or str(error.reason).lower().replace("_", " ")
            self._server.note_refusal(self, f"the TLS handshake failed: {reason}")
            raise
        self.certificate = self._tls.getpeercert()
        self._go_on(self._read)

    def _read(self) -> None:
        if data := self._socket.recv(_MAX_REQUEST_BYTES):
            self._parser.receive_data(data)
            self._parse()
        else:
            self.drop()

    def _parse(self) -> None:
        try:
            request = self._parser.next_event()
            if not isinstance(request, h11.Request):
                self._step = self._read
                self._await("read")
                return
            # The end of the message. A body is never read, so a request with one closes its connection.
            self._parser.next_event()
        except h11.RemoteProtocolError as error:
            self._respond(Reply(error.error_status_hint, b"bad request\n"), is_last=True)
            return
        reply = self._server.answer(request, self)
        is_last = self._parser.their_state is not h11.DONE or self.stage != "admitted"
        self._respond(reply, is_last=is_last, with_body=request.method != b"HEAD")

    def _respond(self, reply: Reply, *, is_last: bool, with_body: bool = True) -> None:
        self._is_last_request |= is_last
        body = memoryview(reply.body if with_body else b"")
        # Only the start is copied, so that any number of slow readers share one rendering.
        start = _head(reply, self._is_last_request) + body[:_MAX_REQUEST_BYTES]
        self._unsent = [part for part in (memoryview(start), body[_MAX_REQUEST_BYTES:]) if part]
        self.deadline = self._loop.time() + _EXCHANGE_SECONDS
        self._go_on(self._write)

    def _write(self) -> None:
        self._server.place(self, self.stage)
        while self._unsent:
            self._unsent[0] = self._unsent[0][self._socket.send(self._unsent[0]) :]
            if not self._unsent[0]:
                del self._unsent[0]
        if self._is_last_request:
            self._finish()
            return
        self.deadline = self._loop.time() + _IDLE_SECONDS
        pipelined, self._parser = self._parser.trailing_data[0], _new_parser()
        if pipelined:
            self._parser.receive_data(pipelined)
        # A pipelined request waits for the loop's next turn, and so for everyone else.
        self._step = self._parse if pipelined else self._read
        self._await("write" if pipelined else "read")

    def _finish(self) -> None:
        if self._tls:
            # Sends TLS's goodbye without waiting for the client's.
            with contextlib.suppress(OSError):
                self._tls.unwrap()
        self.drop()


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_REQUEST_BYTES)


def _head(reply: Reply, is_last: bool) -> bytes:
    """Nothing in it comes from the client."""
    headers = (*reply.headers, ("Connection", "close")) if is_last else reply.headers
    return (
        f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\n"
        f"Content-Type: {reply.content_type}\r\nContent-Length: {len(reply.body)}\r\n"
        "X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nAllow: GET, HEAD\r\n"
        + "".join(f"{name}: {value}\r\n" for name, value in headers)
        + "\r\n"
    ).encode()
