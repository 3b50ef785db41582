"""Decides whether the daemon's verdict drains or resumes a node. Pure functions."""

import re
from dataclasses import dataclass
from typing import Literal

from gpuwatchd.cluster.slurm.node import Node
from gpuwatchd.model.status import GpuStatus, HostStatus

_PREFIX = "gpuwatchd: "
_HOST = "host"
_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_PLACE = rf"(?:{_ADDRESS}|{_HOST})"
_FAULT = rf"[a-z0-9_]+ on {_PLACE}(?:,{_PLACE})*"
# Matches only a reason as gpuwatchd writes it: no text from a log or a device, and no note added by hand.
_OWN_REASON = re.compile(rf"{_PREFIX}{_FAULT}(?:; {_FAULT})*")
_OUT_OF_SERVICE = ("DOWN", "DRAIN", "FAIL", "FUTURE")
# In any other state, such as DOWN or REBOOT_REQUESTED, someone else has plans for the node.
_RESUMABLE = frozenset(
    ("IDLE", "MIXED", "ALLOCATED", "DRAIN", "COMPLETING", "RESERVED", "PLANNED", "CLOUD")
) | frozenset(("DYNAMIC", "DYNAMIC_NORM", "DYNAMIC_FUTURE"))


@dataclass(frozen=True)
class Decision:
    """What the health check should do with the node, and why."""

    action: Literal["drain", "resume", "none"]
    # For a drain, the reason that Slurm is given.
    reason: str


def decide(status: HostStatus, node: Node) -> Decision:
    ours = "DRAIN" in node.states and node.own_reason and bool(_OWN_REASON.fullmatch(node.reason))
    if not ours and any(state.startswith(_OUT_OF_SERVICE) for state in node.states):
        return Decision("none", f"the node is out of service for someone else's reason: {node.reason}")
    if status.health == "failed":
        reason = drain_reason(status)
        if ours and reason == node.reason:
            return Decision("none", f"the node is already drained for {reason.removeprefix(_PREFIX)}")
        return Decision("drain", reason)
    if not ours:
        return Decision("none", f"the verdict is {status.health}")
    if doubt := _doubt(status, node):
        return Decision("none", f"the node stays drained: {doubt}")
    return Decision("resume", f"a round has passed since the drain for {node.reason.removeprefix(_PREFIX)}")


def drain_reason(status: HostStatus) -> str:
    """List each critical cause with its cards. A partition is named by its card, which outlives it."""
    cards = {gpu.id: gpu.pci_address for gpu in status.gpus}
    places: dict[str, set[str]] = {}
    for found in status.findings:
        if found.severity == "critical" and found.source != "selftest":
            card = cards.get(found.gpu or "", found.gpu or "")
            cause = re.sub("[^a-z0-9_]", "_", found.cause)[:60]
            places.setdefault(cause, set()).add(card if re.fullmatch(_ADDRESS, card) else _HOST)
    faults = (f"{cause} on {','.join(sorted(places[cause]))}" for cause in sorted(places))
    return _PREFIX + ("; ".join(faults) or f"failed on {_HOST}")


def _doubt(status: HostStatus, node: Node) -> str | None:
    if others := node.states - _RESUMABLE:
        return f"it is also {'+'.join(sorted(others))}"
    if any(not hold.for_job for hold in status.holds):
        return "an operator has paused gpuwatchd"
    if not status.gpus or any(gpu.vendor == "cpu" for gpu in status.gpus):
        return "no GPU is known"
    for gpu in status.gpus:
        if gpu.missing_evidence:
            return f"{gpu.id} is not verified: {gpu.missing_evidence}"
    cards = {gpu.pci_address for gpu in status.gpus}
    suspects = set(re.findall(rf"(?<=[ ,]){_PLACE}(?=[,;]|$)", node.reason))
    if _HOST in suspects:
        suspects = suspects - {_HOST} | cards
    if gone := suspects - cards:
        return f"{min(gone)} is no longer watched"
    doubts = (
        _doubt_about(gpu, status, node.reason_time) for gpu in status.gpus if gpu.pci_address in suspects
    )
    return next(filter(None, doubts), None)


def _doubt_about(gpu: GpuStatus, status: HostStatus, drained: int) -> str | None:
    """Why this GPU keeps the node drained, or None.

    A broken environment would not have drained the node, and so does not keep it drained.
    """
    for found in status.findings:
        counts = found.severity != "notice" and found.source != "selftest"
        if counts and found.gpu in (None, gpu.id) and found.blame in ("hardware", "driver", "undetermined"):
            return f"{gpu.id} still has {found.cause}"
    # Slurm rounds its time down.
    if gpu.state != "partitioned" and (gpu.waiting or (gpu.last_probed or 0) < drained + 1):
        return f"{gpu.id} has not passed a round since the drain"
    return None
