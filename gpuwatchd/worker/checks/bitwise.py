"""Comparing tensors bit for bit, at a small part of what it costs to compute them."""

from __future__ import annotations

import math
from typing import Sequence

import torch

from ..facts import torch_release

# Before 1.11 a view could not change the size of an element.
_CAN_REGROUP = torch_release() >= (1, 11)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, in which -0.0 differs from 0.0 and NaN equals itself."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def scrub(*outputs: torch.Tensor) -> None:
    """Overwrite checked outputs, or a kernel that writes nothing could inherit the right answer."""
    for output in outputs:
        output.detach().fill_(math.nan if output.is_floating_point() else -1)


class KnownOutput:
    """An output that others must equal. If they all repeat one band of rows, that band is enough."""

    def __init__(self, band: torch.Tensor) -> None:
        self.band = band
        self._length = band.numel()
        fills_words = _CAN_REGROUP and self._length * band.element_size() % 8 == 0
        self._word = torch.int64 if fills_words else _INTEGERS[band.element_size()]
        self._expected = self._words(band)
        self._on_host = band.device.type == "cpu"

    def matches(self, outputs: Sequence[torch.Tensor], *, then_scrub: bool = False) -> list[bool]:
        """Which of `outputs` equal it. The others are never scrubbed, since they are evidence."""
        views = [self._words(output) for output in outputs]
        if self._on_host:
            return [self._matches_on_the_host(words, then_scrub) for words in views]
        # One transfer for all of them, since each makes the GPU wait.
        differs = torch.stack([(words != self._expected).any() for words in views]).tolist()
        scrub(*(words for words, different in zip(views, differs) if then_scrub and not different))
        return [not different for different in differs]

    def _words(self, tensor: torch.Tensor) -> torch.Tensor:
        """A row for each band, in the widest integers that fit."""
        return _dense(tensor).view(-1, self._length).view(self._word)

    def _matches_on_the_host(self, words: torch.Tensor, then_scrub: bool) -> bool:
        # A CPU does these three times as fast as `!=`, and the zeros that they leave scrub the output too.
        words.bitwise_xor_(self._expected)
        differs = bool(words.view(torch.uint8).max() if _CAN_REGROUP else words.any())
        if differs or not then_scrub:
            words.bitwise_xor_(self._expected)
        return not differs


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and if possible no copy: fused attention puts tokens before heads."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(0, *sorted(range(1, tensor.dim()), key=tensor.stride, reverse=True)).contiguous()
