"""A masked-language-model batch, and its loss and gradients in float64."""

from __future__ import annotations

from typing import Any

import torch

from ..cases import Case
from ..device import Device
from ..model_configs import MASK_TOKEN
from .texts import Texts

_IGNORE_INDEX = -100
_MASK_EVERY = 4


class MaskedTexts(Texts):
    """Texts in which every fourth token is masked, with the labels to predict."""

    def __init__(self, case: Case, seed: int) -> None:
        tokens = case.shape["tokens"]
        # With a single token, attention has nothing to choose between and no gradient.
        super().__init__(case, seed, shortest=max(tokens // 2, 2))
        hidden = self.present & (torch.arange(tokens) % _MASK_EVERY == 1)
        self.labels = self.ids.masked_fill(~hidden, _IGNORE_INDEX)
        self.ids = self.ids.masked_fill(hidden, MASK_TOKEN)

    def inputs(self, device: Device, batch: int | None = None) -> dict[str, torch.Tensor]:
        return {**super().inputs(device, batch), "labels": self.tiled(self.labels, device, batch)}

    def plain_loss(self, model: Any) -> torch.Tensor:
        """The batch's mean loss from each text alone, without a mask, ignore_index or cross_entropy."""
        copies = torch.bincount(torch.arange(self.batch) % len(self))
        logits = self.padded([model(self.alone(index)).logits for index in range(len(self))])
        losses = logits.logsumexp(-1) - logits.gather(-1, self.labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        weights = (self.labels != _IGNORE_INDEX) * copies[:, None]
        return (losses * weights).sum() / weights.sum()
