"""What the linear and LayerNorm kernels have compiled in, and their run-time arguments. Imports without the DSL."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from avkernels.kernels.hopper.gemm.config import ROW_BYTES, TILE_M, GemmConfig
from avkernels.kernels.hopper.spec import KernelSpec
from avkernels.kernels.integers import ceil_div

CLUSTER_SIZE = 2
TILE_ROWS = (32, 64, 96, 128, 160, 192, 208)
MAX_FLOAT8_TILE_ROWS = 192  # the scales take registers
SPLIT_TILE_ROWS, SPLIT_COUNTS = (32, 64, 128), (1, 2, 4)
MAX_ROWS = 2**24
MAX_CHANNELS = 2**16
MAX_NORM_WIDTH = 4096  # and of a float8 operand
ROW_TERM_BYTES = 8  # of a float8 row: its scale, and its product with the norm's bias


class Addresses(NamedTuple):
    """Each is an Int64: first the call's tensors, in its order, with 0 for an absent one. All are contiguous."""

    x: Any
    weight0: Any
    weight1: Any
    weight2: Any
    bias0: Any
    bias1: Any
    bias2: Any
    residual: Any
    norm_weight: Any
    norm_bias: Any
    row_count: Any
    y: Any


class NormAddresses(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    row_count: Any


class Geometry(NamedTuple):
    """Each is an Int32. `out_channels` are those of one weight."""

    rows: Any
    in_channels: Any
    out_channels: Any
    weight_count: Any
    multiprocessors: Any

    @property
    def weight_rows(self) -> Any:
        return self.weight_count * self.out_channels

    @property
    def tiles_per_weight(self) -> Any:
        return ceil_div(self.out_channels, TILE_M)

    @property
    def pairs_per_row_tile(self) -> Any:
        """The two CTAs of a cluster share their rows. An odd number of channel tiles leaves one idle."""
        return ceil_div(self.weight_count * self.tiles_per_weight, CLUSTER_SIZE)


@dataclass(frozen=True)
class LinearSpec(KernelSpec):
    dtype: str
    activation: str
    tile_rows: int
    float8_width: int = 0  # the input channels, with float8

    entry_point = "avkernels.kernels.hopper.linear.kernel:make_entry"

    @property
    def uses_float8(self) -> bool:
        return self.float8_width > 0

    @property
    def gemm(self) -> GemmConfig:
        return GemmConfig(
            "float8_e4m3fn" if self.uses_float8 else self.dtype,
            self.tile_rows,
            CLUSTER_SIZE,
            2 * self.tile_rows * ROW_BYTES,
        )


@dataclass(frozen=True)
class SplitLinearSpec(KernelSpec):
    dtype: str
    activation: str
    tile_rows: int
    split_count: int

    entry_point = "avkernels.kernels.hopper.linear.kernel:make_entry"


@dataclass(frozen=True)
class LayerNormSpec(KernelSpec):
    dtype: str  # of the output
    input_dtype: str
    affine_dtype: str
    width: int

    entry_point = "avkernels.kernels.hopper.linear.layer_norm:make_entry"
