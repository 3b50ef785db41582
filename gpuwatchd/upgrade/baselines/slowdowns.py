"""Slowness that no upgrade explains: against a GPU's own past, and against identical GPUs beside it."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.comparison import Speed
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.snapshot import Run
from gpuwatchd.upgrade.speeds import common_timings, describe_state, drift_between, speed_of
from gpuwatchd.upgrade.tables import rate_text

OWN_PAST = "baseline"
IDENTICAL_GPUS = "twins"
_REFERENCES = {
    OWN_PAST: "its own baseline, with no change of stack",
    IDENTICAL_GPUS: "identical GPUs beside it",
}


class Slowdown(NamedTuple):
    """The cases that are slow on a GPU, followed from one measurement to the next."""

    # Slower now, or slower before and not shown to have recovered.
    cases: tuple[str, ...]
    # Slower for the second time running.
    lasting: list[Speed]


def speeds_against(others: Sequence[Run], run: Run, threshold: float) -> list[Speed]:
    """Each case's median speed ratio against `others`, so that one fast or slow GPU decides nothing."""
    by_case: dict[str, list[Speed]] = {}
    for other in others:
        timings = common_timings(other, run)
        drift = drift_between(other, run, interleaved=False)
        for key, pair in timings.items():
            speed = speed_of(run, *pair, cases=len(timings), threshold=threshold, drift=drift)
            by_case.setdefault(key, []).append(speed)
    return [sorted(speeds, key=lambda speed: speed.ratio)[len(speeds) // 2] for speeds in by_case.values()]


def follow_slowdown(earlier: Sequence[str], speeds: Sequence[Speed]) -> Slowdown:
    by_case = {f"{speed.probe}/{speed.case}": speed for speed in speeds}
    slower = [key for key, speed in by_case.items() if speed.pace == "slower"]
    unsettled = [key for key in earlier if key in by_case and by_case[key].pace == "unclear"]
    return Slowdown((*slower, *unsettled), [by_case[key] for key in slower if key in earlier])


def performance_drop(run: Run, reference: str, speeds: Sequence[Speed]) -> Finding:
    worst = min(speeds, key=lambda speed: speed.ratio)
    evidence = [
        f"{speed.probe}/{speed.case}: {rate_text(speed.flops_per_second_after)} against "
        f"{rate_text(speed.flops_per_second_before)}, a ratio of {speed.low:.2f} to {speed.high:.2f}"
        for speed in speeds
    ]
    state = describe_state(run)
    return finding(
        "performance_drop",
        gpu=run.gpu,
        environment=run.environment,
        subject=reference,
        summary=f"{worst.probe}/{worst.case} runs at {worst.ratio:.0%} of {_REFERENCES[reference]}",
        evidence=[*evidence, *([f"while it was timed: {state}"] if state else [])],
    )
