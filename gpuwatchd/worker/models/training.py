"""Training steps as people write them: AdamW, with autocast and loss scaling in half precision."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

import torch

from ..device import DTYPES, Device
from ..errors import UnsupportedError

LEARNING_RATE = 5e-4
WEIGHT_DECAY = 0.01
ADAM_EPS = 1e-8
# Low enough that no healthy step overflows, and is skipped for it.
LOSS_SCALE = 256.0


class Training:
    """A model with its optimizer, loss scaler and one batch, ready to take training steps."""

    def __init__(self, model: Any, inputs: dict[str, torch.Tensor], dtype: str, device: Device) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(
            model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, eps=ADAM_EPS
        )
        require_autocast(dtype, device)
        self.scaler = _scaler(device) if dtype == "fp16" else None
        self._inputs = inputs
        self._dtype = dtype
        self._device = device

    def step(self, *, overflow: bool = False) -> torch.Tensor:
        """Return the loss. The unscaled gradients stay on the parameters until the next step."""
        self.optimizer.zero_grad()
        with self._autocast():
            loss: torch.Tensor = self.model(**self._inputs).loss
        if self.scaler is None:
            loss.backward()
            self.optimizer.step()
        else:
            self.scaler.scale(loss).backward()
            if overflow:
                next(self.model.parameters()).grad[-1, -1] = float("inf")
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return loss.detach().reshape(1)

    def _autocast(self) -> ContextManager[Any]:
        if self._dtype == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self._device.handle.type, dtype=DTYPES[self._dtype])


def require_autocast(dtype: str, device: Device) -> None:
    if dtype == "fp16" and not device.is_gpu and not hasattr(getattr(torch, "amp", None), "GradScaler"):
        raise UnsupportedError(f"torch {torch.__version__} has no loss scaling on a CPU (added in 2.3)")
    if dtype == "bf16" and device.is_gpu and not device.module.is_bf16_supported():
        raise UnsupportedError(f"torch {torch.__version__} has no bf16 autocast on this GPU")


def _scaler(device: Device) -> Any:
    if hasattr(getattr(torch, "amp", None), "GradScaler"):
        return torch.amp.GradScaler(device.handle.type, init_scale=LOSS_SCALE)
    return torch.cuda.amp.GradScaler(init_scale=LOSS_SCALE)


def flat_weights(model: Any) -> torch.Tensor:
    """A copy of all the weights, in float64 on the host."""
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()]).cpu().double()
