"""Marks on the state folder itself, which show who holds a lock whatever has become of the lock's file.

A mark is a read lock on one byte of the folder. It needs no space on the disk and cannot be deleted, and the
kernel removes it however its holder dies.
"""

import contextlib
import fcntl
import glob
import os
import stat
import struct
import zlib
from pathlib import Path

from gpuwatchd.machines.files import is_trusted_in

# struct flock: type, whence, start, length and PID.
_FLOCK = struct.Struct("hhqqi4x")


class FolderMarks:
    """One holder's marks. Where the folder cannot be locked, as on some file servers, there are none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def add(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _byte_of(name))

    def has_another(self, name: str) -> bool:
        """Whether another holder, in this process or in any other, has the mark."""
        try:
            if self._request(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, _byte_of(name)) == fcntl.F_UNLCK:
                return False
            # Whoever can read the folder can mark it, and must not be able to keep anyone waiting.
            is_private = not self._folder.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
            return is_private or self._is_held_by_trusted_user(_byte_of(name))
        except OSError:
            return False

    def remove(self) -> None:
        if self._descriptor is not None:
            # Closing is not enough while a child that is being started still shares the descriptor.
            with contextlib.suppress(OSError):
                self._request(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, length=0)
            os.close(self._descriptor)
        self._descriptor = None

    def _request(self, command: int, kind: int, byte: int, length: int = 1) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        answer = fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, length, 0))
        return int(_FLOCK.unpack(answer)[0])

    def _is_held_by_trusted_user(self, byte: int) -> bool:
        """The kernel does not say whose a mark is, but lists it under its holder's descriptor."""
        ours = f"/proc/{os.readlink('/proc/self')}/fdinfo/{self._descriptor}"
        listed = f":{self._folder.stat().st_ino} {byte} {byte}\n"
        for process in glob.iglob("/proc/[0-9]*"):
            with contextlib.suppress(OSError):
                if is_trusted_in(self._folder, os.stat(process).st_uid):
                    files = glob.iglob(f"{process}/fdinfo/*")
                    if any(listed in _read(file) for file in files if file != ours):
                        return True
        return False


def _byte_of(name: str) -> int:
    # Even, because the kernel would join two neighbouring bytes into one lock.
    return 2 * zlib.crc32(os.fsencode(name))


def _read(file: str) -> str:
    try:
        return Path(file).read_text(errors="replace")
    except OSError:
        return ""
