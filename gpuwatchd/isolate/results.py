"""What narrowing a failure by experiment found."""

from typing import Literal

from msgspec import Struct

from gpuwatchd.model.findings import Blame
from gpuwatchd.model.results import Outcome

# The one thing that a trial changes.
Factor = Literal[
    "again",
    "gpu",
    "peers",
    "environment",
    "cpu",
    "backend",
    "blas",
    "dtype",
    "mask",
    "compile",
    "trace",
    "size",
]
VerdictKind = Literal[
    "follows_gpu",
    "follows_environment",
    "follows_every_gpu",
    "follows_kernel",
    "intermittent",
    "undetermined",
    "not_reproduced",
]
# A case's name, dtype, backend, sizes and options.
Parameters = dict[str, str | int | float | bool | None]


class Trial(Struct, frozen=True, kw_only=True):
    """One experiment as it is reported: what was changed, where it ran and how it ended."""

    factor: Factor
    change: str
    gpu: str
    environment: str
    parameters: Parameters
    outcome: Outcome
    # False for a pass, a skip, and a failure of another kind than the one being narrowed.
    same_failure: bool
    cause: str | None = None
    message: str | None = None
    seconds: float = 0.0


class Rate(Struct, frozen=True, kw_only=True):
    """How often the unchanged case failed."""

    failures: int
    trials: int
    # Within those trials, where the failure is wrong numbers from one of the quick level's kernels.
    wrong_calls: int | None = None
    calls: int | None = None


class Boundary(Struct, frozen=True, kw_only=True):
    """The size at which the failure starts, along one dimension."""

    dimension: str
    smallest_failing: int
    # Only a size that passed again and again.
    largest_passing: int | None
    # The two are neighbours, and both were repeated.
    exact: bool


class Workaround(Struct, frozen=True, kw_only=True):
    """A change that avoided the failure, with lines to paste."""

    factor: Factor
    summary: str
    language: Literal["python", "shell"]
    lines: tuple[str, ...]


class Isolation(Struct, frozen=True, kw_only=True):
    """The report of one isolation: its verdict, boundaries, workarounds and trials."""

    probe: str
    reproduced: bool = False
    verdict: VerdictKind = "not_reproduced"
    summary: str
    # These are None when there was no failure to start from.
    blame: Blame | None = None
    case: str | None = None
    gpu: str | None = None
    environment: str | None = None
    seed: int | None = None
    cause: str | None = None
    message: str | None = None

    # What would decide an open verdict.
    to_settle: str | None = None
    rate: Rate | None = None
    smallest_failing: Parameters | None = None
    boundaries: tuple[Boundary, ...] = ()
    # The last operator to start, with its input shapes.
    operator: str | None = None
    workarounds: tuple[Workaround, ...] = ()
    trials: tuple[Trial, ...] = ()
    # Why the trials ended early.
    stopped: str | None = None
    seconds: float = 0.0
