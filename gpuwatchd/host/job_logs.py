"""Following job logs by glob, through rotation. Anyone can write them, so every read is bounded."""

import contextlib
import glob
import os
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec import Struct

MAX_FILES = 2000
MAX_BYTES_A_PASS = 8 << 20
_MAX_MATCHES = 100_000
_MAX_OPEN_FILES = 200
# A failure is printed in one burst. Reading waits for its end, so that an echo is not taken for the root.
_QUIET_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 30.0
_KEEP_OPEN_SECONDS = 600
_MARK_BYTES = 256
_COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zip")


class FilePosition(Struct, frozen=True, array_like=True):
    """How far one log file has been read."""

    offset: int
    # The checksum of the bytes just before `offset`. It changes when the file is emptied or replaced.
    mark: int


class Positions(Struct, kw_only=True):
    """How far all job logs have been read. It is stored, so a restart reads nothing twice."""

    # Those already followed. What a newly configured pattern matches was written earlier, and is skipped.
    patterns: list[str] = []
    # By inode, which a rename keeps.
    files: dict[str, FilePosition] = {}


@dataclass
class _Growing:
    size: int
    changed: float
    waiting_since: float


class JobLogs:
    """Follows the files that match some glob patterns, and yields what is added to them."""

    def __init__(self, patterns: Sequence[str], positions: Positions) -> None:
        self.positions = positions
        self._patterns = list(patterns)
        # Recently written files stay open, so that their last lines are read even after a rename or removal.
        self._open: dict[str, tuple[str, int]] = {}
        self._growing: dict[str, _Growing] = {}

    def read(self) -> Iterator[tuple[str, bytes]]:
        """Yield the path and the new text of each log that has some."""
        matched = self._matches()
        for identity, (path, descriptor) in list(self._open.items()):
            if identity not in matched:
                with contextlib.suppress(OSError):
                    yield path, self._take(identity, descriptor)
                self._close(identity)
        for identity, (path, details, old_news) in matched.items():
            with contextlib.suppress(OSError):
                if text := self._follow(identity, path, details, old_news):
                    yield path, text
        self.positions.patterns = self._patterns
        # A folder that is gone for a moment, as with its file server, must not come back as news.
        if not any(map(_is_out_of_reach, self._patterns)) or len(self.positions.files) > 2 * MAX_FILES:
            self.positions.files = {
                key: place for key, place in self.positions.files.items() if key in matched
            }
        self._growing = {key: state for key, state in self._growing.items() if key in matched}

    def close(self) -> None:
        for identity in list(self._open):
            self._close(identity)

    def _matches(self) -> dict[str, tuple[str, os.stat_result, bool]]:
        found = {}
        for pattern in self._patterns:
            for path in islice(glob.iglob(pattern, recursive=True), _MAX_MATCHES):
                with contextlib.suppress(OSError):
                    details = os.lstat(path)
                    if stat.S_ISREG(details.st_mode) and not path.endswith(_COMPRESSED):
                        found[_identity(details)] = (path, details, pattern not in self.positions.patterns)
        newest = sorted(found, key=lambda identity: -found[identity][1].st_mtime)[:MAX_FILES]
        return {identity: found[identity] for identity in newest}

    def _follow(self, identity: str, path: str, details: os.stat_result, old_news: bool) -> bytes:
        position = self.positions.files.get(identity)
        recent = time.time() - details.st_mtime < _KEEP_OPEN_SECONDS
        if position and position.offset == details.st_size and not recent:
            self._close(identity)
            return b""
        if identity not in self._open:
            # Never through a link, which could point root at any file.
            self._open[identity] = (
                path,
                os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY),
            )
        descriptor = self._open[identity][1]
        try:
            if _identity(os.fstat(descriptor)) != identity:
                raise FileNotFoundError(path)
            if position is None and old_news:
                self.positions.files[identity] = FilePosition(
                    details.st_size, _mark(descriptor, details.st_size)
                )
            return self._take(identity, descriptor) if self._has_settled(identity, details.st_size) else b""
        finally:
            if not recent or len(self._open) > _MAX_OPEN_FILES:
                self._close(identity)

    def _has_settled(self, identity: str, size: int) -> bool:
        now = time.monotonic()
        state = self._growing.setdefault(identity, _Growing(size, now, now))
        if state.size != size:
            state.size, state.changed = size, now
        if now - state.changed < _QUIET_SECONDS and now - state.waiting_since < _LONGEST_WAIT_SECONDS:
            return False
        state.waiting_since = now
        return True

    def _take(self, identity: str, descriptor: int) -> bytes:
        position = self.positions.files.get(identity)
        start = position.offset if position and _mark(descriptor, position.offset) == position.mark else 0
        # A log that grows faster than this has its end read, which is where a failure is.
        start = max(start, os.fstat(descriptor).st_size - MAX_BYTES_A_PASS)
        text = os.pread(descriptor, MAX_BYTES_A_PASS, start)
        end = start + len(text)
        self.positions.files[identity] = FilePosition(end, _mark(descriptor, end))
        return text

    def _close(self, identity: str) -> None:
        if identity in self._open:
            os.close(self._open.pop(identity)[1])


def _is_out_of_reach(pattern: str) -> bool:
    return next(glob.iglob(os.path.join(os.path.dirname(pattern), "*"), recursive=True), None) is None


def _identity(details: os.stat_result) -> str:
    # Not the device number, which a network file system changes with every mount.
    return f"{details.st_ino}:{details.st_uid}"


def _mark(descriptor: int, offset: int) -> int:
    start = max(0, offset - _MARK_BYTES)
    return zlib.crc32(os.pread(descriptor, offset - start, start))
