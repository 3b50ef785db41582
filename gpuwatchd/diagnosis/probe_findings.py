"""From a probe run's results to findings."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwatchd.diagnosis.blame import RoundContext, RoundControls, sharpen, sparing_the_card
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.known_flaws import FLAWS, KNOWN_FLAW, KnownFlaw, known_flaw_of
from gpuwatchd.diagnosis.mismatches import mismatch_evidence
from gpuwatchd.model.burn import BURN
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.results import MULTI_GPU, STARTUP, ProbeRun, Result
from gpuwatchd.worker.cases import COMPILE, SPECS

# A finding's subject is its probe. One of these is appended if it is not about a confirmed failure.
UNREPEATED = "unrepeated"
_IMPRECISE = "imprecise"
_NO_COMPILER = "no-compiler"
# The subject of findings about what a worker printed beside its results.
OUTPUT = "output"
_CASES_NAMED = 4


class ProbeFinding(Struct, frozen=True, kw_only=True):
    """A finding from a probe run, with the results behind it and what may clear it."""

    finding: Finding
    results: Sequence[Result] = ()
    cleared_by: tuple[str, ...] = ("probe",)
    # Whether its cases stay off this GPU until an operator clears it.
    suspends: bool = False
    # Whether the round's controls show that it follows this card.
    pinned: bool = False


def judge_probe_run(
    probe_run: ProbeRun, around: RoundContext, *, flaky_probes: Collection[str], reset: bool
) -> list[ProbeFinding]:
    """Return one finding for each subject and cause in a probe run.

    `flaky_probes` are the probes that are often flaky, and `reset` is whether the GPU was just reset.
    """
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in probe_run.results:
        if subject := _subject(result):
            groups[subject, result.cause or "wrong_result"].append(result)
    findings = [ProbeFinding(finding=replace(found, subject=OUTPUT)) for found in probe_run.bystanders]
    for (subject, _), results in groups.items():
        probe, _, kind = subject.partition("/")
        if kind.startswith(KNOWN_FLAW):
            found = _known_flaw(next(flaw for flaw in FLAWS if flaw.subject == kind), results)
        elif kind == _IMPRECISE:
            found = _imprecise(results)
        elif kind == _NO_COMPILER:
            found = _no_compiler(results[0])
        elif kind == COMPILE and not (reset or probe_run.wedged):
            found = _compile_failure(probe_run, results)
        elif kind == UNREPEATED:
            found = _unrepeated(probe_run, results, often=probe in flaky_probes)
        else:
            found = _failure(
                probe_run, results, RoundControls(probe_run, results, subject, around), reset=reset
            )
        findings.append(replace(found, finding=replace(found.finding, subject=subject)))
    place = {"gpu": probe_run.gpu.id, "environment": probe_run.environment.name}
    return [replace(found, finding=replace(found.finding, **place)) for found in findings]


def _subject(result: Result) -> str | None:
    if result.known_flaw:
        return f"{result.probe}/{(known_flaw_of(result) or FLAWS[0]).subject}"
    if result.counts:
        if result.case == STARTUP and result.probe != MULTI_GPU:
            return STARTUP
        return f"{result.probe}/{COMPILE}" if COMPILE in result.case else result.probe
    if result.outcome == "skipped" and (result.message or "").startswith("no compiler"):
        return f"{result.probe}/{_NO_COMPILER}"
    if result.failed:
        return f"{result.probe}/{UNREPEATED}"
    return f"{result.probe}/{_IMPRECISE}" if (result.error_ratio or 0) > 1 else None


def _failure(
    probe_run: ProbeRun, results: list[Result], controls: RoundControls, *, reset: bool
) -> ProbeFinding:
    first = results[0]
    found = probe_run.diagnoses[first.key]
    started = first.case != STARTUP
    summary = f"{first.key}: {first.message}" if first.outcome == "wrong_result" else found.summary
    found = replace(
        found, summary=summary, evidence=(*found.evidence, *(_replay(probe_run, results) if started else ()))
    )
    hung = any(result.hung for result in results)
    if probe_run.wedged and hung:
        evidence = (*found.evidence, "the worker outlived SIGKILL, so it is stuck in the driver")
        found = finding("gpu_hang", summary=summary, evidence=evidence, severity="critical")
    reproduced = any(result.repeated for result in results)
    found = sparing_the_card(sharpen(found, probe_run, controls), probe_run.environment)
    if first.probe == MULTI_GPU and found.severity == "critical" and not probe_run.wedged:
        # It counts against every GPU, and at most one of them is at fault.
        found = replace(found, severity="warning")
    suspends = (
        (hung or (reset and first.outcome != "wrong_result")) and started and probe_run.gpu.vendor != "cpu"
    )
    if suspends:
        advice = f"{found.advice} These cases stay suspended until: gpuwatchd clear --gpu {probe_run.gpu.id}"
        found = replace(found, advice=advice)
    cleared_by = _clearing(found, suspends, reproduced)
    pinned = controls.blame == "hardware"
    return ProbeFinding(
        finding=found, results=results, cleared_by=cleared_by, suspends=suspends, pinned=pinned
    )


def _clearing(found: Finding, suspends: bool, reproduced: bool) -> tuple[str, ...]:
    if suspends or found.cause == "silent_corruption":
        return ("operator",)
    if found.cause == "wrong_result":
        # A repeatable error that goes away with a new stack was the stack's fault. An error seen only once
        # proves nothing by going away, so only an operator clears it.
        return ("operator", "stack_change") if reproduced or found.blame == "stack" else ("operator",)
    is_memory_error = (found.cause, found.blame) == ("ecc_uncorrectable", "hardware")
    return ("reset_then_probe",) if is_memory_error else ("probe",)


def _unrepeated(probe_run: ProbeRun, results: list[Result], often: bool) -> ProbeFinding:
    found = sparing_the_card(probe_run.diagnoses[results[0].key], probe_run.environment)
    lead = "keeps failing now and then" if often else "failed once, and not again in a fresh worker"
    unrepeated = finding(
        found.cause,
        summary=f"{results[0].probe} {lead}: {found.summary}",
        evidence=(*found.evidence, *_replay(probe_run, results)),
        advice=found.advice if often else "Nothing yet. It becomes a warning if it keeps coming back.",
        blame=found.blame,
        severity="warning" if often and found.severity != "notice" else "notice",
    )
    return ProbeFinding(finding=unrepeated, results=results)


def _compile_failure(probe_run: ProbeRun, results: list[Result]) -> ProbeFinding:
    """A failure under torch.compile is only a warning, and is blamed on the stack unless it is the host's."""
    first = results[0]
    found = probe_run.diagnoses[first.key]
    failure = finding(
        found.cause,
        blame=found.blame if found.blame == "host" else "stack",
        severity="warning",
        summary=f"torch.compile fails: {first.message if first.outcome == 'wrong_result' else found.summary}",
        evidence=(*found.evidence, *_replay(probe_run, results)),
        advice=found.advice,
    )
    return ProbeFinding(finding=failure, results=results, cleared_by=_clearing(failure, False, True))


