"""What a measurement, a change of stack and an operator do to a baseline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatchd.config.upgrade import UpgradeSettings
from gpuwatchd.model.baselines import Baseline, ComparisonStatus, Rate
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition, Event, EventKind
from gpuwatchd.model.snapshot import Run, Snapshot, Stack
from gpuwatchd.model.text import printable
from gpuwatchd.rounds.book import Book
from gpuwatchd.upgrade.baseline_files import BaselineFiles
from gpuwatchd.upgrade.comparison import compare
from gpuwatchd.upgrade.pairing import narrowed
from gpuwatchd.upgrade.slowdowns import OWN_PAST, TWINS, follow_slowdown, performance_drop, speeds_against
from gpuwatchd.upgrade.stacks import stack_digest, steady
from gpuwatchd.upgrade.tables import shape_text

_STACK_CHANGES_KEPT = 20
_VALUE_CHARACTERS = 120


@dataclass(frozen=True)
class Measurement:
    """One environment on one GPU, and the file that holds it."""

    gpu: Gpu
    snapshot: Snapshot
    file: str
    started: float

    @property
    def run(self) -> Run:
        return self.snapshot.runs[0]


def has_changed(baseline: Baseline, digest: str, gpu_stack: Stack) -> bool:
    """A reading that is missing, then or now, is no change."""
    known = baseline.gpu_stack
    return digest != baseline.stack or any(
        known.get(key, new) != new for key, new in steady(gpu_stack).items()
    )


def note_change(book: Book, baseline: Baseline, digest: str, gpu_stack: Stack) -> None:
    book.ledger.baselines[baseline.key] = replace(
        baseline,
        stack=digest,
        gpu_stack=baseline.gpu_stack | steady(gpu_stack),
        stack_changed=book.now,
        owes_comparison=True,
        doubts=0,
    )
    _tell(book, "stack_changed", baseline, "it is compared with its baseline once the GPU is idle")


def accept(book: Book, baseline: Baseline, *, by: str, reason: str) -> bool:
    """Make the newest measurement the baseline. Return False if there was nothing to accept."""
    comparison = baseline.comparison
    is_open = comparison is not None and comparison.is_open
    lags = set(baseline.lagging_cases).difference(baseline.accepted_lags)
    if not (is_open or baseline.slow_cases or lags):
        return False
    book.ledger.baselines[baseline.key] = replace(
        baseline,
        file=baseline.latest_file,
        taken=baseline.measured,
        comparison=replace(comparison, accepted_by=by) if comparison and is_open else comparison,
        doubts=0,
        slow_cases=(),
        accepted_lags=baseline.lagging_cases,
    )
    for condition in _drops(book, baseline):
        book.clear(condition, "the baseline was accepted", by)
    _tell(book, "accepted", baseline, reason, by)
    return True


@dataclass(frozen=True)
class Bookkeeper:
    book: Book
    files: BaselineFiles
    settings: UpgradeSettings
    # How many measurements were made together.
    family: int

    def enter(self, baseline: Baseline | None, new: Measurement, twins: Sequence[Run]) -> None:
        run = new.run
        baseline = replace(
            baseline or _first_baseline(new),
            measured=new.started,
            ended=self.book.now,
            latest_file=new.file,
            rates=tuple(
                Rate(
                    probe=t.probe, case=t.case, shape=shape_text(t.shape), flops_per_second=t.flops_per_second
                )
                for t in run.timings
                if t.flops_per_second
            ),
        )
        if baseline.file != new.file:
            baseline = self._against_baseline(baseline, new)
        # A partition's speed depends on what its neighbours are doing.
        if twins and new.gpu.parent is None:
            baseline = self._against_twins(baseline, run, twins)
        lags = set(baseline.lagging_cases).difference(baseline.accepted_lags)
        in_doubt = baseline.slow_cases or lags or (baseline.comparison and baseline.comparison.is_open)
        self.book.ledger.baselines[baseline.key] = replace(
            baseline, doubts=baseline.doubts + 1 if in_doubt else 0
        )

    def _against_baseline(self, baseline: Baseline, new: Measurement) -> Baseline:
        try:
            before = self.files.snapshot(baseline.file)
        except UsageError as error:
            return self._without_baseline(baseline, str(error))
        if baseline.owes_comparison or (baseline.comparison and baseline.comparison.is_open):
            return self._compare(baseline, before, new)
        if new.gpu.parent:
            return baseline
        speeds = speeds_against(before.runs, new.run, self.settings.drop_threshold)
        slowdown = follow_slowdown(baseline.slow_cases, speeds)
        if slowdown.lasting:
            self._hold(performance_drop(new.run, OWN_PAST, slowdown.lasting))
        elif not slowdown.cases:
            self._clear(baseline, OWN_PAST)
        return replace(baseline, slow_cases=slowdown.cases)

    def _compare(self, baseline: Baseline, before: Snapshot, new: Measurement) -> Baseline:
        # It lacks multi_gpu while other GPUs are busy, and the full level while the quick one fails.
        before = narrowed(before, probes=new.snapshot.probes)
        comparison = compare(before, new.snapshot, self.settings.threshold, family=self.family)
        earlier = None if baseline.owes_comparison else baseline.comparison
        if earlier and (earlier.verdict, comparison.verdict) == ("regressed", "inconclusive"):
            # A noisy repeat takes nothing back.
            return baseline
        status = ComparisonStatus(
            gpu=baseline.gpu,
            environment=baseline.environment,
            verdict=comparison.verdict,
            summary=comparison.summary,
            compared=self.book.now,
            stack=tuple(
                replace(change, before=_short(change.before), after=_short(change.after))
                for change in comparison.stack[:_STACK_CHANGES_KEPT]
            ),
            changes=dict(Counter(change.kind for change in comparison.changes)),
            speeds=comparison.speeds,
        )
        baseline = replace(
            baseline, owes_comparison=False, comparison=status, comparison_file=self.files.write(comparison)
        )
        if earlier is None or earlier.verdict != status.verdict:
            _tell(self.book, "compared", baseline, f"{status.verdict}: {status.summary}")
        if status.is_open:
            return baseline
        self._clear(baseline, OWN_PAST)
        return replace(baseline, file=new.file, taken=new.started, slow_cases=())

    def _without_baseline(self, baseline: Baseline, why: str) -> Baseline:
        """The measurement may be a regressed one, so it takes the lost baseline's place only if accepted."""
        status = ComparisonStatus(
            gpu=baseline.gpu,
            environment=baseline.environment,
            verdict="inconclusive",
            summary=printable(f"the baseline is lost: {why}", 400),
            compared=self.book.now,
        )
        _tell(self.book, "compared", baseline, f"{status.verdict}: {status.summary}")
        return replace(baseline, owes_comparison=False, comparison=status, comparison_file=None)

    def _against_twins(self, baseline: Baseline, run: Run, twins: Sequence[Run]) -> Baseline:
        speeds = speeds_against(twins, run, self.settings.peer_threshold)
        slowdown = follow_slowdown(baseline.lagging_cases, speeds)
        accepted = tuple(key for key in baseline.accepted_lags if key in slowdown.cases)
        if lasting := [each for each in slowdown.lasting if f"{each.probe}/{each.case}" not in accepted]:
            self._hold(performance_drop(run, TWINS, lasting))
        elif set(slowdown.cases) <= set(accepted):
            self._clear(baseline, TWINS)
        return replace(baseline, lagging_cases=slowdown.cases, accepted_lags=accepted)

    def _hold(self, found: Finding) -> None:
        if self.book.hold(found, "baseline"):
            self.book.count_failure(found, "baseline")

    def _clear(self, baseline: Baseline, yardstick: str) -> None:
        for condition in _drops(self.book, baseline):
            if condition.subject == yardstick:
                self.book.clear(condition, "it has regained its speed")


def _first_baseline(new: Measurement) -> Baseline:
    snapshot, run = new.snapshot, new.run
    return Baseline(
        gpu=run.gpu,
        environment=run.environment,
        taken=new.started,
        measured=new.started,
        ended=new.started,
        file=new.file,
        latest_file=new.file,
        stack=stack_digest(snapshot.stack, snapshot.environments[run.environment]),
        gpu_stack=steady(snapshot.gpus[0].stack),
    )


def _drops(book: Book, baseline: Baseline) -> list[Condition]:
    place = (baseline.gpu, baseline.environment)
    return [each for each in book.conditions("baseline") if (each.gpu, each.environment) == place]


def _short(value: str | None) -> str | None:
    return value and printable(value, _VALUE_CHARACTERS)


def _tell(book: Book, kind: EventKind, baseline: Baseline, reason: str, by: str | None = None) -> None:
    reason = f"{baseline.environment}: {reason}"
    book.ledger.new_events.append(Event(time=book.now, kind=kind, gpu=baseline.gpu, reason=reason, by=by))
