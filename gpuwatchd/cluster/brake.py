"""The limit on how many nodes gpuwatchd takes out of service, so that one bad rule cannot empty a cluster.

The scheduler is all that the nodes share, and it cannot count and drain in one step. So a node drains, counts
again, and stays out only once it has seen the limit kept. The last to see that has seen all the others.
"""

import math
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

from gpuwatchd.config.settings import PolicySettings
from gpuwatchd.model.records import Condition
from gpuwatchd.model.text import printable

_ALWAYS_ALLOWED = 2
# How long a node that came early enough waits for later ones to step back. An epilog has 5 s left for this.
_RECOUNTS, _RECOUNT_SECONDS = 6, 0.5
# Drains for older faults stay, so that a lower limit sends no known bad card back to work.
_RECONSIDER_SECONDS = 900


class GpuNode(NamedTuple):
    """A node with GPUs, as the scheduler lists it."""

    name: str
    partitions: frozenset[str]
    # The Unix time at which gpuwatchd took it out, if it did.
    out_since: int | None


class Scheduler(Protocol):
    """What the brake needs of Slurm or Kubernetes."""

    # This node's name.
    node: str

    def nodes(self) -> Sequence[GpuNode]: ...

    def take_out(self) -> None: ...

    def put_back(self) -> None: ...


def most_drained(nodes: int, policy: PolicySettings) -> int:
    # As floats, 0.29 of 100 is just under 29.
    return max(_ALWAYS_ALLOWED, math.floor(Fraction(str(policy.max_drained)) * nodes))


def brake(nodes: Sequence[GpuNode], own: str, policy: PolicySettings) -> str | None:
    """Why the node `own` may not be out beside the others that are, or None if it may."""
    for where, members in _groups(nodes, own):
        limit = most_drained(len(members), policy)
        others = sum(each.out_since is not None and each.name != own for each in members)
        if others >= limit:
            return (
                f"the brake holds, as gpuwatchd already has {others} of the {len(members)} GPU nodes of "
                f"{where} out, and policy.max_drained allows {limit}"
            )
    return None


def take_out(scheduler: Scheduler, policy: PolicySettings) -> str | None:
    """Take this node out of service, or return why the brake forbids it."""
    if refusal := brake(scheduler.nodes(), scheduler.node, policy):
        return refusal
    scheduler.take_out()
    for _ in range(_RECOUNTS):
        nodes = scheduler.nodes()
        if (refusal := brake(nodes, scheduler.node, policy)) is None:
            return None
        if brake(_without_later(nodes, scheduler.node), scheduler.node, policy):
            break
        time.sleep(_RECOUNT_SECONDS)
    scheduler.put_back()
    return refusal


def reconsider(scheduler: Scheduler, policy: PolicySettings, faults: Sequence[Condition]) -> str | None:
    """Put this node back if its faults are new and too many nodes went out before it. Return why, if so.

    A scheduler that is swamped by nodes which all drain at once may have cut `take_out` short.
    """
    # Not by the drain's own time, which starts anew whenever its reason is reworded.
    if any(time.time() - each.since > _RECONSIDER_SECONDS for each in faults):
        return None
    if refusal := brake(_without_later(scheduler.nodes(), scheduler.node), scheduler.node, policy):
        scheduler.put_back()
    return refusal


def _groups(nodes: Sequence[GpuNode], own: str) -> Iterator[tuple[str, Sequence[GpuNode]]]:
    yield "the cluster", nodes
    for name in sorted(name for each in nodes if each.name == own for name in each.partitions):
        yield f"partition {printable(name, 64)}", [each for each in nodes if name in each.partitions]


def _without_later(nodes: Sequence[GpuNode], own: str) -> list[GpuNode]:
    """The nodes as they would be if all that went out after `own` came back."""
    turn = next(((each.out_since or 0, own) for each in nodes if each.name == own), (0, own))
    return [
        each if (each.out_since or 0, each.name) <= turn else each._replace(out_since=None) for each in nodes
    ]
