"""The processes that still wait for a file server, remembered so that no more pile up beside them."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gpuwatchd.process.child import Child
from gpuwatchd.process.survivors import Survivor

# A reader is left to wait, so that its exit shows at once that the server is back. But it would wait for ever
# on a mount that has been replaced, so it is killed after this long.
_RETRY_SECONDS = 120
_EXIT_SECONDS = 0.05


class _Waiting(NamedTuple):
    question: str
    reader: Child
    since: float


class StuckReaders:
    """By question: the readers that have not answered it, and the workers stuck on the same files."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._survivors: dict[str, list[Survivor]] = {}

    def add(self, question: str, reader: Child, since: float) -> None:
        reader.hang_up()
        with self._lock:
            self._waiting.append(_Waiting(question, reader, since))

    def add_survivors(self, question: str, survivors: list[Survivor]) -> None:
        with self._lock:
            self._survivors.setdefault(question, []).extend(survivors)

    def dismiss(self, reader: Child) -> None:
        """End a reader that has no question open. It is collected later if it does not end at once."""
        reader.kill()
        if not reader.reap(_EXIT_SECONDS):
            self.add("", reader, self._clock())

    def waiting_since(self, question: str) -> float | None:
        """When the oldest process that is still stuck on `question` began to wait, if there is one."""
        with self._lock:
            for each in self._waiting:
                if self._clock() - each.since > _RETRY_SECONDS:
                    each.reader.kill()
                    each.reader.reap(_EXIT_SECONDS)
            self._waiting = [each for each in self._waiting if not each.reader.reap()]
            if alive := [each for each in self._survivors.pop(question, ()) if each.alive()]:
                self._survivors[question] = alive
                return -math.inf
            return min((each.since for each in self._waiting if each.question == question), default=None)
