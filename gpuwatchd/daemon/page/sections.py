"""What the page says, in the order in which a sysadmin needs it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpuwatchd.daemon.ages import age
from gpuwatchd.daemon.page.markup import Content, Markup, section, table, tag
from gpuwatchd.daemon.page.upgrades import upgrades
from gpuwatchd.daemon.page.words import badge, name, prose
from gpuwatchd.model.findings import HEALTH_STATES
from gpuwatchd.model.records import Condition, Event, Hold, ProbeRecord
from gpuwatchd.model.status import GpuStatus, Status

_GIB = 1 << 30
_MAX_FINDINGS = 50
_MAX_EVIDENCE_LINES = 6
_MAX_FAILED_CASES = 3
_SAME_ROUND_SECONDS = 120


def sections(
    status: Status, records: Sequence[ProbeRecord], events: Sequence[Event], problem: str | None
) -> Iterator[Content]:
    yield _header(status, problem)
    yield section("GPUs", table(("GPU", "Name", "Verdict", "Why", "Verified", "Load"), _gpu_rows(status)))
    yield section("Findings", _findings(status))
    yield section("Since the stack last changed", upgrades(status))
    yield section(
        "Holds",
        table(
            ("Name", "GPU", "By", "Ends", "Reason"),
            ((h.name, name(h.gpu or "all"), h.by, _hold_end(h, status.time), h.reason) for h in status.holds),
        ),
    )
    yield section(
        "Last probes", table(("GPU", "Environment", "Probed", "Cases"), _probe_rows(records, status.time))
    )
    yield section(
        "Recent events",
        table(("Time", "GPU", "Event", "Cause", "Detail"), map(_event_row, reversed(events)))
        or tag("p", "None yet.", style="faint"),
    )
    yield section(
        "Environments",
        table(
            ("Name", "Python", "torch", "Runtime", "transformers"),
            ((e.name, e.python, e.torch, e.runtime, e.transformers) for e in status.environments),
        ),
    )
    yield section(
        "Silences",
        table(
            ("Cause", "Case", "GPU", "Environment", "Reason"),
            ((name(s.cause), name(s.case), name(s.gpu), s.environment, s.reason) for s in status.silences),
        ),
    )


def _header(status: Status, problem: str | None) -> Iterator[Markup]:
    if problem:
        warning = tag("b", "This page may be out of date: ")
        yield tag("article", tag("p", warning, f"{problem}."), style="critical")
    counts = Counter(gpu.health for gpu in status.gpus)
    tally = ", ".join(f"{counts[health]} {health}" for health in reversed(HEALTH_STATES) if counts[health])
    moment = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(status.time))
    yield tag(
        "header",
        tag("h1", f"{status.host}: ", tag("b", status.health)),
        tag("p", f"{tally or 'No managed GPU'} · as of {moment}", style="faint"),
        (tag("p", note) for note in status.notes),
        style="unknown" if problem else status.health,
    )


def _gpu_rows(status: Status) -> Iterator[Sequence[Content]]:
    for gpu in status.gpus:
        verified = "never" if gpu.last_passed is None else f"{age(status.time - gpu.last_passed)} ago"
        yield name(gpu.id), gpu.name, badge(gpu.health), _why(gpu, status), verified, _load(gpu)
    for other in status.unmanaged:
        yield name(other.id), other.name, badge("unmanaged"), other.state_reason, None, None


def _why(gpu: GpuStatus, status: Status) -> Content:
    family = {None, gpu.id, gpu.parent, *(each.id for each in status.gpus if each.parent == gpu.id)}
    causes = dict.fromkeys(f.cause for f in status.findings if f.gpu in family and f.severity != "notice")
    remarks = [gpu.missing_evidence if gpu.health == "unknown" else None, gpu.waiting]
    if gpu.paused and not gpu.waiting:
        remarks.append("paused")
    if gpu.identity_confirmed is False:
        remarks.append("this torch cannot confirm which GPU it opened")
    if gpu.health == "healthy":
        remarks.insert(0, "its probes passed")
    return [tag("div", each) for each in (*map(name, causes), *dict.fromkeys(filter(None, remarks)))]


def _load(gpu: GpuStatus) -> Content:
    readings = gpu.readings
    if readings is None:
        return "asleep" if gpu.state == "suspended" else None
    parts = [] if readings.utilization_ratio is None else [f"{readings.utilization_ratio:.0%}"]
    if readings.memory_used_bytes is not None and readings.memory_total_bytes:
        parts.append(f"{readings.memory_used_bytes / _GIB:.0f}/{readings.memory_total_bytes / _GIB:.0f} GiB")
    if readings.temperatures:
        parts.append(f"{max(each.celsius for each in readings.temperatures):.0f} °C")
    if readings.power_watts is not None:
        parts.append(f"{readings.power_watts:.0f} W")
    return tag("span", " · ".join(parts), style="whole") if parts else None


def _findings(status: Status) -> Iterator[Markup]:
    """What is the same on several GPUs is said once."""
    groups: dict[tuple[object, ...], list[Condition]] = defaultdict(list)
    for found in status.findings:
        apart = "" if found.source == "probe" and found.severity != "notice" else found.summary
        groups[found.cause, found.environment, found.blame, found.severity, found.silenced, apart].append(
            found
        )
    for group in list(groups.values())[:_MAX_FINDINGS]:
        yield _finding(group, status.time)
    if len(groups) > _MAX_FINDINGS:
        yield tag("p", prose(f"`gpuwatchd status` shows {len(groups) - _MAX_FINDINGS} more."))


def _finding(group: Sequence[Condition], now: float) -> Markup:
    first = group[0]
    remarks = (
        ", ".join(dict.fromkeys(found.gpu or "host" for found in group)),
        first.environment and f"environment {first.environment}",
        f"blame: {first.blame}",
        f"for {age(now - min(found.since for found in group))}",
        "back after a reboot" if any(found.repeat for found in group) else None,
        first.silenced and f"silenced: {first.silenced}",
    )
    return tag(
        "article",
        tag("h3", badge(first.severity), f" {first.cause}"),
        tag("small", " · ".join(filter(None, remarks))),
        tag("p", first.summary),
        (tag("pre", line) for line in first.evidence[:_MAX_EVIDENCE_LINES]),
        first.isolation and tag("p", tag("strong", "Isolated: "), first.isolation),
        tag("p", tag("strong", "What to do: "), prose(first.advice)),
        style=first.severity,
    )


def _hold_end(hold: Hold, now: float) -> str:
    if hold.until is not None:
        return f"in {age(hold.until - now)}"
    return "with its job" if hold.for_job else "on resume"


def _probe_rows(records: Sequence[ProbeRecord], now: float) -> Iterator[Sequence[Content]]:
    runs: dict[tuple[str, str], list[ProbeRecord]] = defaultdict(list)
    for record in records:
        runs[record.gpu, record.environment].append(record)
    for (gpu, environment), probes in runs.items():
        latest = max(record.finished for record in probes)
        failed = [result for record in probes for result in record.results if result.counts]
        yield (
            name(gpu),
            environment,
            tag("span", f"{age(now - latest)} ago", style="whole"),
            (
                tag("div", (_probe(record, latest, now) for record in probes), style="probes"),
                (tag("small", f"{r.key}: {r.message or r.outcome:.200}") for r in failed[:_MAX_FAILED_CASES]),
            ),
        )


def _probe(record: ProbeRecord, latest: float, now: float) -> Markup:
    passes = sum(result.outcome == "pass" for result in record.results)
    failures = sum(result.counts for result in record.results)
    if record.outcome == "skipped":
        words = "skipped"
    else:
        words = f"{failures} {record.outcome}, {passes} pass" if failures else f"{passes} pass"
    # The full level runs far less often than the quick one.
    is_older = latest - record.finished > _SAME_ROUND_SECONDS
    return tag(
        "span",
        f"{record.probe} ",
        tag("b", words, style="failed" if failures else record.outcome),
        tag("span", f" {age(now - record.finished)} ago", style="faint") if is_older else None,
    )


def _event_row(event: Event) -> Sequence[Content]:
    found = event.finding if event.kind != "cleared" else None
    details = (
        found and found.summary,
        "back after a reboot" if event.repeat else None,
        event.reason,
        event.by and event.kind != "paused" and f"by {event.by}",
    )
    return (
        tag("span", time.strftime("%b %d %H:%M:%S", time.localtime(event.time)), style="whole"),
        name(event.gpu or "host"),
        tag("b", event.kind, style=found.severity) if found else event.kind,
        name(event.cause),
        "; ".join(each for each in details if isinstance(each, str) and each),
    )
