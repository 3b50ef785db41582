"""The daemon's end of the sampler: starting the child, asking it and replacing it."""

import contextlib
import itertools
import queue
import signal
import sys
import threading
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwatchd.host.protocol import Question, Request
from gpuwatchd.model.text import printable
from gpuwatchd.process.child import Child
from gpuwatchd.process.survivors import Survivor

# The child starts in /, from where a package that is not installed would not be found.
_BOOTSTRAP = "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; import {0}; {0}.main()"
_MODULE = "gpuwatchd.host.sampler.server"
_PACKAGE_ROOT = str(Path(__file__).parents[2])
_POLL_SECONDS = 0.02
# Keeps callers that ask many times a second from restarting a crashing sampler as often.
_SHORTEST_LIFE_SECONDS = 2.0

T = TypeVar("T")


class SamplerError(Exception):
    """The sampler gave no answer."""


class SamplerGone(SamplerError):
    """The sampler has ended."""


class _Answer(msgspec.Struct):
    number: int
    body: msgspec.Raw


class SamplerProcess:
    """A sampler child, which any thread may ask.

    One thread starts, feeds and stops it, since the kernel ties a child to the thread that started it.
    """

    def __init__(self, sysroot: str) -> None:
        self.started = time.monotonic()
        self.has_answered = False
        # Why it is no longer running.
        self.failure: str | None = None
        self._survivors: list[Survivor] = []
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._stopping = False
        self._unsent: list[bytes] = []
        self._waiting: dict[int, queue.SimpleQueue[msgspec.Raw | None]] = {}
        argv = [sys.executable, "-c", _BOOTSTRAP.format(_MODULE), _PACKAGE_ROOT, sysroot]
        self._thread = threading.Thread(target=self._run, args=(argv,), name="sampler", daemon=True)
        self._thread.start()

    def ask(self, request: Request, kind: type[T], timeout: float) -> T:
        mailbox: queue.SimpleQueue[msgspec.Raw | None] = queue.SimpleQueue()
        with self._changed:
            if self.failure:
                raise SamplerGone(self.failure)
            number = next(self._numbers)
            self._unsent.append(msgspec.json.encode(Question(number, request)) + b"\n")
            self._waiting[number] = mailbox
            self._changed.notify()
        try:
            body = _collect(mailbox, time.monotonic() + timeout)
            if body is None:
                raise SamplerGone(self.failure)
            return msgspec.json.decode(body, type=kind)
        except queue.Empty:
            raise SamplerError(f"the sampler did not answer within {timeout:.3g} s") from None
        except msgspec.DecodeError as error:
            raise SamplerError(f"the sampler's answer could not be read: {error}") from None
        finally:
            with self._changed:
                self._waiting.pop(number, None)

    def stop(self) -> list[Survivor]:
        """End the child, if that is still to do, and return whatever of it lives on."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()
        return [survivor for survivor in self._survivors if survivor.alive()]

    def _run(self, argv: list[str]) -> None:
        try:
            child = Child(argv)
        except OSError as error:
            self._fail(f"the sampler could not be started: {error}")
            return
        try:
            while self._feed(child) and not child.ended():
                self._deliver(child.read_lines(_POLL_SECONDS))
        finally:
            if self._stopping:
                self._fail("the sampler was stopped")
            self._survivors = child.stop()
            self._fail(_describe_exit(child))

    def _feed(self, child: Child) -> bool:
        with self._changed:
            # Sleeps while no one waits for an answer, so an idle daemon does not poll.
            self._changed.wait_for(lambda: self._waiting or self._stopping)
            child.send(b"".join(self._unsent))
            self._unsent.clear()
            return not self._stopping

    def _deliver(self, lines: list[bytes]) -> None:
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError), self._changed:
                answer = msgspec.json.decode(line, type=_Answer)
                self.has_answered = True
                if mailbox := self._waiting.pop(answer.number, None):
                    mailbox.put(answer.body)

    def _fail(self, reason: str) -> None:
        with self._changed:
            self.failure = self.failure or reason
            for mailbox in self._waiting.values():
                mailbox.put(None)


class SamplerSlot:
    """Keeps at most one sampler, and decides when another may replace it."""

    def __init__(self, sysroot: str) -> None:
        self._sysroot = sysroot
        self._lock = threading.Lock()
        self._sampler: SamplerProcess | None = None
        # Counts calls of `close`. Work begun before one must not start a sampler after it.
        self.epoch = 0
        self.inherited: list[Survivor] = []

    def get(self, epoch: int, *, urgent: bool = False) -> SamplerProcess:
        """The running sampler, or a new one. An urgent caller does not wait while one is being stopped."""
        if not self._lock.acquire(timeout=0.05 if urgent else -1):
            raise SamplerError("the sampler is being replaced")
        try:
            if epoch != self.epoch:
                raise SamplerError("the sampler was stopped")
            old = self._sampler
            if old and not old.failure:
                return old
            if old and urgent and time.monotonic() - old.started < _SHORTEST_LIFE_SECONDS:
                raise SamplerError(old.failure)
            if survivors := (old and old.stop()) or [each for each in self.inherited if each.alive()]:
                raise SamplerError(f"the last sampler (PID {survivors[0].pid}) is stuck and cannot be killed")
            self._sampler = SamplerProcess(self._sysroot)
            return self._sampler
        finally:
            self._lock.release()

    def retire(self, sampler: SamplerProcess) -> None:
        with self._lock:
            sampler.stop()

    def close(self) -> list[Survivor]:
        with self._lock:
            self.epoch += 1
            survivors = self._sampler.stop() if self._sampler else []
            if not survivors:
                self._sampler = None
            return survivors


def _collect(mailbox: queue.SimpleQueue[T], deadline: float) -> T:
    while True:
        try:
            return mailbox.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            # On Python 3.10 a step of the wall clock ends the wait early.
            if time.monotonic() >= deadline:
                raise


def _describe_exit(child: Child) -> str:
    status = child.returncode or 0
    ending = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    last_line = printable(child.output.text().strip().rpartition("\n")[2], 200)
    return f"the sampler {ending}" + (f": {last_line}" if last_line else "")
