"""Recording probe runs in the state: probe records, counters, conditions and history."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuwatchd.diagnosis.blame import RoundContext
from gpuwatchd.diagnosis.health import stack_fingerprint
from gpuwatchd.diagnosis.probe_findings import OUTPUT, UNREPEATED, ProbeFinding, judge_probe_run
from gpuwatchd.model.findings import SEVERITIES
from gpuwatchd.model.records import Condition, KnownEnvironment, ProbeRecord, condition_key, probe_key
from gpuwatchd.model.results import MULTI_GPU, STARTUP, ProbeRun, probe_outcome
from gpuwatchd.probing.installation import versions_of
from gpuwatchd.probing.rotation import carried_results, waiting_times
from gpuwatchd.state.cursors import read_cursor, write_cursor
from gpuwatchd.state.transaction import Transaction
from gpuwatchd.worker.cases import LAYERS_PROBE, QUICK_PROBES

# Flaky failures, which no fresh worker repeats, count once this many of the latest runs had one.
_FLAKY_RUNS_THAT_COUNT = 3
_RUNS_REMEMBERED = 10
# The name of a cursor that maps each condition to the installation stamp that it was found with.
_INSTALLATIONS = "installations"


def record_probe_run(
    transaction: Transaction,
    probe_run: ProbeRun,
    round_probe_runs: Sequence[ProbeRun],
    environments: Collection[str],
    kernel: str | None,
) -> None:
    state, name = transaction.state, probe_run.environment.name
    if (ahead := probe_run.finished - transaction.now) > 0:
        # The clock was set back while the probe run waited for the end of its round.
        probe_run = replace(probe_run, started=probe_run.started - ahead, finished=transaction.now)
    if probe_run.software:
        state.environments[name] = KnownEnvironment(name=name, software=probe_run.software)
    elif not probe_run.has_torch:
        state.environments.pop(name, None)
    known = state.environments.get(name)
    stack = stack_fingerprint(probe_run.gpu, kernel, probe_run.environment, known.software if known else None)
    records = _record_probes(transaction, probe_run, stack)
    flaky_probes = {record.probe for record in records if sum(record.stumbles) >= _FLAKY_RUNS_THAT_COUNT}

    own = [
        each
        for each in transaction.conditions("probe")
        if (each.gpu, each.environment) == (probe_run.gpu.id, name)
    ]
    controls = [_as_control(each, probe_run) for each in round_probe_runs]
    around = RoundContext(
        round_probe_runs=controls, environments=environments, conditions=transaction.conditions("probe")
    )
    reset = any(
        (each.gpu, each.cause) == (probe_run.gpu.pci_address, "gpu_hang")
        and each.last_seen >= probe_run.started
        for each in transaction.conditions("kernel")
    )
    findings = judge_probe_run(probe_run, around, flaky_probes=flaky_probes, reset=reset)
    # A wrong result already traced to this GPU stays silent_corruption, even in a round without controls.
    known_corrupt = {each.subject: each for each in own if each.cause == "silent_corruption"}
    findings = [
        replace(found, finding=known_corrupt[found.finding.subject], cleared_by=("operator",))
        if found.finding.cause == "wrong_result" and found.finding.subject in known_corrupt
        else found
        for found in findings
    ]
    found_keys = {_raise(transaction, found, probe_run, stack) for found in findings}
    reinstalled = _note_installation(transaction, probe_run, found_keys)
    corrupt = {found.finding.subject for found in findings if found.finding.cause == "silent_corruption"}
    for condition in own:
        if condition.cause == "wrong_result" and condition.subject in corrupt:
            transaction.clear(condition, "it follows this GPU, and is now silent_corruption")
        elif condition.key in transaction.state.conditions.keys() - found_keys and (
            reason := _why_over(
                condition, probe_run, stack != condition.stack or condition.key in reinstalled, flaky_probes
            )
        ):
            transaction.clear(condition, reason)
            _clear_its_echo(transaction, condition, reason)
    _clear_what_a_pass_disproves(transaction, probe_run)


def _as_control(other: ProbeRun, probe_run: ProbeRun) -> ProbeRun:
    """Return `other` as a control for `probe_run`, without its passes if the environment changed in between.

    What one GPU passed before an upgrade, or before an image was deleted, says nothing against another.
    """
    alike = len({(versions_of(each.software), each.installation) for each in (other, probe_run)}) == 1
    if alike or other.environment.name != probe_run.environment.name:
        return other
    return replace(other, results=tuple(result for result in other.results if result.outcome != "pass"))


def _note_installation(transaction: Transaction, probe_run: ProbeRun, found_keys: set[str]) -> set[str]:
    """Store the installation stamps, and return the keys of conditions found with a different one.

    Versions are not enough, because a repaired torch may keep its version.
    """
    now = probe_run.installation
    if now is None:
        return set()
    before = read_cursor(transaction.state, _INSTALLATIONS, dict[str, str]) or {}
    stamps = {
        key: stamp
        for key, stamp in (before | dict.fromkeys(found_keys, now)).items()
        if key in transaction.state.conditions
        and "stack_change" in transaction.state.conditions[key].cleared_by
    }
    if stamps != before:
        write_cursor(transaction.state, _INSTALLATIONS, stamps)
    return {key for key, stamp in stamps.items() if stamp != now}


def _record_probes(transaction: Transaction, probe_run: ProbeRun, stack: str) -> list[ProbeRecord]:
    records = []
    for probe in probe_run.probes:
        outcome, results = probe_run.outcome_of(probe), probe_run.results_of(probe)
        place = {"gpu": probe_run.gpu.id, "environment": probe_run.environment.name, "probe": probe}
        before = transaction.state.probes.get(probe_key(**place))
        verified = sum(each.flops_verified or 0 for each in results) + (
            before.flops_verified if before else 0
        )
        suspended = (
            [each for each in before.results if each.counts and each.key in probe_run.suspended]
            if before
            else []
        )
        if suspended and probe not in probe_run.unfinished:
            # Their last failure stands for as long as they do not run.
            results = (
                *(each for each in results if each.key not in {old.key for old in suspended}),
                *suspended,
            )
            outcome = probe_outcome(results)
        transaction.state.count("probe_runs", 1, **place, outcome=outcome)
        was_flaky = any(result.failed and not (result.counts or result.known_flaw) for result in results)
        stumbles = (*(before.stumbles if before else ()), was_flaky)[-_RUNS_REMEMBERED:]
        # An interrupted probe keeps its last outcome.
        if outcome == "skipped" and probe in probe_run.unfinished:
            if was_flaky or (before and verified > before.flops_verified):
                unproven = ProbeRecord(
                    gpu=probe_run.gpu.id,
                    environment=probe_run.environment.name,
                    probe=probe,
                    outcome=outcome,
                    finished=probe_run.finished,
                    stack="",
                    results=(),
                )
                records.append(replace(before or unproven, stumbles=stumbles, flops_verified=verified))
            continue
        record = ProbeRecord(
            gpu=probe_run.gpu.id,
            environment=probe_run.environment.name,
            probe=probe,
            outcome=outcome,
            finished=probe_run.finished,
            last_passed=probe_run.finished if outcome == "pass" else before.last_passed if before else None,
            boot_id=transaction.boot_id,
            stack=stack,
            device=probe_run.device,
            results=results,
            stumbles=stumbles,
            flops_verified=verified,
        )
        # After a failed start or a change of stack, the next round runs every case.
        if before and before.stack == stack and outcome == "pass":
            carried = carried_results(before, probe_run.deferred)
            record = replace(record, results=(*results, *carried), waited=waiting_times(before, probe_run))
        records.append(record)
    transaction.state.probes.update({record.key: record for record in records})
    return records


def _raise(transaction: Transaction, found: ProbeFinding, probe_run: ProbeRun, stack: str) -> str:
    finding, cleared_by = found.finding, found.cleared_by
    key = condition_key(finding, "probe")
    current = transaction.state.conditions.get(key)
    suspends = found.suspends
    cases = (
        *(result.key for result in found.results),
        *(probe_run.skipped_after_hangs if suspends else ()),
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
    is_new = transaction.raise_condition(finding, "probe", cleared_by=cleared_by, **details)
    failures = [result for result in found.results if result.failed and not result.known_flaw]
    if failures:
        transaction.count_failure(finding, "probe")
        # The same failure every round would crowd out the rest of the history.
        if is_new or not failures[0].repeated or (current and current.cases != details["cases"]):
            transaction.note("failure", found.finding, "probe", result=failures[0])
    return key


def _why_over(
    condition: Condition, probe_run: ProbeRun, stack_changed: bool, flaky_probes: set[str]
) -> str | None:
    """Why a condition that this probe run did not find again has ended, if it has."""
    probe, _, kind = condition.subject.partition("/")
    critical = condition.severity == "critical"
    if probe in (STARTUP, OUTPUT):
        fails_otherwise = any(result.counts for result in probe_run.results) and not critical
        ran = any(result.outcome == "pass" for result in probe_run.results) or (
            probe_run.device and not probe_run.unfinished
        )
        return (
            "the worker no longer reports it"
            if "probe" in condition.cleared_by and (ran or fails_otherwise)
            else None
        )
    if (
        probe not in probe_run.probes
        or probe in probe_run.unfinished
        or probe_run.suspended.intersection(condition.cases)
    ):
        return None
    own_cases = {key for key in condition.cases if not key.endswith(f"/{STARTUP}")}
    if own_cases and own_cases.isdisjoint(result.key for result in probe_run.results):
        return None
    if "stack_change" in condition.cleared_by and stack_changed:
        return "the stack changed"
    if "probe" not in condition.cleared_by or (kind == UNREPEATED and probe in flaky_probes):
        return None
    if probe_run.outcome_of(probe) == "pass":
        return "a passing probe"
    return None if critical else "the probe no longer fails in this way"


def _clear_its_echo(transaction: Transaction, ended: Condition, reason: str) -> None:
    """When a start-up condition ends, clear multi_gpu's failed start too, since no quick round would."""
    echo = transaction.state.conditions.get(replace(ended, subject=MULTI_GPU).key)
    if ended.subject == STARTUP and echo and echo.cases == (f"{MULTI_GPU}/{STARTUP}",):
        transaction.clear(echo, reason)


def _clear_what_a_pass_disproves(transaction: Transaction, probe_run: ProbeRun) -> None:
    """After a whole quick round has passed, clear other sources' conditions that wait for a passing probe."""
    outcomes = {probe_run.outcome_of(probe) for probe in QUICK_PROBES}
    # Scripts that name the other quick probes one by one have always counted as a whole round.
    whole = set(QUICK_PROBES) <= {LAYERS_PROBE, *probe_run.probes}
    if probe_run.unfinished or not whole or outcomes - {"skipped"} != {"pass"}:
        return
    for condition in transaction.conditions():
        here = condition.gpu in (None, probe_run.gpu.id, probe_run.gpu.parent)
        waits = condition.source != "probe" and "probe" in condition.cleared_by
        if here and waits and condition.last_seen < probe_run.started:
            transaction.clear(condition, "a passing probe")
