"""The changes worth trying: other places for the same case, and other cases in the same place."""

from collections.abc import Iterator
from dataclasses import replace

from gpuwatchd.diagnosis.isolation.scene import Scene, Step
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.isolation import Factor
from gpuwatchd.worker.cases import ATTENTION_BACKENDS, DTYPE_NAMES, Case

_OTHER_CARDS = 3
# Tracing replays each operator on the host, and must not pass for a hang.
_TRACE_SLOWDOWN = 3
_BLAS_LIBRARIES = ("cublas", "cublaslt")


def is_model(case: Case) -> bool:
    return not case.is_quick and {"batch", "tokens"} <= case.shape.keys()


def again(scene: Scene) -> Step:
    return Step("again", "the same again", scene.start)


def witnesses(scene: Scene) -> list[Step]:
    start = scene.start
    steps = [Step("gpu", f"GPU {gpu.id}", replace(start, gpu=gpu)) for gpu in _other_cards(scene)]
    if start.peers:
        rest = start.peers
        without = replace(start, gpu=rest[0], peers=rest[1:])
        steps = [Step("peers", f"without GPU {start.gpu.id}", without)] if without.peers else []
    steps += (
        Step("environment", f"environment {environment.name}", replace(start, environment=environment))
        for environment in scene.environments
        if environment.name != start.environment.name
    )
    on_cpu = Step("cpu", "the CPU", replace(start, gpu=CPU, peers=()))
    # A site's script may simply need a GPU.
    return steps if start.gpu.vendor == "cpu" or "script" in start.case.options else [*steps, on_cpu]


def variations(scene: Scene) -> list[Step]:
    start = scene.start
    if scene.fails_to_start or not (start.case.is_quick or is_model(start.case)):
        return []
    changes = _changes(start.case, on_gpu=start.gpu.vendor != "cpu")
    return [Step(factor, words, start.with_case(case)) for factor, words, case in changes]


def traced(scene: Scene) -> Step | None:
    start = scene.start
    if scene.fails_to_start or not is_model(start.case):
        return None
    case = replace(start.case, timeout_factor=start.case.timeout_factor * _TRACE_SLOWDOWN)
    return Step("trace", "launches serialised", start.with_case(_with_option(case, "trace", True)))


def dimensions(scene: Scene) -> list[str]:
    """The sizes to bisect, in order. A product's rows are a model's batch times its length."""
    case = scene.start.case
    if not variations(scene):
        return []
    return [name for name in ("batch", "tokens", "m") if case.shape.get(name, 1) > 1]


def resized(case: Case, dimension: str, size: int) -> Case:
    return replace(case, shape={**case.shape, dimension: size})


def _other_cards(scene: Scene) -> list[Gpu]:
    """One device of each card: first those that failed before, then identical ones."""
    own = scene.start.gpu
    others = [gpu for gpu in scene.gpus if gpu.vendor == own.vendor and gpu.pci_address != own.pci_address]
    cards = list({gpu.pci_address: gpu for gpu in reversed(others)}.values())[::-1]
    cards.sort(key=lambda gpu: not scene.is_twin(gpu))
    failing = [gpu for gpu in cards if gpu.pci_address in scene.also_failing]
    sound = [gpu for gpu in cards if gpu not in failing]
    # A card that has not failed keeps its place, or a fault of a few cards would pass for every card's.
    return [*failing[: _OTHER_CARDS - bool(sound)], *sound][:_OTHER_CARDS]


def _changes(case: Case, *, on_gpu: bool) -> Iterator[tuple[Factor, str, Case]]:
    model = is_model(case)
    if model or case.probe == "attention":
        for backend in (*(["eager"] if model else []), *ATTENTION_BACKENDS):
            if backend != (case.backend or "default"):
                yield "backend", f"{backend} attention", replace(case, backend=backend)
    if on_gpu and (model or case.probe in ("gemm", "attention")):
        for library in _BLAS_LIBRARIES:
            yield "blas", f"BLAS backend {library}", _with_option(case, "blas", library)
    for dtype in DTYPE_NAMES:
        if dtype != case.dtype:
            yield "dtype", dtype, replace(case, dtype=dtype)
    if model or (case.probe == "attention" and case.variant != "non_contiguous"):
        yield "mask", "no attention mask", _with_option(case, "mask", False)
    # Some releases of transformers compile parts of ModernBERT unasked.
    if model:
        yield "compile", "no compilation", _with_option(case, "compile", False)


def _with_option(case: Case, name: str, value: object) -> Case:
    return replace(case, options={**case.options, name: value})
