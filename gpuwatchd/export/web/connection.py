"""One client of the HTTP server. Tornado speaks TLS and HTTP with it."""

import asyncio
import contextlib
import logging
import socket
import ssl
import struct
from http import HTTPStatus
from typing import Any, Literal, Protocol

from tornado import httputil
from tornado.http1connection import HTTP1ConnectionParameters, HTTP1ServerConnection
from tornado.iostream import IOStream, SSLIOStream, StreamClosedError, UnsatisfiableReadError

from gpuwatchd.export.web.access import Access
from gpuwatchd.export.web.messages import Reply, Request

_MAX_REQUEST_BYTES = 16 << 10
_MAX_BUFFERED_BYTES = 4 * _MAX_REQUEST_BYTES
_EXCHANGE_SECONDS = 30
# Longer than any usual scrape interval, which saves Prometheus a handshake each time.
_IDLE_SECONDS = 330
_TLS_HANDSHAKE = b"\x16"
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n"
_TOO_LONG = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store", "Allow": "GET, HEAD"}

# Tornado logs a line for each bad client, so anyone who can connect could fill the log.
logging.getLogger("tornado.general").disabled = True

# How far a client has come: it has sent nothing, has yet to make an allowed request, or has made one.
Stage = Literal["silent", "talking", "admitted"]


class Server(Protocol):
    """What a connection needs of the server that accepted it."""

    access: Access

    def answer(self, request: Request, client: "Connection") -> Reply: ...
    def set_stage(self, client: "Connection", stage: Stage | None) -> None: ...
    def note_refusal(self, client: "Connection", reason: str) -> None: ...


class _Stream(IOStream):
    """Tornado's stream, changed in how it ends a connection."""

    def read_from_fd(self, buf: bytearray | memoryview) -> int | None:
        count = super().read_from_fd(buf)
        # A client that has closed only its sending side is still reading our reply.
        return None if count == 0 and self.writing() else count

    def close_fd(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(self.error, UnsatisfiableReadError):
                self.socket.send(_TOO_LONG)
            if isinstance(self.socket, ssl.SSLSocket) and not self.writing():
                # Sends TLS's close_notify without waiting for the client's.
                self.socket.unwrap()
        super().close_fd()


class _TlsStream(_Stream, SSLIOStream):
    """`_Stream` over TLS."""


class Connection(httputil.HTTPServerConnectionDelegate):
    """An accepted socket, with the stage and the deadline by which the server limits its clients."""

    def __init__(self, server: Server, client: socket.socket, peer: str) -> None:
        self.peer = peer
        self.stage: Stage | None = None
        self._server = server
        self._socket = client
        self._descriptor = client.fileno()
        self._loop = asyncio.get_running_loop()
        self.deadline = self._loop.time() + _EXCHANGE_SECONDS
        # None until the client has sent something.
        self._stream: IOStream | None = None
        self._is_sending = self._is_last_request = False
        self._loop.add_reader(client, self._hand_over)

    @property
    def uses_tls(self) -> bool:
        return isinstance(self._socket, ssl.SSLSocket)

    @property
    def certificate(self) -> dict[str, Any] | None:
        """The client's certificate, if TLS has verified one."""
        with contextlib.suppress(OSError):
            return self._socket.getpeercert() if isinstance(self._socket, ssl.SSLSocket) else None
        return None

    def retire(self) -> None:
        """Close the connection as soon as that interrupts no request or reply."""
        if self.stage == "admitted" and not self._is_sending:
            self.drop()
        elif self.stage != "silent":
            self._is_last_request = True

    def drop(self) -> None:
        if self._stream is None:
            self._loop.remove_reader(self._descriptor)
            self._socket.close()
        else:
            if self._is_sending:
                # Reset, or the kernel would keep the data that the client has not read.
                with contextlib.suppress(OSError):
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._stream.close()
        self._server.set_stage(self, None)

    def start_request(self, server_conn: object, request_conn: httputil.HTTPConnection) -> "_Exchange":
        return _Exchange(self, request_conn)

    def on_close(self, server_conn: object) -> None:
        error = self._stream.error if self._stream else None
        if self.stage == "talking" and type(error) in (ssl.SSLError, ssl.SSLCertVerificationError):
            reason = getattr(error, "verify_message", None) or getattr(error, "reason", None)
            self._server.note_refusal(
                self, f"the TLS handshake failed: {str(reason).lower().replace('_', ' ')}"
            )
        self.drop()

    async def respond(self, request: Request, http: httputil.HTTPConnection) -> None:
        if self.stage is None:
            return
        reply = self._server.answer(request, self)
        headers = httputil.HTTPHeaders(_HEADERS)
        headers.update({"Content-Type": reply.content_type, "Content-Length": str(len(reply.body))})
        for name, value in reply.headers:
            headers.add(name, value)
        # A body is never read, so a request with one is the last on its connection.
        has_body = request.headers.get("Content-Length", "0") != "0" or any(
            name in request.headers for name in ("Transfer-Encoding", "Expect")
        )
        if has_body or self._is_last_request or self.stage != "admitted":
            self._is_last_request, headers["Connection"] = True, "close"
        self._is_sending, self.deadline = True, self._loop.time() + _EXCHANGE_SECONDS
        status = httputil.ResponseStartLine("HTTP/1.1", reply.status, HTTPStatus(reply.status).phrase)
        with contextlib.suppress(StreamClosedError):
            await http.write_headers(status, headers)
            if request.method != "HEAD":
                # Tornado would copy a body written with the headers. This way slow readers share one.
                await http.write(reply.body)
        self._is_sending, self.deadline = False, self._loop.time() + _IDLE_SECONDS
        if self._is_last_request:
            self.drop()

    def _hand_over(self) -> None:
        """Start Tornado on the socket, with TLS if the client's first byte and the settings both say so."""
        self._loop.remove_reader(self._descriptor)
        tls = self._server.access.tls
        try:
            wants_tls = self._socket.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
            if wants_tls and tls is None:
                # Tornado would wait for the end of a line, and the client for an answer.
                self._socket.recv(_MAX_REQUEST_BYTES)
                self._socket.send(_BAD_REQUEST)
                self.drop()
                return
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if wants_tls and tls:
                self._socket = tls.wrap_socket(self._socket, server_side=True, do_handshake_on_connect=False)
            kind = _TlsStream if self.uses_tls else _Stream
            self._stream = kind(self._socket, max_buffer_size=_MAX_BUFFERED_BYTES)
        except OSError:
            self.drop()
            return
        self._server.set_stage(self, "talking")
        limits = HTTP1ConnectionParameters(max_header_size=_MAX_REQUEST_BYTES)
        HTTP1ServerConnection(self._stream, limits).start_serving(self)


class _Exchange(httputil.HTTPMessageDelegate):
    """One request on a connection. It is answered as soon as its headers have come."""

    def __init__(self, client: Connection, http: httputil.HTTPConnection) -> None:
        self._client, self._http = client, http

    async def headers_received(
        self,
        start_line: httputil.RequestStartLine | httputil.ResponseStartLine,
        headers: httputil.HTTPHeaders,
    ) -> None:
        assert isinstance(start_line, httputil.RequestStartLine)
        try:
            request = Request(start_line=start_line, headers=headers)
        except ValueError as error:
            # Tornado would log a traceback for each, and give no answer.
            raise httputil.HTTPInputError(str(error)) from None
        await self._client.respond(request, self._http)

    def finish(self) -> None:
        self._http.finish()
