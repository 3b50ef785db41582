"""How much room a file system has."""

from __future__ import annotations

import os
from typing import Any


def measure_space(path: str) -> dict[str, Any] | None:
    """None where there is no such folder, or no limit is stated."""
    try:
        counts, device = os.statvfs(path), os.stat(path).st_dev
    except OSError:
        return None
    if not counts.f_blocks:
        return None
    return {
        "device": device,
        "total_bytes": counts.f_blocks * counts.f_frsize,
        "free_bytes": counts.f_bavail * counts.f_frsize,
        # btrfs and many network file systems count no inodes.
        "out_of_inodes": counts.f_files > 0 and counts.f_favail == 0,
    }
