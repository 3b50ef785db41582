"""Counting every occurrence of an event while the history gets at most one entry a minute for it."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.records import Storm
from gpuwatchd.state.cursors import STORMS, read_cursor, write_cursor
from gpuwatchd.state.transaction import Transaction

_WINDOW_SECONDS = 60


def note_occurrences(transaction: Transaction, source: Source, findings: list[Finding]) -> None:
    """Count each finding `count` times. Write a history entry only if it has no storm open."""
    storms = _read(transaction)
    for found in findings:
        transaction.count_failure(found, source, found.count)
        key = f"{source}|{found.gpu}|{found.cause}|{found.subject}"
        if storm := storms.get(key):
            count = found.count + (storm.unnoted.count if storm.unnoted else 0)
            storms[key] = replace(storm, unnoted=replace(plain(found), count=count))
        else:
            transaction.note("failure", found, source)
            storms[key] = Storm(source, transaction.now)
    write_cursor(transaction.state, STORMS, storms)


def close_storms(transaction: Transaction) -> None:
    lasting = {}
    for key, storm in _read(transaction).items():
        if 0 <= transaction.now - storm.noted < _WINDOW_SECONDS:
            lasting[key] = storm
        elif storm.unnoted:
            transaction.note("failure", storm.unnoted, storm.source)
            lasting[key] = Storm(storm.source, transaction.now)
    write_cursor(transaction.state, STORMS, lasting)


def _read(transaction: Transaction) -> dict[str, Storm]:
    return read_cursor(transaction.state, STORMS, dict[str, Storm]) or {}
