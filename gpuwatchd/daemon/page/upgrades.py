"""The comparisons that followed the latest change of stack."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuwatchd.daemon.ages import age
from gpuwatchd.daemon.page.markup import Content, Markup, table, tag
from gpuwatchd.daemon.page.words import badge, name, prose
from gpuwatchd.model.baselines import ComparisonStatus
from gpuwatchd.model.comparison import Speed, StackChange
from gpuwatchd.model.status import Status

_MAX_STACK_CHANGES = 12
_MAX_SPEEDS = 4


def upgrades(status: Status) -> Iterator[Markup | None]:
    if owed := dict.fromkeys(f"{b.gpu} in {b.environment}" for b in status.baselines if b.owes_comparison):
        yield tag("p", f"The stack has changed, and a comparison is still to come for {', '.join(owed)}.")
    # One upgrade usually reaches every GPU, and is told once.
    groups: dict[tuple[object, ...], list[ComparisonStatus]] = defaultdict(list)
    for each in status.comparisons:
        groups[each.environment, tuple((c.key, c.before, c.after) for c in each.stack)].append(each)
    for group in groups.values():
        yield tag(
            "article",
            tag("h3", f"Environment {group[0].environment}"),
            _stack(group[0].stack),
            table(("GPU", "Verdict", "Compared", "Result"), (_row(each, status.time) for each in group)),
            style="notice",
        )


def _stack(changes: Sequence[StackChange]) -> Iterator[Markup]:
    for change in changes[:_MAX_STACK_CHANGES]:
        yield tag("pre", f"{change.key}: {change.before or 'none'} → {change.after or 'none'}")
    if len(changes) > _MAX_STACK_CHANGES:
        yield tag("pre", f"and {len(changes) - _MAX_STACK_CHANGES} more")


def _row(comparison: ComparisonStatus, now: float) -> Sequence[Content]:
    moved = [speed for speed in comparison.speeds if speed.pace in ("slower", "faster")]
    slowest = sorted(moved, key=lambda speed: speed.ratio)[:_MAX_SPEEDS]
    return (
        name(comparison.gpu),
        badge(comparison.verdict),
        f"{age(now - comparison.compared)} ago",
        (
            prose(comparison.summary),
            map(_speed, slowest),
            comparison.accepted_by and tag("small", f"Accepted by {comparison.accepted_by}."),
            tag("small", prose("See `gpuwatchd baseline`; add `--accept` to keep this result."))
            if comparison.is_open
            else None,
        ),
    )


def _speed(speed: Speed) -> Markup:
    interval = f"{speed.low:.2f} to {speed.high:.2f}"
    return tag("small", f"{speed.probe}/{speed.case}: {speed.ratio:.2f} times its speed ({interval})")
