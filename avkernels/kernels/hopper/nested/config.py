"""The compile-time parameters and run-time arguments of the three passes."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from avkernels.kernels.hopper.nested.winograd import ROWS, TILE_SIZE
from avkernels.kernels.hopper.point_gemm.config import TILE_K, PointGemmSpec
from avkernels.kernels.hopper.spec import KernelSpec, get_element_bytes
from avkernels.kernels.integers import ceil_div, round_up

ELEMENT_BYTES = get_element_bytes("bfloat16")  # and of the float16 operands
POINTS = ROWS + 2
WARP_CHANNELS = 64  # two per lane
MAX_CHANNELS = 32 * WARP_CHANNELS
MAX_TILE_NORM_CHANNELS = 1024  # one block of the output pass holds them all
INPUT_VECTORS = 3  # fp32, per input channel: the norm's scale and shift, and the activation's divisor
OUTPUT_VECTORS = 5  # fp32, per output channel: the scale, the bias and each time tap's share of the filter's energy
PEAKS_PER_SEGMENT = 32  # fp32, padded to a cache line, since L2 serializes the atomics on each of those
_MIN_OUTPUT_THREADS = 128
GROUP_SUM_STEPS = 4  # iterations of an output block that writes group sums, which makes those fewer


def count_points(gemm: PointGemmSpec) -> int:
    return (TILE_SIZE + 2) ** 2 if gemm.taps == 1 else POINTS


@dataclass(frozen=True)
class FilterSpec(KernelSpec):
    """`scale` and `shift` are the dtypes of the norm's vectors, or empty."""

    gemm: PointGemmSpec
    channels: int
    scale: str
    shift: str

    entry_point = "avkernels.kernels.hopper.nested.filters:make_entry"

    @property
    def stages(self) -> int:
        return ceil_div(self.channels, TILE_K)

    def count_packed_bytes(self, out_channels: int) -> int:
        tiles = count_points(self.gemm) * ceil_div(out_channels, self.gemm.tile_n)
        return tiles * self.gemm.products * self.stages * self.gemm.taps * self.gemm.tap_bytes


@dataclass(frozen=True)
class InputSpec(KernelSpec):
    channels: int
    has_shift: bool
    silu: bool
    depth: int = 3
    norm: Literal["rms", "group", "none"] = "rms"

    entry_point = "avkernels.kernels.hopper.nested.inputs:make_entry"


@dataclass(frozen=True)
class TileInputSpec(KernelSpec):
    channels: int

    entry_point = "avkernels.kernels.hopper.nested.tile_inputs:make_entry"


@dataclass(frozen=True)
class OutputSpec(KernelSpec):
    residual: bool
    depth: int = 3
    group_sums: bool = False

    rows = ROWS
    entry_point = "avkernels.kernels.hopper.nested.outputs:make_entry"


class OutputNorm(NamedTuple):
    """An RMS norm of y. `scale` and `shift` are the dtypes of its vectors, or empty."""

    scale: str
    shift: str
    silu: bool


@dataclass(frozen=True)
class TileOutputSpec(OutputSpec):
    norm: OutputNorm | None = None

    rows = TILE_SIZE
    entry_point = "avkernels.kernels.hopper.nested.tile_outputs:make_entry"


def count_warps(channels: int) -> int:
    return ceil_div(channels, WARP_CHANNELS)


def count_group_frames(depth: int) -> int:
    return (depth + 1) // 2


def get_output_block_shape(out_channels: Any) -> tuple[Any, Any]:
    """Return the vectors of a voxel, and the voxels of one iteration."""
    return out_channels // 8, ceil_div(_MIN_OUTPUT_THREADS, out_channels // 8)


def count_output_blocks(spec: OutputSpec, out_channels: Any, columns: Any) -> Any:
    """Per segment."""
    per_block = get_output_block_shape(out_channels)[1] * (GROUP_SUM_STEPS if spec.group_sums else 1)
    return ceil_div(count_group_frames(spec.depth) * columns, per_block)


def count_vector_bytes(in_channels: int, out_channels: int) -> int:
    """The workspace starts with the input channels' vectors, and then has the output channels'."""
    return round_up(4 * (INPUT_VECTORS * in_channels + OUTPUT_VECTORS * out_channels), 1024)


class FilterAddresses(NamedTuple):
    """0 stands for an absent tensor. The pass zeroes `peaks`."""

    weight: Any
    bias: Any
    scale: Any
    shift: Any
    packed: Any
    peaks: Any


class Addresses(NamedTuple):
    """Of the input and output passes. 0 stands for an absent tensor."""

    x: Any
    cache: Any
    coefficients: Any  # of a GroupNorm of x: fp32 (B, 3, Cin) means, factors and shifts
    weight: Any
    residual: Any
    y: Any
    partials: Any  # fp64 (B, Cout / 4, partial, 2): a sum and a sum of squares of y from each output block
    activated: Any  # the output norm's result. If only that is needed, `y` is the same address.
    output_scale: Any
    output_shift: Any
    peaks: Any
    operands: Any
    sums: Any


class FilterLayout(NamedTuple):
    """Strides are in elements. The weights are contiguous, so those of their taps are 3 and 1, or 1 and 3."""

    out_channels: Any
    peak_count: Any
    row_stride: Any
    column_stride: Any
    bias_stride: Any
    scale_stride: Any
    shift_stride: Any
    headroom: Any
    output_scale_factor: Any


class SlabSizes(NamedTuple):
    in_channels: Any
    out_channels: Any
    frames: Any
    cached: Any
    history: Any
    rows: Any
    columns: Any
    lines: Any
    frame_groups: Any
    first_segment: Any
    segments: Any
    positions: Any
    replicates_time: Any
    copies_border: Any
    reflects: Any
    swaps_axes: Any
    applies_norm: Any
    applies_silu: Any


class Strides(NamedTuple):
    """In elements. Channels are adjacent."""

    batch: Any
    frame: Any
    row: Any
    column: Any


class NormLimits(NamedTuple):
    eps: Any
    min_mean_square: Any


class Slab(NamedTuple):
    sizes: SlabSizes
    x: Strides
    cache: Strides
    residual: Strides
    y: Strides
    input_norm: NormLimits
    output_norm: NormLimits
