"""Changing the stored state, and handing evidence to the state machine."""

import contextlib
from collections.abc import Iterator

from gpuwatchd.state.clock import follow_clock
from gpuwatchd.state.conditions.evidence import Evidence
from gpuwatchd.state.conditions.machine import advance
from gpuwatchd.state.journal import Journal
from gpuwatchd.state.storage.database import Store


class Transaction(Journal):
    """An open change to the state. Its body must do no I/O, because every other writer waits for it."""

    def apply(self, evidence: Evidence) -> None:
        vars(self.state).update(vars(advance(self.state, evidence, self.now, self.boot_id)))


@contextlib.contextmanager
def open_transaction(store: Store, boot_id: str | None) -> Iterator[Transaction]:
    with store.changing() as state:
        yield Transaction(state, follow_clock(state), boot_id)
