"""Counting every occurrence of an event while the history gets at most one entry a minute for it."""

from msgspec import Struct
from msgspec.structs import replace

from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.rounds.book import Book
from gpuwatchd.rounds.bookmarks import read_bookmark, write_bookmark

_WINDOW_SECONDS = 60


class _Storm(Struct, frozen=True):
    source: Source
    noted: float
    # The latest occurrence since then, with the count of all of them.
    unnoted: Finding | None = None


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
            storms[key] = _Storm(source, book.now)
    write_bookmark(book.ledger, "storms", storms)


def close_storms(book: Book) -> None:
    lasting = {}
    for key, storm in _read(book).items():
        if 0 <= book.now - storm.noted < _WINDOW_SECONDS:
            lasting[key] = storm
        elif storm.unnoted:
            book.note("failure", storm.unnoted, storm.source)
            lasting[key] = _Storm(storm.source, book.now)
    write_bookmark(book.ledger, "storms", lasting)


def _read(book: Book) -> dict[str, _Storm]:
    return read_bookmark(book.ledger, "storms", dict[str, _Storm]) or {}
