"""Calls that may never return. Each runs on a thread of its own, and none is stacked on one still running."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from gpuwatchd.host.attributes import read_text
from gpuwatchd.model.text import printable

# Quick calls then run one after another, which costs far less CPU than taking turns at the GIL.
_HEAD_START_SECONDS = 0.02

T = TypeVar("T")


class CallFailed(Exception):
    """A call raised an exception or did not return."""


class CallHung(CallFailed):
    """A call did not return by its deadline."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"no answer for {seconds:.3g} s" if seconds < 1 else f"no answer for {seconds:.0f} s"
        )
        self.seconds = seconds


class Call(Generic[T]):
    """A function that runs on a thread of its own, and is waited for only until a deadline."""

    _value: T

    def __init__(self, work: Callable[[], T], timeout: float) -> None:
        self._started = time.monotonic()
        self._deadline = self._started + timeout
        self._ended: float | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._ended is None

    @property
    def overdue(self) -> bool:
        return self.running and time.monotonic() > self._deadline

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    @property
    def killable(self) -> bool:
        """Whether it sleeps in a way that a signal interrupts, unlike a thread inside a wedged driver."""
        status = read_text(f"/proc/self/task/{self._thread.native_id}/stat") or ""
        return status.rpartition(") ")[2].startswith("S")

    def wait(self, at_most: float) -> None:
        self._thread.join(max(0.0, min(at_most, self._deadline - time.monotonic())))

    def result(self) -> T:
        self.wait(math.inf)
        if self.running:
            raise CallHung(self.seconds)
        if self._error:
            raise CallFailed(printable(f"{type(self._error).__name__}: {self._error}", 300))
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        self._ended = time.monotonic()


class Calls:
    """The latest call under each key, so that a stuck one is never started a second time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[Hashable, Call[Any]] = {}

    def start(self, key: Hashable, work: Callable[[], T], timeout: float) -> Call[T]:
        """Start `work`, unless the last call under `key` is still running: then return that one."""
        with self._lock:
            call = self._latest.get(key)
            if call is None or not call.running:
                call = self._latest[key] = Call(work, timeout)
        call.wait(_HEAD_START_SECONDS)
        return call

    def any_running(self) -> bool:
        with self._lock:
            return any(call.running for call in self._latest.values())

    def overdue(self) -> list[Call[Any]]:
        with self._lock:
            return [call for call in self._latest.values() if call.overdue]
