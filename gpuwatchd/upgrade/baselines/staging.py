"""Baseline files for use inside a transaction, which must not wait for a disk."""

from pathlib import Path

import msgspec

from gpuwatchd.model.comparison import Comparison
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.snapshot import Snapshot
from gpuwatchd.upgrade.baselines.files import BaselineFiles


class FilesNotReady(Exception):
    """The transaction must be undone, and tried again after `StagedFiles.catch_up`."""


class StagedFiles(BaselineFiles):
    """Answers from memory, and notes the reads and writes that it lacks for `catch_up` to do."""

    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir)
        # By name. A UsageError is why it could not be read.
        self._snapshots: dict[str, Snapshot | UsageError] = {}
        # The names of the written documents, by their JSON.
        self._written: dict[bytes, str] = {}
        self._unread: set[str] = set()
        self._unwritten: dict[bytes, Snapshot | Comparison] = {}

    def snapshot(self, name: str) -> Snapshot:
        found = self._snapshots.get(name)
        if found is None:
            self._unread.add(name)
            raise UsageError("it has not been read yet")
        if isinstance(found, UsageError):
            raise found
        return found

    def write(self, document: Snapshot | Comparison) -> str:
        content = msgspec.json.encode(document)
        if content not in self._written:
            self._unwritten[content] = document
        return self._written.get(content, "")

    def require_ready(self) -> None:
        """Raise FilesNotReady if any answer so far was a placeholder."""
        if self._unread or self._unwritten:
            raise FilesNotReady

    def catch_up(self) -> None:
        """Outside a transaction: do the reads that were asked for or, if there were none, the writes."""
        unread, self._unread = self._unread, set()
        unwritten, self._unwritten = self._unwritten, {}
        for name in unread:
            try:
                self._snapshots[name] = super().snapshot(name)
            except UsageError as error:
                self._snapshots[name] = error
        if not unread:
            for content, document in unwritten.items():
                self._written[content] = super().write(document)
