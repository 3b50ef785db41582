"""The host's copies of amdgpu.ids."""

import contextlib
import os
import stat
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpuwatchd.host.paths import host_file, host_link_target
from gpuwatchd.model.stack import IdsTable
from gpuwatchd.worker.stack.ids_table import USUAL_TABLES, read_table

_PATHS = (*USUAL_TABLES, "/usr/local/share/libdrm/amdgpu.ids")


def read_ids_tables(sysroot: str, cards: Sequence[str]) -> tuple[IdsTable, ...]:
    return tuple(_read(sysroot, path, cards) for path in _PATHS) if cards else ()


def _read(sysroot: str, path: str, cards: Sequence[str]) -> IdsTable:
    file = host_file(sysroot, path)
    table = msgspec.convert(read_table(file, cards) | {"path": path}, IdsTable)
    if table.state == "missing" and (target := host_link_target(sysroot, path)):
        return replace(table, state="dangling", detail=f"it links to {target}")
    # The daemon may be root, and the lab's users are not.
    with contextlib.suppress(OSError):
        mode = stat.S_IMODE(os.stat(file).st_mode)
        if table.state == "readable" and not mode & stat.S_IROTH:
            return replace(table, state="unreadable", detail=f"its mode, {mode:04o}, shuts out other users")
    return table
