"""Comparing two snapshots: a pure function of the two documents."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from gpuwatchd.diagnosis.gpu_states import WORKING
from gpuwatchd.diagnosis.probe_findings import OUTPUT
from gpuwatchd.model.comparison import (
    AdvisoryChange,
    Change,
    ChangeKind,
    Comparison,
    ComparisonVerdict,
    Gap,
    Side,
    Speed,
    StackChange,
)
from gpuwatchd.model.findings import SEVERITIES
from gpuwatchd.model.results import STARTUP
from gpuwatchd.model.snapshot import Run, Snapshot, SnapshotFinding, SnapshotGpu, Stack
from gpuwatchd.model.stack import KNOWN_DEFECT
from gpuwatchd.upgrade.failures import failing_cases, uncompared_failures
from gpuwatchd.upgrade.pairing import Pairs, is_same_host, pair_environments, pair_gpus
from gpuwatchd.upgrade.run_changes import RunComparison
from gpuwatchd.upgrade.speeds import common_timings, drift_between
from gpuwatchd.upgrade.stacks import fabric_stack

if TYPE_CHECKING:
    from gpuwatchd.stack.advisories import Advisory

_KINDS: tuple[ChangeKind, ...] = get_args(ChangeKind)
# Findings from these sources are ignored. Jobs and self-tests come and go whatever the stack is, and a
# baseline's finding is itself a comparison.
_BESIDE_THE_POINT = ("job", "burn", "selftest", "baseline")
_NOISE_ADVICE = (
    "The timings are too noisy to rule out a slowdown. Compare again when the machine is quiet, "
    "or raise --workers. Two live environments, as in --python OLD --python NEW, give the sharpest answer."
)
_GAP_ADVICE = (
    "Some of it could not be compared. Remove the reason that is given and compare again, "
    "or leave that part out with --gpu, --environment or --probe."
)
_REGRESSION_ADVICE = (
    "Roll the change back, or keep it only if what got worse does not matter to your jobs. "
    "`gpuwatchd isolate --probe NAME` narrows a broken case and looks for a workaround."
)
_FAILURE_ADVICE = (
    "The verdict says what changed, not whether everything works. "
    "`gpuwatchd isolate --probe NAME` narrows a failing case and looks for a workaround. "
    "`gpuwatchd compare --require-passing` exits with 2 while any case fails."
)

_GpuPairs = Pairs[SnapshotGpu, SnapshotGpu]


def compare(
    before: Snapshot,
    after: Snapshot,
    threshold: float,
    *,
    family: int = 1,
    optional: Collection[str] = (),
    advisories: Sequence["Advisory"] = (),
) -> Comparison:
    """Compare two snapshots and reach a verdict.

    `family` is how many comparisons like this one are made together, and share one chance of error. An
    `optional` probe may be missing from `after` without making the verdict inconclusive. Its findings are
    still compared.
    """
    # Imported here, so that the daemon does not load advisories as it starts.
    from gpuwatchd.upgrade.advisory_changes import advisory_changes

    gpus = pair_gpus(before, after.host, after.gpus)
    environments = pair_environments(before.environments, after.environments)
    changes, gaps = _unpaired(before, after, gpus, environments)
    interleaved = before.interleaved is not None and before.interleaved == after.interleaved
    paired = [
        (_run(before, old.id, old_name), _run(after, new.id, new_name))
        for old, new in gpus.both
        if new.state in WORKING or old.state not in WORKING
        for old_name, new_name in environments.both
    ]
    cases = family * max(1, sum(len(common_timings(*pair)) for pair in paired))
    runs = [
        RunComparison(*pair, cases, threshold, drift_between(*pair, interleaved=interleaved), optional)
        for pair in paired
    ]
    return conclude(
        Side(name=before.name, host=before.host, taken=before.taken),
        Side(name=after.name, host=after.host, taken=after.taken),
        threshold,
        stack=list(_stack_changes(before, after, gpus, environments)),
        changes=[
            *changes,
            *(change for run in runs for change in run.changes),
            *_finding_changes(before, after, gpus, environments, optional),
        ],
        speeds=[speed for run in runs for speed in run.speeds],
        gaps=[*gaps, *(gap for run in runs for gap in run.gaps)],
        still_failing=[gap for run in runs for gap in run.still_failing],
        failing=list(failing_cases(after)),
        unchanged=sum(run.unchanged for run in runs),
        advisories=list(advisory_changes(before, after, gpus.both, environments.both, advisories)),
    )


def merge(comparisons: Sequence[Comparison], lacking: Sequence[Gap] = ()) -> Comparison:
    """Merge the comparisons of several GPUs or environments. `lacking` lists the places that have none."""
    newest = max(comparisons, key=lambda each: each.after.taken)
    places: dict[tuple[str, str | None, str | None, str | None], list[str]] = defaultdict(list)
    for change in (change for each in comparisons for change in each.stack):
        places[change.key, change.before, change.after, change.environment] += change.gpus
    return conclude(
        newest.before,
        newest.after,
        newest.threshold,
        stack=[
            StackChange(key=key, before=old, after=new, environment=name, gpus=tuple(dict.fromkeys(gpus)))
            for (key, old, new, name), gpus in places.items()
        ],
        changes=list(dict.fromkeys(change for each in comparisons for change in each.changes)),
        speeds=[speed for each in comparisons for speed in each.speeds],
        gaps=[*lacking, *(gap for each in comparisons for gap in each.not_compared)],
        still_failing=[gap for each in comparisons for gap in each.still_failing],
        failing=[gap for each in comparisons for gap in each.failing],
        unchanged=sum(each.unchanged for each in comparisons),
        advisories=[change for each in comparisons for change in each.advisories],
    )


def conclude(
    before: Side,
    after: Side,
    threshold: float,
    *,
    stack: list[StackChange],
    changes: list[Change],
    speeds: list[Speed],
    gaps: list[Gap],
    still_failing: list[Gap],
    failing: list[Gap],
    unchanged: int,
    advisories: Sequence[AdvisoryChange] = (),
) -> Comparison:
    if not (
        unchanged or speeds or any(each.case for each in changes) or any(gap.leaves_doubt for gap in gaps)
    ):
        gaps = [*gaps, Gap(gpu=None, environment=None, reason="no case passed in both")]
    changes = sorted(changes, key=lambda change: (_KINDS.index(change.kind), change.gpu or ""))
    effects = {change.effect for change in changes}
    unclear = sum(speed.pace == "unclear" for speed in speeds)
    doubts = [gap for gap in gaps if gap.leaves_doubt]
    verdict: ComparisonVerdict = "improved" if "better" in effects else "same"
    if "worse" in effects:
        verdict = "regressed"
    elif unclear or doubts:
        verdict = "inconclusive"
    advice = (
        (_REGRESSION_ADVICE, verdict == "regressed"),
        (_NOISE_ADVICE, unclear),
        (_GAP_ADVICE, doubts),
        (_FAILURE_ADVICE, still_failing or uncompared_failures(failing, still_failing, changes)),
    )
    counts = {
        **Counter(change.kind.replace("_", " ") for change in changes),
        "too noisy to tell": unclear,
        "not compared": sum(len(gap.cases) or 1 for gap in doubts),
        "still failing": sum(len(gap.cases) for gap in still_failing),
        "unchanged": unchanged,
    }
    return Comparison(
        verdict=verdict,
        summary=", ".join(f"{count} {what}" for what, count in counts.items() if count),
        advice=tuple(text for text, applies in advice if applies),
        before=before,
        after=after,
        threshold=threshold,
        stack=tuple(stack),
        changes=tuple(changes),
        speeds=tuple(speeds),
        not_compared=tuple(sorted(gaps, key=lambda gap: not gap.leaves_doubt)),
        still_failing=tuple(still_failing),
        failing=tuple(failing),
        unchanged=unchanged,
        advisories=_merged_advisories(advisories),
    )


def _merged_advisories(changes: Iterable[AdvisoryChange]) -> tuple[AdvisoryChange, ...]:
    """One for all the GPUs that share it, with those that are entered first."""
    gpus: dict[AdvisoryChange, tuple[str, ...]] = {}
    for change in changes:
        key = replace(change, gpus=())
        gpus[key] = (*gpus.get(key, ()), *change.gpus)
    unique = (replace(change, gpus=tuple(dict.fromkeys(ids))) for change, ids in gpus.items())
    return tuple(sorted(unique, key=lambda each: (each.change != "enters", not each.ordinary)))


def _run(snapshot: Snapshot, gpu: str, environment: str) -> Run:
    found = (run for run in snapshot.runs if (run.gpu, run.environment) == (gpu, environment))
    return next(found, Run(gpu=gpu, environment=environment, not_measured="the snapshot has no such run"))


def _unpaired(
    before: Snapshot, after: Snapshot, gpus: _GpuPairs, environments: Pairs[str, str]
) -> tuple[list[Change], list[Gap]]:
    same_host = is_same_host(before, after.host, after.gpus)
    # A partition's id starts with its card's, and it may come and go while that stays.
    there = (*after.left_out, *(gpu.id for gpu in after.gpus if gpu.state in WORKING))
    gone = [
        gpu
        for gpu in gpus.only_before
        if same_host and gpu.state in WORKING and gpu.vendor != "cpu"
        if gpu.id not in after.left_out
        and not any(gpu.id != card and gpu.id.startswith(card) for card in there)
    ]
    missing = [(gpu.id, f"{gpu.name} is no longer there") for gpu in gone]
    missing += (
        (new.id, f"{new.name} no longer works ({new.state}): {new.state_reason}")
        for old, new in gpus.both
        if old.state in WORKING and new.state not in WORKING
    )
    one_sided = "only the {} snapshot has this {}"
    gaps = [
        *(
            Gap(gpu=gpu.id, environment=None, reason=one_sided.format("earlier", "device"))
            for gpu in gpus.only_before
            if gpu not in gone
        ),
        *(
            Gap(gpu=gpu.id, environment=None, reason=one_sided.format("later", "device"), leaves_doubt=False)
            for gpu in gpus.only_after
        ),
        *(
            Gap(gpu=None, environment=name, reason=one_sided.format("earlier", "environment"))
            for name in environments.only_before
        ),
        *(
            Gap(
                gpu=None,
                environment=name,
                reason=one_sided.format("later", "environment"),
                leaves_doubt=False,
            )
            for name in environments.only_after
        ),
    ]
    return [Change(kind="missing", effect="worse", gpu=gpu, detail=detail) for gpu, detail in missing], gaps


def _differences(before: Stack, after: Stack) -> list[tuple[str, str | None, str | None]]:
    return [
        (key, before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
    ]


def _stack_changes(
    before: Snapshot, after: Snapshot, gpus: _GpuPairs, environments: Pairs[str, str]
) -> Iterator[StackChange]:
    for key, old, new in _differences(
        {"host": before.host, **before.stack}, {"host": after.host, **after.stack}
    ):
        yield StackChange(key=key, before=old, after=new)
    if before.fabric_ports is not None and after.fabric_ports is not None:
        for key, old, new in _differences(
            fabric_stack(before.fabric_ports), fabric_stack(after.fabric_ports)
        ):
            yield StackChange(key=key, before=old, after=new)
    cards = defaultdict(list)
    for pair in gpus.both:
        identity = [{"gpu": gpu.name, "uuid": gpu.uuid or "unknown", **gpu.stack} for gpu in pair]
        for difference in _differences(*identity):
            # Every card of another host has another UUID, which is no news.
            if difference[0] != "uuid" or before.host == after.host:
                cards[difference].append(pair[1].id)
    for (key, old, new), ids in cards.items():
        yield StackChange(key=key, before=old, after=new, gpus=tuple(ids))
    for old_name, new_name in environments.both:
        for key, old, new in _differences(before.environments[old_name], after.environments[new_name]):
            yield StackChange(key=key, before=old, after=new, environment=new_name)


def _finding_changes(
    before: Snapshot,
    after: Snapshot,
    gpus: _GpuPairs,
    environments: Pairs[str, str],
    optional: Collection[str],
) -> Iterator[Change]:
    cards = {old.id: new.id for old, new in gpus.both}
    names = dict(environments.both)
    lacking = {*(gpu.id for gpu in gpus.only_before), *environments.only_before}
    extra = {*(gpu.id for gpu in gpus.only_after), *environments.only_after}
    # A snapshot also contains findings from earlier rounds, for probes that it did not run itself.
    subjects = {STARTUP, OUTPUT, *set(before.probes).intersection((*after.probes, *optional))}
    old = _by_place(before.findings, cards, names, lacking, subjects)
    new = _by_place(after.findings, {}, {}, extra, subjects)
    for key, found in new.items():
        if key not in old or SEVERITIES.index(found.severity) > SEVERITIES.index(old[key].severity):
            yield _finding_change("finding_new", found, key)
    for key, found in old.items():
        if key not in new:
            yield _finding_change("finding_gone", found, key)


_Place = tuple[str | None, str | None, str, str]


def _by_place(
    findings: Sequence[SnapshotFinding],
    gpus: Mapping[str, str],
    names: Mapping[str, str],
    unpaired: set[str],
    subjects: set[str],
) -> dict[_Place, SnapshotFinding]:
    """The most severe finding of each cause in each place.

    Only a probe's subject is part of the key, because a path or a sensor may change its name with the stack.
    """
    return {
        (
            gpus.get(found.gpu or "", found.gpu),
            names.get(found.environment or "", found.environment),
            found.cause,
            found.subject if found.source == "probe" else "",
        ): found
        for found in sorted(findings, key=lambda found: SEVERITIES.index(found.severity))
        if found.source not in _BESIDE_THE_POINT and unpaired.isdisjoint((found.gpu, found.environment))
        # Its notices depend on the advisories of the day, so both stacks are judged again instead.
        if found.cause != KNOWN_DEFECT
        if found.source != "probe" or found.subject.partition("/")[0] in subjects
    }


def _finding_change(kind: ChangeKind, found: SnapshotFinding, place: _Place) -> Change:
    return Change(
        kind=kind,
        effect="neutral" if found.severity == "notice" else "worse" if kind == "finding_new" else "better",
        gpu=place[0],
        environment=place[1],
        cause=found.cause,
        detail=f"{found.cause} ({found.severity}, {found.blame}): {found.summary}",
    )
