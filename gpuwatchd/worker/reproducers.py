"""What a spec builds its reproducer from. The daemon writes the script, so this needs no torch."""

from __future__ import annotations

import math
import os
import zlib
from dataclasses import dataclass, field
from typing import Callable

from .formats import FORMATS, SHARP_SCORES_ROUNDINGS
from .measurement import BOUND, REPEATS, SHARP_SCORES
from .probe_spec import Case

FP32_EPS = FORMATS["fp32"].eps
# As in the probes, where a fused GPU kernel within this is imprecise and not wrong.
_GPU_TOLERANCE = 0.01
_LEAST_CALLS = 16
# A rate from a few calls may be far too high, and comparing bits is cheap.
_LEAST_BITWISE_CALLS = 200
# A fault that comes this often on average is missed in fewer than 1 run in 100.
_EXPECTED_FAILURES = 5


@dataclass(frozen=True)
class Body:
    """A reproducer's code and constants. `isolate` adds imports, DEVICE, DTYPE, the seed and "passed"."""

    # Pieces of code, in order, in which `$name` stands for `blanks[name]`.
    templates: tuple[str, ...]
    # Written with repr(), so they may hold any text.
    constants: dict[str, object] = field(default_factory=dict)
    # Pasted in as code, so never text from outside.
    blanks: dict[str, str] = field(default_factory=dict)
    # Sets TOLERANCE, relative to the largest expected value. None where no bound is used.
    tolerance: float | None = None
    # The name that the probe gives to `Inputs`, so that the script draws from the same seed.
    inputs: str = ""
    # Lines that set DTYPE and its switches, in place of the usual one.
    settings: tuple[str, ...] = ()

    def seed(self, round_seed: int | None) -> int:
        return zlib.crc32(f"{round_seed} {self.inputs}".encode())


@dataclass(frozen=True)
class Failure:
    """The failure that a reproducer must show: the smallest failing case, and what its result said."""

    case: Case
    on_cpu: bool
    # The GPU's architecture, such as "gfx90a". Empty if unknown.
    arch: str
    # Major and minor version. Empty if unknown.
    torch_release: tuple[int, ...]
    transformers_release: tuple[int, ...]
    # The shape that the result reported, and the format whose every bit its operands used.
    reported_shape: dict[str, int]
    precision: str | None
    # The check that found wrong numbers, and the share of a row that rounding could explain there.
    method: str | None
    rounding_limit: float | None
    calls: int | None
    wrong_calls: int | None

    @property
    def calls_needed(self) -> int:
        """How many calls the script must make to meet a fault of this rate."""
        calls, wrong = self.calls, self.wrong_calls
        least = _LEAST_CALLS if self.method in (None, BOUND) else _LEAST_BITWISE_CALLS
        return max(least, math.ceil(_EXPECTED_FAILURES * calls / wrong) if calls and wrong else 0)

    @property
    def gradient_eps(self) -> float:
        # MI200 computes fp16's backward products in bf16.
        flushes = (self.case.dtype, self.arch) == ("fp16", "gfx90a")
        return FORMATS["bf16" if flushes else self.case.dtype].eps

    def shape_on(self, ladder: Callable[[bool], list[dict[str, int]]]) -> dict[str, int]:
        # A throughput case that died never said which size it had reached.
        return self.case.shape or self.reported_shape or ladder(self.on_cpu)[-1]

    def tolerance(self, bound: float) -> float:
        return float(f"{bound if self.on_cpu else max(bound, _GPU_TOLERANCE):.2g}")

    def bounded(
        self,
        code: tuple[str, ...],
        constants: dict[str, int],
        blanks: dict[str, str],
        bound: float,
        inputs: str,
    ) -> Body:
        """A body that repeats the check which found the failure. `code` must define `attempt(call)`.

        In `blanks`, `first` is code that gives the output, and `moved` gives it from data in another place.
        """
        usual, same = "", '    same("the output", output, usual)'
        # The formula is far slower than a comparison of bits.
        check_every = self.calls_needed
        limit = self.rounding_limit
        if self.method in (None, BOUND) or limit:
            # With a limit, bits may differ on a good stack too.
            same, check_every = "", 1
        elif self.method == REPEATS:
            usual = f"first, second, usual = ({blanks['first']} for _ in range(3))\n"
            usual += "usual = first if torch.equal(first, second) else usual"
        else:
            usual = (
                f"# The same data in another place, where other units compute it.\nusual = {blanks['moved']}"
            )
        if self.method == SHARP_SCORES:
            allowed = SHARP_SCORES_ROUNDINGS * FORMATS[self.case.dtype].eps
            same, check_every = f'    same("the output", (output - usual).abs() <= {allowed}, True)', 0
        return Body(
            (*templates("check_rows", *["same"] * bool(same)), *code, *templates("attempts")),
            sizes({**constants, "calls": self.calls_needed, "check_every": check_every}),
            {**blanks, "usual": usual, "same": same, "limit": f"{limit:.3g}" if limit else "TOLERANCE"},
            self.tolerance(bound),
            inputs,
        )


def templates(*names: str) -> tuple[str, ...]:
    """The text of these files in `specs/templates`. They are not sent to workers."""
    texts = []
    for name in names:
        path = os.path.join(os.path.dirname(__file__), "specs", "templates", f"{name}.txt")
        with open(path, encoding="utf-8") as file:
            texts.append(file.read())
    return tuple(texts)


def sizes(shape: dict[str, int]) -> dict[str, object]:
    """A shape as a script's constants: `batch` becomes BATCH."""
    return {name.upper(): size for name, size in shape.items()}
