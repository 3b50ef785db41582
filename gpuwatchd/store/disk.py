"""Telling a disk that takes no writes from a state folder that was set up wrongly."""

import errno
import tempfile
from pathlib import Path

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def is_disk_trouble(error: OSError) -> bool:
    return error.errno in _DISK_ERRORS


def disk_refuses_writes(folder: Path) -> bool:
    """Whether `folder` is there, on a disk that is full, read-only or failing."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return is_disk_trouble(error) and folder.is_dir()
    return False
