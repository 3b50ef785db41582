"""The Unix socket in the state folder on which a running daemon hands out its status."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from gpuwatchd.machines.daemon_socket import (
    STATUS_SOCKET,
    connect_to_daemon,
    new_fileless_address,
    status_socket_path,
)
from gpuwatchd.model.errors import UsageError
from gpuwatchd.state.storage.disk import is_disk_trouble

_ANSWER_SECONDS = 5


def _bind(listener: socket.socket, folder: Path) -> None:
    # Open to all: it tells no more than /api/v1/status does, and takes no commands.
    # Not by chmod, which would follow a link that the folder's owner swapped in.
    umask = os.umask(0o111)
    try:
        (folder / STATUS_SOCKET).unlink(missing_ok=True)
        with status_socket_path(folder) as path:
            listener.bind(path)
    except OSError as error:
        if not is_disk_trouble(error):
            raise
        listener.bind(new_fileless_address(folder))
    finally:
        os.umask(umask)


@contextlib.contextmanager
def status_listener(folder: Path) -> Iterator[socket.socket]:
    """Listen on the status socket. The caller must have the daemon lock, since any old socket is replaced."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _bind(listener, folder)
        except OSError as error:
            raise UsageError(
                f"cannot create {folder / STATUS_SOCKET}: {error.strerror}; pass another --state-dir"
            ) from None
        listener.listen()
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                (folder / STATUS_SOCKET).unlink()


def fetch_status(folder: Path) -> bytes:
    try:
        with connect_to_daemon(folder, _ANSWER_SECONDS) as client:
            return b"".join(iter(lambda: client.recv(1 << 16), b""))
    except (FileNotFoundError, ConnectionRefusedError):
        raise UsageError(
            f"no daemon is running with the state folder {folder}; start `gpuwatchd run`, "
            "pass its --state-dir, or use `gpuwatchd check`"
        ) from None
    except (TimeoutError, BlockingIOError):
        raise UsageError(f"the daemon with the state folder {folder} does not answer; restart it") from None
    except OSError as error:
        raise UsageError(
            f"cannot reach the daemon through {folder}: {error.strerror}; check --state-dir"
        ) from None
