"""What the float32 linear kernels have compiled in, and the layout of their workspace. Imports without the DSL."""

import enum
from dataclasses import dataclass
from typing import Any

from avkernels.kernels.hopper.gemm.config import ROW_BYTES, GemmConfig
from avkernels.kernels.hopper.linear.config import CLUSTER_SIZE, Geometry
from avkernels.kernels.hopper.spec import KernelSpec
from avkernels.kernels.integers import ceil_div, round_up

TILE_CHANNELS, TF32_TILE_CHANNELS = (32, 128), (32, 256)
LOW_PART_SCALE = 2.0**11


class RowTerm(enum.IntEnum):
    """The float32 arrays that follow the rows in the workspace. Each has a value for every row."""

    SCALE_ROOT = 0  # the square root of the factor that undoes the row's scaling
    THRESHOLD = 1  # an output is recomputed if its scaled magnitude is below the sum of its two rows' thresholds
    BIAS = 2


@dataclass(frozen=True)
class Float32LinearSpec(KernelSpec):
    """The workspace holds the rows of the weights and then those of x.

    Each ROW_BYTES of a row hold the high parts of 32 values and then their low parts, or with `is_tf32` 64 high parts.
    """

    activation: str
    tile_channels: int
    is_tf32: bool

    entry_point = "avkernels.kernels.hopper.float32_linear.kernel:make_entry"

    @property
    def gemm(self) -> GemmConfig:
        return GemmConfig("float16", self.tile_channels, CLUSTER_SIZE, 0)

    @property
    def stage_channels(self) -> int:
        return 64 if self.is_tf32 else 32

    def get_row_bytes(self, geometry: Geometry) -> Any:
        return ceil_div(geometry.in_channels, self.stage_channels) * ROW_BYTES

    def get_term_offset(self, geometry: Geometry, term: int) -> Any:
        """Return the byte offset of a RowTerm's array. Sizes that are Int32 must be widened first."""
        return round_up(geometry.weight_rows + geometry.rows, 2) * (self.get_row_bytes(geometry) + 4 * int(term))
