"""How far a small model's outputs may lie from their reference."""

from __future__ import annotations

import torch

from ..checks import Reference
from ..device import Device

# Long sums in fp32 set a floor, as does the reference: transformers keeps softmax and rotation in fp32.
_FP32_ERROR = 24 * 2.0**-23


def model_reference(
    name: str, values: torch.Tensor, eps: float, device: Device, least_scale: float = 1.0
) -> Reference:
    """A model has no plain formula to run on the device, so the error of one is modelled instead."""
    plain_error = _FP32_ERROR + eps / 2
    return Reference(
        name, values, eps=eps, plain_error=plain_error, gpu=device.is_gpu, least_scale=least_scale
    )
