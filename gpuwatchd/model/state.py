"""The state of one machine: the only data in `model` that changes in place, inside a store's transaction."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuwatchd.model.baselines import Baseline
from gpuwatchd.model.records import (
    Condition,
    CounterMetric,
    Cursor,
    Event,
    Hold,
    KnownEnvironment,
    KnownGpu,
    ProbeRecord,
    StoredCounter,
)


@dataclass
class State:
    """Everything stored about one machine, as tables that map a record's `key` to the record."""

    gpus: dict[str, KnownGpu] = field(default_factory=dict)
    environments: dict[str, KnownEnvironment] = field(default_factory=dict)
    conditions: dict[str, Condition] = field(default_factory=dict)
    # The last condition of each kind to be cleared, by which a returning fault is recognised.
    past_conditions: dict[str, Condition] = field(default_factory=dict)
    probes: dict[str, ProbeRecord] = field(default_factory=dict)
    # Counters. This field and the next two are named after their database tables.
    tallies: dict[str, StoredCounter] = field(default_factory=dict)
    # Pauses.
    holds: dict[str, Hold] = field(default_factory=dict)
    # Cursors.
    bookmarks: dict[str, Cursor] = field(default_factory=dict)
    baselines: dict[str, Baseline] = field(default_factory=dict)
    # Not yet written to the history.
    new_events: list[Event] = field(default_factory=list)

    def count(self, metric: CounterMetric, amount: int = 1, **labels: str) -> None:
        counter = StoredCounter(metric=metric, labels=labels)
        self.tallies[counter.key] = replace(
            counter, value=self.tallies.get(counter.key, counter).value + amount
        )

    def move_records(self, new_id: Callable[[str], str | None]) -> None:
        """Move every GPU's conditions, probes and baselines to `new_id(old)`, or drop them for None."""

        def moved(conditions: dict[str, Condition]) -> dict[str, Condition]:
            kept = [
                replace(condition, gpu=condition.gpu and new_id(condition.gpu))
                for condition in conditions.values()
                if condition.gpu is None or new_id(condition.gpu)
            ]
            return {condition.key: condition for condition in kept}

        self.conditions, self.past_conditions = moved(self.conditions), moved(self.past_conditions)
        records = [
            replace(record, gpu=gpu, results=tuple(replace(result, gpu=gpu) for result in record.results))
            for record in self.probes.values()
            if (gpu := new_id(record.gpu))
        ]
        self.probes = {record.key: record for record in records}
        baselines = [replace(each, gpu=gpu) for each in self.baselines.values() if (gpu := new_id(each.gpu))]
        self.baselines = {baseline.key: baseline for baseline in baselines}
