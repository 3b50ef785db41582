"""Signs of life from the threads that supervise workers, which tell long work from stuck work."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator


class Heartbeats:
    """When threads last showed progress, or were seen to be waiting within a deadline. It takes no lock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Of any thread.
        self.latest = -math.inf
        self._by_thread: dict[int, float] = {}

    def beat(self) -> None:
        self.latest = now = self._clock()
        if threading.get_ident() in self._by_thread:
            self._by_thread[threading.get_ident()] = now

    @contextlib.contextmanager
    def expected(self) -> Iterator[None]:
        """Follow this thread by itself meanwhile, so that the beats of others cannot hide its silence."""
        self._by_thread[threading.get_ident()] = self._clock()
        try:
            yield
        finally:
            self.beat()
            del self._by_thread[threading.get_ident()]

    def longest_silence(self) -> float:
        """The seconds since the last beat of the quietest thread of which beats are expected."""
        return self._clock() - min(self._by_thread.copy().values(), default=self._clock())


HEARTBEATS = Heartbeats()
