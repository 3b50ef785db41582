"""Counting every occurrence of an event while the history gets at most one entry a minute for it."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.records import Storm
from gpuwatchd.state.conditions.transaction import Book
from gpuwatchd.state.cursors import STORMS, read_bookmark, write_bookmark

_WINDOW_SECONDS = 60


def note_occurrences(book: Book, source: Source, findings: list[Finding]) -> None:
    """Each finding's `count` is how often it occurred."""
    storms = _read(book)
    for found in findings:
        book.count_failure(found, source, found.count)
        key = f"{source}|{found.gpu}|{found.cause}|{found.subject}"
        if storm := storms.get(key):
            count = found.count + (storm.unnoted.count if storm.unnoted else 0)
            storms[key] = replace(storm, unnoted=replace(plain(found), count=count))
        else:
            book.note("failure", found, source)
            storms[key] = Storm(source, book.now)
    write_bookmark(book.ledger, STORMS, storms)


def close_storms(book: Book) -> None:
    lasting = {}
    for key, storm in _read(book).items():
        if 0 <= book.now - storm.noted < _WINDOW_SECONDS:
            lasting[key] = storm
        elif storm.unnoted:
            book.note("failure", storm.unnoted, storm.source)
            lasting[key] = Storm(storm.source, book.now)
    write_bookmark(book.ledger, STORMS, lasting)


def _read(book: Book) -> dict[str, Storm]:
    return read_bookmark(book.ledger, STORMS, dict[str, Storm]) or {}
