"""This process's copy of the stored records, merged with what other processes store meanwhile."""

from typing import Any

from msgspec.structs import replace

from gpuwatchd.model.records import StoredCounter
from gpuwatchd.model.state import State
from gpuwatchd.state.storage.backup import GENERATION
from gpuwatchd.state.storage.connection import FileIdentity, Tables
from gpuwatchd.state.storage.schema import RECORD_TABLES

Records = dict[str, Any]


class RecordCache:
    """The records in memory, and what they were when last read or saved. It does no I/O and takes no lock."""

    def __init__(self) -> None:
        self.state = State()
        self.saved: Tables = {table: {} for table in RECORD_TABLES}
        # The identity of the file that `saved` was read from.
        self.source: FileIdentity | None = None
        # Set when that file is known to be gone. Identities alone cannot tell, since an inode may be reused.
        self.source_was_replaced = False
        # Counts the merges.
        self.revision = 0

    def tables(self) -> Tables:
        return {table: dict(getattr(self.state, table)) for table in RECORD_TABLES}

    def copy(self) -> State:
        return State(**self.tables(), new_events=list(self.state.new_events))

    def restore(self, earlier: State) -> None:
        """In place, since an enclosing transaction goes on with the same object."""
        vars(self.state).update(vars(earlier))

    def unsaved(self, table: str) -> tuple[Records, set[str]]:
        """The table's records that have changed, and its keys that have gone."""
        return _changes(self.saved[table], getattr(self.state, table))

    def mark_saved(self) -> None:
        self.state.new_events.clear()
        self.saved = self.tables()

    def merge(self, stored: Tables, source: FileIdentity | None) -> None:
        """Merge in what a file contains now, keeping our unsaved changes."""
        rebuilt = self.source_was_replaced or self.source not in (None, source)
        for table, records in stored.items():
            ours = getattr(self.state, table)
            setattr(self.state, table, _merged(table, self.saved[table], ours, records, rebuilt=rebuilt))
        self.saved, self.source, self.source_was_replaced = stored, source, False
        self.revision += 1


def _changes(saved: Records, ours: Records) -> tuple[Records, set[str]]:
    changed = {key: record for key, record in ours.items() if saved.get(key) != record}
    return changed, saved.keys() - ours.keys()


def _merged(table: str, saved: Records, ours: Records, stored: Records, *, rebuilt: bool) -> Records:
    """Three-way merge. `ours` started from `saved`; a file `rebuilt` since may have lost records."""
    changed, removed = _changes(saved, ours)
    if rebuilt and table in ("tallies", "bookmarks"):
        changed = dict(ours)
    elif rebuilt and table == "probes":
        changed |= {key: record for key, record in ours.items() if key not in stored}
    if table == "bookmarks" and GENERATION in stored:
        changed.pop(GENERATION, None)
    if table == "tallies":
        changed = {key: _both_counts(saved.get(key), each, stored.get(key)) for key, each in changed.items()}
    return {key: stored[key] for key in stored if key not in removed} | changed


def follows_a_log(counter: StoredCounter) -> bool:
    """Whether it counts log lines. A merge does not add those up: both processes read the same lines."""
    return counter.metric == "kernel_records_lost" or counter.labels.get("source") in ("kernel", "job")


def _both_counts(
    saved: StoredCounter | None, ours: StoredCounter, stored: StoredCounter | None
) -> StoredCounter:
    if stored is None or follows_a_log(ours):
        return ours
    return replace(ours, value=ours.value + max(0, stored.value - (saved.value if saved else 0)))
