"""The summary form of a status, whose size does not depend on the number of cases."""

from msgspec import Struct

from gpuwatchd.model.baselines import BaselineStatus, ComparisonStatus
from gpuwatchd.model.results import Outcome
from gpuwatchd.model.status import HostStatus


class ProbeSummary(Struct, frozen=True, kw_only=True):
    """How the cases of one probe ended."""

    probe: str
    outcome: Outcome
    passes: int
    failures: int
    # Unix time. None in a summary that a client made from the whole status.
    finished: float | None = None


class FailedCase(Struct, frozen=True, kw_only=True):
    """A failing case, as probe/case, and the start of its message."""

    key: str
    message: str


class RunSummary(Struct, frozen=True, kw_only=True):
    """The latest run of each probe on one GPU in one environment."""

    gpu: str
    environment: str
    probes: tuple[ProbeSummary, ...]
    # The first few.
    failed_cases: tuple[FailedCase, ...] = ()
    # By dtype, from the throughput cases.
    flops_per_second: dict[str, float] = {}
    # The cases that could be checked only within a bound: how many, and the key of the first.
    unverified: int = 0
    first_unverified: str | None = None


class StatusSummary(HostStatus, frozen=True, kw_only=True):
    """A status with counts in place of results, as /api/v1/summary gives it.

    A finding names only its first few cases, and only the first in each of `finding_groups` has evidence and
    advice. A comparison has only the few lowest of the speeds that moved, and a baseline has no rates.
    """

    runs: tuple[RunSummary, ...]
    comparisons: tuple[ComparisonStatus, ...] = ()
    baselines: tuple[BaselineStatus, ...] = ()
