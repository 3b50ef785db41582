"""What the files under a sysroot say about which machine it is."""

import hashlib
import os
import socket

from msgspec import Struct

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_MAX_BYTES = 256
_NO_NAMES = ("", "(none)", "localhost", "localhost.localdomain")
# What firmware reports when the board's maker has filled nothing in.
_NO_BOARD_IDS = ("03000200-0400-0500-0006-000700080009", "00020003-0004-0005-0006-000700080009")
_FEWEST_BOARD_DIGITS = 6


class Identity(Struct, frozen=True, kw_only=True):
    """A machine as one process sees it. No one fact is enough, and any may be missing.

    Clones share a machine id, a diskless node gets a new one at each boot, and a container has its own name
    and machine id. The ids are digests, since they are secrets and anyone may read the stored identity.
    """

    sysroot: str
    boot_id: str | None = None
    # The boot of the kernel that the process itself runs on.
    readers_boot_id: str | None = None
    host_name: str | None = None
    machine_id: str | None = None
    # The firmware's UUID, which only root can read.
    board_id: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether the sysroot shows the running kernel, and is not a copy or another machine's files."""
        return self.boot_id is not None and self.boot_id == self.readers_boot_id

    def is_same_boot(self, other: "Identity") -> bool:
        # A copied tree keeps its original's boot id, so there the id counts only at the same path.
        is_same_tree = self.sysroot == other.sysroot
        return self.boot_id == other.boot_id and (
            (self.is_local and other.is_local) or (is_same_tree and (bool(self.boot_id) or self == other))
        )


def read_identity(sysroot: str) -> Identity:
    root = os.path.realpath(sysroot).rstrip("/")
    machine_id = read_line(f"{root}/etc/machine-id") or read_line(f"{root}/var/lib/dbus/machine-id")
    return Identity(
        sysroot=_digest(root or "/") or "",
        boot_id=read_line(root + _BOOT_ID) or None,
        readers_boot_id=read_line(_BOOT_ID) or None,
        host_name=_host_name(root),
        machine_id=None if machine_id == "uninitialized" else _digest(machine_id),
        board_id=_digest(_board_id(root)),
    )


def read_line(path: str) -> str:
    """A short file's first line, or nothing. An absolute link is not followed: it would leave the sysroot."""
    try:
        if os.path.islink(path) and os.path.isabs(os.readlink(path)):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return (file.read(_MAX_BYTES) or b"").decode(errors="replace").partition("\n")[0].strip()
    except OSError:
        return ""


def _host_name(root: str) -> str | None:
    name = read_line(f"{root}/proc/sys/kernel/hostname") if root else socket.gethostname()
    # The kernel tells each reader its own container's name, even through the host's /proc.
    if root and name in ("", socket.gethostname()):
        name = read_line(f"{root}/etc/hostname")
    return None if name.lower() in _NO_NAMES else name.lower()


def _board_id(root: str) -> str:
    uuid = read_line(f"{root}/sys/class/dmi/id/product_uuid").lower()
    is_filler = uuid in _NO_BOARD_IDS or len(set(uuid.replace("-", ""))) < _FEWEST_BOARD_DIGITS
    return "" if is_filler else uuid


def _digest(text: str) -> str | None:
    return hashlib.sha256(b"gpuwatchd " + os.fsencode(text)).hexdigest()[:32] if text else None
