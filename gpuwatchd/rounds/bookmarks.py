"""What a reader keeps in the ledger, in a shape of its own."""

from typing import TypeVar

import msgspec

from gpuwatchd.model.ledger import Ledger
from gpuwatchd.model.records import Bookmark

T = TypeVar("T")


def read_bookmark(ledger: Ledger, reader: str, kind: type[T]) -> T | None:
    """None for one that is garbled too, so that its reader starts afresh instead of failing for ever."""
    try:
        return msgspec.json.decode(ledger.bookmarks[reader].position, type=kind)
    except (KeyError, msgspec.DecodeError):
        return None


def write_bookmark(ledger: Ledger, reader: str, position: object) -> None:
    ledger.bookmarks[reader] = Bookmark(reader=reader, position=msgspec.json.encode(position).decode())
