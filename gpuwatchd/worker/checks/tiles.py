"""Large tensors that repeat one small tile, so that their expected value is cheap to know."""

from __future__ import annotations

import math
from typing import Sequence

import torch


def tiled(tile: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`tile` repeated to fill `shape`, which may end within a tile."""
    for dim in reversed(range(tile.dim())):
        size, period = shape[dim], tile.shape[dim]
        if size % period:
            tile = tile.index_select(dim, torch.arange(size, device=tile.device) % period)
        elif size != period:
            tile = tile.repeat([size // period if each == dim else 1 for each in range(tile.dim())])
    return tile


def rolled(tile: torch.Tensor, shifts: Sequence[int]) -> torch.Tensor:
    """Rotated along its first dimensions."""
    return tile.roll(list(shifts), list(range(len(shifts)))) if any(shifts) else tile


def extremes(output: torch.Tensor, tile_shape: Sequence[int]) -> list[torch.Tensor]:
    """The highest and lowest value at each place of a tile: all of a big output, in a small transfer.

    Only the first dimension may end within a tile.
    """
    if tuple(output.shape) == tuple(tile_shape):
        return [output]
    rows = tile_shape[0]
    if rest := output.shape[0] % rows:
        output = torch.cat([output, output[rest:rows]])
    split = [n for size, period in zip(output.shape, tile_shape) for n in (size // period, period)]
    tiles = output.reshape(split)
    # The outermost dimension goes first and alone, which a CPU does many times faster.
    highest, lowest = tiles.amax(0, keepdim=True), tiles.amin(0, keepdim=True)
    across_tiles = tuple(range(0, len(split), 2))
    return [highest.amax(across_tiles), lowest.amin(across_tiles)]


def usual_tile(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The median of three tiles, which one bad tile cannot sway. Of two, `expected` decides."""
    counts = [size // period for size, period in zip(output.shape, expected.shape)]
    total = math.prod(counts)

    def tile(number: int) -> torch.Tensor:
        starts = (place * period for place, period in zip(unravelled(number, counts), expected.shape))
        return (
            output[tuple(slice(start, start + n) for start, n in zip(starts, expected.shape))].cpu().double()
        )

    first, middle, last = tile(0), expected if total == 2 else tile(total // 2), tile(total - 1)
    return torch.maximum(first.minimum(middle), first.maximum(middle).minimum(last)).to(output.dtype)


def unravelled(place: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(place // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
