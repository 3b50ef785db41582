"""Answering `gpuwatchd status` on the state folder's sockets."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from gpuwatchd.export.web.listener import Acceptor

_SEND_SECONDS = 10
_MAX_SLOW_CLIENTS = 16


class StatusSender:
    """Sends the status or its summary as JSON to each client of a socket, without blocking on a slow one."""

    def __init__(self, listener: socket.socket, status: Callable[[], bytes]) -> None:
        self._status = status
        # Oldest first.
        self._slow: dict[asyncio.Task[None], socket.socket] = {}
        self._acceptor = Acceptor(listener, self._on_accept)

    def close(self) -> None:
        self._acceptor.close()
        for task in self._slow:
            task.cancel()

    def _on_accept(self, client: socket.socket, _: str) -> None:
        unsent = memoryview(self._status())
        with contextlib.suppress(OSError):
            unsent = unsent[client.send(unsent) :]
        if not unsent:
            client.close()
            return
        for task in list(self._slow)[: 1 - _MAX_SLOW_CLIENTS]:
            task.cancel()
        task = asyncio.create_task(_send_rest(client, unsent))
        self._slow[task] = client
        task.add_done_callback(lambda done: self._slow.pop(done).close())


async def _send_rest(client: socket.socket, unsent: memoryview) -> None:
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.get_running_loop().sock_sendall(client, unsent), _SEND_SECONDS)
