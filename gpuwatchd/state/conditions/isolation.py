"""What the trials of `isolate` do to the conditions."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.records import Condition, condition_key
from gpuwatchd.state.conditions.controls import passing_environments
from gpuwatchd.state.conditions.evidence import Isolated, TrialHung
from gpuwatchd.state.conditions.faults import follow_faults
from gpuwatchd.state.conditions.step import Step


def on_conclusion(step: Step, conclusion: Isolated) -> None:
    condition = step.state.conditions.get(conclusion.condition.key)
    if condition is None:
        return
    blame, sentence = conclusion.blame, conclusion.sentence
    if condition.cause == "wrong_result" and blame == "hardware":
        if not (untried := _untried_passing(step, condition, conclusion)):
            _make_silent_corruption(step, condition, sentence)
            follow_faults(step, conclusion.settings)
            return
        blame, sentence = "undetermined", f"{sentence} But this GPU passed in {untried}, which was not tried."
    pinned = condition.pinned if blame == "undetermined" else blame == "hardware"
    changed = replace(condition, isolation=sentence, pinned=pinned)
    if condition.severity == "critical":
        # A critical condition may have drained the machine, and only an operator may undo that.
        doubted = blame not in ("undetermined", condition.blame)
        remark = " The condition stays until an operator clears it." if doubted else ""
        changed = replace(changed, isolation=sentence + remark)
    elif blame not in ("undetermined", condition.blame):
        changed = replace(changed, blame=blame)
        if condition.cause == "wrong_result" and blame == "stack" and not condition.suspends:
            changed = replace(changed, cleared_by=("operator", "stack_change"))
    step.amend(changed)
    step.note("isolated", changed, "probe", reason=changed.isolation)


def on_hang(step: Step, hang: TrialHung) -> None:
    """Suspend the case, as a round does."""
    current = step.state.conditions.get(condition_key(hang.found, "probe"))
    step.raise_condition(
        current if current and current.severity == "critical" else hang.found,
        "probe",
        cleared_by=("operator",),
        cases=tuple(dict.fromkeys((*(current.cases if current else ()), hang.case))),
        stack=hang.stack,
        suspends=True,
    )


def _untried_passing(step: Step, condition: Condition, conclusion: Isolated) -> str | None:
    """For an ad-hoc environment, another one that has passed on this GPU and had no trial."""
    untried = passing_environments(step, condition.gpu or "").difference(conclusion.environments)
    return min(untried, default=None) if conclusion.is_ad_hoc else None


def _make_silent_corruption(step: Step, condition: Condition, sentence: str) -> None:
    found = finding(
        "silent_corruption",
        gpu=condition.gpu,
        environment=condition.environment,
        subject=condition.subject,
        summary=condition.summary,
        evidence=condition.evidence,
    )
    step.clear(condition, "it follows this GPU, and is now silent_corruption")
    details = {"cases": condition.cases, "stack": condition.stack, "suspends": condition.suspends}
    step.raise_condition(found, "probe", cleared_by=("operator",), isolation=sentence, pinned=True, **details)
    step.note("isolated", found, "probe", reason=sentence)
