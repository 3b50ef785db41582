"""Writing files and folders in the state folder safely, also as root in another user's folder."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

# The sub-folder that has a state folder for each machine but the first.
OTHER_MACHINES = "machines"
# Anyone may enter it, for the socket that `status` reads. Whoever could open it could also lock it.
STATE_FOLDER_MODE = 0o711
_PUBLIC_MODE = 0o644
_FOLDER_MODE = 0o755


def is_trusted_in(folder: Path, uid: int) -> bool:
    return uid in (0, os.geteuid(), folder.stat().st_uid)


def is_root_in_users_folder(folder: Path) -> bool:
    """Whether root works in another user's folder, where it must not trust a link."""
    return os.geteuid() == 0 and folder.stat().st_uid != 0


def state_subfolder(folder: Path, name: str, mode: int = _FOLDER_MODE) -> Path:
    """Create a folder inside the state folder, owned like its parent. A link in its place is an OSError."""
    with opened_folder(folder, readable=False) as parent:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode, dir_fd=parent)
            with opened_folder(Path(name), parent, follow=False) as created:
                _hand_over(created, parent, mode)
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
    with opened_folder(path.parent, follow=follow, readable=sync) as folder:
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
def opened_folder(
    path: Path, parent: int | None = None, *, follow: bool = True, readable: bool = True
) -> Iterator[int]:
    flags = (os.O_RDONLY if readable else os.O_PATH) | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW)
    with contextlib.ExitStack() as opened:
        if parent is None and _is_within_users_machines(path):
            parent = opened.enter_context(opened_folder(path.parent, readable=False))
            path, flags = Path(path.name), flags | os.O_NOFOLLOW
        descriptor = os.open(path, flags, dir_fd=parent)
        opened.callback(os.close, descriptor)
        yield descriptor


def _is_within_users_machines(path: Path) -> bool:
    """Whether root is below another user's state folder, whose owner can swap any level for a link."""
    return any(
        each.name == OTHER_MACHINES and is_root_in_users_folder(each.parent)
        for each in (path, *path.parents[:2])
    )


def _hand_over(descriptor: int, folder: int, mode: int) -> None:
    os.fchmod(descriptor, mode)
    if os.geteuid() == 0:
        owner = os.fstat(folder)
        os.fchown(descriptor, owner.st_uid, owner.st_gid)
