"""Joining what this process has not yet saved with what others have stored meanwhile."""

from typing import Any

from msgspec.structs import replace

from gpuwatchd.model.records import Tally
from gpuwatchd.store.spare import GENERATION

Records = dict[str, Any]


def unsaved(saved: Records, ours: Records) -> tuple[Records, set[str]]:
    """The records that have changed, and the keys that have gone."""
    changed = {key: record for key, record in ours.items() if saved.get(key) != record}
    return changed, saved.keys() - ours.keys()


def merged(table: str, saved: Records, ours: Records, stored: Records, *, rebuilt: bool) -> Records:
    """`saved` is what `ours` started from. A file that was `rebuilt` since may have less than that."""
    changed, removed = unsaved(saved, ours)
    if rebuilt and table in ("tallies", "bookmarks"):
        changed = dict(ours)
    elif rebuilt and table == "probes":
        changed |= {key: record for key, record in ours.items() if key not in stored}
    if table == "bookmarks" and GENERATION in stored:
        changed.pop(GENERATION, None)
    if table == "tallies":
        changed = {key: _both_counts(saved.get(key), each, stored.get(key)) for key, each in changed.items()}
    return {key: stored[key] for key in stored if key not in removed} | changed


def follows_a_log(tally: Tally) -> bool:
    """Such a count goes with a reader's bookmark: two processes would have counted the same lines."""
    return tally.metric == "kernel_records_lost" or tally.labels.get("source") in ("kernel", "job")


def _both_counts(saved: Tally | None, ours: Tally, stored: Tally | None) -> Tally:
    if stored is None or follows_a_log(ours):
        return ours
    return replace(ours, value=ours.value + max(0, stored.value - (saved.value if saved else 0)))
