"""The named snapshots in the state folder, and files that the user names."""

import os
import re
from pathlib import Path

from gpuwatchd.machines.files import state_subfolder, write_atomically
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.snapshot import Snapshot
from gpuwatchd.state.storage.folder import prepare_state_folder
from gpuwatchd.upgrade.documents import (
    decode_snapshot,
    encode_snapshot,
    read_snapshot,
    read_stored,
    stored_folder,
)

_FOLDER = "snapshots"
_NAME = re.compile(r"\w[\w.+:@=-]{0,99}", re.ASCII)
_NAMES_SHOWN = 10


class SnapshotStore:
    """Stores, lists, reads and deletes the named snapshots in the state folder."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self.folder = state_dir / _FOLDER

    def names(self) -> list[str]:
        try:
            with stored_folder(self.folder) as (folder, _):
                files = sorted(os.listdir(folder))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise UsageError(f"cannot list {self.folder}: {error.strerror}") from None
        stems = (file.removesuffix(".json") for file in files if file.endswith(".json"))
        return [stem for stem in stems if _NAME.fullmatch(stem)]

    def path_of(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{name!r:.60} is no name for a snapshot; use up to 100 letters, digits and . _ - + : @ =, "
                "and --output for a file"
            )
        return self.folder / f"{name}.json"

    def contains(self, name: str) -> bool:
        return bool(_NAME.fullmatch(name)) and os.path.lexists(self.path_of(name))

    def is_own(self, name: str) -> bool:
        """Whether the snapshot exists in folders that we own, so that nobody else can have put it there."""
        paths = (self._state_dir, self.folder)
        return self.contains(name) and all(path.stat().st_uid == os.geteuid() for path in paths)

    def read(self, name_or_file: str) -> Snapshot:
        """Read a stored snapshot or a file. A stored name wins; ./NAME reaches a file of the same name."""
        if self.contains(name_or_file):
            path = self.path_of(name_or_file)
            return decode_snapshot(read_stored(path), str(path))
        if "/" in name_or_file or os.path.lexists(name_or_file):
            return read_snapshot(Path(name_or_file))
        raise self._unknown(name_or_file, "no snapshot or file")

    def check_can_store(self, name: str, *, replace: bool) -> None:
        """Check that `name` can be stored, so that a refusal comes now and not after minutes of measuring."""
        path = self.path_of(name)
        prepare_state_folder(self._state_dir)
        try:
            state_subfolder(self._state_dir, _FOLDER)
        except OSError as error:
            raise UsageError(f"cannot use {self.folder}: {error.strerror}") from None
        if self.contains(name) and not replace:
            raise UsageError(f"the snapshot {name!r} exists; choose another name, or pass --replace")
        check_writable(path, replace=True)

    def store(self, snapshot: Snapshot, *, replace: bool) -> Path:
        self.check_can_store(snapshot.name, replace=replace)
        path = self.path_of(snapshot.name)
        _write(path, encode_snapshot(snapshot), replace=replace, like_folder=True)
        return path

    def delete(self, name: str) -> None:
        path = self.path_of(name)
        if not self.contains(name):
            raise self._unknown(name, "no snapshot")
        try:
            with stored_folder(self.folder) as (folder, _):
                os.unlink(path.name, dir_fd=folder)
        except OSError as error:
            raise UsageError(f"cannot delete {path}: {error.strerror}") from None

    def _unknown(self, name: str, what: str) -> UsageError:
        names = self.names()
        known = ", ".join(names[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
        return UsageError(f"{what} is named {name!r:.80}; {self.folder} holds {known or 'none'}")


def check_writable(path: Path, *, replace: bool) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    if _is_stream(path):
        return
    if os.path.lexists(path) and not replace:
        raise UsageError(f"{path} exists; choose another file, or pass --replace")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is not writable")


def export(path: Path, data: bytes, *, replace: bool) -> None:
    _write(path, data, replace=replace, like_folder=False)


def _write(path: Path, data: bytes, *, replace: bool, like_folder: bool) -> None:
    try:
        if not like_folder and _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            write_atomically(path, data, replace=replace, like_folder=like_folder)
    except FileExistsError:
        raise UsageError(f"{path} exists; choose another name, or pass --replace") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """Whether it is a stream, such as /dev/stdout or a pipe, which must be written to and not replaced."""
    return path.is_char_device() or path.is_fifo() or str(path).startswith(("/dev/std", "/dev/fd/"))
