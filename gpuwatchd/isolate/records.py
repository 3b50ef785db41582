"""Recording in the state what the trials showed. The trials themselves count in no metric."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.health import stack_fingerprint
from gpuwatchd.isolate.results import Isolation
from gpuwatchd.isolate.starting_point import is_same_failure
from gpuwatchd.isolate.trials import Hang
from gpuwatchd.model.records import Condition, condition_key
from gpuwatchd.model.results import MULTI_GPU, STARTUP
from gpuwatchd.state.transaction import Transaction

_OF_THE_ENVIRONMENT = ("follows_environment", "follows_every_gpu", "follows_kernel")


def record_verdict(transaction: Transaction, condition: Condition, isolation: Isolation) -> None:
    key = f"{isolation.probe}/{isolation.case}"
    # An operator may have cleared it while the trials ran, or asked for a case that is no part of it.
    current = transaction.state.conditions.get(condition.key)
    if current and (key in current.cases or isolation.reproduced):
        _put_verdict(transaction, current, isolation, isolation.summary)
    failed_too = {trial.gpu for trial in isolation.trials if trial.same_failure}
    passed = {trial.gpu for trial in isolation.trials if trial.outcome == "pass"} - failed_too
    # One run of multi_gpu raises a condition on each of its GPUs.
    joint = isolation.probe == MULTI_GPU
    for other in transaction.conditions("probe"):
        shares = other.key != condition.key and (
            joint or (isolation.verdict in _OF_THE_ENVIRONMENT and other.gpu not in passed)
        )
        if shares and is_same_failure(other, condition) and (key in other.cases or other.subject == STARTUP):
            _put_verdict(
                transaction, other, isolation, f"As found on GPU {condition.gpu}: {isolation.summary}"
            )


def record_hang(transaction: Transaction, hang: Hang, kernel: str | None) -> None:
    """Suspend the case that hung, as a round does, unless it ran on a CPU or never began."""
    gpu, environment, case = hang.setup.gpu, hang.setup.environment, hang.setup.case
    if gpu.vendor == "cpu" or hang.result.case == STARTUP:
        return
    sizes = ", ".join(f"{name} {size}" for name, size in case.shape.items())
    found = finding(
        "gpu_hang",
        gpu=gpu.id,
        environment=environment.name,
        subject=case.probe,
        severity="critical" if hang.wedged and hang.result.outcome == "timeout" else "warning",
        summary=f"a trial of {case.key} {hang.what}",
        evidence=[line for line in (hang.result.message, sizes) if line],
    )
    advice = f"{found.advice} This case stays suspended until: gpuwatchd clear --gpu {gpu.id}"
    current = transaction.state.conditions.get(condition_key(found, "probe"))
    known = transaction.state.environments.get(environment.name)
    transaction.raise_condition(
        current if current and current.severity == "critical" else replace(found, advice=advice),
        "probe",
        cleared_by=("operator",),
        cases=tuple(dict.fromkeys((*(current.cases if current else ()), case.key))),
        stack=stack_fingerprint(gpu, kernel, environment, known.software if known else None),
        suspends=True,
    )


def _put_verdict(transaction: Transaction, condition: Condition, isolation: Isolation, sentence: str) -> None:
    blame = isolation.blame or "undetermined"
    if condition.cause == "wrong_result" and blame == "hardware":
        _make_silent_corruption(transaction, condition, sentence)
        return
    changed = replace(condition, isolation=sentence)
    if condition.severity == "critical":
        # A critical condition may have drained the machine, and only an operator may undo that.
        doubted = blame not in ("undetermined", condition.blame)
        remark = " The condition stays until an operator clears it." if doubted else ""
        changed = replace(changed, isolation=sentence + remark)
    elif blame not in ("undetermined", condition.blame):
        changed = replace(changed, blame=blame)
        if condition.cause == "wrong_result" and blame == "stack" and not condition.suspends:
            changed = replace(changed, cleared_by=("operator", "stack_change"))
    transaction.state.conditions[condition.key] = changed
    transaction.note("isolated", changed, "probe", reason=changed.isolation)


def _make_silent_corruption(transaction: Transaction, condition: Condition, sentence: str) -> None:
    found = finding(
        "silent_corruption",
        gpu=condition.gpu,
        environment=condition.environment,
        subject=condition.subject,
        summary=condition.summary,
        evidence=condition.evidence,
    )
    transaction.clear(condition, "it follows this GPU, and is now silent_corruption")
    details = {"cases": condition.cases, "stack": condition.stack, "suspends": condition.suspends}
    transaction.raise_condition(found, "probe", cleared_by=("operator",), isolation=sentence, **details)
    transaction.note("isolated", found, "probe", reason=sentence)
