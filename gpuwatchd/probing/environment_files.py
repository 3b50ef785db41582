"""Reading an environment's files in a child with a deadline, because they may be on a dead file server."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from gpuwatchd.config.durations import Duration
from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.probing.payload import BOOTSTRAP
from gpuwatchd.probing.stuck_readers import StuckReaders
from gpuwatchd.process.child import Child
from gpuwatchd.process.heartbeat import HEARTBEATS
from gpuwatchd.process.survivors import Survivor

# For callers that cannot be interrupted, and that can do without an answer.
SHORT_TIMEOUT = Duration(5)
# Read at import, because an upgrade may replace the package under a running daemon.
_PROGRAM = Path(__file__).with_name("file_reader.py").read_bytes()
_ARGV = (sys.executable, "-I", "-S", "-c", BOOTSTRAP, "gpuwatchd-file-reader")
_POLL_SECONDS = 0.05
# Sound files answer well within this, so the results of an interrupted worker can still be vouched for.
_UNINTERRUPTED_SECONDS = 0.5
# What probes load, with each vendor's own. Installing anything else must neither cancel a round nor hide a
# failure.
_PACKAGES = ("torch", "pytorch", "triton", "transformers", "numpy")
_STUCK = StuckReaders()

# "unreachable" files may be sound, on a server that is down. Root has "refused" another user's code.
ProblemKind = Literal["missing", "unreachable", "refused"]


class FilesError(UsageError):
    """The files cannot be used."""

    def __init__(self, kind: ProblemKind, problem: str) -> None:
        super().__init__(problem)
        self.kind = kind


class Interrupted(Exception):
    """The wait for the files was called off. Its argument is the reason."""


class EnvironmentFiles:
    """Answers questions about one environment's files through a reader process. Use it on one thread.

    A question raises FilesError, Interrupted, or OSError if no reader can be run.
    """

    def __init__(
        self,
        environment: Environment,
        timeout: Duration = SHORT_TIMEOUT,
        interruption: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._environment = environment
        self._timeout = timeout
        self._interruption = interruption
        self._reader: Child | None = None
        self._as_root = os.geteuid() == 0 and environment.user is None
        variables = environment.variables
        self._question = {
            "argv": environment.argv,
            "search_path": variables.get("PATH"),
            "python_path": _absolute_paths(variables.get("PYTHONPATH", "")),
            "library_path": _absolute_paths(variables.get("LD_LIBRARY_PATH", "")),
            "is_python": environment.kind != "command",
            "packages": [*_PACKAGES, *(each for vendor in all_vendors() for each in vendor.package_prefixes)],
            # The daemon's own Python already runs as root.
            "as_root": self._as_root and environment.kind != "default",
        }

    def stamp(self) -> str:
        """Check that the environment is safe to start, and return a digest of its installation.

        The digest changes when the interpreter, torch or one of their libraries is replaced. It cannot see
        files inside a container.
        """
        name, program = self._environment.name, self._environment.argv[0]
        where = f"environment {name!r}: " if name != program else ""
        facts = self._ask(self._question, where, f"the files of {program} gave")
        return hashlib.sha256(os.fsencode("\n".join(sorted(facts)))).hexdigest()[:16]

    def check_path(self, path: str, *, is_code: bool = False) -> None:
        """Check that a path exists, and that root would not run code there that another user can change."""
        question = {"path": path, "as_root": self._as_root and is_code}
        self._ask(question, f"environment {self._environment.name!r}: ", f"{path} gave")

    def reach(self, path: str) -> None:
        """Check only that the file server behind a path answers."""
        try:
            self.check_path(path)
        except FilesError as error:
            if error.kind == "unreachable":
                raise

    def wait_uninterrupted(self, timeout: Duration) -> None:
        """Let nothing but `timeout` end the wait for later answers."""
        self._timeout, self._interruption = timeout, lambda: None

    def wait_for_survivors(self, survivors: list[Survivor]) -> None:
        """Count the environment as unreachable while these workers, which its files hold up, are alive."""
        _STUCK.add_survivors(json.dumps(self._question), survivors)

    def close(self) -> None:
        if self._reader:
            _STUCK.dismiss(self._reader)
        self._reader = None

    def _ask(self, question: dict[str, Any], where: str, subject: str) -> list[str]:
        line, began = json.dumps(question), time.monotonic()
        # The time that an earlier reader has spent on this question counts, so that GPU after GPU does not
        # wait for the same files.
        while (since := _STUCK.waiting_since(line)) is not None:
            self._check_wait(since, began, where + subject)
            time.sleep(_POLL_SECONDS)
        # Twice, since something may have killed the reader, as it may kill a worker.
        reply = self._exchange(line, where + subject) or self._exchange(line, where + subject)
        if reply is None:
            raise OSError(f"{where}the process that reads its files ended without an answer")
        if "problem" in reply:
            raise FilesError(reply["kind"], where + reply["problem"])
        return list(reply["facts"])

    def _exchange(self, line: str, subject: str) -> dict[str, Any] | None:
        if self._reader is None:
            self._reader = Child(_ARGV)
            self._reader.send(b"%d\n%s" % (len(_PROGRAM), _PROGRAM))
        reader, began = self._reader, time.monotonic()
        reader.send(f"{line}\n".encode())
        try:
            while not (lines := reader.read_lines(_POLL_SECONDS)) and not reader.ended():
                self._check_wait(began, began, subject)
        except (FilesError, Interrupted):
            self._reader = None
            _STUCK.add(line, reader, began)
            raise
        try:
            return dict(json.loads(lines[0]))
        except (IndexError, ValueError):
            self.close()
            return None

    def _check_wait(self, asked: float, waiting_since: float, subject: str) -> None:
        HEARTBEATS.beat()
        now = time.monotonic()
        if now - asked > self._timeout:
            raise FilesError("unreachable", f"{subject} no answer within {self._timeout}")
        if now - waiting_since > _UNINTERRUPTED_SECONDS and (reason := self._interruption()):
            raise Interrupted(reason)


def _absolute_paths(variable: str) -> list[str]:
    return [path for path in variable.split(":") if os.path.isabs(path)]
