"""Changes to the system's files that can all be taken back."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from gpuwatchd.machines.files import write_atomically


class File(NamedTuple):
    """The contents, mode and group of a regular file."""

    data: bytes
    mode: int = 0o644
    group: int = 0


class Link(NamedTuple):
    """A symbolic link to `target`."""

    target: str


Entry = File | Link | None


def entry_at(path: Path) -> Entry:
    if not os.path.lexists(path):
        return None
    if path.is_symlink():
        return Link(os.readlink(path))
    details = path.stat()
    return File(path.read_bytes(), stat.S_IMODE(details.st_mode), details.st_gid)


def put(path: Path, entry: Entry) -> None:
    if entry is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.staged")
    staged.unlink(missing_ok=True)
    if isinstance(entry, Link):
        staged.symlink_to(entry.target)
    else:
        # Private until it has its own mode, since a configuration may hold secrets.
        umask = os.umask(0o077)
        try:
            write_atomically(staged, entry.data, replace=True, like_folder=False)
        finally:
            os.umask(umask)
        if os.geteuid() == 0:
            os.chown(staged, 0, entry.group)
        staged.chmod(entry.mode)
    staged.replace(path)


class Changes:
    """The paths that differ from what is wanted, with their old entries so that `undo` can restore them."""

    def __init__(self, wanted: dict[Path, Entry]) -> None:
        present = {path: entry_at(path) for path in wanted}
        self.new = {path: entry for path, entry in wanted.items() if entry != present[path]}
        self.old = {path: present[path] for path in self.new}

    def apply(self) -> None:
        for path, entry in self.new.items():
            put(path, entry)

    def undo(self) -> None:
        for path, entry in self.old.items():
            if entry_at(path) != entry:
                put(path, entry)
