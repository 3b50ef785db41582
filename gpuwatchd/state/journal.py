"""Adding to the history and the counters."""

from dataclasses import dataclass
from typing import Any

from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.records import Condition, Event, EventKind
from gpuwatchd.model.state import State


@dataclass
class Journal:
    """The state at one time in one boot, with methods to add events and counts."""

    state: State
    now: float
    boot_id: str | None

    def conditions(self, source: Source | None = None) -> list[Condition]:
        return [each for each in self.state.conditions.values() if source in (None, each.source)]

    def count_failure(self, found: Finding, source: Source, amount: int = 1) -> None:
        self.state.count(
            "failures", amount, gpu=found.gpu or "", cause=found.cause, blame=found.blame, source=source
        )

    def note(self, kind: EventKind, found: Finding, source: Source, **details: Any) -> None:
        event = Event(
            time=self.now,
            kind=kind,
            gpu=found.gpu,
            environment=found.environment,
            cause=found.cause,
            source=source,
            finding=plain(found),
            **details,
        )
        self.state.new_events.append(event)
