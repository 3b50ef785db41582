"""Comparing the timings of two runs."""

import math
import statistics

from gpuwatchd.model.comparison import Speed
from gpuwatchd.model.snapshot import Run, Timing
from gpuwatchd.upgrade.statistics import MIN_WORKERS, estimate_speed, typical_seconds

# Between two occasions a device's speed moves in a way that no number of workers in either can show: a GPU's
# with the temperature of the room, a CPU's with everything else that the machine and its neighbours do.
_GPU_DRIFT = 0.01
_CPU_DRIFT = 0.03
# Beyond this, one thread of a kernel may have waited for a core, and all the others for it.
_HARMLESS_CORES = 0.5


def common_timings(before: Run, after: Run) -> dict[str, tuple[Timing, Timing]]:
    """By case: its timings at the largest shape that enough workers reached in both."""
    common: dict[str, tuple[Timing, Timing]] = {}
    for old in sorted(before.timings, key=lambda timing: math.prod(timing.shape.values())):
        for new in after.timings:
            enough = min(len(old.seconds), len(new.seconds)) >= MIN_WORKERS
            if enough and (old.key, old.shape) == (new.key, new.shape):
                common[old.key] = old, new
    return common


def drift_between(before: Run, after: Run, *, interleaved: bool) -> float:
    """The relative noise that all the workers of one run share. Interleaved runs have none."""
    if interleaved:
        return 0.0
    old, new = ([w.control_seconds for w in run.workers if w.control_seconds] for run in (before, after))
    if not (old and new):
        return _GPU_DRIFT
    # What slowed the control loop, or crowded the cores, was the machine and not the stack.
    moved = math.log(typical_seconds(new) / typical_seconds(old))
    crowds = [statistics.median(w.other_cores or 0 for w in run.workers) for run in (before, after)]
    return math.hypot(_CPU_DRIFT, moved, max(0.0, abs(crowds[1] - crowds[0]) - _HARMLESS_CORES))


def speed_of(run: Run, old: Timing, new: Timing, *, cases: int, threshold: float, drift: float) -> Speed:
    estimate = estimate_speed(old.seconds, new.seconds, cases=cases, threshold=threshold, drift=drift)
    return Speed(
        gpu=run.gpu,
        environment=run.environment,
        probe=new.probe,
        case=new.case,
        shape=new.shape,
        **estimate._asdict(),
        flops_per_second_before=old.flops_per_second,
        flops_per_second_after=new.flops_per_second,
        workers_before=len(old.seconds),
        workers_after=len(new.seconds),
    )


def describe_state(run: Run) -> str | None:
    """The GPU's typical clock and temperature while it was timed, and what held it back."""
    clocks = [worker.clocks_hertz["core"] for worker in run.workers if "core" in worker.clocks_hertz]
    heat = [worker.celsius for worker in run.workers if worker.celsius is not None]
    parts = [f"{statistics.median(clocks) / 1e6:.0f} MHz"] if clocks else []
    parts += [f"{statistics.median(heat):.0f} C"] if heat else []
    if reasons := sorted({reason for worker in run.workers for reason in worker.throttle_reasons}):
        parts.append(f"throttled by {' and '.join(reasons)}")
    return ", ".join(parts) or None
