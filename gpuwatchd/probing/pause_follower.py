"""Noticing other processes' pauses on a thread of its own, so that a worker's supervisor never waits."""

import contextlib
import threading
import time
from collections.abc import Iterator

from gpuwatchd.state.storage.database import Store

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def following_pauses(store: Store) -> Iterator[None]:
    """Keep `store.last_known_pauses` current."""
    done = threading.Event()

    def follow() -> None:
        while not done.is_set():
            store.pauses()
            # Not Event.wait, whose timeout follows the wall clock on Python 3.10.
            time.sleep(_POLL_SECONDS)

    # Never joined, since it may be waiting for the database.
    threading.Thread(target=follow, name="pauses", daemon=True).start()
    try:
        yield
    finally:
        done.set()
