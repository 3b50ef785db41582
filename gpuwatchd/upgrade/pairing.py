"""Which GPU and environment of one snapshot is compared with which of another."""

from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from gpuwatchd.model.results import Result
from gpuwatchd.model.snapshot import Snapshot, SnapshotGpu


class Card(Protocol):
    """The identity of a GPU, whether it is live or from a snapshot."""

    @property
    def id(self) -> str: ...
    @property
    def vendor(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def uuid(self) -> str | None: ...


Old = TypeVar("Old")
New = TypeVar("New")
C = TypeVar("C", bound=Card)


class Pairs(Generic[Old, New]):
    """The items of two sides, sorted into matched pairs and those that only one side has."""

    def __init__(self, before: Sequence[Old], after: Sequence[New]) -> None:
        self.both: list[tuple[Old, New]] = []
        self.only_before = list(before)
        self.only_after = list(after)

    def match(self, alike: Callable[[Old, New], bool]) -> None:
        for old in list(self.only_before):
            if found := [new for new in self.only_after if alike(old, new)]:
                self.both.append((old, found[0]))
                self.only_before.remove(old)
                self.only_after.remove(found[0])


def is_same_host(before: Snapshot, host: str, gpus: Sequence[Card]) -> bool:
    """Whether the host name or any GPU's UUID matches. A container gets a new name at each start."""
    return before.host == host or any(
        old.uuid and old.uuid == new.uuid for old in before.gpus for new in gpus
    )


def pair_gpus(before: Snapshot, host: str, gpus: Sequence[C]) -> Pairs[SnapshotGpu, C]:
    pairs = Pairs(before.gpus, gpus)
    pairs.match(lambda old, new: old.uuid is not None and old.uuid == new.uuid)
    if is_same_host(before, host, gpus):
        pairs.match(lambda old, new: old.id == new.id)
    else:
        pairs.match(lambda old, new: (old.id, old.name) == (new.id, new.name))
        pairs.match(lambda old, new: old.name == new.name)
        pairs.match(lambda old, new: (old.vendor == "cpu") == (new.vendor == "cpu"))
    pairs.both.sort(key=lambda pair: pair[1].id)
    return pairs


def pair_environments(before: Collection[str], after: Collection[str]) -> Pairs[str, str]:
    pairs = Pairs(list(before), list(after))
    pairs.match(lambda old, new: old == new)
    if len(pairs.only_before) == len(pairs.only_after) == 1:
        pairs.match(lambda *_: True)
    return pairs


def narrowed(
    snapshot: Snapshot,
    *,
    gpus: Collection[str] | None = None,
    environments: Collection[str] | None = None,
    probes: Collection[str] | None = None,
) -> Snapshot:
    """The snapshot, cut down to these GPUs, environments and probes. None keeps all of that kind."""
    cards = tuple(gpu for gpu in snapshot.gpus if gpus is None or gpu.id in gpus)
    ids = {gpu.id for gpu in cards}
    stacks = {
        name: stack
        for name, stack in snapshot.environments.items()
        if environments is None or name in environments
    }
    dropped = set() if probes is None else set(snapshot.probes).difference(probes)

    def wanted(result: Result) -> bool:
        return result.probe not in dropped

    runs = (
        replace(run, results=tuple(filter(wanted, run.results)), timings=tuple(filter(wanted, run.timings)))
        for run in snapshot.runs
        if run.gpu in ids and run.environment in stacks
    )
    findings = (
        found
        for found in snapshot.findings
        if found.gpu is None or any(each.startswith(found.gpu) for each in ids)
        if found.environment in (None, *stacks)
        if not (found.source == "probe" and found.subject.partition("/")[0] in dropped)
    )
    return replace(
        snapshot,
        probes=tuple(probe for probe in snapshot.probes if probe not in dropped),
        gpus=cards,
        environments=stacks,
        runs=tuple(runs),
        findings=tuple(findings),
    )
