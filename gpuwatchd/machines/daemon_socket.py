"""Reaching the socket of the daemon that uses a state folder."""

import contextlib
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from gpuwatchd.machines.files import is_trusted_in

STATUS_SOCKET = "status.sock"


@contextlib.contextmanager
def status_socket_path(folder: Path) -> Iterator[str]:
    """Yield a short path to the status socket, through a descriptor of `folder`.

    A socket's path may have only 107 bytes, which a deep folder exceeds.
    """
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{STATUS_SOCKET}"
    finally:
        os.close(descriptor)


def new_fileless_address(folder: Path) -> str:
    """An address in Linux's abstract namespace, for when the disk cannot take the socket's file.

    Any user can bind such an address, so it must not be one that they could foresee.
    """
    return f"\0{_fileless_prefix(folder)}-{os.urandom(8).hex()}"


def connect_to_daemon(folder: Path, timeout: float) -> socket.socket:
    """Raise FileNotFoundError or ConnectionRefusedError if there is none."""
    try:
        with status_socket_path(folder) as path:
            return _connect(path, timeout)
    except (FileNotFoundError, ConnectionRefusedError):
        for address in _fileless_addresses(folder):
            with contextlib.suppress(OSError):
                client = _connect(address, 0)
                credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
                if is_trusted_in(folder, struct.unpack("iII", credentials)[1]):
                    client.settimeout(timeout)
                    return client
                client.close()
        raise


def has_daemon(folder: Path) -> bool:
    """Whether a daemon on this kernel uses the folder. Another machine's socket file leads nowhere."""
    try:
        connect_to_daemon(folder, 0).close()
    except OSError as error:
        # A frozen daemon's queue is full.
        return isinstance(error, BlockingIOError)
    return True


def _connect(address: str, timeout: float) -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    try:
        client.settimeout(timeout)
        client.connect(address)
    except BaseException:
        client.close()
        raise
    return client


def _fileless_prefix(folder: Path) -> str:
    details = folder.stat()
    return f"gpuwatchd-status-{details.st_dev}-{details.st_ino}"


def _fileless_addresses(folder: Path) -> list[str]:
    # Older releases bind the prefix itself.
    names = [prefix := _fileless_prefix(folder)]
    with contextlib.suppress(OSError):
        sockets = Path("/proc/net/unix").read_bytes().decode("latin-1")
        names += re.findall(rf" @({prefix}-[0-9a-f]{{16}})$", sockets, re.MULTILINE)
    return [f"\0{name}" for name in dict.fromkeys(names)]
