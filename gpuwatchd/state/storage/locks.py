"""Locks in the state folder. The kernel releases them however their holder dies."""

import contextlib
import fcntl
import os
from pathlib import Path

import msgspec

from gpuwatchd.model.errors import UsageError
from gpuwatchd.process.survivors import Survivor
from gpuwatchd.state.storage.disk import is_disk_trouble
from gpuwatchd.state.storage.folder import open_lock_file
from gpuwatchd.state.storage.folder_marks import FolderMarks

_MAX_NOTE_BYTES = 1 << 16
_ANY_GPU = "any GPU"
# By lock file: the survivors that this process has noted, in case writing them to the file failed.
_noted: dict[Path, list[Survivor]] = {}


class Lock:
    """A non-blocking file lock, whose file also lists the child processes that would not die.

    Its holder marks the folder too, since the file may be deleted or replaced, and a full disk cannot create
    it. `family` is a further mark, shared by all locks of one kind.
    """

    def __init__(self, path: Path, family: str | None = None) -> None:
        self._path = path
        self._family = family
        self.held = False
        self._shared = False
        self._descriptor: int | None = None
        self._marks = FolderMarks(path.parent)

    def try_acquire(self, *, shared: bool = False) -> bool:
        if self.held:
            self._follow_file()
            return True
        self._shared = shared
        try:
            self.held = self._lock_file() and self._mark_folder()
        except OSError as error:
            raise UsageError(f"cannot open {self._path}: {error.strerror}; make it writable") from None
        if not self.held:
            self.release()
        return self.held

    def release(self) -> None:
        self.held = False
        self._marks.remove()
        self._close_file()

    def note_survivors(self, survivors: list[Survivor]) -> None:
        """Tell later holders, in any process, of children that would not die."""
        assert self.held
        if not survivors:
            return
        _noted[self._path] = survivors
        self._follow_file()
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

    def _lock_file(self) -> bool:
        """Return False if someone else has it. A file that the disk cannot create is nobody's."""
        self._descriptor = self._open()
        if self._descriptor is not None:
            try:
                fcntl.flock(
                    self._descriptor, (fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
                )
            except BlockingIOError:
                self._close_file()
                return False
        return True

    def _mark_folder(self) -> bool:
        """Mark first and look second, so that of two who come together at least one sees the other."""
        held, exclusive = self._path.name, f"{self._path.name} exclusive"
        for name in filter(None, (held, None if self._shared else exclusive, self._family)):
            self._marks.add(name)
        return not self._marks.has_another(exclusive if self._shared else held)

    def _follow_file(self) -> None:
        """Lock the file that is in place now, if it is not the one that we have. The marks stay meanwhile."""
        with contextlib.suppress(OSError):
            if self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self._path.lstat()
            ):
                return
        self._close_file()
        with contextlib.suppress(OSError):
            self._lock_file()

    def _close_file(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _open(self) -> int | None:
        try:
            return open_lock_file(self._path)
        except OSError as error:
            if not is_disk_trouble(error):
                raise
        try:
            return os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return None


def daemon_lock(folder: Path) -> Lock:
    return Lock(folder / "daemon.lock")


def driver_lock(folder: Path) -> Lock:
    """Shared by every process that has a sampler, so that `pause` can wait for them."""
    return Lock(folder / "driver.lock")


def inspection_lock(folder: Path) -> Lock:
    """Shared by the workers of the stack checks, which belong to no one GPU."""
    return Lock(folder / "inspection.lock")


def gpu_lock(folder: Path, gpu: str) -> Lock:
    """Held while a GPU is probed."""
    return Lock(folder / f"gpu-{gpu.replace('/', '_')}.lock", _ANY_GPU)


def every_gpu_lock(folder: Path) -> list[Lock]:
    return [Lock(path) for path in sorted(folder.glob("gpu-*.lock"))]


def is_any_gpu_locked(folder: Path) -> bool:
    """Unlike `every_gpu_lock`, this also finds a lock that has no file."""
    marks = FolderMarks(folder)
    try:
        return marks.has_another(_ANY_GPU)
    finally:
        marks.remove()
