"""Counting every occurrence of an event while the history gets at most one entry a minute for it."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.records import Storm
from gpuwatchd.state.cursors import STORMS, read_cursor, write_cursor
from gpuwatchd.state.journal import Journal

_WINDOW_SECONDS = 60


def note_occurrences(
    journal: Journal, source: Source, findings: Sequence[Finding], *, uncounted_because: str | None = None
) -> None:
    """Count each finding `count` times. Write a history entry only if it has no storm open."""
    storms = _read(journal)
    for found in findings:
        key = f"{source}|{found.gpu}|{found.cause}|{found.subject}"
        if uncounted_because:
            key += f"|{uncounted_because}"
        else:
            journal.count_failure(found, source, found.count)
        if storm := storms.get(key):
            count = found.count + (storm.unnoted.count if storm.unnoted else 0)
            storms[key] = replace(storm, unnoted=replace(plain(found), count=count))
        else:
            journal.note("failure", found, source, reason=uncounted_because)
            storms[key] = Storm(source, journal.now, reason=uncounted_because)
    write_cursor(journal.state, STORMS, storms)


def close_storms(journal: Journal) -> None:
    lasting = {}
    for key, storm in _read(journal).items():
        if 0 <= journal.now - storm.noted < _WINDOW_SECONDS:
            lasting[key] = storm
        elif storm.unnoted:
            journal.note("failure", storm.unnoted, storm.source, reason=storm.reason)
            lasting[key] = Storm(storm.source, journal.now, reason=storm.reason)
    write_cursor(journal.state, STORMS, lasting)


def _read(journal: Journal) -> dict[str, Storm]:
    return read_cursor(journal.state, STORMS, dict[str, Storm]) or {}
