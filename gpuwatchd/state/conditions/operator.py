"""What an operator's word does to the conditions."""

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.records import Event
from gpuwatchd.state.conditions.cards import retire_card
from gpuwatchd.state.conditions.error_totals import end_by_clear, is_uncorrectable_error
from gpuwatchd.state.conditions.evidence import AlertTestRequested, OperatorCleared
from gpuwatchd.state.conditions.expectations import accept_bandwidth
from gpuwatchd.state.conditions.fabric import accept_port
from gpuwatchd.state.conditions.faults import waive_faults
from gpuwatchd.state.conditions.step import Step


def on_clear(step: Step, request: OperatorCleared) -> None:
    gpus, causes = request.gpus, request.causes

    def matches(gpu: str | None, cause: str) -> bool:
        named = not gpus or gpu in gpus or step.state.card_of(gpu) in gpus
        return named and (not causes or cause in causes)

    for condition in step.conditions():
        if matches(condition.gpu, condition.cause):
            step.clear(condition, request.reason, request.by)
            if condition.gpu and is_uncorrectable_error(condition):
                end_by_clear(step, condition.gpu)
            # Only by name: clearing all after a repair must not make a low bandwidth or a dead port normal.
            if condition.cause == "performance_drop" and condition.source == "baseline" and causes:
                accept_bandwidth(step, condition)
            elif causes:
                accept_port(step, condition)
    waive_faults(step, matches)
    # Only by name: `--all` must not make a GPU that fell off the bus disappear for good.
    for gpu in gpus:
        known = step.state.gpus.get(gpu)
        if known and known.gpu.state == "lost" and not known.shelved and matches(gpu, "gpu_lost"):
            retire_card(step, gpu)
            step.state.new_events.append(
                Event(time=step.now, kind="retired", gpu=gpu, by=request.by, reason=request.reason)
            )


def on_alert_test(step: Step, request: AlertTestRequested) -> None:
    found = finding("selftest", gpu=request.gpu)
    step.raise_condition(found, "selftest", expires_at=step.now + request.seconds)
