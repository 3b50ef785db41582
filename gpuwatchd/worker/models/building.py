"""Building a case's model with seeded weights, for the device under test and for the host's reference."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, TypeVar

import torch

from ..cases import COMPILE, Case, spec_of
from ..device import DTYPES, Device
from ..errors import UnsupportedError
from ..inputs import Inputs
from .compiling import compile_parts, must_not_compile, require_compiler

T = TypeVar("T")

_MOST_REMEMBERED = 4
_remembered: dict[str, Any] = {}


def has_modernbert(transformers: Any) -> bool:
    return hasattr(transformers, "ModernBertConfig")


def reference_model(transformers: Any, case: Case, seed: int) -> Any:
    """In float64 on the host, with neither fused attention nor the compiler."""
    plain = dataclasses.replace(case, options={"compile": False})
    return cast_weights(_seeded(transformers, plain, seed, "eager"), torch.float64)


def reference_outputs(transformers: Any, case: Case, seed: int, compute: Callable[[Any], T]) -> T:
    """What `compute` makes of the reference model. Cases that differ only in dtype or backend share it."""
    key = repr((case.probe, case.variant, case.shape, case.options.get("mask", True), seed))
    if key not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = compute(reference_model(transformers, case, seed))
    outputs: T = _remembered[key]
    return outputs


def device_model(transformers: Any, case: Case, device: Device, seed: int, dtype: str) -> Any:
    require_support(case, device)
    model = with_attention(case, lambda attention: _seeded(transformers, case, seed, attention))
    model = cast_weights(model, DTYPES[dtype]).to(device.handle)
    apply_compiling(model, case, device)
    return model


def apply_compiling(model: Any, case: Case, device: Device) -> None:
    if wants_compiling(case):
        compile_parts(model)
    elif getattr(model.config, "reference_compile", False) is None and must_not_compile(device):
        model.config.reference_compile = False


def require_support(case: Case, device: Device) -> None:
    if wants_compiling(case):
        require_compiler(device)
    if case.dtype == "bf16" and not device.is_gpu and torch.__version__.startswith(("1.", "2.0.")):
        raise UnsupportedError(
            f"on a CPU, torch {torch.__version__} sums in bf16, too coarsely to check a model"
        )


def wants_compiling(case: Case) -> bool:
    return bool(case.options.get("compile", case.variant == COMPILE))


def with_attention(case: Case, build: Callable[[str], Any]) -> Any:
    """Build with SDPA, unless the case says eager, or leaves it open and the model has no SDPA."""
    if case.backend == "eager":
        return build("eager")
    try:
        return build("sdpa")
    except (ImportError, ValueError) as error:
        if "scaled_dot_product_attention" not in str(error) and "sdpa" not in str(error).lower():
            raise
        if case.backend != "default":
            raise UnsupportedError(
                "this transformers and torch have only eager attention for the model"
            ) from error
    return build("eager")


def attention_used(model: Any) -> str | None:
    return "eager" if model.config._attn_implementation == "eager" else None


def cast_weights(model: Any, dtype: torch.dtype) -> Any:
    """As from_pretrained does. `model.to(dtype)` would also round the rotary frequencies."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return model


def _seeded(transformers: Any, case: Case, seed: int, attention: str) -> Any:
    recipe = spec_of(case).model_recipe
    if recipe is None:
        raise ValueError(f"the spec of {case.probe} has no model_recipe")
    config_name, model_name, arguments = recipe(case, has_modernbert(transformers))
    config = getattr(transformers, config_name)(**arguments)
    model = getattr(transformers, model_name)._from_config(config, attn_implementation=attention)
    inputs = Inputs(seed, model_name, torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Through both half precisions, so that every dtype holds exactly the same weights.
            parameter.copy_(_weights(name, parameter.shape, inputs).bfloat16().half())
    return model.eval()


def _weights(name: str, shape: torch.Size, inputs: Inputs) -> torch.Tensor:
    """Larger than transformers' own, with which attention is nearly uniform and hides its errors."""
    if len(shape) == 1:
        return inputs.normal(*shape, scale=0.1) + (0 if name.endswith("bias") else 1)
    # GPT-2 keeps its projections transposed.
    fan_in = shape[0] if ".c_" in name else shape[1]
    return inputs.normal(*shape, scale=fan_in**-0.5)
