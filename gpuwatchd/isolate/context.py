"""The failure to start from, and what else the machine offers to compare it with."""

from dataclasses import dataclass, replace

from gpuwatchd.isolate.results import Factor, Parameters
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.findings import Blame
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import STARTUP, Result
from gpuwatchd.worker.cases import Case


@dataclass(frozen=True)
class Setup:
    """A case, and the GPU and environment to run it in."""

    gpu: Gpu
    environment: Environment
    case: Case
    # The other GPUs of a case that spans several.
    peers: tuple[Gpu, ...] = ()

    def with_case(self, case: Case) -> "Setup":
        return replace(self, case=case)


@dataclass(frozen=True)
class Step:
    """A setup to try, and how it differs from the one that failed."""

    factor: Factor
    change: str
    setup: Setup


@dataclass(frozen=True, kw_only=True)
class TrialContext:
    """The failure to isolate, and the other GPUs and environments that can serve as controls."""

    start: Setup
    failure: Result
    gpus: tuple[Gpu, ...] = ()
    environments: tuple[Environment, ...] = ()
    # Other cards on which the rounds saw this failure too.
    also_failing: frozenset[str] = frozenset()
    # Set if the error message itself shows whom to blame, as for a full disk.
    named_blame: Blame | None = None

    @property
    def fails_to_start(self) -> bool:
        return self.failure.case == STARTUP

    def is_identical(self, gpu: Gpu) -> bool:
        return gpu.is_same_model(self.start.gpu)


def parameters_of(case: Case) -> Parameters:
    named = {"probe": case.probe, "case": case.name, "variant": case.variant}
    # An unbatched product is a batch of one.
    return {**case.options, **named, "dtype": case.dtype, "backend": case.backend, "batch": 1, **case.shape}
