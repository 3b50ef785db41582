"""Facts about the running kernel."""

import math
import os
import re

from gpuwatchd.host.attributes import list_folder, read_label, read_text
from gpuwatchd.host.vendors import all_vendors

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def boot_id(sysroot: str) -> str | None:
    """A container shares its host's, so our own /proc serves where the sysroot has none."""
    return read_label(sysroot + _BOOT_ID) or read_label(_BOOT_ID)


def gpu_device_files(sysroot: str) -> list[str]:
    """The paths under /dev that exist only on a machine with a GPU."""
    signs = [vendor.nodes.gpu_sign for vendor in all_vendors() if vendor.nodes.gpu_sign]
    paths = (f"/dev/{name}" for name in list_folder(f"{sysroot}/dev"))
    return [path for path in paths if any(re.fullmatch(sign, path) for sign in signs)]


def kernel_release(sysroot: str) -> str:
    return read_label(f"{sysroot}/proc/sys/kernel/osrelease") or os.uname().release


def uptime_seconds(sysroot: str) -> float | None:
    try:
        seconds = float((read_text(f"{sysroot}/proc/uptime") or "").partition(" ")[0])
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None
