"""An AnyRes split."""

from typing import NamedTuple

import torch


class SplitProblem(NamedTuple):
    """`is_aligned` is whether the pixels that the kernel reads start on an 8-byte boundary."""

    batch: int
    tile_size: int
    gh: int
    gw: int
    dtype: torch.dtype
    is_aligned: bool = True
    is_contiguous: bool = True

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the tiles and of the thumbnail."""
        tile_shape = 3, self.tile_size, self.tile_size
        return (self.batch, self.gh * self.gw, *tile_shape), (self.batch, *tile_shape)

    @property
    def row_bytes(self) -> int:
        """The input bytes that one thumbnail row averages."""
        return 3 * self.gh * self.gw * self.tile_size

    @property
    def moved_bytes(self) -> int:
        output_row_bytes = (self.row_bytes + 3 * self.tile_size) * self.dtype.itemsize
        return self.batch * self.tile_size * (self.row_bytes + output_row_bytes)
