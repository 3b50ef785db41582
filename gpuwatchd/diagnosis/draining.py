"""Which faults take a host out of service, and when it may return, under any scheduler."""

import re
from collections.abc import Iterable

from gpuwatchd.config.settings import PolicySettings
from gpuwatchd.host.pci import ADDRESS
from gpuwatchd.model.records import Condition
from gpuwatchd.model.status import GpuStatus, HostStatus

_HOST = "host"
_PLACE = rf"(?:{ADDRESS.pattern}|{_HOST})"
_FAULT = rf"[a-z0-9_]+ on {_PLACE}(?:,{_PLACE})*"
# Matches only what `describe_faults` writes: no text from a log or a device, and no note added by hand.
FAULTS = re.compile(rf"{_FAULT}(?:; {_FAULT})*")


def drain_faults(findings: Iterable[Condition], policy: PolicySettings) -> list[Condition]:
    """The findings for which the policy takes the host out of service."""
    return [
        found
        for found in findings
        if found.source != "selftest"
        if found.severity == "critical"
        or (policy.drain_on == "hardware" and found.severity == "warning" and found.pinned)
    ]


def describe_faults(faults: Iterable[Condition], status: HostStatus) -> str:
    """List each cause with its cards. A partition is named by its card, which outlives it."""
    cards = {gpu.id: gpu.pci_address for gpu in status.gpus}
    places: dict[str, set[str]] = {}
    for found in faults:
        card = cards.get(found.gpu or "", found.gpu or "")
        cause = re.sub("[^a-z0-9_]", "_", found.cause)[:60]
        places.setdefault(cause, set()).add(card if ADDRESS.fullmatch(card) else _HOST)
    return "; ".join(f"{cause} on {','.join(sorted(places[cause]))}" for cause in sorted(places))


def reason_to_stay_out(status: HostStatus, faults: str, drained: int) -> str | None:
    """Why a host that was taken out for `faults`, at the Unix time `drained`, may not return yet."""
    if any(not hold.for_job for hold in status.holds):
        return "an operator has paused gpuwatchd"
    if not status.gpus or any(gpu.vendor == "cpu" for gpu in status.gpus):
        return "no GPU is known"
    for gpu in status.gpus:
        if gpu.missing_evidence:
            return f"{gpu.id} is not verified: {gpu.missing_evidence}"
    cards = {gpu.pci_address for gpu in status.gpus}
    suspects = set(re.findall(rf"(?<=[ ,]){_PLACE}(?=[,;]|$)", faults)) or {_HOST}
    if _HOST in suspects:
        suspects = suspects - {_HOST} | cards
    if gone := suspects - cards:
        return f"{min(gone)} is no longer watched"
    doubts = (_doubt_about(gpu, status, drained) for gpu in status.gpus if gpu.pci_address in suspects)
    return next(filter(None, doubts), None)


def _doubt_about(gpu: GpuStatus, status: HostStatus, drained: int) -> str | None:
    """Why this GPU keeps the node drained, or None.

    A broken environment would not have drained the node, and so does not keep it drained.
    """
    for found in status.findings:
        counts = found.severity != "notice" and found.source != "selftest"
        if counts and found.gpu in (None, gpu.id) and found.blame in ("hardware", "driver", "undetermined"):
            return f"{gpu.id} still has {found.cause}"
    # Schedulers round their times down.
    if gpu.state != "partitioned" and (gpu.waiting or (gpu.last_probed or 0) < drained + 1):
        return f"{gpu.id} has not passed a round since the drain"
    return None
