"""Creating the state folder and opening its files, also as root in another user's folder."""

import contextlib
import errno
import os
import stat
import tempfile
from pathlib import Path

from gpuwatchd.config.locations import SYSTEM_STATE, service_is_installed
from gpuwatchd.machines.files import (
    STATE_FOLDER_MODE,
    opened_folder,
    write_atomically,
)
from gpuwatchd.model.errors import UsageError

STATE_FILE_MODE = 0o640
# Whoever can read a file can lock it.
_PRIVATE_MODE = 0o600


def prepare_state_folder(folder: Path) -> None:
    try:
        folder.mkdir(STATE_FOLDER_MODE, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        refuse_services_folder(folder, error)
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(
            f"cannot write to the state folder {folder}: {reason}; make it writable or pass --state-dir"
        ) from None


def refuse_services_folder(folder: Path, error: OSError) -> None:
    """Raise a UsageError if `error` only means that the caller is not root."""
    if isinstance(error, PermissionError) and folder.is_relative_to(SYSTEM_STATE) and service_is_installed():
        raise UsageError(
            f"{folder} belongs to the gpuwatchd service; run this command with sudo, "
            "or pass --state-dir to work apart from the service"
        ) from None


def open_state_file(path: Path) -> int:
    """Open or create a file, which the group may read only if it may read the folder."""
    return _open(path, STATE_FILE_MODE if path.parent.stat().st_mode & stat.S_IRGRP else _PRIVATE_MODE)


def open_lock_file(path: Path) -> int:
    """Open or create a file that no other user can lock."""
    descriptor = _open(path, _PRIVATE_MODE)
    # Older releases let the group read it. If the group may write it, someone chose to share the folder.
    with contextlib.suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        if mode & (stat.S_IRGRP | stat.S_IROTH) and not mode & stat.S_IWGRP:
            os.fchmod(descriptor, _PRIVATE_MODE)
    return descriptor


def _open(path: Path, mode: int) -> int:
    """The file stays usable by the folder's owner when root is the one to create it."""
    with opened_folder(path.parent, readable=False) as folder:
        owner = os.fstat(folder).st_uid
        if os.geteuid() != 0 or owner == 0:
            return os.open(path.name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode, dir_fd=folder)
        if not os.path.lexists(path):
            # Created with the right owner, so that it never belongs to root even for a moment.
            with contextlib.suppress(FileExistsError):
                write_atomically(path, b"", replace=False, mode=mode)
        descriptor = os.open(path.name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder)
    details = os.fstat(descriptor)
    if details.st_nlink > 1 and details.st_uid != owner:
        os.close(descriptor)
        raise OSError(errno.EMLINK, "it is a hard link to another user's file", str(path))
    return descriptor
