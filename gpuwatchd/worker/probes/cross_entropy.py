"""cross_entropy with ignored labels, forward and backward, against the plain formula."""

from __future__ import annotations

import math

import torch

from ..cases import Case
from ..checks import Reference, relative_error, scrub, to_host
from ..checks.repeats import verify
from ..checks.verifier import Verifier
from ..checks.workload import Kernel, Workload
from ..device import DTYPES, Device
from ..inputs import Inputs
from ..measurement import Measurement

_IGNORE_INDEX = -100
_TENSORS = ("loss", "row_losses", "grad_logits")
# Nominal: maximum, subtraction, exponential and sum forward; exponential, subtraction and scaling backward.
_FLOPS_PER_LOGIT = 7


def run(case: Case, device: Device, seed: int) -> Measurement:
    loss, verifier = _Loss(case, device, seed), Verifier(case, device)
    device.poison((case.shape["batch"], case.shape["vocabulary"]), DTYPES[case.dtype], count=3)
    loss.check_rows(verifier)
    return verifier.measurement(verify(loss, verifier), loss.flops)


class _Loss(Workload):
    def __init__(self, case: Case, device: Device, seed: int) -> None:
        rows, vocabulary = case.shape["batch"], case.shape["vocabulary"]
        self.flops = float(_FLOPS_PER_LOGIT * rows * vocabulary)
        inputs = Inputs(seed, case.key, DTYPES[case.dtype])
        # Spread out, so that even in a large vocabulary some probabilities stand well above the bound.
        logits = inputs.normal(rows, vocabulary, scale=4)
        labels = inputs.indices(rows, below=vocabulary)
        labels[0], labels[-1] = 0, vocabulary - 1
        if case.options.get("mask", True):
            labels[1:-1:3] = _IGNORE_INDEX
        self._logits, self._labels = device.put(logits), device.put(labels)

        expected = _plain_cross_entropy(to_host(logits), labels)
        plain = _plain_cross_entropy(self._logits, self._labels)
        # The kernel adds a row's exponentials one after another in fp32, where `sum` adds them pairwise.
        eps = max(torch.finfo(logits.dtype).eps, torch.finfo(torch.float32).eps * math.sqrt(vocabulary))
        # A lone row whose label is its likeliest class has hardly any loss or gradient.
        least_scales = (1.0, 1.0, 1 / rows)
        self._mean, self._rows, self._gradient = (
            Reference(
                name,
                values,
                eps=eps,
                plain_error=relative_error(on_device, values, least, by_row=True),
                gpu=device.is_gpu,
                least_scale=least,
                by_row=True,
            )
            for name, values, on_device, least in zip(_TENSORS, expected, plain, least_scales)
        )
        scrub(*plain)

    def check_rows(self, verifier: Verifier) -> None:
        losses = self._loss(self._logits, reduction="none")
        verifier.note(verifier.count(0), self._rows.compare(losses))
        scrub(losses)

    def kernel(self, placement: int) -> Kernel:
        logits = self._logits.detach().requires_grad_()

        def forward_and_backward() -> list[torch.Tensor]:
            loss = self._loss(logits, reduction="mean")
            return [torch.autograd.grad(loss, logits)[0], loss.detach().reshape(1)]

        # The gradient goes first, because it depends on all the work of both passes.
        return Kernel(forward_and_backward, [self._gradient, self._mean], self.flops)

    def _loss(self, logits: torch.Tensor, reduction: str) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(
            logits, self._labels, ignore_index=_IGNORE_INDEX, reduction=reduction
        )


def _plain_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
    """The mean loss, each row's loss and the gradient, without log_softmax, nll_loss or autograd."""
    counted = (labels != _IGNORE_INDEX).to(logits.dtype)
    is_label = (torch.arange(logits.shape[1], device=labels.device) == labels[:, None]).to(logits.dtype)
    shifted = logits - logits.amax(1, keepdim=True)
    exponentials = shifted.exp()
    totals = exponentials.sum(1, keepdim=True)
    row_losses = (totals.log()[:, 0] - (shifted * is_label).sum(1)) * counted
    gradient = (exponentials / totals - is_label) * (counted / counted.sum())[:, None]
    return [(row_losses.sum() / counted.sum()).reshape(1), row_losses, gradient]
