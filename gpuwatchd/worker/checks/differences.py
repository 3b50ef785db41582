"""Where and how an output departs from what it should be: the evidence of a wrong result."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Callable, Sequence

import torch

from .bitwise import KnownOutput, bits
from .tiles import tiled, unravelled

_CHUNK_ELEMENTS = 1 << 21
_SAMPLE_ELEMENTS = 4096
# Another order of summation changes a good part of a tile, and one bad operation a few elements or one line.
_FEW_ELEMENTS = 8
# Rounding the other way changes only the lowest bit half the time, so this many in a row are no chance.
_STUCK_VALUES = 24
_RUNS_IN_A_PERIOD = 3


@dataclass(frozen=True)
class Difference:
    """The elements of one output that differ."""

    count: int
    # For each dimension: its size, and the positions at which any element differs.
    shape: tuple[int, ...]
    positions: list[list[int]]
    # Of the first few thousand, on the host: their places in the flattened output, and their values.
    places: torch.Tensor
    actual: torch.Tensor
    expected: torch.Tensor

    @property
    def share(self) -> float:
        return self.count / math.prod(self.shape)

    @property
    def relative_size(self) -> float:
        """The largest change, as a share of its own value."""
        return (self.actual.double() / self.expected.double() - 1).abs().max().item()

    @property
    def box(self) -> int:
        """The elements of the smallest block that holds them all."""
        return math.prod(hit[-1] - hit[0] + 1 for hit in self.positions)

    @property
    def distinct_values(self) -> int:
        """One value in many tiles counts once."""
        return len(set(self.expected.tolist()))

    @property
    def is_everywhere(self) -> bool:
        """Whether it touches most rows and most columns, as no one unit's fault does."""
        return all(4 * len(hit) >= 3 * size for hit, size in zip(self.positions, self.shape))

    @property
    def is_one_bit(self) -> bool:
        """Whether many values differ, all in the same bit."""
        return len(self._wrong_bits) == 1 and self.distinct_values >= _STUCK_VALUES

    @property
    def is_widespread(self) -> bool:
        """Whether it has the shape that another order of summation leaves."""
        lines = [len(hit) > 1 for hit, size in zip(self.positions[-2:], self.shape[-2:]) if size > 1]
        return self.count > _FEW_ELEMENTS and all(lines) and len(self._flips) > 1

    def mismatch(self, tensor: str, method: str) -> dict[str, Any]:
        actual, expected = self.actual[:1], self.expected[:1]
        return {
            "tensor": tensor,
            "index": list(unravelled(int(self.places[0]), self.shape)),
            # As text, because JSON has no NaN.
            "expected": repr(expected.item()),
            "actual": repr(actual.item()),
            "expected_bits": _hex(expected.to(actual.dtype)),
            "actual_bits": _hex(actual),
            "method": method,
            **self.spread(),
        }

    def spread(self, offset: int = 0) -> dict[str, Any]:
        """How many elements and which bits are wrong, and in what pattern."""
        period = next(filter(None, map(_period, reversed(self.positions))), None)
        return {
            "elements": math.prod(self.shape),
            "wrong_elements": self.count,
            "wrong_bits": self._wrong_bits,
            "pattern": "periodic" if period else self._pattern(),
            "period": period,
            "extent": [[offset + hit[0], offset + hit[-1]] for hit in self.positions],
        }

    @cached_property
    def _flips(self) -> set[int]:
        return set((bits(self.actual) ^ bits(self.expected.to(self.actual.dtype))).tolist())

    @property
    def _wrong_bits(self) -> list[int]:
        flipped = reduce(operator.or_, self._flips)
        return [bit for bit in range(8 * self.actual.element_size()) if flipped >> bit & 1]

    def _pattern(self) -> str:
        if self.count == 1:
            return "single"
        *leading, last = map(len, self.positions)
        if leading and max(leading) == 1:
            return "row"
        if last == 1:
            return "column"
        if self.count * 8 < self.box:
            return "scattered"
        return "block" if self.box * 4 < 3 * math.prod(self.shape) else "everywhere"


def difference(output: torch.Tensor, tile: torch.Tensor) -> Difference | None:
    """Where `output` is not `tile` over and over, bit for bit."""
    if len(output) % len(tile) == 0 and output.is_contiguous():
        band = tiled(tile.to(output.device), (len(tile), *output.shape[1:])).contiguous()
        if KnownOutput(band).matches([output])[0]:
            return None
    return locate(output, [tile], lambda part, expected: bits(part) != bits(expected))


def locate(
    output: torch.Tensor, tiles: Sequence[torch.Tensor], is_wrong: Callable[..., torch.Tensor]
) -> Difference | None:
    """`is_wrong` gets a part of `output` and that part of each tile. The first tile is the expected value."""
    shape = tuple(output.shape)
    bands = [tiled(tile.to(output.device), (len(tile), *shape[1:])) for tile in tiles]
    hits = [torch.zeros(size, dtype=torch.bool) for size in shape]
    count, samples = 0, []
    # In parts, because a mask and the positions in it can take more memory than the output.
    step = max(1, _CHUNK_ELEMENTS // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        part = output[start : start + step]
        rows = torch.arange(start, start + len(part), device=output.device)
        parts = [band.index_select(0, rows % len(band)) for band in bands]
        wrong = is_wrong(part, *parts)
        # Bytes, because a CPU reduces them faster than booleans.
        if not wrong.view(torch.uint8).max():
            continue
        for dim, hit in enumerate([hits[0][start : start + step], *hits[1:]]):
            hit |= wrong.movedim(dim, 0).reshape(len(hit), -1).any(1).cpu()
        places = wrong.reshape(-1).nonzero()[:, 0]
        if count < _SAMPLE_ELEMENTS:
            sample = places[: _SAMPLE_ELEMENTS - count]
            values = (each.reshape(-1)[sample].cpu() for each in (part, parts[0]))
            samples.append([start * math.prod(shape[1:]) + sample.cpu(), *values])
        count += len(places)
    if not count:
        return None
    places, actual, expected = map(torch.cat, zip(*samples))
    return Difference(count, shape, [hit.nonzero()[:, 0].tolist() for hit in hits], places, actual, expected)


def _period(positions: list[int]) -> int | None:
    """The distance between runs of positions, if it is always the same."""
    starts = [place for before, place in zip([-2, *positions], positions) if place != before + 1]
    gaps = {later - earlier for earlier, later in zip(starts, starts[1:])}
    return gaps.pop() if len(starts) > _RUNS_IN_A_PERIOD and len(gaps) == 1 else None


def _hex(element: torch.Tensor) -> str:
    return "0x" + int(bits(element).item()).to_bytes(element.element_size(), "big", signed=True).hex()
