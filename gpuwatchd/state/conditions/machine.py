"""The state machine's one function."""

from collections.abc import Callable
from typing import Any

from gpuwatchd.model.state import State
from gpuwatchd.state.conditions import (
    burns,
    evidence,
    expectations,
    fabric,
    isolation,
    kernel,
    maintenance,
    operator,
    probes,
    readings,
    warnings,
)
from gpuwatchd.state.conditions.step import Step


def _on_sample(step: Step, sampled: evidence.Sampled) -> None:
    readings.on_sample(step, sampled)
    expectations.on_sample(step, sampled)
    fabric.on_sample(step, sampled)


_TRANSITIONS: dict[type, Callable[[Step, Any], None]] = {
    evidence.Sampled: _on_sample,
    evidence.GpusListed: readings.on_listing,
    evidence.KernelLogRead: kernel.on_log,
    evidence.KernelLogUnreadable: kernel.on_unreadable_log,
    evidence.XidsReported: kernel.on_xids,
    evidence.Probed: probes.on_probe_run,
    evidence.SpeedsMeasured: expectations.on_speeds,
    evidence.Isolated: isolation.on_conclusion,
    evidence.TrialHung: isolation.on_hang,
    burns.Burned: burns.on_burn,
    burns.BurnAbandoned: burns.on_abandoned_burn,
    evidence.MaintenanceBegan: maintenance.on_start,
    evidence.MaintenanceEnded: maintenance.on_end,
    evidence.OperatorCleared: operator.on_clear,
    evidence.AlertTestRequested: operator.on_alert_test,
    evidence.StackChecked: warnings.on_stack_check,
    evidence.SlowdownFound: warnings.on_slowdown,
    evidence.SlowdownEnded: warnings.on_slowdown_end,
    evidence.DatabaseRebuilt: warnings.on_rebuilt_database,
}


def advance(state: State, happened: evidence.Evidence, now: float, boot_id: str | None) -> State:
    """The state after `happened`. It reads no clock and no file, and leaves `state` as it is."""
    step = Step(state.copy(), now, boot_id)
    _TRANSITIONS[type(happened)](step, happened)
    return step.state
