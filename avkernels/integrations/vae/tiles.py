"""Overlapping tiles, blended linearly."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class TileGrid(NamedTuple):
    """The (height, width) of a tile, and the distances between the origins of adjacent tiles."""

    size: tuple[int, int]
    stride: tuple[int, int]

    def divide_sizes(self, ratio: int) -> "TileGrid":
        (height, width), (stride_y, stride_x) = self
        return TileGrid((height // ratio, width // ratio), (stride_y // ratio, stride_x // ratio))


def run_tiled(run: Callable[[Tensor], Tensor], x: Tensor, source: TileGrid, result: TileGrid) -> Tensor:
    """Call `run` on each tile of `x`, and blend each result with those above and to the left of it."""
    (height, width), (stride_y, stride_x) = source
    overlap_y, overlap_x = (size - stride for size, stride in zip(*result, strict=True))
    above: list[Tensor] = []
    rows = []
    for top in range(0, x.shape[3], stride_y):
        row: list[Tensor] = []
        for column, left in enumerate(range(0, x.shape[4], stride_x)):
            tile = run(x[:, :, :, top : top + height, left : left + width])
            if above:
                blend_tiles(above[column], tile, overlap_y, 3)
            if row:
                blend_tiles(row[-1], tile, overlap_x, 4)
            row.append(tile)
        rows.append(torch.cat([tile[:, :, :, : result.stride[0], : result.stride[1]] for tile in row], 4))
        above = row
    return torch.cat(rows, 3)


def blend_tiles(before: Tensor, after: Tensor, extent: int, axis: int) -> Tensor:
    """Blend the last `extent` slices of `before` linearly into the first of `after`, in place."""
    extent = min(before.shape[axis], after.shape[axis], extent)
    if extent > 0:
        dtype = torch.promote_types(after.dtype, torch.float32)
        ramp = (torch.arange(extent, dtype=dtype, device=after.device) / extent).view(
            -1, *[1] * (after.dim() - 1 - axis)
        )
        start = after.narrow(axis, 0, extent)
        start.copy_(before.narrow(axis, before.shape[axis] - extent, extent) * (1 - ramp) + start * ramp)
    return after
