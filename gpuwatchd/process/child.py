"""A child process that can never block its parent."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuwatchd.process.output import CappedOutput
from gpuwatchd.process.survivors import Survivor, group_members

_LAUNCHER = str(Path(__file__).with_name("launcher.py"))
_MAX_LINE_BYTES = 4 << 20
_MAX_UNREAD_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 16
_KILL_WAIT_SECONDS = 3.0
_POLL_SECONDS = 0.02


class Child:
    """A child process with non-blocking pipes and capped output.

    It runs in a process group of its own, with `/` as its folder and no core dumps. The kernel sends it
    SIGTERM when the *thread* that started it ends, so start it from one that outlives it.
    """

    def __init__(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> None:
        stdin, self._stdin = os.pipe()
        self._stdout, stdout = os.pipe()
        self._stderr, stderr = os.pipe()
        self._open = {self._stdin, self._stdout, self._stderr}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _LAUNCHER, str(os.getpid()), user or "", *argv],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=env,
                cwd="/",
                start_new_session=True,
            )
        except BaseException:
            self._close(*self._open)
            raise
        finally:
            for descriptor in (stdin, stdout, stderr):
                os.close(descriptor)
        for descriptor in self._open:
            os.set_blocking(descriptor, False)
        self.output = CappedOutput()
        self._unsent = b""
        self._partial_line = b""
        self._lines: list[bytes] = []
        self._unread_bytes = 0

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def returncode(self) -> int | None:
        """The exit status, negative for a signal. Known only after `stop`."""
        return self._process.returncode

    def ended(self) -> bool:
        if self.returncode is not None:
            return True
        # Leaves the zombie in place, so that its group's number is not reused before `stop` signals it.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def send(self, data: bytes) -> None:
        """Queue `data` for standard input; `read_lines` delivers it."""
        self._unsent += data

    def read_lines(self, timeout: float) -> list[bytes]:
        """Wait up to `timeout` for any activity, then return standard output's new lines, perhaps none.

        Standard error goes to `output`.
        """
        if not self._lines:
            self._pump(timeout)
        lines, self._lines, self._unread_bytes = self._lines, [], 0
        return lines

    def stop(self, grace: float = 2.0) -> list[Survivor]:
        """End the whole group and return whatever would not die. `read_lines` then gives its last lines."""
        if self.returncode is not None:
            return []
        self._close(self._stdin)
        survivors = self._signal_and_wait(signal.SIGTERM, grace)
        if survivors:
            survivors = self._signal_and_wait(signal.SIGKILL, _KILL_WAIT_SECONDS)
        if self._process.poll() is not None:
            self._reap_orphans()
        # Bounded, because a process that left the group may still be writing.
        for _ in range(32):
            if not self._pump(0):
                break
        self._close(*self._open)
        return survivors

    def hang_up(self) -> None:
        """Close the pipes without waiting for the child. Only `kill` and `reap` are of use afterwards."""
        self._close(*self._open)

    def kill(self) -> None:
        """Send SIGKILL to a child that has no children, and hang up."""
        self._process.kill()
        self.hang_up()

    def reap(self, timeout: float = 0.0) -> bool:
        """Collect the child if it ends within `timeout`, and return whether it has."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self.returncode is not None

    def _reap_orphans(self) -> None:
        """As a container's first process we inherit the group's orphans, and nobody else would."""
        with contextlib.suppress(ChildProcessError):
            while os.waitid(os.P_PGID, self.pid, os.WEXITED | os.WNOHANG):
                pass

    def _signal_and_wait(self, number: int, timeout: float) -> list[Survivor]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if self.ended() and not group_members(self.pid):
                return []
            self._pump(_POLL_SECONDS)
        return group_members(self.pid)

    def _pump(self, timeout: float) -> bool:
        with selectors.PollSelector() as selector:
            for descriptor in self._open - {self._stdin}:
                selector.register(descriptor, selectors.EVENT_READ)
            if self._unsent and self._stdin in self._open:
                selector.register(self._stdin, selectors.EVENT_WRITE)
            # With every pipe closed nothing would wake us when the child ends.
            ready = selector.select(timeout if selector.get_map() else min(timeout, _POLL_SECONDS))
        for key, _ in ready:
            if key.fd == self._stdin:
                self._write()
            else:
                self._read(key.fd)
        return bool(ready)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._stdin, self._unsent) :]
        except BrokenPipeError:
            self._close(self._stdin)

    def _read(self, descriptor: int) -> None:
        data = os.read(descriptor, _CHUNK_BYTES)
        if not data:
            self._close(descriptor)
        # Lines pile up only while a child that floods its output is being stopped.
        if descriptor == self._stderr or self._unread_bytes > _MAX_UNREAD_BYTES:
            self.output.add(data)
            return
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if not data or len(self._partial_line) > _MAX_LINE_BYTES:
            lines.append(self._partial_line)
            self._partial_line = b""
        self._lines += filter(None, lines)
        self._unread_bytes += sum(map(sys.getsizeof, lines))

    def _close(self, *descriptors: int) -> None:
        for descriptor in self._open.intersection(descriptors):
            self._open.remove(descriptor)
            os.close(descriptor)
