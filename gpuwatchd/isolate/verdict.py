"""Deciding from the trials what a failure follows and whom to blame."""

from dataclasses import dataclass, replace

from gpuwatchd.diagnosis.blame import Controls
from gpuwatchd.diagnosis.mismatches import describe_rate
from gpuwatchd.isolate import steps
from gpuwatchd.isolate.boundaries import narrowed_axes
from gpuwatchd.isolate.context import Step
from gpuwatchd.isolate.evidence import Evidence
from gpuwatchd.isolate.results import Factor, VerdictKind
from gpuwatchd.isolate.search import PASSES_TO_BLAME_A_GPU
from gpuwatchd.model.findings import Blame

_CALLS_WORTH_A_LIMIT = 300


@dataclass(frozen=True)
class TrialVerdict:
    """The conclusion of an isolation: what the failure follows, whose it is, and why."""

    kind: VerdictKind
    blame: Blame
    # A clause, without a capital or a full stop.
    reason: str
    to_settle: str | None = None


def judge(evidence: Evidence) -> TrialVerdict:
    verdict = _judge_trials(evidence)
    named = evidence.context.named_blame
    if named is None or named == verdict.blame:
        return verdict
    # One card's device file with the wrong owner follows that card, and is no fault of its hardware.
    reason = f"{verdict.reason}; {evidence.context.failure.cause} is a problem of the {named} all the same"
    return replace(verdict, blame=named, reason=reason, to_settle=None)


def _judge_trials(evidence: Evidence) -> TrialVerdict:
    own = evidence.unchanged
    if not own.failures:
        return _not_reproduced(evidence)
    controls = _TrialControls(evidence)
    verdict = controls.verdict() or _follows_kernel(evidence, controls)
    if evidence.intermittent:
        wrong_calls, calls = evidence.calls
        rate = f"it is intermittent, in {own.failures} of {own.runs} trials"
        rate += f" ({describe_rate(wrong_calls, calls)})" if wrong_calls else ""
        if verdict and verdict.blame != "undetermined":
            return replace(verdict, reason=f"{rate}, and {verdict.reason}")
        to_settle = "Run isolate again while an identical GPU is idle, and watch whether the rate grows."
        return TrialVerdict("intermittent", "undetermined", rate, to_settle)
    return verdict or _open(controls)


def _not_reproduced(evidence: Evidence) -> TrialVerdict:
    own = evidence.unchanged
    if own.passes:
        reason = f"it did not come back in {own.passes} fresh worker{'s' * (own.passes > 1)}"
        if (calls := evidence.calls[1]) >= _CALLS_WORTH_A_LIMIT:
            # The rule of three: anything more frequent would have shown 19 times in 20.
            reason += f" and {calls:,} calls, so it strikes fewer than 1 in {calls // 3:,}"
        to_settle = "It is rare or gone. Run `gpuwatchd check`, and isolate again if it returns."
        return TrialVerdict("not_reproduced", "undetermined", reason, to_settle)
    if own.others:
        last = evidence.of(evidence.context.start)[-1].result
        reason = f"the same case now ends otherwise ({last.cause or last.message or last.outcome})"
        return TrialVerdict(
            "not_reproduced", "undetermined", reason, "Run `gpuwatchd check`, then isolate again."
        )
    return TrialVerdict(
        "undetermined", "undetermined", "no trial ran", "Run isolate again once that has changed."
    )


