"""What the daemon remembers of each GPU and environment, so that it can compare without being asked."""

from msgspec import Struct

from gpuwatchd.model.comparison import ComparisonVerdict, Speed, StackChange
from gpuwatchd.model.timestamps import Timestamp


class ComparisonStatus(Struct, frozen=True, kw_only=True):
    """The comparison that followed the latest change of stack."""

    gpu: str
    environment: str
    verdict: ComparisonVerdict
    summary: str
    # Unix time.
    compared: float
    # Who made its result the baseline, although it was regressed or inconclusive.
    accepted_by: str | None = None
    stack: tuple[StackChange, ...] = ()
    # How many changes there were of each kind.
    changes: dict[str, int] = {}
    speeds: tuple[Speed, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.verdict in ("regressed", "inconclusive") and self.accepted_by is None


class Rate(Struct, frozen=True, kw_only=True):
    probe: str
    case: str
    # Its sizes joined by x.
    shape: str
    flops_per_second: float


class BaselineStatus(Struct, frozen=True, kw_only=True):
    """What `status` says of the baseline of one GPU in one environment."""

    gpu: str
    environment: str
    taken: Timestamp
    # Of the newest measurement, which is the baseline itself at first.
    measured: Timestamp
    rates: tuple[Rate, ...] = ()
    # When the latest change of stack was noticed, and whether its comparison is still to come.
    stack_changed: Timestamp | None = None
    owes_comparison: bool = False


class Baseline(BaselineStatus, frozen=True, kw_only=True):
    """Its files are named within the state folder's `baselines`."""

    file: str
    latest_file: str
    # When the newest measurement was over.
    ended: Timestamp
    # The newest measurement of the baseline's own stack, if that is a later one.
    settled_file: str | None = None
    # As last seen: digests of the environment's stack, its files and the host's stack, and the GPU's own.
    stack: str
    installation: str = ""
    host_stack: str = ""
    gpu_stack: dict[str, str] = {}
    comparison: ComparisonStatus | None = None
    comparison_file: str | None = None
    # How many measurements in a row left a question open. Each lengthens the wait for the next.
    doubts: int = 0
    # The cases that the newest measurement found slower than the baseline, and than identical GPUs.
    slow_cases: tuple[str, ...] = ()
    lagging_cases: tuple[str, ...] = ()
    accepted_lags: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return baseline_key(self.gpu, self.environment)

    @property
    def status(self) -> BaselineStatus:
        return BaselineStatus(**{name: getattr(self, name) for name in BaselineStatus.__struct_fields__})


def baseline_key(gpu: str, environment: str) -> str:
    return f"{gpu}|{environment}"
