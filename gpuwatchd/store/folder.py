"""The state folder."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuwatchd.model.errors import UsageError

_FOLDER_MODE = 0o755


def prepare_state_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(
            f"cannot write to the state folder {folder}: {reason}; make it writable or pass --state-dir"
        ) from None


def open_state_file(path: Path) -> int:
    """Open or create a file that stays usable by the folder's owner when root is the one to create it."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o640)
    except FileExistsError:
        # Root must not write through a link that the folder's owner put there.
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    if os.geteuid() == 0:
        owner = path.parent.stat()
        os.fchown(descriptor, owner.st_uid, owner.st_gid)
    return descriptor


def state_subfolder(folder: Path, name: str) -> Path:
    """Create a folder inside the state folder, owned like its parent. A link in its place is an OSError."""
    with _opened_folder(folder) as parent:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, _FOLDER_MODE, dir_fd=parent)
            with _opened_folder(Path(name), parent) as created:
                _hand_over(created, parent, _FOLDER_MODE)
        if not stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
            raise NotADirectoryError(
                errno.ENOTDIR, "it is a link or a file, not a folder", str(folder / name)
            )
    return folder / name


def write_atomically(path: Path, data: bytes, *, replace: bool, like_folder: bool = True) -> None:
    """Write all of a file or none of it. Without `replace`, an existing file is a FileExistsError."""
    temporary = f".gpuwatchd-{os.urandom(8).hex()}.tmp"
    with _opened_folder(path.parent) as folder:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                if like_folder:
                    _hand_over(descriptor, folder, 0o644)
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            if replace:
                os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)
            else:
                os.link(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=folder)
        # Some network file systems cannot sync a folder, and the file is in place by now.
        with contextlib.suppress(OSError):
            os.fsync(folder)


@contextlib.contextmanager
def _opened_folder(path: Path, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(
        path, os.O_RDONLY | os.O_DIRECTORY | (0 if parent is None else os.O_NOFOLLOW), dir_fd=parent
    )
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _hand_over(descriptor: int, folder: int, mode: int) -> None:
    os.fchmod(descriptor, mode)
    if os.geteuid() == 0:
        owner = os.fstat(folder)
        os.fchown(descriptor, owner.st_uid, owner.st_gid)
