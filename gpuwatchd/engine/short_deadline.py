"""Timeouts under a deadline that one command shortened. A sound GPU may have them, so none is stored."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.records import Condition
from gpuwatchd.model.results import STARTUP, ProbeRun, Result

# A sound GPU can take this long just to load a case's kernels, so a shorter deadline suggests nothing.
_SHORTEST_TELLING_SECONDS = 1


def unproven_timeouts(probe_run: ProbeRun) -> list[Result]:
    """Those that the deadline may explain: not a start's, nor that of a worker that will not die."""
    timeouts = (each for each in probe_run.results if each.outcome == "timeout" and each.case != STARTUP)
    return [] if probe_run.wedged else list(timeouts)


def without_timeouts(probe_run: ProbeRun) -> ProbeRun:
    """The run as if each probe with such a timeout had been interrupted there. Other failures stand."""
    timeouts = unproven_timeouts(probe_run)
    if not timeouts:
        return probe_run
    cut_short = {each.probe for each in timeouts} | {
        key.partition("/")[0] for key in probe_run.skipped_after_hangs
    }
    return replace(
        probe_run,
        results=tuple(
            replace(each, outcome="skipped", cause=None, repeated=None) if each in timeouts else each
            for each in probe_run.results
        ),
        unfinished=probe_run.unfinished | cut_short,
        skipped_after_hangs=(),
    )


def suspected_hangs(timeouts: Sequence[Result], configuration: Configuration, now: float) -> list[Condition]:
    """A warning for each probe that timed out twice, for this command's own report."""
    deadline = configuration.settings.probes.timeout
    by_probe = defaultdict(list)
    for each in timeouts:
        if each.counts and deadline >= _SHORTEST_TELLING_SECONDS:
            by_probe[each.gpu, each.environment, each.probe].append(each)
    conditions = []
    for (gpu, environment, probe), results in by_probe.items():
        first = results[0]
        found = finding(
            first.cause or "unclassified",
            gpu=gpu,
            environment=environment,
            subject=probe,
            blame="undetermined",
            severity="warning",
            summary=f"{first.key} did not finish within --timeout {deadline}",
            evidence=first.output[-3:],
            advice="The deadline may be too short, so this is not stored. Check again without --timeout.",
        )
        cases = tuple(each.key for each in results)
        conditions.append(
            Condition(
                **asdict(found), source="probe", since=now, last_seen=now, cleared_by=("probe",), cases=cases
            )
        )
    return conditions
