"""A few distinct token sequences, and the padded batch that repeats them."""

from __future__ import annotations

import torch

from ..cases import Case
from ..device import Device
from ..inputs import Inputs
from ..model_configs import FIRST_WORD, PAD_TOKEN, VOCABULARY

_DISTINCT = 5


class Texts:
    """A few distinct token sequences of different lengths, which a padded batch repeats."""

    def __init__(
        self, case: Case, seed: int, *, shortest: int, pad_left: bool = False, vocabulary: int = VOCABULARY
    ) -> None:
        self.batch, tokens = case.shape["batch"], case.shape["tokens"]
        self.masked = bool(case.options.get("mask", True))
        distinct = min(self.batch, _DISTINCT)
        # The shortest comes first, so that even a batch of one is padded.
        lengths = torch.linspace(max(shortest, 1) if self.masked else tokens, tokens, distinct).round().long()
        present = torch.arange(tokens) < lengths[:, None]
        self.present = present.flip(1) if pad_left else present
        words = Inputs(seed, "texts", torch.int64).indices(distinct, tokens, below=vocabulary - FIRST_WORD)
        self.ids = (words + FIRST_WORD).masked_fill(~self.present, PAD_TOKEN)

    def __len__(self) -> int:
        return len(self.ids)

    def alone(self, index: int) -> torch.Tensor:
        """One text as a batch without padding, so that a reference does not depend on a mask."""
        return self.ids[index][self.present[index]].unsqueeze(0)

    def padded(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """The outputs for each text alone as one batch, with zeros for the padding."""
        batch = outputs[0].new_zeros(*self.ids.shape, outputs[0].shape[-1])
        batch[self.present] = torch.cat([output[0] for output in outputs])
        return batch

    def tiled(self, rows: torch.Tensor, device: Device, batch: int | None = None) -> torch.Tensor:
        return device.put(rows[torch.arange(batch or self.batch) % len(self)])

    def inputs(self, device: Device, batch: int | None = None) -> dict[str, torch.Tensor]:
        inputs = {"input_ids": self.tiled(self.ids, device, batch)}
        if self.masked:
            inputs["attention_mask"] = self.tiled(self.present.long(), device, batch)
        return inputs

    def without_padding(self, output: torch.Tensor, device: Device) -> torch.Tensor:
        """Zeros in place of the padding, about which a model promises nothing."""
        return output.masked_fill(self.tiled(~self.present, device, len(output)).unsqueeze(-1), 0)
