"""Telling a disk that takes no writes from a state folder that was set up wrongly."""

import errno
import tempfile
from pathlib import Path

from gpuwatchd.state.storage.folder import prepare_state_folder

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def is_disk_trouble(error: OSError) -> bool:
    return error.errno in _DISK_ERRORS


def require_state_folder(folder: Path) -> None:
    """Like `prepare_state_folder`, but accept an existing folder on a full, read-only or failing disk."""
    if not _disk_refuses_writes(folder):
        prepare_state_folder(folder)


def _disk_refuses_writes(folder: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return is_disk_trouble(error) and folder.is_dir()
    return False
