"""Logging to standard error without ever waiting for it, since whatever reads it may have stopped."""

import contextlib
import logging
import os
import queue
import select
import sys
import time
from logging.handlers import QueueHandler, QueueListener

_MAX_WAITING_RECORDS = 1000
_FLUSH_SECONDS = 2.0
_POLL_SECONDS = 0.005


class QueuedHandler(QueueHandler):
    """Formats each record and leaves the writing to a thread. A full queue loses its oldest record."""

    def __init__(self, descriptor: int | None = None, limit: int = _MAX_WAITING_RECORDS) -> None:
        """`descriptor` is standard error's by default."""
        self._records: queue.Queue[logging.LogRecord] = queue.Queue(limit)
        super().__init__(self._records)
        self.dropped = 0
        self._gave_up = False
        writer = _Writer(_standard_error() if descriptor is None else descriptor, self)
        # Never stopped: that would join a thread which may be stuck in a write.
        QueueListener(self._records, writer).start()

    def enqueue(self, record: logging.LogRecord) -> None:
        # The handler's lock is held, so no other thread can take the room that this makes.
        if self._records.full():
            with contextlib.suppress(queue.Empty):
                self._records.get_nowait()
                self._records.task_done()
                self.dropped += 1
        self._records.put_nowait(record)

    def flush(self) -> None:
        """Wait briefly for the queue to be written, unless that has been in vain before."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._records.unfinished_tasks and not self._gave_up:
            time.sleep(_POLL_SECONDS)
            self._gave_up = time.monotonic() > deadline

    def handleError(self, record: logging.LogRecord) -> None:
        """The standard one prints to standard error."""
        self.dropped += 1


class _Writer(logging.Handler):
    """Writes formatted records to a descriptor, and says where some are missing.

    It avoids `sys.stderr` and its own lock, because Python waits for both as it exits.
    """

    def __init__(self, descriptor: int | None, source: QueuedHandler) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._source = source
        self._unwritten = self._reported = 0

    def handle(self, record: logging.LogRecord) -> bool:
        lost = self._source.dropped + self._unwritten
        if lost > self._reported and self._write(self._notice(lost - self._reported)):
            self._reported = lost
        if not self._write(record.getMessage()):
            self._unwritten += 1
        return True

    def _notice(self, count: int) -> str:
        message = "%d log records were dropped, because standard error did not take them"
        return self._source.format(
            logging.LogRecord(__name__, logging.WARNING, "", 0, message, (count,), None)
        )

    def _write(self, line: str) -> bool:
        if self._descriptor is None:
            return False
        unsent = f"{line}\n".encode(errors="backslashreplace")
        while unsent:
            try:
                unsent = unsent[os.write(self._descriptor, unsent) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                return False
        return True


def _standard_error() -> int | None:
    # If it was closed at the start, descriptor 2 is by now some other file.
    try:
        return sys.stderr.fileno()
    except (OSError, ValueError, AttributeError):
        return None
