"""Multiplying in each format, where the device and its torch can."""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import Callable, Iterator

import torch

from ..device import Device
from ..errors import UnsupportedError
from ..facts import torch_release
from ..formats import FORMATS

Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The first NVIDIA architecture with matrix units for a format, and AMD's that have them.
_NVIDIA_SINCE = {"tf32": 80, "int8": 75, "fp8": 89}
_AMD = {
    "tf32": ("gfx94", "gfx95"),
    "int8": ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"),
    "fp8": ("gfx94", "gfx95", "gfx12"),
}
# Before this, a CPU without VNNI saturates int8 sums.
_CPU_INT8_SINCE = (2, 6)
_ALIGNMENT_OF_8_BITS = 32
_NO_KERNEL = re.compile(r"(CU|HIP)BLAS_STATUS_NOT_SUPPORTED")


def operand_dtype(name: str, device: Device) -> torch.dtype:
    # MI300 has a variant of fp8 of its own.
    suffix = "uz" if name == "fp8" and (device.arch or "").startswith("gfx94") else ""
    dtype: torch.dtype | None = getattr(torch, FORMATS[name].operands + suffix, None)
    if dtype is None:
        raise UnsupportedError(f"torch {torch.__version__} has no {name}")
    return dtype


def require_shape(name: str, shape: dict[str, int]) -> None:
    if FORMATS[name].is_8_bit and any(size % _ALIGNMENT_OF_8_BITS for size in shape.values()):
        raise UnsupportedError(f"{name} products need sizes that are multiples of {_ALIGNMENT_OF_8_BITS}")


@contextlib.contextmanager
def products_in(name: str, device: Device) -> Iterator[Multiply]:
    """Yield the function that multiplies in this format."""
    if name in _NVIDIA_SINCE:
        _require_units(name, device)
    if name == "tf32":
        with _tf32_allowed():
            if device.fp32_products() != "tf32":
                raise UnsupportedError("this stack does not use TF32 when it is allowed to")
            yield torch.matmul
    elif FORMATS[name].is_8_bit:
        multiply = _tried(name, device)
        try:
            yield multiply
        except RuntimeError as error:
            if _NO_KERNEL.search(str(error)):
                raise UnsupportedError(f"the BLAS library has no {name} kernel for this shape") from error
            raise
    else:
        yield torch.matmul


def _require_units(name: str, device: Device) -> None:
    """Asked first, because a BLAS library may abort on an architecture that it does not serve."""
    arch = device.arch or ("this GPU" if device.is_gpu else "a CPU")
    if arch.startswith("sm_"):
        present = int(arch[3:]) >= _NVIDIA_SINCE[name]
    else:
        present = name != "tf32" if arch == "a CPU" else arch.startswith(_AMD[name])
    if not present:
        raise UnsupportedError(f"{arch} has no {name} arithmetic")
    if name == "int8" and not device.is_gpu and torch_release() < _CPU_INT8_SINCE:
        raise UnsupportedError(f"torch {torch.__version__} has no exact int8 product for a CPU")


def _tried(name: str, device: Device) -> Multiply:
    """torch's 8-bit products are private, and refuse in other words in every release."""
    one = torch.ones((), device=device.handle)

    def multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if name == "int8":
            return torch._int_mm(left, right)
        product = torch._scaled_mm(left, right, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
        # Older releases also return the largest value.
        return product[0] if isinstance(product, tuple) else product

    dtype = operand_dtype(name, device)
    try:
        operand = device.put(torch.ones(_ALIGNMENT_OF_8_BITS, _ALIGNMENT_OF_8_BITS).to(dtype))
        multiply(operand, operand.t())
    except (AttributeError, RuntimeError, TypeError) as error:
        if not device.still_works():
            raise
        reason = str(error).strip().partition("\n")[0][:120]
        raise UnsupportedError(f"torch {torch.__version__} has no {name} product here: {reason}") from error
    return multiply


@contextlib.contextmanager
def _tf32_allowed() -> Iterator[None]:
    # From 2.9 there are two switches, and torch refuses to read the old one once the new one was set.
    name, allowed = (
        ("fp32_precision", "tf32") if hasattr(torch.backends, "fp32_precision") else ("allow_tf32", True)
    )
    switches = torch.backends.cuda.matmul
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before = getattr(switches, name)
        setattr(switches, name, allowed)
    try:
        yield
    finally:
        setattr(switches, name, before)
