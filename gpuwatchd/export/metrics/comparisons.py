"""The baselines and the daemon's own comparisons, as metrics."""

from collections.abc import Iterator
from typing import get_args

from gpuwatchd.export.metrics.families import Family, family
from gpuwatchd.model.comparison import VERDICTS, ChangeKind
from gpuwatchd.model.status import Status

_PLACE = ("gpu", "environment")


def comparison_families(status: Status) -> Iterator[Family]:
    baselines = [((each.gpu, each.environment), each) for each in status.baselines]
    yield family(
        "baseline_timestamp_seconds",
        "When the baseline was measured.",
        _PLACE,
        ((place, each.taken) for place, each in baselines),
    )
    yield family(
        "baseline_flops_per_second",
        "The trimmed mean of many fresh workers in the newest measurement, at each shape.",
        [*_PLACE, "probe", "case", "shape"],
        (
            ((*place, r.probe, r.case, r.shape), r.flops_per_second)
            for place, each in baselines
            for r in each.rates
        ),
    )
    yield family(
        "stack_change_timestamp_seconds",
        "When the latest change of stack was noticed.",
        _PLACE,
        ((place, each.stack_changed) for place, each in baselines),
    )
    comparisons = [((each.gpu, each.environment), each) for each in status.comparisons]
    yield family(
        "comparison_verdict",
        "The verdict on the latest change of stack. Exactly one is 1.",
        [*_PLACE, "verdict"],
        (((*place, verdict), each.verdict == verdict) for place, each in comparisons for verdict in VERDICTS),
    )
    yield family(
        "comparison_accepted",
        "1 once an operator has accepted a regressed or inconclusive comparison.",
        _PLACE,
        ((place, each.accepted_by is not None) for place, each in comparisons),
    )
    yield family(
        "comparison_timestamp_seconds",
        "When that comparison was made.",
        _PLACE,
        ((place, each.compared) for place, each in comparisons),
    )
    yield family(
        "comparison_changes",
        "How many changes of each kind it found.",
        [*_PLACE, "kind"],
        (((*place, k), each.changes.get(k, 0)) for place, each in comparisons for k in get_args(ChangeKind)),
    )
    yield family(
        "comparison_stack_info",
        "1 for each thing in the stack that differs from the baseline.",
        [*_PLACE, "key", "before", "after"],
        (((*place, c.key, c.before, c.after), 1) for place, each in comparisons for c in each.stack),
    )
    speeds = [((*place, s.probe, s.case), s) for place, each in comparisons for s in each.speeds]
    for suffix, field, meaning in (
        ("", "ratio", "Speed after the change of stack over speed before it."),
        ("_low", "low", "The lower end of the speed ratio's interval."),
        ("_high", "high", "The upper end of the speed ratio's interval."),
    ):
        yield family(
            f"comparison_speed_ratio{suffix}",
            meaning,
            [*_PLACE, "probe", "case"],
            ((labels, getattr(speed, field)) for labels, speed in speeds),
        )
