"""Seeded inputs, made on the host so that every device gets the same ones."""

from __future__ import annotations

import zlib

import torch


class Inputs:
    """A seeded generator of input tensors on the host."""

    def __init__(self, seed: int, name: str, dtype: torch.dtype) -> None:
        # By name, so that a case gets the same numbers whichever cases ran before it.
        self._generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        self.dtype = dtype

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        drawn = torch.randn(shape, generator=self._generator)
        if self.dtype != torch.float64:
            return (drawn * scale).to(self.dtype)
        # float64 is drawn several times slower, so a second draw fills the low bits.
        return (drawn.double() + torch.rand(shape, generator=self._generator).double() * 2.0**-29) * scale

    def indices(self, *shape: int, below: int) -> torch.Tensor:
        return torch.randint(below, shape, generator=self._generator)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self._generator)

    def integers(self, *shape: int, lowest: int, highest: int) -> torch.Tensor:
        return (lowest + self.indices(*shape, below=highest - lowest + 1)).to(self.dtype)

    def odd_integers(self, *shape: int, largest: int) -> torch.Tensor:
        count = (largest + 1) // 2
        return 2 * self.integers(*shape, lowest=-count, highest=count - 1) + 1

    def significands(self, *shape: int, digits: int, signed: bool) -> torch.Tensor:
        """Magnitudes from 1 to below 2, with `digits` significant bits."""
        unit = 1 << digits - 1
        drawn = self.indices(*shape, below=unit << signed)
        return ((unit + drawn % unit) * (1 - 2 * (drawn >= unit))).to(self.dtype) / unit
