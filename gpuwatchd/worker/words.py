"""Patterns of 64-bit words in which each word depends on its address, for checking memory and copies."""

from __future__ import annotations

import zlib

import torch

from .checks.differences import difference
from .measurement import Comparison

WORD_BYTES = 8
# Odd, so that no two addresses get the same word, and with mixed bits, so that neighbours differ in many.
_STRIDE = 0x5851F42D4C957F2D
_ALL_BITS = (1 << 64) - 1


def words_in(mib: int) -> int:
    return (mib << 20) // WORD_BYTES


class Pattern:
    """Seeded 64-bit test data. Word `n` of block `b` is (b * length + n + salt) * stride, wrapping around."""

    def __init__(self, length: int, seed: int, name: str) -> None:
        self._length = length
        self._salt = zlib.crc32(f"{seed} {name}".encode()) << 31
        self._ramps: dict[torch.device, torch.Tensor] = {}

    def block(self, number: int, place: torch.device, out: torch.Tensor | None = None) -> torch.Tensor:
        """Computed at `place`, so that it does not depend on a copy."""
        if place not in self._ramps:
            self._ramps[place] = torch.arange(self._length, device=place).mul_(_STRIDE)
        return torch.add(self._ramps[place], _signed(self._word(number, 0)), out=out)

    def compare(self, name: str, actual: torch.Tensor, number: int, *, inverted: bool = False) -> Comparison:
        """Every word is compared where it lies. The error is the number of wrong ones."""
        expected = self.block(number, actual.device)
        wrong = actual != (expected.bitwise_not_() if inverted else expected)
        count = int(wrong.sum().item())
        # With none wrong, the last word is checked here, in case the device miscomputes both sides alike.
        index = int(wrong.nonzero()[0].item()) if count else self._length - 1
        should = self._word(number, index) ^ (_ALL_BITS if inverted else 0)
        found = int(actual[index].item()) & _ALL_BITS
        if not count and found == should:
            return Comparison(name, 0.0, 0.0)
        texts = {"expected": f"{should:#018x}", "actual": f"{found:#018x}"}
        mismatch = {"tensor": name, "index": [number * self._length + index], **texts}
        mismatch.update({f"{side}_bits": text for side, text in texts.items()})
        if spread := difference(actual, expected):
            mismatch.update(spread.spread(offset=number * self._length))
        return Comparison(name, float(max(count, 1)), 0.0, mismatch)

    def _word(self, number: int, index: int) -> int:
        return (number * self._length + index + self._salt) * _STRIDE & _ALL_BITS


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)
