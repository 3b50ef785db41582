"""The changes worth trying: other places for the same case, and other cases in the same place."""

from collections.abc import Iterator
from dataclasses import replace

from gpuwatchd.isolate.context import Step, TrialContext
from gpuwatchd.isolate.results import Factor
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.worker.cases import Case, spec_of

_OTHER_CARDS = 3
# Tracing replays each operator on the host, which is slow and must not be mistaken for a hang.
_TRACE_SLOWDOWN = 3
_BLAS_LIBRARIES = ("cublas", "cublaslt")


def is_model(case: Case) -> bool:
    return spec_of(case).is_model


def again(context: TrialContext) -> Step:
    return Step("again", "the same again", context.start)


def controls(context: TrialContext) -> list[Step]:
    """The controls: the unchanged case on other GPUs, in other environments and on the CPU."""
    start = context.start
    steps = [Step("gpu", f"GPU {gpu.id}", replace(start, gpu=gpu)) for gpu in _other_cards(context)]
    if start.peers:
        rest = start.peers
        without = replace(start, gpu=rest[0], peers=rest[1:])
        steps = [Step("peers", f"without GPU {start.gpu.id}", without)] if without.peers else []
    steps += (
        Step("environment", f"environment {environment.name}", replace(start, environment=environment))
        for environment in context.environments
        if environment.name != start.environment.name
    )
    on_cpu = Step("cpu", "the CPU", replace(start, gpu=CPU, peers=()))
    return [*steps, on_cpu] if start.gpu.vendor != "cpu" and spec_of(start.case).varies.cpu else steps


def variations(context: TrialContext) -> list[Step]:
    start = context.start
    if context.fails_to_start:
        return []
    changes = _changes(start.case, on_gpu=start.gpu.vendor != "cpu")
    return [Step(factor, words, start.with_case(case)) for factor, words, case in changes]


def traced(context: TrialContext) -> Step | None:
    start = context.start
    if context.fails_to_start or not spec_of(start.case).varies.trace:
        return None
    case = replace(start.case, timeout_factor=start.case.timeout_factor * _TRACE_SLOWDOWN)
    return Step("trace", "launches serialised", start.with_case(_with_option(case, "trace", True)))


def dimensions(context: TrialContext) -> list[str]:
    """The sizes to bisect, in order."""
    case = context.start.case
    if context.fails_to_start:
        return []
    return [name for name in spec_of(case).varies.sizes if case.shape.get(name, 1) > 1]


def resized(case: Case, dimension: str, size: int) -> Case:
    return replace(case, shape={**case.shape, dimension: size})


def _other_cards(context: TrialContext) -> list[Gpu]:
    """One device of each card: first those that failed before, then identical ones."""
    own = context.start.gpu
    others = [gpu for gpu in context.gpus if gpu.vendor == own.vendor and gpu.pci_address != own.pci_address]
    cards = list({gpu.pci_address: gpu for gpu in reversed(others)}.values())[::-1]
    cards.sort(key=lambda gpu: not context.is_identical(gpu))
    failing = [gpu for gpu in cards if gpu.pci_address in context.also_failing]
    sound = [gpu for gpu in cards if gpu not in failing]
    # Keep a place for a card that has not failed, or a fault of a few cards would seem to be on all.
    return [*failing[: _OTHER_CARDS - bool(sound)], *sound][:_OTHER_CARDS]


def _changes(case: Case, *, on_gpu: bool) -> Iterator[tuple[Factor, str, Case]]:
    varies = spec_of(case).varies
    for backend in varies.backends:
        if backend != (case.backend or "default"):
            yield "backend", f"{backend} attention", replace(case, backend=backend)
    if on_gpu and varies.blas:
        for library in _BLAS_LIBRARIES:
            yield "blas", f"BLAS backend {library}", _with_option(case, "blas", library)
    for dtype in varies.dtypes:
        if dtype != case.dtype:
            yield "dtype", dtype, replace(case, dtype=dtype)
    if varies.mask and case.variant not in varies.unmasked_variants:
        yield "mask", "no attention mask", _with_option(case, "mask", False)
    if varies.compile:
        yield "compile", "no compilation", _with_option(case, "compile", False)


def _with_option(case: Case, name: str, value: object) -> Case:
    return replace(case, options={**case.options, name: value})
