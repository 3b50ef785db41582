"""Choosing the root cause among everything that the rules saw."""

from collections import defaultdict
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import asdict, replace

from gpuwatchd.diagnosis.causes import MAY_BE_CRITICAL, catalogue
from gpuwatchd.diagnosis.logs.counters import Tally
from gpuwatchd.diagnosis.logs.results import Diagnosis, LogFinding, Role
from gpuwatchd.diagnosis.logs.rules import WEIGHTS
from gpuwatchd.diagnosis.logs.wording import describe
from gpuwatchd.model.findings import SEVERITIES, Severity
from gpuwatchd.model.text import printable

_MOST_EVIDENCE = 5
# In lines. A kernel log spans weeks, and last month's page fault does not explain today's hang.
_USER_FAULT_REACH = 100
_ROLES: tuple[Role, ...] = get_args(Role)


def diagnose(tallies: Sequence[Tally], *, from_probe: bool) -> Diagnosis:
    severity = {tally: _severity(tally, tallies, from_probe) for tally in tallies}
    ranked = sorted(tallies, key=lambda tally: _rank(tally, severity[tally]))
    origins = {tally: _origin(tally, ranked) for tally in ranked}
    able = [tally for tally in ranked if _may_be_root(tally, from_probe)]
    root = next((tally for tally in able if not origins[tally]), None)
    if root is None:
        # Rules that name each other in a ring must not hide a failure.
        root = next((tally for tally in able if _ends_in_ring(tally, origins)), None)

    roles = {tally: "root" if tally is root else _role(tally, origins[tally]) for tally in ranked}
    groups: dict[tuple[str, str | None], list[Tally]] = defaultdict(list)
    for tally in sorted(ranked, key=lambda tally: _ROLES.index(roles[tally])):
        # The job's own exception is of interest only as the origin of an echo.
        if not _is_foreign(tally) or (root is None and tally in origins.values()):
            groups[tally.rule.cause, tally.gpu or _only_gpu(tally, tallies)].append(tally)

    findings = tuple(
        _merged(group, gpu, roles[group[0]], origins[group[0]], severity, from_probe)
        for (_, gpu), group in groups.items()
    )
    return Diagnosis(root=findings[0] if root else None, findings=findings)


def _severity(tally: Tally, tallies: Sequence[Tally], from_probe: bool) -> Severity:
    severity = describe(tally, from_probe=from_probe).severity
    recovered = tally.rule.cause in ("gpu_hang", "firmware_error") and any(
        other.rule.recovered and other.last > tally.last and _same_gpu(tally, other) for other in tallies
    )
    return "warning" if recovered and severity == "critical" else severity


def _rank(tally: Tally, severity: Severity) -> tuple[int, bool, bool, bool, int]:
    """Order by weight; then critical before the rest, the machine before its users, early before late."""
    blame = catalogue()[tally.rule.cause].blame
    critical = severity == "critical"
    return (
        WEIGHTS.index(tally.rule.weight),
        not (critical and blame == "hardware"),
        not critical,
        blame not in MAY_BE_CRITICAL,
        tally.first,
    )


def _origin(tally: Tally, ranked: Sequence[Tally]) -> Tally | None:
    """Return what `tally` is an echo of. Of two that could each echo the other, the later does."""
    for other in ranked:
        if _may_echo(tally, other) and not (_may_echo(other, tally) and tally.first <= other.first):
            return other
    return None


def _may_echo(tally: Tally, other: Tally) -> bool:
    rule, cause = tally.rule, other.rule.cause
    if cause == rule.cause or not _same_gpu(tally, other):
        return False
    if other.rule.user_fault and tally.first > other.last + _USER_FAULT_REACH:
        return False
    if cause in rule.echo_of:
        if _is_foreign(other):
            # After an error, an exception was probably raised while cleaning up. A warning was survived.
            return rule.weight != "error" or other.first < tally.first
        return other.rule.weight != "aside"
    return other.rule.weight == "error" and catalogue()[cause].blame in rule.echo_of


def _ends_in_ring(tally: Tally, origins: dict[Tally, Tally | None]) -> bool:
    seen = set()
    current: Tally | None = tally
    while current and current not in seen:
        seen.add(current)
        current = origins[current]
    return current is not None


def _same_gpu(one: Tally, other: Tally) -> bool:
    return one.gpu is None or other.gpu is None or one.gpu == other.gpu


def _is_foreign(tally: Tally) -> bool:
    return tally.rule.cause == "unclassified" and tally.rule.weight == "aside" and not tally.rule.code_table


def _may_be_root(tally: Tally, from_probe: bool) -> bool:
    # A probe that failed did not fail of something cosmetic.
    return tally.rule.weight != "aside" and not (from_probe and tally.rule.weight == "cosmetic")


def _role(tally: Tally, origin: Tally | None) -> Role:
    if tally.rule.weight in ("cosmetic", "aside"):
        return "bystander"
    if origin and not (_is_foreign(origin) and tally.rule.weight == "warning"):
        return "echo"
    return "independent" if tally.rule.weight == "error" else "bystander"


def _only_gpu(tally: Tally, tallies: Sequence[Tally]) -> str | None:
    """Drivers leave the address off some lines of a report that names it on others."""
    gpus = {other.gpu for other in tallies if other.rule.cause == tally.rule.cause and other.gpu}
    return gpus.pop() if len(gpus) == 1 else None


def _merged(
    group: Sequence[Tally],
    gpu: str | None,
    role: Role,
    origin: Tally | None,
    severity: dict[Tally, Severity],
    from_probe: bool,
) -> LogFinding:
    shown = sorted(group[:_MOST_EVIDENCE], key=lambda tally: tally.first)
    merged = replace(
        describe(group[0], from_probe=from_probe),
        gpu=gpu,
        severity=max((severity[tally] for tally in group), key=SEVERITIES.index),
        evidence=tuple(printable(tally.evidence) for tally in shown),
        count=sum(tally.count for tally in group),
    )
    return LogFinding(
        **asdict(merged),
        role=role,
        rule=group[0].rule.id,
        places=tuple(printable(tally.place) for tally in shown),
        echo_of=origin.rule.cause if origin and role == "echo" else None,
    )
