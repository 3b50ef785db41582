"""The metrics as a file for node_exporter's textfile collector."""

import contextlib
import os
import subprocess
import threading
import time
from pathlib import Path

from gpuwatchd.machines.files import write_atomically

_STUCK_SECONDS = 30
_CLOSE_SECONDS = 5
# A shell that waits on a pipe from the daemon, which closes however the daemon dies. It ignores the SIGTERM
# that systemd then sends to the whole unit.
_REMOVE_AT_OUR_DEATH = 'trap "" HUP INT TERM; read -r _; rm -f -- "$@"'


class Textfile:
    """Keeps the metrics file up to date, and removes it when the daemon stops or dies.

    It writes on a thread of its own, so that a dead file server stalls nothing else.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        folder, name = os.path.split(path)
        self._draft = os.path.join(folder, f".{name}.tmp")
        self._text = b""
        self._failure: str | None = None
        self._writing_since: float | None = None
        self._is_closed = False
        self._remover: subprocess.Popen[bytes] | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="textfile", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str | None:
        since = self._writing_since
        is_stuck = since is not None and time.monotonic() - since > _STUCK_SECONDS
        reason = "its file system does not answer" if is_stuck else self._failure
        return reason and f"cannot write {self.path}: {reason}; make its folder writable for the daemon"

    def offer(self, text: bytes) -> None:
        self._text = text
        self._wake.set()

    def close(self) -> None:
        """Remove the file, since node_exporter would go on serving it as current."""
        self._is_closed = True
        self._wake.set()
        self._thread.join(_CLOSE_SECONDS)

    def _keep_writing(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            if self._is_closed:
                break
            self._writing_since = time.monotonic()
            self._start_remover()
            try:
                self._write(self._text)
            except OSError as error:
                self._withdraw()
                self._failure = error.strerror
            else:
                self._failure = None
            self._writing_since = None
        self._withdraw()
        if self._remover:
            self._remover.kill()
            self._remover.communicate()

    def _write(self, text: bytes) -> None:
        # node_exporter runs as another user, so the mode ignores our umask. The file is too short-lived to be
        # worth a sync.
        draft = os.path.basename(self._draft)
        write_atomically(
            Path(self.path), text, replace=True, like_folder=False, mode=0o644, draft=draft, sync=False
        )

    def _withdraw(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._draft)
        try:
            os.unlink(self.path)
        except OSError:
            # If the folder is no longer writable, our file in it can still be emptied.
            with contextlib.suppress(OSError):
                os.close(os.open(self.path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK))

    def _start_remover(self) -> None:
        if self._remover and self._remover.poll() is None:
            return
        # If it cannot start, the timestamp series in the file still reveals a dead daemon.
        with contextlib.suppress(OSError):
            self._remover = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVE_AT_OUR_DEATH, "gpuwatchd-textfile", self.path, self._draft],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
