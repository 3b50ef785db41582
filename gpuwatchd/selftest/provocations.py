"""The failures that a self-test provokes, and whether each was caught."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import STARTUP, Outcome, Result
from gpuwatchd.worker.cases import Case

Catch = Literal["caught", "missed", "unsupported", "not_run"]

# The causes that a kernel's assertion gets where the runtime prints none of its text.
_WORDLESS_ASSERTION = ("device_assert", "hsa_exception", "launch_failure")
_ON_A_CPU = {
    "mixed_devices": "a CPU has no second device, so torch's meta device stands in",
    "allocation": "on a CPU it is the host's allocator that refuses",
}
_LINES_SHOWN = 3


@dataclass(frozen=True)
class Provocation:
    """A failure to provoke on purpose, and the causes that count as catching it."""

    name: str
    words: str
    causes: tuple[str, ...]
    asserts_in_a_kernel: bool = False

    @property
    def case(self) -> Case:
        return Case("selftest", self.name, "fp32", {})


PROVOCATIONS = (
    Provocation("label", "an out-of-range label", ("label_out_of_range",), asserts_in_a_kernel=True),
    Provocation("index", "an out-of-range index", ("index_out_of_range",), asserts_in_a_kernel=True),
    Provocation("mixed_devices", "mixed devices", ("device_mismatch",)),
    Provocation("allocation", "an impossible allocation", ("out_of_memory", "host_out_of_memory")),
    Provocation("flipped_bit", "a flipped bit", ("wrong_result",)),
    Provocation("abort", "an abort", ("crashed",)),
    Provocation("hang", "a hang", ("gpu_hang",)),
)


class Detection(Struct, frozen=True, kw_only=True):
    """The report of one provocation on one GPU in one environment: whether it was caught, and as what."""

    gpu: str
    environment: str
    provocation: str
    description: str
    status: Catch
    caught: bool
    outcome: Outcome
    cause: str | None
    printed: tuple[str, ...]
    note: str | None


def judge_detection(
    provocation: Provocation,
    gpu: Gpu,
    result: Result,
    evidence: tuple[str, ...] = (),
    obstacle: str | None = None,
) -> Detection:
    """Decide whether the provoked failure was caught.

    `evidence` is what the rules picked from the output. `obstacle` is why it could not be judged, if so.
    """
    status, note = ("not_run", obstacle) if obstacle else _status(provocation, gpu, result)
    printed = evidence[-_LINES_SHOWN:] if result.cause != "wrong_result" else ()
    return Detection(
        gpu=gpu.id,
        environment=result.environment,
        provocation=provocation.name,
        description=provocation.words,
        status=status,
        caught=status == "caught",
        outcome=result.outcome,
        cause=result.cause,
        printed=printed or ((result.message,) if result.failed and result.message else ()),
        note=note,
    )


def _status(provocation: Provocation, gpu: Gpu, result: Result) -> tuple[Catch, str | None]:
    on_gpu = gpu.vendor != "cpu"
    if result.case == STARTUP:
        return "not_run", f"the worker did not start: {result.message}"
    if result.outcome == "skipped":
        return "unsupported", result.message
    if result.outcome == "pass":
        return "missed", "nothing objected, so a job with this fault would carry on"
    if result.cause in provocation.causes:
        return "caught", None if on_gpu else _ON_A_CPU.get(provocation.name)
    if on_gpu and provocation.asserts_in_a_kernel and result.cause in _WORDLESS_ASSERTION:
        return "caught", "this runtime prints no text for a kernel's assertion, so the cause is less specific"
    return "missed", f"it was taken for {result.cause}, and is {provocation.causes[0]}"
