"""Decides whether the daemon's verdict drains or resumes a node. Pure functions."""

from dataclasses import dataclass
from typing import Literal

from gpuwatchd.cluster.slurm.node import Node
from gpuwatchd.config.settings import PolicySettings
from gpuwatchd.diagnosis.draining import FAULTS, describe_faults, drain_faults, reason_to_stay_out
from gpuwatchd.model.status import HostStatus

_PREFIX = "gpuwatchd: "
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
    # A drain is called for, and the brake forbids it.
    withheld: bool = False


def is_drained_by_us(node: Node) -> bool:
    has_our_form = node.reason.startswith(_PREFIX) and FAULTS.fullmatch(node.reason.removeprefix(_PREFIX))
    return "DRAIN" in node.states and node.own_reason and bool(has_our_form)


def decide(status: HostStatus, node: Node, policy: PolicySettings) -> Decision:
    ours, drained_for = is_drained_by_us(node), node.reason.removeprefix(_PREFIX)
    if not ours and any(state.startswith(_OUT_OF_SERVICE) for state in node.states):
        return Decision("none", f"the node is out of service for someone else's reason: {node.reason}")
    if faults := describe_faults(drain_faults(status.findings, policy), status):
        if ours and faults == drained_for:
            return Decision("none", f"the node is already drained for {faults}")
        return Decision("drain", _PREFIX + faults)
    if not ours:
        return Decision("none", f"the verdict is {status.health}")
    if others := node.states - _RESUMABLE:
        return Decision("none", f"the node stays drained: it is also {'+'.join(sorted(others))}")
    if doubt := reason_to_stay_out(status, drained_for, node.reason_time):
        return Decision("none", f"the node stays drained: {doubt}")
    return Decision("resume", f"a round has passed since the drain for {drained_for}")
