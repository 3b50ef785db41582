"""The brake's refusal to drain this host, stored so that the daemon can show it and alert on it."""

from collections.abc import Sequence

from gpuwatchd.model.records import Condition, WithheldDrain
from gpuwatchd.model.state import State
from gpuwatchd.state.cursors import BRAKE, read_cursor, write_cursor
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.transaction import open_transaction


def note_brake(store: Store, refusal: str | None) -> None:
    """Record why a drain was withheld just now or, for None, that none is."""
    with open_transaction(store, None) as transaction:
        if refusal:
            write_cursor(transaction.state, BRAKE, WithheldDrain(refusal, transaction.now))
        else:
            transaction.state.bookmarks.pop(BRAKE, None)


def withheld_drain(state: State, faults: Sequence[Condition]) -> str | None:
    """The latest refusal, for as long as one of the faults that it was about still holds."""
    withheld = read_cursor(state, BRAKE, WithheldDrain)
    return withheld.reason if withheld and any(each.since <= withheld.time for each in faults) else None
