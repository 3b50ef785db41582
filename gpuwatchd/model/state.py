"""The state of one machine: the only data in `model` that changes in place, inside a store's transaction."""

from collections.abc import Callable, Mapping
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
from gpuwatchd.model.results import ProbeRun


@dataclass
class State:
    """Everything stored about one machine, as tables that map a record's `key` to the record."""

    gpus: dict[str, KnownGpu] = field(default_factory=dict)
    environments: dict[str, KnownEnvironment] = field(default_factory=dict)
    # Only the state machine in `state.conditions` changes these two.
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    # The last condition of each kind to be cleared, by which a returning fault is recognised.
    past_conditions: Mapping[str, Condition] = field(default_factory=dict)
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

    def copy(self) -> "State":
        """A State with tables of its own. The records are shared, since none can change."""
        return State(**{name: table.copy() for name, table in vars(self).items()})

    def card_of(self, gpu: str | None) -> str | None:
        """The id of the card that a GPU is, or is a partition of."""
        known = self.gpus.get(gpu or "")
        return known.gpu.pci_address if known else gpu

    def is_current(self, probe_run: ProbeRun) -> bool:
        """False if the run began before its card lost its driver or got over a fault."""
        card = self.gpus.get(probe_run.gpu.pci_address)
        return card is None or card.evidence_since is None or probe_run.started >= card.evidence_since

    def move_measurements(self, new_id: Callable[[str], str | None]) -> None:
        """Move every GPU's probe records and baselines to `new_id(old)`, or drop them for None."""
        records = [
            replace(record, gpu=gpu, results=tuple(replace(result, gpu=gpu) for result in record.results))
            for record in self.probes.values()
            if (gpu := new_id(record.gpu))
        ]
        self.probes = {record.key: record for record in records}
        baselines = [replace(each, gpu=gpu) for each in self.baselines.values() if (gpu := new_id(each.gpu))]
        self.baselines = {baseline.key: baseline for baseline in baselines}
