"""Creating the state folder and writing files in it safely, also as root in another user's folder."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuwatchd.config.locations import SYSTEM_STATE, service_is_installed
from gpuwatchd.model.errors import UsageError

STATE_FILE_MODE = 0o640
_PUBLIC_MODE = 0o644
_FOLDER_MODE = 0o755


def prepare_state_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if isinstance(error, PermissionError) and folder == SYSTEM_STATE and service_is_installed():
            raise UsageError(
                f"{folder} belongs to the gpuwatchd service; run this command with sudo, "
                "or pass --state-dir to work apart from the service"
            ) from None
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(
            f"cannot write to the state folder {folder}: {reason}; make it writable or pass --state-dir"
        ) from None


def open_state_file(path: Path) -> int:
    """Open or create a file that stays usable by the folder's owner when root is the one to create it."""
    if not is_root_in_users_folder(path.parent):
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, STATE_FILE_MODE)
    if not os.path.lexists(path):
        # Created with the right owner, so that it never belongs to root even for a moment.
        with contextlib.suppress(FileExistsError):
            write_atomically(path, b"", replace=False, mode=STATE_FILE_MODE)
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    details = os.fstat(descriptor)
    if details.st_nlink > 1 and details.st_uid != path.parent.stat().st_uid:
        os.close(descriptor)
        raise OSError(errno.EMLINK, "it is a hard link to another user's file", str(path))
    return descriptor


def is_root_in_users_folder(folder: Path) -> bool:
    """Whether root works in another user's folder, where it must not trust a link."""
    return os.geteuid() == 0 and folder.stat().st_uid != 0


def state_subfolder(folder: Path, name: str) -> Path:
    """Create a folder inside the state folder, owned like its parent. A link in its place is an OSError."""
    with _opened_folder(folder) as parent:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, _FOLDER_MODE, dir_fd=parent)
            with _opened_folder(Path(name), parent, follow=False) as created:
                _hand_over(created, parent, _FOLDER_MODE)
        if not stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "it is a link or a file", str(folder / name))
    return folder / name


def write_atomically(
    path: Path,
    data: bytes,
    *,
    replace: bool,
    like_folder: bool = True,
    mode: int | None = None,
    draft: str | None = None,
    sync: bool = True,
) -> None:
    """Write all of a file or none of it. Without `replace`, an existing file is a FileExistsError.

    With `like_folder` it belongs to the folder's owner. The umask applies only if neither that nor `mode` is
    given. A file with a single writer may name its temporary file in `draft`, so that killed writers do not
    leave many of them behind.
    """
    temporary = draft or f".gpuwatchd-{os.urandom(8).hex()}.tmp"
    # The state folder's owner can swap a sub-folder for a link at any time.
    follow = not (like_folder and is_root_in_users_folder(path.parent.parent))
    with _opened_folder(path.parent, follow=follow, readable=sync) as folder:
        # Made anew, so that we never write through a link that someone left in a shared folder.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(temporary, flags, mode or _PUBLIC_MODE, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                if like_folder:
                    _hand_over(descriptor, folder, mode or _PUBLIC_MODE)
                elif mode:
                    os.fchmod(descriptor, mode)
                file.write(data)
                file.flush()
                if sync:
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
            if sync:
                os.fsync(folder)


@contextlib.contextmanager
def _opened_folder(
    path: Path, parent: int | None = None, *, follow: bool = True, readable: bool = True
) -> Iterator[int]:
    flags = (os.O_RDONLY if readable else os.O_PATH) | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW)
    descriptor = os.open(path, flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _hand_over(descriptor: int, folder: int, mode: int) -> None:
    os.fchmod(descriptor, mode)
    if os.geteuid() == 0:
        owner = os.fstat(folder)
        os.fchown(descriptor, owner.st_uid, owner.st_gid)
