"""What differs between two snapshots."""

from typing import Literal

from msgspec import Struct

ComparisonVerdict = Literal["same", "improved", "inconclusive", "regressed"]
# In the order in which one decides a whole comparison.
VERDICTS: tuple[ComparisonVerdict, ...] = ("regressed", "inconclusive", "improved", "same")

# In the order in which they are reported.
ChangeKind = Literal[
    "missing",
    "broke",
    "slower",
    "less_accurate",
    "more_memory",
    "backend_lost",
    "finding_new",
    "fixed",
    "faster",
    "more_accurate",
    "less_memory",
    "backend_gained",
    "finding_gone",
    "backend_changed",
]
Effect = Literal["worse", "better", "neutral"]
Pace = Literal["slower", "faster", "same", "unclear"]


class Side(Struct, frozen=True, kw_only=True):
    name: str
    host: str
    taken: float


class StackChange(Struct, frozen=True, kw_only=True):
    key: str
    before: str | None
    after: str | None
    # Both are empty for a change of the host.
    gpus: tuple[str, ...] = ()
    environment: str | None = None


class Change(Struct, frozen=True, kw_only=True):
    """`gpu` and `environment` are those of the later snapshot, where it has them."""

    kind: ChangeKind
    effect: Effect
    gpu: str | None
    environment: str | None = None
    probe: str | None = None
    case: str | None = None
    detail: str
    cause: str | None = None
    # After over before: of speed, with its interval, or of the error or the memory.
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


class Speed(Struct, frozen=True, kw_only=True):
    gpu: str
    environment: str
    probe: str
    case: str
    shape: dict[str, int]
    pace: Pace
    # Speed after over speed before.
    ratio: float
    low: float
    high: float
    flops_per_second_before: float | None
    flops_per_second_after: float | None
    workers_before: int
    workers_after: int


class Gap(Struct, frozen=True, kw_only=True):
    """Something that could not be compared."""

    gpu: str | None
    environment: str | None
    # As probe/case. With none, everything in that place.
    cases: tuple[str, ...] = ()
    reason: str
    # False where nothing can have been lost, because it did not run before either.
    leaves_doubt: bool = True


class Comparison(Struct, frozen=True, kw_only=True):
    verdict: ComparisonVerdict
    summary: str
    advice: tuple[str, ...]
    before: Side
    after: Side
    # The smallest change of speed that counts, as a fraction.
    threshold: float
    stack: tuple[StackChange, ...]
    changes: tuple[Change, ...]
    speeds: tuple[Speed, ...]
    not_compared: tuple[Gap, ...]
    # Cases that fail in both, as gaps that leave no doubt.
    still_failing: tuple[Gap, ...]
    # How many cases passed in both and showed no change.
    unchanged: int
