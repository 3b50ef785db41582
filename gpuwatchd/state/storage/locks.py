"""Locks in the state folder. The kernel releases them however their holder dies."""

import contextlib
import fcntl
import os
from pathlib import Path

import msgspec

from gpuwatchd.model.errors import UsageError
from gpuwatchd.process.survivors import Survivor
from gpuwatchd.state.storage.disk import is_disk_trouble
from gpuwatchd.state.storage.folder import open_state_file

_MAX_NOTE_BYTES = 1 << 16
# By lock file: the survivors that this process has noted, in case writing them to the file failed.
_noted: dict[Path, list[Survivor]] = {}


class Lock:
    """A non-blocking file lock, whose file also lists the child processes that would not die.

    If the disk cannot create the file, nobody else has the lock either, so it counts as held without one.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.held = False
        self._descriptor: int | None = None

    def try_acquire(self, *, shared: bool = False) -> bool:
        if self._descriptor is not None:
            return True
        try:
            descriptor = self._open()
        except OSError as error:
            raise UsageError(f"cannot open {self._path}: {error.strerror}; make it writable") from None
        if descriptor is not None:
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
        self._descriptor, self.held = descriptor, True
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self.held = None, False

    def note_survivors(self, survivors: list[Survivor]) -> None:
        """Tell later holders, in any process, of children that would not die."""
        assert self.held
        if not survivors:
            return
        _noted[self._path] = survivors
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, msgspec.json.encode(survivors) + b"\n", 0)

    def survivors(self) -> list[Survivor]:
        assert self.held
        noted = list(_noted.get(self._path, ()))
        if self._descriptor is not None:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                note = os.pread(self._descriptor, _MAX_NOTE_BYTES, 0).partition(b"\n")[0]
                noted += msgspec.json.decode(note, type=list[Survivor])
        return [survivor for survivor in dict.fromkeys(noted) if survivor.alive()]

    def _open(self) -> int | None:
        try:
            return open_state_file(self._path)
        except OSError as error:
            if not is_disk_trouble(error):
                raise
        try:
            return os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None


class _DaemonLock(Lock):
    """A Lock that also locks the state folder itself, which exists even when no file can be created."""

    _folder: int | None = None

    def try_acquire(self, *, shared: bool = False) -> bool:
        if self.held:
            return True
        try:
            self._folder = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            return False
        except OSError:
            # NFS cannot lock a folder. There the lock on the file has to be enough.
            pass
        if not super().try_acquire(shared=shared):
            self.release()
        return self.held

    def release(self) -> None:
        super().release()
        if self._folder is not None:
            os.close(self._folder)
        self._folder = None


def daemon_lock(folder: Path) -> Lock:
    return _DaemonLock(folder / "daemon.lock")


def driver_lock(folder: Path) -> Lock:
    """Shared by every process that has a sampler, so that `pause` can wait for them."""
    return Lock(folder / "driver.lock")


def inspection_lock(folder: Path) -> Lock:
    """Shared by the workers of the stack checks, which belong to no one GPU."""
    return Lock(folder / "inspection.lock")


def gpu_lock(folder: Path, gpu: str) -> Lock:
    """Held while a GPU is probed."""
    return Lock(folder / f"gpu-{gpu.replace('/', '_')}.lock")


def every_gpu_lock(folder: Path) -> list[Lock]:
    return [Lock(path) for path in sorted(folder.glob("gpu-*.lock"))]
