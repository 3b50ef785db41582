"""Entering visits in the ledger: probe records, counters, conditions and history."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuwatchd.diagnosis.blame import Surroundings
from gpuwatchd.diagnosis.health import stack_fingerprint
from gpuwatchd.diagnosis.probe_findings import OUTPUT, UNREPEATED, ProbeFinding, judge_visit
from gpuwatchd.model.findings import SEVERITIES
from gpuwatchd.model.records import Condition, KnownEnvironment, ProbeRecord, condition_key, probe_key
from gpuwatchd.model.results import MULTI_GPU, STARTUP, Visit, probe_outcome
from gpuwatchd.probing.installation import versions_of
from gpuwatchd.probing.rotation import carried_results, waiting_times
from gpuwatchd.state.conditions.transaction import Book
from gpuwatchd.state.cursors import read_bookmark, write_bookmark
from gpuwatchd.worker.cases import LAYERS_PROBE, QUICK_PROBES

# Failures that no fresh worker repeats count once this many of the latest runs had one.
_STUMBLES_THAT_COUNT = 3
_RUNS_REMEMBERED = 10
# By condition: the stamp of the files that it was found with.
_INSTALLATIONS = "installations"


def record_visit(
    book: Book, visit: Visit, round_visits: Sequence[Visit], environments: Collection[str], kernel: str | None
) -> None:
    ledger, name = book.ledger, visit.environment.name
    if (ahead := visit.finished - book.now) > 0:
        # The clock was set back while the visit waited for the end of its round.
        visit = replace(visit, started=visit.started - ahead, finished=book.now)
    if visit.software:
        ledger.environments[name] = KnownEnvironment(name=name, software=visit.software)
    elif not visit.has_torch:
        ledger.environments.pop(name, None)
    known = ledger.environments.get(name)
    stack = stack_fingerprint(visit.gpu, kernel, visit.environment, known.software if known else None)
    records = _record_probes(book, visit, stack)
    stumbling = {record.probe for record in records if sum(record.stumbles) >= _STUMBLES_THAT_COUNT}

    own = [each for each in book.conditions("probe") if (each.gpu, each.environment) == (visit.gpu.id, name)]
    witnesses = [_as_witness(each, visit) for each in round_visits]
    around = Surroundings(
        round_visits=witnesses, environments=environments, conditions=book.conditions("probe")
    )
    reset = any(
        (each.gpu, each.cause) == (visit.gpu.pci_address, "gpu_hang") and each.last_seen >= visit.started
        for each in book.conditions("kernel")
    )
    findings = judge_visit(visit, around, stumbling=stumbling, reset=reset)
    # Once it is known to follow this GPU, a round without witnesses does not make it a new mystery.
    known_corrupt = {each.subject: each for each in own if each.cause == "silent_corruption"}
    findings = [
        replace(found, finding=known_corrupt[found.finding.subject], cleared_by=("operator",))
        if found.finding.cause == "wrong_result" and found.finding.subject in known_corrupt
        else found
        for found in findings
    ]
    found_keys = {_hold(book, found, visit, stack) for found in findings}
    reinstalled = _note_installation(book, visit, found_keys)
    corrupt = {found.finding.subject for found in findings if found.finding.cause == "silent_corruption"}
    for condition in own:
        if condition.cause == "wrong_result" and condition.subject in corrupt:
            book.clear(condition, "it follows this GPU, and is now silent_corruption")
        elif condition.key in book.ledger.conditions.keys() - found_keys and (
            reason := _why_over(
                condition, visit, stack != condition.stack or condition.key in reinstalled, stumbling
            )
        ):
            book.clear(condition, reason)
            _clear_its_echo(book, condition, reason)
    _clear_what_a_pass_disproves(book, visit)


def _as_witness(other: Visit, visit: Visit) -> Visit:
    """What a GPU passed before an upgrade, or before an image was deleted, says nothing against another."""
    alike = len({(versions_of(each.software), each.installation) for each in (other, visit)}) == 1
    if alike or other.environment.name != visit.environment.name:
        return other
    return replace(other, results=tuple(result for result in other.results if result.outcome != "pass"))


def _note_installation(book: Book, visit: Visit, found_keys: set[str]) -> set[str]:
    """Return the conditions that were found with other files. A repaired torch may keep its version."""
    now = visit.installation
    if now is None:
        return set()
    before = read_bookmark(book.ledger, _INSTALLATIONS, dict[str, str]) or {}
    stamps = {
        key: stamp
        for key, stamp in (before | dict.fromkeys(found_keys, now)).items()
        if key in book.ledger.conditions and "stack_change" in book.ledger.conditions[key].cleared_by
    }
    if stamps != before:
        write_bookmark(book.ledger, _INSTALLATIONS, stamps)
    return {key for key, stamp in stamps.items() if stamp != now}


def _record_probes(book: Book, visit: Visit, stack: str) -> list[ProbeRecord]:
    records = []
    for probe in visit.probes:
        outcome, results = visit.outcome_of(probe), visit.results_of(probe)
        place = {"gpu": visit.gpu.id, "environment": visit.environment.name, "probe": probe}
        before = book.ledger.probes.get(probe_key(**place))
        verified = sum(each.flops_verified or 0 for each in results) + (
            before.flops_verified if before else 0
        )
        withheld = (
            [each for each in before.results if each.counts and each.key in visit.withheld] if before else []
        )
        if withheld and probe not in visit.unfinished:
            # Their last failure stands for as long as they do not run.
            results = (
                *(each for each in results if each.key not in {old.key for old in withheld}),
                *withheld,
            )
            outcome = probe_outcome(results)
        book.ledger.count("probe_runs", 1, **place, outcome=outcome)
        stumbled = any(result.failed and not (result.counts or result.known_flaw) for result in results)
        stumbles = (*(before.stumbles if before else ()), stumbled)[-_RUNS_REMEMBERED:]
        # A probe that had to give way leaves its last verdict standing.
        if outcome == "skipped" and probe in visit.unfinished:
            if stumbled or (before and verified > before.flops_verified):
                unproven = ProbeRecord(
                    gpu=visit.gpu.id,
                    environment=visit.environment.name,
                    probe=probe,
                    outcome=outcome,
                    finished=visit.finished,
                    stack="",
                    results=(),
                )
                records.append(replace(before or unproven, stumbles=stumbles, flops_verified=verified))
            continue
        record = ProbeRecord(
            gpu=visit.gpu.id,
            environment=visit.environment.name,
            probe=probe,
            outcome=outcome,
            finished=visit.finished,
            last_passed=visit.finished if outcome == "pass" else before.last_passed if before else None,
            boot_id=book.boot_id,
            stack=stack,
            device=visit.device,
            results=results,
            stumbles=stumbles,
            flops_verified=verified,
        )
        # After a failed start or a change of stack, the next round runs every case.
        if before and before.stack == stack and outcome == "pass":
            carried = carried_results(before, visit.deferred)
            record = replace(record, results=(*results, *carried), waited=waiting_times(before, visit))
        records.append(record)
    book.ledger.probes.update({record.key: record for record in records})
    return records


def _hold(book: Book, found: ProbeFinding, visit: Visit, stack: str) -> str:
    finding, cleared_by = found.finding, found.cleared_by
    key = condition_key(finding, "probe")
    current = book.ledger.conditions.get(key)
    suspends = found.suspends
    cases = (*(result.key for result in found.results), *(visit.spared if suspends else ()))
    # A round without witnesses does not take back what an earlier one showed.
    if current and current.stack == stack and finding.blame == "undetermined":
        advice = current.advice if current.blame == "hardware" else finding.advice
        finding = replace(finding, blame=current.blame, advice=advice)
        cleared_by = current.cleared_by if current.blame == "stack" and not suspends else cleared_by
    if current and current.suspends:
        # Its suspended cases did not run, and stay part of it.
        cases, suspends, cleared_by = (*current.cases, *cases), True, current.cleared_by
        finding = max(finding, current, key=lambda each: SEVERITIES.index(each.severity))
    details = {"cases": tuple(dict.fromkeys(cases)), "stack": stack, "suspends": suspends}
    is_new = book.hold(finding, "probe", cleared_by=cleared_by, **details)
    failures = [result for result in found.results if result.failed and not result.known_flaw]
    if failures:
        book.count_failure(finding, "probe")
        # The same failure every round would crowd out the rest of the history.
        if is_new or not failures[0].repeated or (current and current.cases != details["cases"]):
            book.note("failure", found.finding, "probe", result=failures[0])
    return key


def _why_over(condition: Condition, visit: Visit, stack_changed: bool, stumbling: set[str]) -> str | None:
    """Why a condition that this visit did not find again has ended, if it has."""
    probe, _, kind = condition.subject.partition("/")
    critical = condition.severity == "critical"
    if probe in (STARTUP, OUTPUT):
        fails_otherwise = any(result.counts for result in visit.results) and not critical
        ran = any(result.outcome == "pass" for result in visit.results) or (
            visit.device and not visit.unfinished
        )
        return (
            "the worker no longer reports it"
            if "probe" in condition.cleared_by and (ran or fails_otherwise)
            else None
        )
    if probe not in visit.probes or probe in visit.unfinished or visit.withheld.intersection(condition.cases):
        return None
    own_cases = {key for key in condition.cases if not key.endswith(f"/{STARTUP}")}
    if own_cases and own_cases.isdisjoint(result.key for result in visit.results):
        return None
    if "stack_change" in condition.cleared_by and stack_changed:
        return "the stack changed"
    if "probe" not in condition.cleared_by or (kind == UNREPEATED and probe in stumbling):
        return None
    if visit.outcome_of(probe) == "pass":
        return "a passing probe"
    return None if critical else "the probe no longer fails in this way"


def _clear_its_echo(book: Book, ended: Condition, reason: str) -> None:
    """What kept every worker from starting also stopped multi_gpu's, which no quick round would clear."""
    echo = book.ledger.conditions.get(replace(ended, subject=MULTI_GPU).key)
    if ended.subject == STARTUP and echo and echo.cases == (f"{MULTI_GPU}/{STARTUP}",):
        book.clear(echo, reason)


def _clear_what_a_pass_disproves(book: Book, visit: Visit) -> None:
    """Conditions from the driver and the kernel's log that wait for a whole round to pass."""
    outcomes = {visit.outcome_of(probe) for probe in QUICK_PROBES}
    # Scripts that name the other quick probes one by one have always counted as a whole round.
    whole = set(QUICK_PROBES) <= {LAYERS_PROBE, *visit.probes}
    if visit.unfinished or not whole or outcomes - {"skipped"} != {"pass"}:
        return
    for condition in book.conditions():
        here = condition.gpu in (None, visit.gpu.id, visit.gpu.parent)
        waits = condition.source != "probe" and "probe" in condition.cleared_by
        if here and waits and condition.last_seen < visit.started:
            book.clear(condition, "a passing probe")
