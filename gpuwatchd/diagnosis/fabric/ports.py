"""Judging InfiniBand and RoCE ports against their own past, their neighbours and [expect]."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.settings import Settings
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.fabric.history import PortHistory
from gpuwatchd.diagnosis.telemetry.trend import Counter, advance_counter
from gpuwatchd.model.fabric import FabricPort, gigabits
from gpuwatchd.model.findings import Finding

CAUSE = "network_fabric"
COUNT = "fabric_ports"

_MINUTE, _HOUR = Duration(60), Duration(3600)
# A rise of this much within this time. The figures are NVSentinel's defaults.
_ERROR_LIMITS = {
    "symbol_error": (120, _HOUR),
    "local_link_integrity_errors": (1, _HOUR),
    "excessive_buffer_overrun_errors": (1, _HOUR),
    "link_error_recovery": (5, _MINUTE),
    "port_rcv_errors": (600, _MINUTE),
    "port_xmit_discards": (6000, _MINUTE),
    "local_ack_timeout_err": (60, _MINUTE),
    "roce_slow_restart": (600, _MINUTE),
}
# Errors come in bursts, and each would otherwise be an alert of its own.
_ERRORS_HOLD_SECONDS = 600
_FLAPS = 3
# The adapter's count of outages, and our own for an adapter that keeps none.
_COUNTED, _SEEN = "link_downed", "seen down"

_ACCEPT = "If it is meant to stay so, run `gpuwatchd clear --cause network_fabric`."
_CABLE = "Reseat the cable at both ends and clean its connectors; then try another cable and switch port."
_NO_MANAGER = (
    "The link is there, but no subnet manager has set it up. Check opensm or the switch's, with `sminfo`."
)
_GONE = f"Look for the adapter in `lspci`, and for its driver's messages in `dmesg`. {_ACCEPT}"
_SLOW = f"Compare `ibstat` with the switch port's settings and the cable's rating. {_CABLE} {_ACCEPT}"


def follow_ports(
    ports: Sequence[FabricPort], before: Mapping[str, PortHistory], now: float, settings: Settings
) -> dict[str, PortHistory]:
    """The ports' histories after this sample. One that has never been up gets none."""
    histories = {key: replace(each, up=False) for key, each in before.items()}
    for port in ports:
        key, window = _key(port), settings.thresholds.window
        if port.role == "virtual" or not (port.up or key in before):
            continue
        earlier = before.get(key, PortHistory(name=port.name))
        if port.state is None:
            histories[key] = earlier
        elif port.role == "management" or (earlier.management and not port.up):
            histories[key] = PortHistory(name=port.name, up=port.up, management=True)
        else:
            histories[key] = _advance(port, earlier, now, window)
    return histories


def judge_ports(
    ports: Sequence[FabricPort], histories: Mapping[str, PortHistory], settings: Settings
) -> list[Finding]:
    """At most one finding for each port, whose subject is its key, and one for their number."""
    listed = {_key(port): port for port in ports}
    findings = []
    for key, history in histories.items():
        port = listed.get(key)
        if history.management:
            continue
        if port is None:
            summary = f"Port {history.name} was up, and its adapter is no longer listed"
            findings.append(finding(CAUSE, subject=key, summary=summary, evidence=[key], advice=_GONE))
        elif problems := list(_problems(port, history, ports, settings.thresholds.window)):
            summary, _, advice = problems[0]
            evidence = [line for _, lines, _ in problems for line in lines]
            findings.append(finding(CAUSE, subject=key, summary=summary, evidence=evidence, advice=advice))
    wanted, working = settings.expect.fabric_ports, [port.name for port in ports if port.carries_jobs]
    if wanted and len(working) < wanted:
        others = (
            f"not counted: {port.name}, {port.state}, {port.role}" for port in ports if not port.carries_jobs
        )
        findings.append(
            finding(
                CAUSE,
                subject=COUNT,
                summary=f"{len(working)} InfiniBand or RoCE ports are up, and {wanted} should be",
                evidence=[f"up: {', '.join(working) or 'none'}", *list(others)[:8]],
                advice="Compare `ibstat` with the cables that are fitted, and `lspci` with the adapters. "
                "If the change is wanted, `gpuwatchd expect` prints the new section.",
            )
        )
    return findings


def _key(port: FabricPort) -> str:
    return f"{port.pci_address or port.device}:{port.port}"


def _advance(port: FabricPort, before: PortHistory, now: float, window: Duration) -> PortHistory:
    seen = before.counters[_SEEN].value + (before.up and not port.up) if _SEEN in before.counters else 0
    counters = {_SEEN: advance_counter(before.counters.get(_SEEN), seen, now, window)}
    spans = {_COUNTED: window}
    # A link that is going down or training errs by nature.
    if port.up:
        spans |= {name: span for name, (_, span) in _ERROR_LIMITS.items()}
    for name in spans.keys() & port.errors.keys():
        counters[name] = advance_counter(before.counters.get(name), port.errors[name], now, spans[name])
    errors = tuple(_errors_over_limits(counters))
    still_held = before.erred is not None and now - before.erred < min(_ERRORS_HOLD_SECONDS, window)
    return PortHistory(
        name=port.name,
        up=port.up,
        rate=port.rate_bytes_per_second or 0.0,
        best_rate=max(before.best_rate, port.rate_bytes_per_second or 0.0),
        accepted=before.accepted,
        counters=dict(sorted(counters.items())),
        erred=now if errors else before.erred if still_held else None,
        errors=errors or (before.errors if still_held else ()),
    )


def _errors_over_limits(counters: Mapping[str, Counter]) -> Iterator[str]:
    for name, (limit, span) in _ERROR_LIMITS.items():
        if name in counters and counters[name].growth >= limit:
            yield f"{name} rose by {counters[name].growth} within {span}; the limit is {limit}"


def _problems(
    port: FabricPort, history: PortHistory, ports: Sequence[FabricPort], window: Duration
) -> Iterator[tuple[str, Sequence[str], str]]:
    """The summary, evidence and advice of each, worst first."""
    if not history.up:
        advice = _NO_MANAGER if port.state in ("init", "armed") else f"{_CABLE} {_ACCEPT}"
        states = f"state: {port.state or 'unknown'}; physical state: {port.physical_state or 'unknown'}"
        yield f"Port {port.name} was up and is down", [states], advice
    outages = max(
        (history.counters[name].growth for name in {_COUNTED, _SEEN} & history.counters.keys()), default=0
    )
    if outages >= _FLAPS:
        yield f"Port {port.name} keeps going down", [f"{outages} outages within {window}"], _CABLE
    if rate := port.rate_bytes_per_second:
        usual = rate if history.accepted else _usual_rate(port, ports)
        evidence = [f"it has run at {gigabits(history.best_rate)}"] * (rate < history.best_rate)
        evidence += [f"like ports of this host run at {gigabits(usual)}"] * (rate < usual)
        if evidence:
            yield f"Port {port.name} runs at only {gigabits(rate)}", evidence, _SLOW
    if history.errors:
        advice = f"{_CABLE} Discards and timeouts alone point to congestion, or to another host's link."
        yield f"Port {port.name} has many errors", history.errors, advice


def _usual_rate(port: FabricPort, ports: Sequence[FabricPort]) -> float:
    """The rate that at least half of the like ports reach. Storage adapters are mostly another model."""
    rates = [
        each.rate_bytes_per_second or 0.0
        for each in ports
        if each.carries_jobs and port.board and (each.board, each.link_layer) == (port.board, port.link_layer)
    ]
    return statistics.median_high(rates) if rates else 0.0
