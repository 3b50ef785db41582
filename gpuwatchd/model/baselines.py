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
    """The measured throughput of one case at one shape."""

    probe: str
    case: str
    # The shape's sizes, joined by "x".
    shape: str
    flops_per_second: float


class BaselineStatus(Struct, frozen=True, kw_only=True):
    """What `status` says of the baseline of one GPU in one environment."""

    gpu: str
    environment: str
    taken: Timestamp
    # When the newest measurement was taken. At first that is the baseline itself.
    measured: Timestamp
    rates: tuple[Rate, ...] = ()
    # When the latest change of stack was noticed.
    stack_changed: Timestamp | None = None
    # Whether the comparison for that change is still pending.
    owes_comparison: bool = False


class Baseline(BaselineStatus, frozen=True, kw_only=True):
    """The stored record of one GPU's baseline in one environment.

    Its file names are relative to `baselines` in the state folder.
    """

    file: str
    latest_file: str
    # When the newest measurement was over.
    ended: Timestamp
    # The newest measurement of the baseline's own stack, if that is a later one.
    settled_file: str | None = None
    # As last seen: digests of the environment's stack, its files and the host's stack; then the GPU's stack.
    stack: str
    installation: str = ""
    host_stack: str = ""
    gpu_stack: dict[str, str] = {}
    comparison: ComparisonStatus | None = None
    comparison_file: str | None = None
    # How many measurements in a row left the result in doubt. Each lengthens the wait for the next.
    doubts: int = 0
    # The cases that the newest measurement found slower than the baseline, and than identical GPUs.
    slow_cases: tuple[str, ...] = ()
    lagging_cases: tuple[str, ...] = ()
    # The lagging cases that an operator has accepted.
    accepted_lags: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return baseline_key(self.gpu, self.environment)

    @property
    def status(self) -> BaselineStatus:
        return BaselineStatus(**{name: getattr(self, name) for name in BaselineStatus.__struct_fields__})


def baseline_key(gpu: str, environment: str) -> str:
    return f"{gpu}|{environment}"
