"""Following the kernel's log through /dev/kmsg."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

# The device gives one record a read, and refuses a buffer that is too small for it.
_READ_BYTES = 1 << 16
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,20}),(\d{1,20}),[^;]{0,200};(.*)", re.DOTALL)
# Priorities from here on are those of user space, which can write here too but cannot claim to be the kernel.
_FIRST_USER_PRIORITY = 8
_BATCH_RECORDS = 20_000
_BATCHES_TO_THE_END = 50


class KernelRecord(NamedTuple):
    """One message of the kernel's log."""

    sequence: int
    uptime_seconds: float
    # Empty for what user space wrote.
    message: str


def parse_record(line: bytes) -> KernelRecord | None:
    match = _RECORD.fullmatch(line)
    if match is None:
        return None
    message = match[4].decode(errors="replace") if int(match[1]) < _FIRST_USER_PRIORITY else ""
    return KernelRecord(int(match[2]), int(match[3]) / 1e6, message)


class KernelLog:
    """A non-blocking reader of /dev/kmsg. It starts at the oldest record that the kernel still has."""

    def __init__(self, sysroot: Path) -> None:
        self.path = sysroot / "dev/kmsg"
        self._descriptor: int | None = None
        self._partial = b""

    def read(self, limit: int) -> list[KernelRecord]:
        """The records that are there now, or a little over `limit` of them. Raises OSError."""
        records: list[KernelRecord] = []
        try:
            while len(records) < limit and (data := self._read_some()):
                *lines, partial = (self._partial + data).split(b"\n")
                self._partial = partial[:_READ_BYTES]
                records += filter(None, map(parse_record, lines))
        except OSError:
            self.close()
            raise
        return records

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._partial = None, b""

    def _read_some(self) -> bytes:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        while True:
            try:
                return os.read(self._descriptor, _READ_BYTES)
            except BlockingIOError:
                return b""
            except BrokenPipeError:
                # Records were overwritten. The next read goes on, and the gap in the sequence tells how many.
                continue


def last_sequence(sysroot: Path) -> int | None:
    """The number of the kernel's newest record: -1 if it has none, and None if the log cannot be read."""
    with contextlib.suppress(OSError), contextlib.closing(KernelLog(sysroot)) as log:
        last = -1
        # Bounded, since a storm may add records as fast as they are read.
        for _ in range(_BATCHES_TO_THE_END):
            records = log.read(_BATCH_RECORDS)
            last = records[-1].sequence if records else last
            if len(records) < _BATCH_RECORDS:
                return last
    return None
