"""Raising and clearing conditions, with their history."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.diagnosis.worker_failures import plain
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.records import Condition, Event, EventKind, condition_key
from gpuwatchd.model.state import State
from gpuwatchd.state.clock import follow_clock
from gpuwatchd.state.storage.database import Store


@dataclass(frozen=True)
class Transaction:
    """An open change to the state, at one time in one boot, with methods to raise and clear conditions."""

    state: State
    now: float
    boot_id: str | None

    def conditions(self, source: Source | None = None) -> list[Condition]:
        return [each for each in self.state.conditions.values() if source in (None, each.source)]

    def raise_condition(self, found: Finding, source: Source, **details: Any) -> bool:
        """Raise `found` as a condition, or renew the existing one. Return whether it is new."""
        key = condition_key(found, source)
        current = self.state.conditions.get(key)
        # A verdict of `isolate` stays valid until the stack changes.
        if (
            current
            and current.isolation
            and "isolation" not in details
            and details.get("stack") == current.stack
        ):
            details["isolation"] = current.isolation
        details.setdefault("cleared_by", catalogue()[found.cause].cleared_by)
        condition = Condition(
            **asdict(plain(found)),
            **details,
            source=source,
            since=current.since if current else self.now,
            last_seen=self.now,
            boot_id=self.boot_id,
            repeat=bool(current and current.repeat) or self._was_there_before_reboot(found),
        )
        self.state.conditions[key] = condition
        changed = current is None or (current.blame, current.severity) != (found.blame, found.severity)
        if changed or (current and condition.repeat and not current.repeat):
            self.note("raised", found, source, repeat=condition.repeat)
        return current is None

    def clear(self, condition: Condition, reason: str, by: str | None = None) -> None:
        del self.state.conditions[condition.key]
        if condition.severity != "notice":
            self.state.past_conditions[condition.key] = condition
        self.note("cleared", condition, condition.source, reason=reason, by=by)

    def settle(
        self, source: Source, findings: Iterable[Finding], assessed: Callable[[Condition], bool]
    ) -> None:
        """Raise `findings`. Any other condition of `source` that was `assessed` has had a good reading."""
        found_keys = set()
        for found in findings:
            found_keys.add(condition_key(found, source))
            if (
                self.raise_condition(found, source, cleared_by=_clearing_by_reading(found, source))
                and found.severity != "notice"
            ):
                self.count_failure(found, source)
        for condition in self.conditions(source):
            if condition.key not in found_keys and assessed(condition):
                self._note_good_reading(condition)

    def _note_good_reading(self, condition: Condition) -> None:
        if "reading" in condition.cleared_by:
            self.clear(condition, "a good reading")
        elif "reset_then_probe" in condition.cleared_by:
            # Its error counter has restarted, which shows a reset. Conditions with the same GPU and cause
            # from other sources wait for that reset too.
            for each in self.conditions():
                if (each.gpu, each.cause) == (condition.gpu, condition.cause):
                    self.note_reset(each)

    def note_reset(self, condition: Condition) -> None:
        if "reset_then_probe" in condition.cleared_by:
            self.state.conditions[condition.key] = replace(condition, cleared_by=("probe",))

    def count_failure(self, found: Finding, source: Source, amount: int = 1) -> None:
        self.state.count(
            "failures", amount, gpu=found.gpu or "", cause=found.cause, blame=found.blame, source=source
        )

    def note(self, kind: EventKind, found: Finding, source: Source, **details: Any) -> None:
        event = Event(
            time=self.now,
            kind=kind,
            gpu=found.gpu,
            cause=found.cause,
            source=source,
            finding=plain(found),
            **details,
        )
        self.state.new_events.append(event)

    def _was_there_before_reboot(self, found: Finding) -> bool:
        if found.severity == "notice":
            return False
        earlier = (*self.state.past_conditions.values(), *self.state.conditions.values())
        return any(
            (each.gpu, each.environment, each.cause) == (found.gpu, found.environment, found.cause)
            and each.boot_id != self.boot_id
            for each in earlier
        )


@contextlib.contextmanager
def open_transaction(store: Store, boot_id: str | None) -> Iterator[Transaction]:
    with store.changing() as state:
        yield Transaction(state, follow_clock(state), boot_id)


def _clearing_by_reading(found: Finding, source: Source) -> tuple[str, ...]:
    """A good reading clears what a reading raised, unless its cause requires a passing probe."""
    needs_proof = source != "stack" and found.cause in (
        "driver_init_failed",
        "ecc_uncorrectable",
        "firmware_error",
    )
    return catalogue()[found.cause].cleared_by if needs_proof else ("reading",)
