"""What a reproducer is made of."""

import zlib
from dataclasses import dataclass, field

from gpuwatchd.diagnosis.isolation.scene import Setup
from gpuwatchd.worker.formats import FORMATS

# As in the probes, where a fused GPU kernel within this is imprecise and not wrong.
_GPU_TOLERANCE = 0.01


@dataclass(frozen=True)
class Body:
    """The templates that replay a case, and what to fill in."""

    templates: tuple[str, ...]
    # Written with repr(), so they may hold any text.
    constants: dict[str, object] = field(default_factory=dict)
    # Code, so never text from outside.
    blanks: dict[str, str] = field(default_factory=dict)
    # Relative to the largest expected value. None where nothing is compared within a bound.
    tolerance: float | None = None
    # What the probe seeds its inputs by.
    inputs: str = ""
    # Lines that set DTYPE and its switches, in place of the usual one.
    settings: tuple[str, ...] = ()

    def seed(self, round_seed: int | None) -> int:
        return zlib.crc32(f"{round_seed} {self.inputs}".encode())


def sizes(shape: dict[str, int]) -> dict[str, object]:
    return {name.upper(): size for name, size in shape.items()}


def tolerance(bound: float, setup: Setup) -> float:
    return float(f"{bound if setup.gpu.vendor == 'cpu' else max(bound, _GPU_TOLERANCE):.2g}")


def gradient_eps(setup: Setup) -> float:
    # MI200 computes fp16's backward products in bf16.
    flushes = (setup.case.dtype, setup.gpu.arch) == ("fp16", "gfx90a")
    return FORMATS["bf16" if flushes else setup.case.dtype].eps