class _TrialControls:
    """How the unchanged case fared on other GPUs, in other environments and on the CPU."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._steps = steps.controls(evidence.context)
        context = evidence.context
        self.gpus_failing = [step.setup.gpu.id for step in self.failing("gpu")]
        self.identical_passing = [
            step for step in self.passing("gpu") if context.is_identical(step.setup.gpu)
        ]
        passing_cards = {step.setup.gpu.pci_address for step in self.passing("gpu")}
        # A card that failed in a round counts against blaming this one, even if it could not be tried now.
        self.others_fail = bool(self.gpus_failing or context.also_failing - passing_cards)

    def tried(self, factor: Factor) -> list[Step]:
        return [step for step in self._steps if step.factor == factor]

    def failing(self, factor: Factor) -> list[Step]:
        return [step for step in self.tried(factor) if self._evidence.counts_of(step.setup).failures]

    def passing(self, factor: Factor) -> list[Step]:
        """The controls that passed and never failed. One pass can put a verdict in doubt, not prove it."""
        counted = ((step, self._evidence.counts_of(step.setup)) for step in self.tried(factor))
        return [step for step, counts in counted if counts.passes and not counts.failures]

    def verdict(self) -> TrialVerdict | None:
        if not all(self._evidence.of(step.setup) for step in self._steps):
            return None
        confirmed = self._confirmed_pass()
        blame = Controls(
            identical_gpu_passes=bool(self.identical_passing),
            other_environment_passes=bool(self.passing("environment")),
            fails_elsewhere=bool(self.gpus_failing or self.failing("cpu")),
            earlier_doubt=self.others_fail,
            confirmed=confirmed is not None,
        ).blame
        if blame == "hardware" and confirmed:
            passes = self._evidence.counts_of(confirmed.setup).passes
            reason = f"it follows this GPU: the identical {confirmed.change} passed {passes} of {passes}"
            return TrialVerdict("follows_gpu", blame, reason)
        if blame == "stack":
            return self._of_the_stack(confirmed)
        return self._contradiction() if self.identical_passing else None

    def _confirmed_pass(self) -> Step | None:
        """An identical GPU or, if none passes, an environment that passed often enough to be believed."""
        avoids_it = self._evidence.avoids_it
        if self.identical_passing:
            return next(
                (s for s in self.identical_passing if avoids_it(s.setup, PASSES_TO_BLAME_A_GPU)), None
            )
        return next((step for step in self.passing("environment") if avoids_it(step.setup)), None)

    def _contradiction(self) -> TrialVerdict | None:
        """Why an identical GPU's passing does not settle it. None if it only has to pass more often."""
        identical_gpu = self.identical_passing[0].setup.gpu.id
        if self.others_fail or self.failing("cpu"):
            others = "the CPU" if self.failing("cpu") else "another GPU"
            reason = f"{others} fails alike, yet GPU {identical_gpu} passes"
            to_settle = "Compare the firmware and slots of the GPUs that fail, or try another torch on them."
        elif environments := self.passing("environment"):
            reason = f"it needs both this GPU and this environment: GPU {identical_gpu} passes, and so does "
            reason += environments[0].change
            to_settle = "Swap the two cards: if the failure moves with the card, it is the card's."
        else:
            return None
        return TrialVerdict("undetermined", "undetermined", reason, to_settle)

    def _of_the_stack(self, passing: Step | None) -> TrialVerdict:
        if passing:
            reason = f"it follows the environment: the same case passes here in {passing.change}"
            return TrialVerdict("follows_environment", "stack", reason)
        if self.gpus_failing:
            which = "every GPU of this model" if self.passing("gpu") else "every GPU"
            reason = f"it follows {which} that was tried: {', '.join(self.gpus_failing)} failed alike"
            return TrialVerdict("follows_every_gpu", "stack", reason)
        return TrialVerdict(
            "follows_environment", "stack", "it follows the environment: the CPU fails alike in it"
        )


def _follows_kernel(evidence: Evidence, controls: _TrialControls) -> TrialVerdict | None:
    """Blame a kernel for a crash that starts at an exact size and that another backend avoids.

    Wrong numbers do not qualify, since a bad memory cell could explain them.
    """
    if evidence.context.failure.outcome == "wrong_result" or controls.identical_passing:
        return None
    switches = [step for step in steps.variations(evidence.context) if step.factor in ("backend", "blas")]
    avoiding = [step for step in switches if evidence.avoids_it(step.setup)]
    exact = [boundary for axis in narrowed_axes(evidence) if (boundary := axis.boundary()).exact]
    if not (avoiding and exact):
        return None
    size = f"{exact[0].dimension} {exact[0].smallest_failing}"
    reason = f"it follows one kernel: it starts at exactly {size}, and {avoiding[0].change} avoids it"
    return TrialVerdict("follows_kernel", "stack", reason)


def _open(controls: _TrialControls) -> TrialVerdict:
    if controls.identical_passing or controls.passing("environment"):
        reason, to_settle = "a pass elsewhere could not be confirmed", "Let isolate run to its end."
    elif controls.passing("peers") or controls.failing("peers"):
        reason = f"the other GPUs {'fail' if controls.failing('peers') else 'pass'} without this one"
        to_settle = (
            "Run the reproducer on each pair of GPUs, to tell a link from a card and from the library."
        )
    elif controls.passing("gpu"):
        reason = "only a GPU of another model passes, which runs other kernels"
        to_settle = (
            "Run the reproducer on a GPU of this model, or configure an environment with another torch."
        )
    elif controls.failing("environment"):
        reason = "another environment fails alike, and no identical GPU could be compared"
        to_settle = "Run the reproducer on an identical GPU: if it passes there, this one is at fault."
    else:
        reason = "no other GPU or environment could be compared"
        to_settle = (
            "Run isolate while an identical GPU is idle, configure an environment with another torch, "
            "or run the reproducer on another machine."
        )
    return TrialVerdict("undetermined", "undetermined", reason, to_settle)
