"""The GPU libraries that this process has loaded."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

_ROCM_LIBRARY = re.compile(r"lib(amdhip64|hsa-runtime64|rocblas|hipblas|hipblaslt|MIOpen|rccl)\.so")
_RELEASE_IN_PATH = re.compile(r"/rocm[-/](\d+\.\d+(?:\.\d+)?)/")
_LIBCUDA = re.compile(r"libcuda\.so\.\d{3,}\.[\d.]+")


def loaded_files() -> list[str]:
    """By their real paths, whose names carry the full version."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            rows = [line.rstrip("\n").split(None, 5) for line in maps]
    except OSError:
        return []
    return list(dict.fromkeys(row[5] for row in rows if len(row) == 6 and ".so" in row[5]))


def rocm_libraries() -> list[dict[str, Any]]:
    paths = [path for path in loaded_files() if _ROCM_LIBRARY.match(os.path.basename(path))]
    return [{"path": path, "release": _rocm_release(path)} for path in paths]


def _rocm_release(library: str) -> str | None:
    """The release of the ROCm installation that holds `library`. A wheel's own copy has none."""
    record = os.path.join(os.path.dirname(os.path.dirname(library)), ".info", "version")
    with contextlib.suppress(OSError), open(record, errors="replace") as file:
        return file.readline(100).strip()
    # A venv may be named after a release that it no longer holds.
    match = None if "-packages/" in library else _RELEASE_IN_PATH.search(library)
    return match[1] if match else None


def find_libcuda() -> str | None:
    """The libcuda in use or, before the runtime has started, the one that LD_LIBRARY_PATH puts first."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    links = (os.path.join(folder, "libcuda.so.1") for folder in folders)
    paths = loaded_files() + [os.path.realpath(link) for link in links if os.path.exists(link)]
    return next((path for path in paths if _LIBCUDA.fullmatch(os.path.basename(path))), None)
