"""What a probe run does to the conditions."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import MAY_BE_CRITICAL
from gpuwatchd.diagnosis.probe_findings import OUTPUT, UNREPEATED, ProbeFinding, judge_probe_run
from gpuwatchd.model.findings import SEVERITIES
from gpuwatchd.model.records import Condition, condition_key, probe_key
from gpuwatchd.model.results import MULTI_GPU, STARTUP, ProbeRun
from gpuwatchd.state.conditions import kernel
from gpuwatchd.state.conditions.controls import context_of
from gpuwatchd.state.conditions.evidence import Probed
from gpuwatchd.state.conditions.faults import follow_faults
from gpuwatchd.state.conditions.proof import clear_after_full_level, clear_after_quick_level
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.cursors import read_cursor, write_cursor

# Flaky failures, which no fresh worker repeats, count once this many of the latest runs had one.
_FLAKY_RUNS_THAT_COUNT = 3
# The name of a cursor that maps each condition to the installation stamp that it was found with.
_INSTALLATIONS = "installations"


def on_probe_run(step: Step, probed: Probed) -> None:
    run, stack, name = probed.run, probed.stack, probed.run.environment.name
    # Whether the run can confirm or end what others have reported of the card.
    is_evidence = step.state.is_current(run) and not run.environment.advisory
    own = [
        each
        for each in step.conditions("probe")
        if each.gpu in (run.gpu.id, run.gpu.parent) and each.environment == name
    ]
    if run.environment.advisory:
        step.advisory_environment = name
    if name in probed.ad_hoc:
        step.ad_hoc_environment = name
    elif is_evidence and (causes := _confirmed_causes(probed, own)):
        kernel.confirm(step, run.gpu.pci_address, causes)
    flaky_probes = _flaky_probes(step, run)
    findings = _judge(step, probed, own, flaky_probes)
    found_keys = {_raise(step, found, run, stack) for found in findings}
    reinstalled = _note_installation(step, run, found_keys)
    corrupt = {found.finding.subject for found in findings if found.finding.cause == "silent_corruption"}
    for condition in own:
        if condition.key in found_keys or condition.key not in step.state.conditions:
            continue
        stack_changed = stack != condition.stack or condition.key in reinstalled
        if condition.cause == "wrong_result" and condition.subject in corrupt:
            step.clear(condition, "it follows this GPU, and is now silent_corruption")
        elif not condition.is_hardware_fault and (
            reason := _why_over(condition, run, stack_changed, flaky_probes)
        ):
            step.clear(condition, reason)
            _clear_its_echo(step, condition, reason)
    if is_evidence:
        clear_after_quick_level(step, run)
        clear_after_full_level(step, run, probed.settings)
    follow_faults(step, probed.settings)


def _confirmed_causes(probed: Probed, own: list[Condition]) -> set[str]:
    """The causes by which a run may confirm what was logged in maintenance.

    Not an error that its environment had anyway, nor any while another environment may work.
    """
    run = probed.run
    failing = {
        each.environment.name
        for each in (run, *probed.controls)
        if each.gpu.id == run.gpu.id and any(result.counts for result in each.results)
    }
    causes = {each.cause for each in run.results if each.counts and each.cause}
    return causes - {each.cause for each in own} if probed.environments <= failing else set()


def _flaky_probes(step: Step, run: ProbeRun) -> set[str]:
    records = (
        step.state.probes.get(probe_key(run.gpu.id, run.environment.name, probe)) for probe in run.probes
    )
    return {each.probe for each in records if each and sum(each.stumbles) >= _FLAKY_RUNS_THAT_COUNT}


def _judge(step: Step, probed: Probed, own: list[Condition], flaky_probes: set[str]) -> list[ProbeFinding]:
    run = probed.run
    reset = any(
        (each.gpu, each.cause) == (run.gpu.pci_address, "gpu_hang") and each.last_seen >= run.started
        for each in step.conditions("kernel")
    )
    findings = judge_probe_run(run, context_of(step, probed), flaky_probes=flaky_probes, reset=reset)
    # A wrong result already traced to this GPU stays silent_corruption, even in a round without controls.
    known_corrupt = {each.subject: each for each in own if each.cause == "silent_corruption"}
    return [
        replace(found, finding=known_corrupt[found.finding.subject], cleared_by=("operator",))
        if found.finding.cause == "wrong_result" and found.finding.subject in known_corrupt
        else found
        for found in findings
    ]


def _note_installation(step: Step, run: ProbeRun, found_keys: set[str]) -> set[str]:
    """Store the installation stamps, and return the keys of conditions found with a different one.

    Versions are not enough, because a repaired torch may keep its version.
    """
    now = run.installation
    if now is None:
        return set()
    before = read_cursor(step.state, _INSTALLATIONS, dict[str, str]) or {}
    stamps = {
        key: stamp
        for key, stamp in (before | dict.fromkeys(found_keys, now)).items()
        if key in step.state.conditions and "stack_change" in step.state.conditions[key].cleared_by
    }
    if stamps != before:
        write_cursor(step.state, _INSTALLATIONS, stamps)
    return {key for key, stamp in stamps.items() if stamp != now}


def _raise(step: Step, found: ProbeFinding, run: ProbeRun, stack: str) -> str:
    finding, cleared_by = found.finding, found.cleared_by
    key = condition_key(finding, "probe")
    current = step.state.conditions.get(key)
    if current and current.blame in MAY_BE_CRITICAL and run.environment.advisory:
        # It dates from before the environment was advisory. A card's own fault ends only as its cause says.
        if current.is_hardware_fault:
            return key
        current = replace(current, blame="undetermined")
    suspends = found.suspends
    cases = (
        *(result.key for result in found.results),
        *(run.skipped_after_hangs if suspends else ()),
    )
    # A round without controls cannot assign blame, so keep the blame that an earlier round established.
    if current and current.stack == stack and finding.blame == "undetermined":
        advice = current.advice if current.blame == "hardware" else finding.advice
        finding = replace(finding, blame=current.blame, advice=advice)
        cleared_by = current.cleared_by if current.blame == "stack" and not suspends else cleared_by
    if current and current.suspends:
        # Its suspended cases did not run, and stay part of it.
        cases, suspends, cleared_by = (*current.cases, *cases), True, current.cleared_by
        finding = max(finding, current, key=lambda each: SEVERITIES.index(each.severity))
    details = {"cases": tuple(dict.fromkeys(cases)), "stack": stack, "suspends": suspends}
    pinned = finding.blame == "hardware" and (found.pinned or bool(current and current.pinned))
    is_new = step.raise_condition(finding, "probe", cleared_by=cleared_by, pinned=pinned, **details)
    failures = [result for result in found.results if result.failed and not result.known_flaw]
    if failures:
        step.count_failure(finding, "probe")
        # The same failure every round would crowd out the rest of the history.
        if is_new or not failures[0].repeated or (current and current.cases != details["cases"]):
            step.note("failure", found.finding, "probe", result=failures[0])
    return key


def _why_over(condition: Condition, run: ProbeRun, stack_changed: bool, flaky_probes: set[str]) -> str | None:
    """Why a condition that this probe run did not find again has ended, if it has."""
    probe, _, kind = condition.subject.partition("/")
    critical = condition.severity == "critical"
    if probe in (STARTUP, OUTPUT):
        # The same failure in multi_gpu's run has another subject, and is no sign that this one is over.
        causes = {result.cause for result in run.results if result.counts}
        fails_otherwise = bool(causes) and condition.cause not in causes and not critical
        ran = any(result.outcome == "pass" for result in run.results) or (run.device and not run.unfinished)
        is_other_build = run.software is not None and run.software.vendor != run.gpu.vendor
        is_left_out = is_other_build and not causes and not run.unfinished
        return (
            "the worker no longer reports it"
            if "probe" in condition.cleared_by and (ran or fails_otherwise or is_left_out)
            else None
        )
    if probe not in run.probes or probe in run.unfinished or run.suspended.intersection(condition.cases):
        return None
    own_cases = {key for key in condition.cases if not key.endswith(f"/{STARTUP}")}
    if own_cases and own_cases.isdisjoint(result.key for result in run.results):
        return None
    if "stack_change" in condition.cleared_by and stack_changed:
        return "the stack changed"
    if "probe" not in condition.cleared_by or (kind == UNREPEATED and probe in flaky_probes):
        return None
    if run.outcome_of(probe) == "pass":
        return "a passing probe"
    return None if critical else "the probe no longer fails in this way"


def _clear_its_echo(step: Step, ended: Condition, reason: str) -> None:
    """When a start-up condition ends, clear multi_gpu's failed start too, since no quick round would."""
    echo = step.state.conditions.get(replace(ended, subject=MULTI_GPU).key)
    if ended.subject == STARTUP and echo and echo.cases == (f"{MULTI_GPU}/{STARTUP}",):
        step.clear(echo, reason)