def _no_compiler(result: Result) -> ProbeFinding:
    found = finding(
        "kernel_compile_failed",
        severity="notice",
        summary=f"torch.compile was not tested: {result.message}",
        advice="Jobs that compile will fail here. Install a C++ compiler, and Triton for a GPU, if any do.",
    )
    return ProbeFinding(finding=found, results=[result])


def _known_flaw(flaw: KnownFlaw, results: list[Result]) -> ProbeFinding:
    found = finding(
        "wrong_result",
        blame="stack",
        severity="notice",
        summary=flaw.summary,
        evidence=(f"torch {results[0].versions.get('torch')}: {results[0].message}", _cases(results)),
        advice=flaw.advice,
    )
    return ProbeFinding(finding=found, results=results)


def _imprecise(results: list[Result]) -> ProbeFinding:
    worst = max(results, key=lambda result: result.error_ratio or 0)
    found = finding(
        "wrong_result",
        severity="notice",
        summary=f"{worst.key} is {worst.error_ratio:.1f} times less precise than its bound, but close",
        evidence=[_cases(results)],
        advice="Nothing, unless it grows. Fused GPU kernels trade precision, and the bound was set on CPUs.",
    )
    return ProbeFinding(finding=found, results=results)


def _cases(results: Sequence[Result]) -> str:
    more = f" and {len(results) - _CASES_NAMED} more" if len(results) > _CASES_NAMED else ""
    return f"cases of {results[0].probe}: {', '.join(result.case for result in results[:_CASES_NAMED])}{more}"


def _replay(probe_run: ProbeRun, results: Sequence[Result]) -> list[str]:
    first, environment = results[0], probe_run.environment
    place = [] if first.probe == MULTI_GPU else ["--gpu", first.gpu]
    command = ["gpuwatchd", "check", *place, "--probe", first.probe]
    if first.probe == BURN:
        command = ["gpuwatchd", "burn"]
    if any(spec.whole_memory_case and spec.whole_memory_case.key == first.key for spec in SPECS.values()):
        command.append("--whole-memory")
    if first.seed is not None:
        command += ["--seed", str(first.seed)]
    command += environment.selection
    return [*mismatch_evidence(first), _cases(results), f"replay: {shlex.join(command)}"]
