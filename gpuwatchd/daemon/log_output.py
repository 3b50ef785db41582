"""The daemon's log on standard error: for a terminal, for journald, or as JSON lines."""

import json
import logging
import os
import sys
import threading
from datetime import datetime, timezone

from gpuwatchd.config.serving import LogFormat
from gpuwatchd.model.text import printable
from gpuwatchd.process.standard_error import QueuedHandler

# What a record may carry in `extra`.
_FIELDS = ("gpu", "environment", "cause", "blame", "severity", "health")
# journald cuts a line at 48 KiB, and would read a priority from the start of the rest.
_MAX_CHARACTERS = 4000
_SYSLOG_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))


class _Lines(logging.Formatter):
    def lines(self, record: logging.LogRecord) -> list[str]:
        """The message as one line, then any traceback, prefixed so that no line of it looks like a record."""
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        return [
            printable(record.getMessage(), _MAX_CHARACTERS),
            *(printable(f"| {line}", _MAX_CHARACTERS) for line in traceback.splitlines()),
        ]


class _Text(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%dT%H:%M:%S")
        return f"{when} {record.levelname} " + "\n".join(self.lines(record))


class _Journal(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        priority = next((number for level, number in _SYSLOG_PRIORITIES if record.levelno >= level), 7)
        return "\n".join(f"<{priority}>{line}" for line in self.lines(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": printable(record.getMessage(), _MAX_CHARACTERS),
            **{name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)[-_MAX_CHARACTERS:]
        return json.dumps(entry)


class LogOutput:
    """Sends the log to standard error in the configured format, without ever blocking a caller.

    It takes JOURNAL_STREAM out of the environment, because a child's standard error is a pipe to us.
    """

    def __init__(self) -> None:
        self._is_journal = _is_standard_error(os.environ.pop("JOURNAL_STREAM", ""))
        self._handler = QueuedHandler()
        self.use("auto")
        logging.getLogger().addHandler(self._handler)
        logging.getLogger("gpuwatchd").setLevel(logging.INFO)
        logging.captureWarnings(True)
        threading.excepthook = _log_thread_failure
        sys.unraisablehook = _log_unraisable

    def use(self, style: LogFormat) -> None:
        if style == "auto":
            style = "journal" if self._is_journal else "text"
        self._handler.setFormatter({"text": _Text, "journal": _Journal, "json": _Json}[style]())

    def flush(self) -> None:
        self._handler.flush()


def _is_standard_error(stream: str) -> bool:
    """Whether JOURNAL_STREAM names our standard error.

    The variable outlives a redirection, as in a terminal that a systemd unit started.
    """
    try:
        ours = os.fstat(sys.stderr.fileno())
    except (OSError, AttributeError):
        return False
    return stream == f"{ours.st_dev}:{ours.st_ino}"


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    name = failure.thread.name if failure.thread else "unknown"
    logging.getLogger(__name__).error("the %s thread failed", name, exc_info=failure.exc_value)


def _log_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    logging.getLogger(__name__).error(
        "%s", failure.err_msg or "exception ignored", exc_info=failure.exc_value
    )
