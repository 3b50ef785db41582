"""A case's further Python processes, started afresh because a GPU context does not survive a fork."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from typing import Mapping, Sequence

from .errors import ChildError

_KEPT_BYTES = 32 << 10
_CHUNK_BYTES = 64 << 10
_POLL_SECONDS = 0.05
# Drops the current folder from the path, where a stray torch.py might lie, and the tag from the arguments.
_PREAMBLE = "import sys;sys.path[:]=filter(None,sys.path);sys.argv.pop()\n"


class PythonChild:
    """A child process that runs `code` with the worker's interpreter, variables and GPU pinning."""

    def __init__(
        self, name: str, code: str, arguments: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self._output = b""
        # The worker's tag ends the command line, or the daemon would take the process for an arriving job.
        argv = [sys.executable, "-u", "-c", _PREAMBLE + code, *arguments, sys.argv[-1]]
        self.process = subprocess.Popen(
            argv,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self.process.stdout is not None
        self._pipe = self.process.stdout

    def read(self, timeout: float) -> bool:
        """Take what the child has printed, and return whether there was anything."""
        if not select.select([self._pipe], [], [], timeout)[0]:
            return False
        data = os.read(self._pipe.fileno(), _CHUNK_BYTES)
        if not data:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout)
        self._output = (self._output + data)[-_KEPT_BYTES:]
        # Passed on at once, because after a hang the worker's own output is all that the daemon has.
        print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        return bool(data)

    def raise_if_failed(self) -> None:
        # Not to the end of the pipe, which something that the child left running may hold open.
        for _ in range(16):
            if not self.read(0):
                break
        status, output = self.process.returncode, self._output.decode(errors="replace")
        if status > 0:
            raise ChildError("error", f"{self.name} exited with status {status}", output)
        if status < 0:
            known = {number.value: number.name for number in signal.Signals}
            raise ChildError(
                "crash", f"{self.name} died of {known.get(-status, f'signal {-status}')}", output
            )

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def wait_for_all(children: Sequence[PythonChild]) -> None:
    """Raise for the first that fails, and end the others, which would wait for it for ever."""
    running = list(children)
    try:
        while running:
            for child in list(running):
                child.read(_POLL_SECONDS / len(running))
                if child.process.poll() is not None:
                    running.remove(child)
                    child.raise_if_failed()
    finally:
        for child in children:
            child.close()
