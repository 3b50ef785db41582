"""Reporting the daemon's state to systemd, as sd_notify(3) describes."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, MutableMapping

from gpuwatchd.model.text import printable

logger = logging.getLogger(__name__)

_FEEDS_PER_TIMEOUT = 4
# How long a message that is sent only once may wait for room in a busy systemd's queue.
_TIMEOUT_SECONDS = 1.0
_MAX_STATUS_CHARACTERS = 300


class Notifier:
    """Sends readiness, status and watchdog messages to systemd. Outside systemd it does nothing.

    It takes systemd's variables out of `variables`, so that no child inherits them.
    """

    def __init__(self, variables: MutableMapping[str, str] = os.environ) -> None:
        address = variables.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = variables.pop("WATCHDOG_USEC", "")
        is_ours = variables.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_seconds = int(microseconds) / 1e6 if is_ours and microseconds.isdecimal() else 0.0
        self._status = ""
        self._has_warned = False

    def ready(self) -> None:
        self._send("READY=1", _TIMEOUT_SECONDS)

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}", _TIMEOUT_SECONDS)

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def status(self, text: str) -> None:
        """The line that `systemctl status` shows."""
        text = printable(text, _MAX_STATUS_CHARACTERS)
        if text != self._status and self._send(f"STATUS={text}"):
            self._status = text

    async def feed_watchdog(self, is_stalled: Callable[[], bool]) -> None:
        """Runs on the event loop, so a feed proves that both it and the working loop are alive."""
        was_stalled = False
        while self._watchdog_seconds:
            stalled = is_stalled()
            if not stalled:
                self._send("WATCHDOG=1")
            elif not was_stalled:
                logger.error("the loop that reads the host has stalled; systemd's watchdog is no longer fed")
            was_stalled = stalled
            await asyncio.sleep(self._watchdog_seconds / _FEEDS_PER_TIMEOUT)

    def _send(self, message: str, timeout: float = 0.0) -> bool:
        if not self._address:
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(timeout)
                channel.connect(self._address)
                channel.send(message.encode())
        except OSError as error:
            if not self._has_warned:
                logger.warning("cannot notify systemd: %s", error)
            self._has_warned = True
            return False
        self._has_warned = False
        return True
