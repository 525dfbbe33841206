"""The weight gradient's tiles and run-time parameters. Imports without the DSL.

The gradient is a GEMM that sums over pixels. Its rows are (time tap, output channel), in blocks of `dy_block` channels,
and its columns are (spatial tap, input channel). A tile has 64 rows, and all nine spatial taps of `tile_n` channels.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES, KernelSpec
from avkernels.kernels.integers import round_up

TILE_M = 64
TILE_HEIGHT, TILE_WIDTH = 8, 16  # the pixels of a stage
HALO_HEIGHT, HALO_WIDTH = TILE_HEIGHT + 2, TILE_WIDTH + 2
ELEMENT_BYTES = 2
DY_STAGE_BYTES = TILE_HEIGHT * TILE_WIDTH * TILE_M * ELEMENT_BYTES
TAP_GROUP_COUNT = 3
_BARRIER_BYTES = 1024

Strides = tuple[Any, Any, Any, Any, Any]


@dataclass(frozen=True)
class WeightGradSpec(KernelSpec):
    """`dy_block` and `tile_n` are the channels of a TMA box: 32 or 64."""

    dtype: str
    dy_block: int
    tile_n: int
    is_dy_ncdhw: bool = False

    @property
    def entry_point(self) -> str:
        return "avkernels.kernels.hopper.weight_grad.kernel:make_entry"

    @property
    def dy_block_count(self) -> int:
        return TILE_M // self.dy_block

    @property
    def stage_bytes(self) -> int:
        return DY_STAGE_BYTES + round_up(HALO_HEIGHT * HALO_WIDTH * self.tile_n * ELEMENT_BYTES, 1024)

    @property
    def stages(self) -> int:
        return (SHARED_MEMORY_BYTES - _BARRIER_BYTES) // self.stage_bytes

    @property
    def partial_bytes(self) -> int:
        """One CTA's float32 sums: (spatial tap, row, input channel), and then each row's sum of dy."""
        return self.row_sums_offset + 4 * TILE_M

    @property
    def row_sums_offset(self) -> int:
        return 4 * 9 * TILE_M * self.tile_n

    @property
    def dy_row_bytes(self) -> int:
        """A stage of dy is [block][tile row][column][channel], or from NCDHW [tile row][block][channel][column]."""
        return ELEMENT_BYTES * (TILE_WIDTH if self.is_dy_ncdhw else self.dy_block)

    @property
    def dy_box_height(self) -> int:
        return 1 if self.is_dy_ncdhw and self.dy_block < TILE_M else TILE_HEIGHT


class Extents(NamedTuple):
    """`height` and `width` are those of dy. With `border` 1, x and the cache include their spatial padding."""

    batch: Any
    in_channels: Any
    out_channels: Any
    frames: Any
    height: Any
    width: Any
    border: Any
    cached: Any
    depth: Any
    history: Any
    doubles_frames: Any
    blocks_per_tap: Any
    column_tile_count: Any
    cta_count: Any


class TapGroup(NamedTuple):
    """The row tiles that end in one time tap. They skip input frames that are padding zeros or meet no frame of dy.

    `split_count` CTAs share each tile, and take its stages in turn, so all CTAs read nearby pixels at any time.
    """

    first_cta: Any
    first_row_tile: Any
    tile_count: Any
    split_count: Any
    first_frame: Any
    frame_count: Any


class Geometry(NamedTuple):
    """Strides are in elements, in the order of the tensor's axes. Channels have unit stride in x and the cache."""

    extents: Extents
    groups: tuple[TapGroup, TapGroup, TapGroup]
    x: Strides
    cache: Strides
    dy: Strides
    result: Strides


class Addresses(NamedTuple):
    """`bias_grad` is 0 if it is not needed."""

    x: Any
    cache: Any
    dy: Any
    result: Any
    bias_grad: Any
