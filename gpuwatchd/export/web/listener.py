"""Opening the port, and taking connections from a listening socket a few at a time."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable

from gpuwatchd.config.address import parse_address
from gpuwatchd.model.errors import UsageError

# Per pass of the event loop. Few, so that a burst of new connections cannot evict a client before its request
# has been read.
_ACCEPTS_PER_PASS = 2
_SHORTAGE_SECONDS = 0.1


def listening_socket(address: str) -> socket.socket:
    host, port = parse_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"cannot listen on {address}: the port is already in use; stop what holds it or pass --listen"
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name is unknown"
        raise UsageError(
            f"cannot listen on {address}: {reason}; pass another address with --listen"
        ) from None
    except (UnicodeError, TypeError):
        raise UsageError(f"cannot listen on {address}: not a host name; pass another with --listen") from None


def bound_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Acceptor:
    """Accepts connections, and calls `on_accept` with each non-blocking socket and its peer's address."""

    def __init__(self, listener: socket.socket, on_accept: Callable[[socket.socket, str], None]) -> None:
        self.listener = listener
        self._on_accept = on_accept
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self.listener)
        self.listener.close()

    def _watch(self) -> None:
        self._loop.add_reader(self.listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_PASS):
            try:
                client, peer = self.listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # Out of descriptors or memory. The listener stays readable, and would make the loop spin.
                self._loop.remove_reader(self.listener)
                self._retry = self._loop.call_later(_SHORTAGE_SECONDS, self._watch)
                return
            client.setblocking(False)
            self._on_accept(client, peer[0] if isinstance(peer, tuple) else "")
