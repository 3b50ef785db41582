"""A backup of the essential records, for when the database cannot be read or has lost its last changes."""

import contextlib
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuwatchd.machines.files import is_root_in_users_folder, write_atomically
from gpuwatchd.model.records import Cursor
from gpuwatchd.model.state import State
from gpuwatchd.state.storage.connection import Tables
from gpuwatchd.state.storage.folder import STATE_FILE_MODE
from gpuwatchd.state.storage.schema import RECORD_TABLES

# The name of the cursor that numbers the backups. The database gets each number before the backup does.
# "spare" is the stored word for the backup, here and in its file's suffix.
GENERATION = "spare"
# Probe records are large, and the next round renews them.
_TABLES = [table for table in RECORD_TABLES if table != "probes"]
_COUNTERS_SECONDS = 600


class _File(Struct):
    written: float
    tables: dict[str, list[msgspec.Raw]]


def generation(bookmarks: dict[str, Cursor]) -> int:
    position = bookmarks[GENERATION].position if GENERATION in bookmarks else ""
    return int(position) if position.isdecimal() else 0


class Backup:
    """The backup file beside the database, with every record table except the probe records.

    It is written at once when a condition, pause or GPU comes or goes, and every ten minutes for the
    counters.
    """

    def __init__(self, database: Path) -> None:
        self._path = database.with_suffix(".spare")
        self._key_facts: object = _key_facts(State())
        self._written = time.time()

    def read(self) -> Tables | None:
        self._key_facts = _key_facts(State())
        try:
            file = msgspec.json.decode(self._path.read_bytes(), type=_File)
            records = {
                table: [msgspec.json.decode(body, type=RECORD_TABLES[table]) for body in bodies]
                for table, bodies in file.tables.items()
                if table in _TABLES
            }
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        tables: Tables = {table: {each.key: each for each in records.get(table, ())} for table in _TABLES}
        self._key_facts, self._written = _key_facts(State(**tables)), file.written  # type: ignore[arg-type]
        return tables

    def is_due(self, state: State) -> bool:
        return _key_facts(state) != self._key_facts or abs(time.time() - self._written) > _COUNTERS_SECONDS

    def advance_generation(self, state: State) -> None:
        number = generation(state.bookmarks) + 1
        state.bookmarks[GENERATION] = Cursor(reader=GENERATION, position=str(number))

    def write(self, state: State) -> None:
        """Write the backup, under the write lock, after committing what `advance_generation` changed."""
        now, path = time.time(), self._path
        tables = {table: list(getattr(state, table).values()) for table in _TABLES}
        try:
            write_atomically(
                path,
                msgspec.json.encode({"written": now, "tables": tables}),
                replace=True,
                like_folder=is_root_in_users_folder(path.parent),
                mode=STATE_FILE_MODE,
                draft=f"{path.name}-draft",
            )
        except OSError:
            # An outdated copy could bring back a condition that has been cleared.
            with contextlib.suppress(OSError):
                path.unlink()
            self._key_facts = None
        else:
            self._key_facts, self._written = _key_facts(state), now


def _key_facts(state: State) -> object:
    conditions = {
        key: (each.severity, each.blame, each.cleared_by, each.suspends)
        for key, each in state.conditions.items()
    }
    return conditions, dict(state.holds), {key: known.gpu.uuid for key, known in state.gpus.items()}
