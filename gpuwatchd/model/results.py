"""What running the probes gave."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from gpuwatchd.model.environment import Environment, OpenedDevice, Software
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu

Outcome = Literal["pass", "wrong_result", "error", "crash", "timeout", "skipped"]
# In the order in which they decide a whole probe's outcome.
OUTCOMES: tuple[Outcome, ...] = ("wrong_result", "crash", "timeout", "error", "pass", "skipped")

# Stand for a case in the one result of a probe whose worker did not start, or was not started.
STARTUP = "startup"
ALL_CASES = "all"
# The probe that takes all GPUs at once.
MULTI_GPU = "multi_gpu"


class Mismatch(Struct, frozen=True, kw_only=True):
    """The first bad element of a wrong result."""

    tensor: str
    index: tuple[int, ...]
    expected: str
    actual: str
    expected_bits: str | None = None
    actual_bits: str | None = None
    # Which run of an exact product, from 0.
    repeat: int | None = None


class Result(Struct, frozen=True, kw_only=True):
    gpu: str
    environment: str
    probe: str
    case: str
    outcome: Outcome
    cause: str | None = None
    # Why it failed or was skipped.
    message: str | None = None
    seed: int | None = None
    dtype: str | None = None
    backend: str | None = None
    shape: dict[str, int] = {}

    duration_seconds: float | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    # Of tensors on a GPU.
    peak_memory_bytes: int | None = None
    # Of the tensor that came closest to its bound. None also stands for an error that is not finite.
    tensor: str | None = None
    max_error: float | None = None
    error_bound: float | None = None
    error_ratio: float | None = None
    # How long the case's timed work kept the device busy.
    device_seconds: float | None = None

    # Only in a failure.
    repeated: bool | None = None
    known_flaw: bool = False
    mismatch: Mismatch | None = None
    versions: dict[str, str] = {}
    output: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.probe}/{self.case}"

    @property
    def failed(self) -> bool:
        return self.outcome not in ("pass", "skipped")

    @property
    def hung(self) -> bool:
        """Not for a timeout that may be a slow disk's, download's or compiler's."""
        merely_slow = self.cause in ("unclassified", "kernel_compile_failed")
        return self.cause == "gpu_hang" or (self.outcome == "timeout" and not merely_slow)

    @property
    def counts(self) -> bool:
        """Whether it fails its probe. A wrong result is never forgiven; other failures must repeat."""
        if self.outcome == "wrong_result":
            return not self.known_flaw
        return self.failed and bool(self.repeated)


def probe_outcome(results: Iterable[Result]) -> Outcome:
    seen = {result.outcome for result in results if result.counts or not result.failed}
    return next((outcome for outcome in OUTCOMES if outcome in seen), "skipped")


class Visit(Struct, frozen=True, kw_only=True):
    """One environment's probes on one GPU in one round."""

    gpu: Gpu
    environment: Environment
    # Unix times.
    started: float
    finished: float
    results: tuple[Result, ...]
    software: Software | None = None
    device: OpenedDevice | None = None
    # A stamp of the environment's files, which stayed the same throughout. None if it was skipped.
    installation: str | None = None
    # What the worker found for the stack checks, if it was asked to look.
    inspection: dict[str, Any] | None = None
    # What the rule engine made of each failure's output, by Result.key, and of the output beside those.
    diagnoses: dict[str, Finding] = {}
    bystanders: tuple[Finding, ...] = ()
    # Why it stopped early or never began, and the probes that this left incomplete.
    interruption: str | None = None
    unfinished: frozenset[str] = frozenset()
    # The keys of cases that are known to fail, and were not run for that reason.
    withheld: frozenset[str] = frozenset()
    # The keys of cases that were skipped because others had hung the GPU.
    spared: tuple[str, ...] = ()
    started_worker: bool = False
    has_torch: bool = True
    # A worker outlived SIGKILL.
    wedged: bool = False

    @property
    def probes(self) -> list[str]:
        return list(dict.fromkeys(result.probe for result in self.results))

    def results_of(self, probe: str) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.probe == probe)

    def outcome_of(self, probe: str) -> Outcome:
        outcome = probe_outcome(self.results_of(probe))
        return "skipped" if outcome == "pass" and probe in self.unfinished else outcome
