"""The files for the daemon's measurements and comparisons, which are too large for the state in memory."""

import contextlib
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuwatchd.machines.files import state_subfolder, write_atomically
from gpuwatchd.model.baselines import Baseline
from gpuwatchd.model.comparison import Comparison
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.snapshot import Snapshot
from gpuwatchd.upgrade.documents import decode_snapshot, read_stored

_FOLDER = "baselines"
_OURS = re.compile(r"(snapshot|comparison)-[0-9a-f]{16}\.json")


class BaselineFiles:
    """The `baselines` folder of stored snapshots and comparisons.

    A file is written before the state names it and never changes, so a crash leaves only a stray one.
    """

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._folder = state_dir / _FOLDER

    def path_of(self, name: str) -> Path:
        return self._folder / Path(name).name

    def write(self, document: Snapshot | Comparison) -> str:
        name = f"{type(document).__name__.lower()}-{secrets.token_hex(8)}.json"
        folder = state_subfolder(self._state_dir, _FOLDER)
        write_atomically(folder / name, msgspec.json.encode(document), replace=False)
        return name

    def snapshot(self, name: str) -> Snapshot:
        return decode_snapshot(read_stored(self.path_of(name)), str(self.path_of(name)))

    def comparison(self, name: str) -> Comparison:
        try:
            return msgspec.json.decode(read_stored(self.path_of(name)), type=Comparison)
        except msgspec.DecodeError as error:
            raise UsageError(f"cannot read the stored comparison: {error}") from None

    def remove_unused(self, baselines: Iterable[Baseline]) -> None:
        used = {
            name
            for each in baselines
            for name in (each.file, each.latest_file, each.settled_file, each.comparison_file)
        }
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                if _OURS.fullmatch(path.name) and path.name not in used:
                    path.unlink()
