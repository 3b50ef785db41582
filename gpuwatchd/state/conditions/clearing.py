"""Clearing conditions at an operator's request."""

from collections.abc import Collection

from gpuwatchd.model.records import Condition, Event
from gpuwatchd.state.inventory import forget_gpu
from gpuwatchd.state.transaction import Transaction


def clear_conditions(
    transaction: Transaction, gpus: Collection[str], causes: Collection[str], *, by: str, reason: str
) -> tuple[list[Condition], list[str]]:
    """Clear what matches, where an empty filter matches all. Return that, and the GPUs retired with it."""
    cleared = [
        condition
        for condition in transaction.conditions()
        if (not gpus or condition.gpu in gpus) and (not causes or condition.cause in causes)
    ]
    for condition in cleared:
        transaction.clear(condition, reason, by)
    # Only by name: `--all` must not make a GPU that fell off the bus disappear for good.
    retired = [
        key
        for key, known in transaction.state.gpus.items()
        if known.gpu.state == "lost" and key in gpus and (not causes or "gpu_lost" in causes)
    ]
    for gpu in retired:
        forget_gpu(transaction.state, gpu)
        transaction.state.new_events.append(
            Event(time=transaction.now, kind="retired", gpu=gpu, by=by, reason=reason)
        )
    return cleared, retired
