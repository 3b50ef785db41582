"""What the nodes tell each other, and what `netcheck` reports."""

from typing import Literal

from msgspec import Struct

from gpuwatchd.model.findings import Finding

NodeOutcome = Literal["passed", "failed", "slow", "undetermined"]
# In rising order of what it says about the node. It "gave up" if its partner did not come, or failed first.
SideOutcome = Literal["passed", "gave_up", "hung", "error", "wrong_sum", "silent", "not_started"]
PairOutcome = Literal["passed", "slow", "hung", "error", "wrong_sum", "silent", "not_started"]


class Arrival(Struct, frozen=True, kw_only=True):
    """What a node says of itself as it joins."""

    host: str
    version: str
    # From which it reaches rank 0.
    address: str | None = None
    # The ids of the job's GPUs.
    gpus: tuple[str, ...] = ()
    cpus: int = 0
    ports_up: int = 0
    # Why it cannot take part, and whether that is a fault of its own.
    obstacle: str | None = None
    is_faulty: bool = False
    findings: tuple[Finding, ...] = ()


class Plan(Struct, frozen=True, kw_only=True):
    """Rank 0's word for one round: the pairs to test or, at the end, the exit status."""

    pairs: tuple[tuple[int, int], ...] = ()
    # Rank 0's, since both nodes of a pair must use the same. None for the default.
    size_bytes: int | None = None
    exit_status: int | None = None


class Side(Struct, frozen=True, kw_only=True):
    """How one node of a pair fared."""

    outcome: SideOutcome
    detail: str = ""
    # The size of the tensor over the time of an all-reduce, on the node's slowest process.
    bytes_per_second: float | None = None
    transports: tuple[str, ...] = ()
    finding: Finding | None = None


class Pair(Struct, frozen=True, kw_only=True):
    """One test of two nodes."""

    round: int
    ranks: tuple[int, int]
    backend: Literal["nccl", "gloo"]
    outcome: PairOutcome
    bus_bytes_per_second: float | None = None
    # As NCCL names them, such as "IB/GDRDMA" or "Socket"; for gloo, "TCP".
    transports: tuple[str, ...] = ()
    sides: tuple[Side, Side]

    def side_of(self, rank: int) -> Side:
        return self.sides[self.ranks.index(rank)]

    def partner_of(self, rank: int) -> int:
        return self.ranks[1 - self.ranks.index(rank)]


class NodeReport(Struct, frozen=True, kw_only=True):
    """The verdict on one node."""

    rank: int
    # None for one that never arrived, unless Slurm names it.
    host: str | None
    verdict: NodeOutcome
    reason: str = ""
    gpus: tuple[str, ...] = ()
    # Of its fastest pair.
    bus_bytes_per_second: float | None = None
    findings: tuple[Finding, ...] = ()


class Report(Struct, frozen=True, kw_only=True):
    """The result of `netcheck`."""

    verdict: NodeOutcome
    rounds: int
    median_bus_bytes_per_second: float | None
    notes: tuple[str, ...]
    nodes: tuple[NodeReport, ...]
    pairs: tuple[Pair, ...]
