"""The Unix socket in the state folder on which a running daemon hands out the summary of its status.

It is a second socket because the first sends the whole status as soon as a client connects.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.status_socket import fetch_status

_NAME = "summary.sock"
_ANSWER_SECONDS = 5


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, which a deep folder exceeds."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_NAME}"
    finally:
        os.close(descriptor)


def _bind(listener: socket.socket, folder: Path) -> bool:
    # Open to all, as the status socket is. Not by chmod, which would follow a link.
    umask = os.umask(0o111)
    try:
        (folder / _NAME).unlink(missing_ok=True)
        with _short_path(folder) as path:
            listener.bind(path)
        listener.listen()
    except OSError:
        return False
    finally:
        os.umask(umask)
    return True


@contextlib.contextmanager
def summary_listener(folder: Path) -> Iterator[socket.socket | None]:
    """Listen on the summary socket, or yield None if the disk cannot take it. Needs the daemon lock."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            yield listener if _bind(listener, folder) else None
        finally:
            with contextlib.suppress(OSError):
                (folder / _NAME).unlink()


def fetch_summary(folder: Path) -> bytes:
    """The summary's JSON or, from a daemon without that socket, the whole status. Both are a HostStatus."""
    try:
        with socket.socket(socket.AF_UNIX) as client, _short_path(folder) as path:
            client.settimeout(_ANSWER_SECONDS)
            client.connect(path)
            return b"".join(iter(lambda: client.recv(1 << 16), b""))
    except TimeoutError:
        raise UsageError(f"the daemon with the state folder {folder} does not answer; restart it") from None
    except OSError:
        return fetch_status(folder)
