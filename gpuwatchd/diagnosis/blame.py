"""Refines the blame for a probe's failure, from the round's other probe runs and from earlier failures."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.findings import Blame, Finding, Severity
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition
from gpuwatchd.model.results import MULTI_GPU, STARTUP, ProbeRun, Result

_CARD_ADVICE = (
    "Suspect this card: keep jobs off it, confirm with `gpuwatchd isolate`, and run its vendor's diagnostics."
)
_ENVIRONMENT_ADVICE = (
    "The host's driver answers, so look at how this environment reaches it: a container's GPU flags and "
    "toolkit, and any libcuda or compatibility package of its own that hides the host's. If every "
    "environment fails alike, it is the driver after all."
)


@dataclass(frozen=True, kw_only=True)
class Controls:
    """How a failing case fared on other GPUs and in other environments, and the blame that follows.

    A round and `isolate` both decide their blame with this class.
    """

    identical_gpu_passes: bool
    other_environment_passes: bool
    # The same environment fails alike on another GPU, or on the CPU.
    fails_elsewhere: bool
    # Other evidence that the card may be sound, which does not prove the stack at fault.
    earlier_doubt: bool
    # The difference was seen often enough to act on.
    confirmed: bool

    @property
    def blame(self) -> Blame:
        if self.identical_gpu_passes:
            in_doubt = self.fails_elsewhere or self.earlier_doubt or self.other_environment_passes
            return "hardware" if self.confirmed and not in_doubt else "undetermined"
        # Unless the failure is confirmed, a pass in another environment proves nothing: a bad card that
        # fails only now and then gives the same results.
        only_here = self.confirmed and self.other_environment_passes
        return "stack" if self.fails_elsewhere or only_here else "undetermined"


@dataclass(frozen=True, kw_only=True)
class RoundContext:
    """The other evidence for judging a probe run: the round's runs and the existing conditions."""

    round_probe_runs: Sequence[ProbeRun]
    # The names of all configured environments, whether they took part or not.
    environments: Collection[str]
    # The conditions that earlier probes raised, on any GPU.
    conditions: Sequence[Condition]


class RoundControls:
    """How the cases behind one finding fared on other GPUs and in other environments."""

    def __init__(
        self, probe_run: ProbeRun, results: Sequence[Result], subject: str, around: RoundContext
    ) -> None:
        gpu, environment, cause = probe_run.gpu, probe_run.environment.name, results[0].cause
        alike = [
            each
            for each in around.conditions
            if (each.environment, each.cause, each.subject) == (environment, cause, subject)
        ]
        # All GPUs share one run of multi_gpu, so they cannot be controls for each other.
        alone = results[0].probe != MULTI_GPU
        cards = [
            o
            for o in around.round_probe_runs
            if alone and o.environment.name == environment and not _same_card(o.gpu.id, gpu)
        ]
        here = [
            o for o in around.round_probe_runs if o.gpu.id == gpu.id and o.environment.name != environment
        ]
        failed_before = [each.gpu for each in alike if alone and each.gpu and not _same_card(each.gpu, gpu)]

        self.identical_passing = [o.gpu.id for o in cards if o.gpu.is_same_model(gpu) and _passed(o, results)]
        self.cards_failing = sorted({*failed_before, *(o.gpu.id for o in cards if _failed(o, results))})
        self.environments_passing = [o.environment.name for o in here if _passed(o, results)]
        self.earlier = next((each for each in alike if each.gpu == gpu.id), None)
        failing = {o.environment.name for o in here if any(result.counts for result in o.results)}
        self.every_environment_fails = set(around.environments) <= {environment, *failing}
        # What was blamed on the stack last time says nothing against this card.
        again = self.earlier is not None and self.earlier.blame != "stack"
        self.repeated = again or len(results) > 1 or any(result.repeated for result in results)

    @property
    def blame(self) -> Blame:
        return Controls(
            identical_gpu_passes=bool(self.identical_passing),
            other_environment_passes=bool(self.environments_passing),
            fails_elsewhere=bool(self.cards_failing),
            earlier_doubt=self.earlier is not None and self.earlier.blame == "stack",
            confirmed=self.repeated,
        ).blame

    def evidence(self) -> list[str]:
        lists = (
            ("identical GPUs pass the same cases", self.identical_passing),
            ("other GPUs fail alike in this environment", self.cards_failing),
            ("this GPU passes them in", self.environments_passing),
        )
        return [f"{words}: {', '.join(names)}" for words, names in lists if names]


def sharpen(found: Finding, probe_run: ProbeRun, controls: RoundControls) -> Finding:
    """Return `found` with its cause, blame, severity and advice revised by what the controls show."""
    cause, summary, advice = found.cause, found.summary, found.advice
    blame: Blame = found.blame
    severity: Severity = found.severity
    if probe_run.wedged and severity == "critical":
        pass
    elif blame == "undetermined" or cause == "gpu_hang":
        severity = "warning" if severity == "critical" else severity
        if controls.blame == "stack":
            blame = "stack"
        elif controls.blame == "hardware" and severity != "notice":
            blame = "hardware"
            advice = advice if cause == "gpu_hang" else _CARD_ADVICE
        elif probe_run.gpu.vendor == "cpu":
            blame = "undetermined"
    elif severity == "critical" and blame == "driver" and _may_be_the_environment(cause, probe_run, controls):
        blame, severity, advice = "stack", "warning", _ENVIRONMENT_ADVICE
        summary = f"This environment cannot use the driver. Its error reads as: {summary}"
    if cause == "wrong_result" and blame == "hardware":
        cause, severity, advice = "silent_corruption", "critical", ""
    evidence = (*found.evidence, *controls.evidence())
    return finding(cause, summary=summary, evidence=evidence, advice=advice, blame=blame, severity=severity)


def _may_be_the_environment(cause: str, probe_run: ProbeRun, controls: RoundControls) -> bool:
    """Whether what reads like a driver's fault may be one bad image, which must not drain the machine."""
    # A GPU is only probed while the host reaches its driver.
    contradicted = cause == "driver_not_loaded" and probe_run.gpu.vendor != "cpu"
    if contradicted or controls.environments_passing or probe_run.environment.kind == "command":
        return True
    # A round that was cut short must neither start a drain nor end one.
    established = controls.earlier is not None and controls.earlier.severity == "critical"
    return not (controls.every_environment_fails or established)


def _same_card(gpu_id: str, gpu: Gpu) -> bool:
    return gpu_id.startswith(gpu.pci_address)


def _passed(probe_run: ProbeRun, failures: Sequence[Result]) -> bool:
    passed = {result.key for result in probe_run.results if result.outcome == "pass"}
    return all(bool(passed) if failure.case == STARTUP else failure.key in passed for failure in failures)


def _failed(probe_run: ProbeRun, failures: Sequence[Result]) -> bool:
    kinds = {(failure.probe, failure.cause) for failure in failures}
    return any(result.counts and (result.probe, result.cause) in kinds for result in probe_run.results)
