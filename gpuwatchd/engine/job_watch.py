"""Counting the failures in job logs. Anyone can write those, so they never become conditions."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.host.job_logs import JobLogs, Positions
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.text import printable
from gpuwatchd.state.cursors import read_cursor, write_cursor
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storms import note_occurrences
from gpuwatchd.state.transaction import open_transaction


class JobWatch:
    """Follows the job logs, and records their failures in the counters and the history."""

    def __init__(self, patterns: Sequence[str], store: Store, classifier: Classifier) -> None:
        with store.reading() as state:
            positions = read_cursor(state, "jobs", Positions) or Positions()
        self._logs = JobLogs(patterns, positions)
        self._saved = msgspec.json.encode(positions)
        self._store = store
        self._classifier = classifier

    def poll(self) -> bool:
        """Return whether a failure was found."""
        failures: list[Finding] = []
        for path, text in self._logs.read():
            if root := self._classifier.explain([(path, [text])]).root:
                # Without the GPU or subject that the text claims, or a log could create any number of series.
                evidence = (f"in {printable(path)}", *root.evidence)
                failures.append(replace(root, gpu=None, subject="", count=1, evidence=evidence))
        positions = msgspec.json.encode(self._logs.positions)
        if failures or positions != self._saved:
            with open_transaction(self._store, None) as transaction:
                note_occurrences(transaction, "job", failures)
                write_cursor(transaction.state, "jobs", self._logs.positions)
            self._saved = positions
        return bool(failures)

    def close(self) -> None:
        self._logs.close()
