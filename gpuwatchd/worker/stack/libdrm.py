"""Where this environment's libdrm would look for amdgpu.ids, and what it would find there."""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import re
import time
from typing import Any

from .ids_table import USUAL_TABLES, read_table
from .libraries import loaded_files

_TABLE = "amdgpu.ids"
_BELOW_PREFIX = "share/libdrm/amdgpu.ids"
_FOLDERS_VARIABLE = "AMDGPU_ASIC_ID_TABLE_PATHS"
_NO_SUCH_FILE = ": No such file or directory"
_BUILT_IN_PATH = re.compile(rb"(?<=\0)/[ -~]{0,4096}?/amdgpu\.ids(?=\0)")
_MAX_LIBRARY_BYTES = 16 << 20
_MAX_WALK_ENTRIES = 20_000
_MAX_WALK_SECONDS = 0.5


def find_ids_table(cards: list[str]) -> dict[str, Any]:
    import torch

    torch_folder = os.path.realpath(os.path.dirname(torch.__file__))
    bundled = os.path.join(torch_folder, _BELOW_PREFIX)
    search = _search_rules(_find_library(torch_folder))
    folders = os.environ.get(_FOLDERS_VARIABLE, "").split(":") if search["reads_variable"] else []
    paths = [os.path.join(folder, _TABLE) for folder in folders if folder] + search["built_in"]
    tables = []
    for path in paths:
        tables.append(read_table(path, cards))
        if tables[-1]["state"] == "readable":
            break
    else:
        if search["walked"]:
            found, search["walk_finished"] = _walk(search["walked"], bundled)
            tables += [read_table(found, cards)] if found else []
    spares = [read_table(path, cards) for path in (bundled, *USUAL_TABLES) if path not in paths]
    return {**search, "tables": tables, "spares": [each for each in spares if each["state"] == "readable"]}


def _find_library(torch_folder: str) -> str | None:
    loaded = [path for path in loaded_files() if "drm_amdgpu" in os.path.basename(path)]
    # Some ROCm releases load it only when the runtime starts.
    shipped = sorted(glob.glob(os.path.join(glob.escape(torch_folder), "lib", "libdrm_amdgpu*.so*")))
    return next(iter(loaded + shipped), None)


def _search_rules(library: str | None) -> dict[str, Any]:
    """Builds differ in where they look, and their strings tell how."""
    if library is None:
        return {"built_in": list(USUAL_TABLES), "reads_variable": False, "walked": None}
    with open(library, "rb") as stream:
        code = stream.read(_MAX_LIBRARY_BYTES)
    built_in = [path.decode() for path in _BUILT_IN_PATH.findall(code)[:1]]
    # torch's patch falls back on searching two levels above the real interpreter, which is outside a venv.
    walks = b"/proc/self/exe" in code and _TABLE.encode() in code
    if (_TABLE + _NO_SUCH_FILE).encode() in code:
        subject = _TABLE
    else:
        subject = "(null)" if walks else next(iter(built_in), "")
    return {
        "library": library,
        "built_in": built_in,
        "reads_variable": _FOLDERS_VARIABLE.encode() in code,
        "walked": os.path.dirname(os.path.dirname(os.readlink("/proc/self/exe"))) if walks else None,
        "complaint": subject + _NO_SUCH_FILE if subject else None,
    }


def _walk(prefix: str, bundled: str) -> tuple[str | None, bool]:
    """Return a table that a walk which follows no links would meet, and whether that answer is certain."""
    for likely in (bundled, os.path.join(prefix, _BELOW_PREFIX)):
        inside = likely.startswith(os.path.join(prefix, ""))
        if inside and os.path.isfile(likely) and os.path.realpath(likely) == likely:
            return likely, True
    folders, seen = collections.deque([prefix]), 0
    deadline = time.monotonic() + _MAX_WALK_SECONDS
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                seen += 1
                if seen > _MAX_WALK_ENTRIES or time.monotonic() > deadline:
                    return None, False
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif _TABLE in entry.name and entry.is_file(follow_symlinks=False):
                    return entry.path, True
    return None, True
