"""Showing a fault once, however many sources report it."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.model.findings import SEVERITIES
from gpuwatchd.model.records import Condition

# From the easiest way to end a condition to the hardest.
_CLEARINGS = ("quiet", "reading", "reboot", "probe", "reset_then_probe", "stack_change", "burn", "operator")


def merge_sources(conditions: Sequence[Condition]) -> list[Condition]:
    """Fold each condition into a weightier one that is the same fault, and keep the order otherwise."""
    by_kind: defaultdict[object, list[list[Condition]]] = defaultdict(list)
    for condition in sorted(conditions, key=_weight, reverse=True):
        groups = by_kind[condition.gpu, condition.cause, condition.silenced]
        group = next(
            (each for each in groups if all(_is_same_fault(condition, other) for other in each)), None
        )
        if group:
            group.append(condition)
        else:
            groups.append([condition])
    merged = {group[0].key: _merged(group) for groups in by_kind.values() for group in groups}
    return [merged.pop(each.key) for each in conditions if each.key in merged]


def _weight(condition: Condition) -> tuple[int, int, bool, float]:
    """The one that decides the health, and then the one that is hardest to end, speaks for the others."""
    easiest_end = min(map(_CLEARINGS.index, filter(_CLEARINGS.__contains__, condition.cleared_by)), default=0)
    # A probe's or the kernel's words say more than a counter does.
    has_details = condition.source in ("probe", "kernel")
    return SEVERITIES.index(condition.severity), easiest_end, has_details, -condition.since


def _is_same_fault(one: Condition, other: Condition) -> bool:
    if one.source == other.source:
        # A source that tells two apart has its reasons, but a card is held for the very fault that it has.
        return one.source == "inventory"
    if one.environment == other.environment:
        return True
    # What the host reports is not what one environment brought on itself.
    return None in (one.environment, other.environment) and one.blame == other.blame in ("hardware", "driver")


def _merged(group: Sequence[Condition]) -> Condition:
    first = group[0]
    return replace(
        first,
        sources=tuple(dict.fromkeys(each.source for each in group)),
        evidence=tuple(dict.fromkeys(line for each in group for line in each.evidence)),
        affected=tuple(dict.fromkeys(who for each in group for who in each.affected)),
        since=min(each.since for each in group),
        last_seen=max(each.last_seen for each in group),
        count=max(each.count for each in group),
        cases=tuple(dict.fromkeys(key for each in group for key in each.cases)),
        suspends=any(each.suspends for each in group),
        pinned=any(each.pinned for each in group),
        repeat=any(each.repeat for each in group),
        isolation=next((each.isolation for each in group if each.isolation), None),
    )
