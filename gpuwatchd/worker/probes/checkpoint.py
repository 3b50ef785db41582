"""A run that is resumed from a checkpoint goes on as the one that saved it did."""

from __future__ import annotations

import inspect
import tempfile
from typing import Any

import torch

from ..cases import Case
from ..checks import to_host
from ..device import Device
from ..measurement import Measurement, requirement
from ..models.bounds import model_reference
from ..models.building import attention_used, device_model
from ..models.masked_lm import MaskedTexts
from ..models.training import Training, flat_weights
from ..scratch import scratch_folder


def restore_checkpoint(transformers: Any, case: Case, device: Device, seed: int) -> Measurement:
    inputs = MaskedTexts(case, seed).inputs(device)
    # Another seed, so that only the checkpoint can make the two alike.
    original, resumed = (
        Training(device_model(transformers, case, device, seed + n, "fp32"), inputs, case.dtype, device)
        for n in range(2)
    )
    torch.manual_seed(seed)
    device.timed(original.step)
    with tempfile.TemporaryFile(dir=scratch_folder()) as file:
        torch.save(_state(original, device), file)
        saved = _contents(original)
        (draws, loss), seconds = device.timed(lambda: _go_on(original, device))
        file.seek(0)
        _restore(resumed, _load(file), device)
    restored = _contents(resumed)
    (draws_again, loss_again), _ = device.timed(lambda: _go_on(resumed, device))
    exact = {name: torch.equal(saved[name], restored[name]) for name in saved}
    exact["generator"] = torch.equal(draws, draws_again)
    comparisons = [
        requirement(f"the restored state of the {name}", same, "the saved one", "another")
        for name, same in exact.items()
    ]
    comparisons.append(requirement("loss", bool(loss.isfinite()), "finite", repr(loss.item())))
    # Within a bound, because a GPU need not add in the same order twice.
    reference = model_reference(
        "resumed_loss", to_host(loss).nan_to_num(0, 0, 0), device.eps(case.dtype), device
    )
    comparisons.append(reference.compare(loss_again))
    return Measurement(seconds, None, comparisons, backend=attention_used(original.model))


def _go_on(training: Training, device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """A step's dropout draws from the device's generator, and so do the numbers that follow it."""
    loss = training.step()
    return torch.cat([torch.rand(64, device=device.handle).cpu(), torch.rand(64)]), loss


def _state(training: Training, device: Device) -> dict[str, Any]:
    return {
        "model": training.model.state_dict(),
        "optimizer": training.optimizer.state_dict(),
        "host_generator": torch.get_rng_state(),
        "gpu_generator": device.module.get_rng_state(device.handle) if device.is_gpu else None,
    }


def _load(file: Any) -> Any:
    # torch 2.4 and 2.5 warn without this argument, and those before 1.13 refuse it.
    safely = {"weights_only": True} if "weights_only" in inspect.signature(torch.load).parameters else {}
    options: dict[str, Any] = {"map_location": "cpu", **safely}
    return torch.load(file, **options)


def _restore(training: Training, state: dict[str, Any], device: Device) -> None:
    training.model.load_state_dict(state["model"])
    training.optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["host_generator"])
    if device.is_gpu:
        device.module.set_rng_state(state["gpu_generator"], device.handle)


def _contents(training: Training) -> dict[str, torch.Tensor]:
    states = [training.optimizer.state[parameter] for parameter in training.model.parameters()]
    moments = [state[name].reshape(-1) for state in states if state for name in ("exp_avg", "exp_avg_sq")]
    return {
        "model": flat_weights(training.model),
        "optimizer": to_host(torch.cat(moments)) if moments else torch.zeros(0).double(),
    }
