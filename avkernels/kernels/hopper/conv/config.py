"""The conv kernel's compile-time parameters and derived sizes. Imports without the DSL."""

import enum
import itertools
from dataclasses import dataclass
from typing import Any, Literal

from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES, VECTOR_BYTES, KernelSpec, get_element_bytes
from avkernels.kernels.integers import ceil_div, round_up

STRIP_WIDTH = 8  # pixels side by side in one 8-row group of a wgmma operand
HALO_WIDTH = STRIP_WIDTH + 2
STRIDED_HALO_WIDTH = STRIP_WIDTH + 1  # of the even columns, and of the odd ones
STACKED_FRAMES = 8  # frames per stacked work tile
COLUMN_STACKED_CHANNELS = 4  # one for each lane that holds a pixel's accumulators
CONSUMER_GROUPS = 2
CONSUMER_WARPS = 4 * CONSUMER_GROUPS
LOADER_WARPS = 2
SMEM_ELEMENT_BYTES = 2  # NCDHW tiles and staging buffers use ldmatrix and stmatrix, which move 16-bit elements
LINE_PITCH = 80  # bytes: 32 channels, and 16 bytes of padding against bank conflicts
_BARRIER_BYTES = 1024
_MAX_WEIGHT_STAGES = 8

Method = Literal["direct", "winograd", "stacked"]


class StoreMode(enum.StrEnum):
    NDHWC_VECTOR = enum.auto()  # 16-byte vectors of channels, from registers
    NCDHW_TMA = enum.auto()  # TMA boxes of rows, from a staging buffer
    NCDHW_UNALIGNED = enum.auto()  # a warp stores adjacent pixels of a row, from a staging buffer
    NDHWC_UNALIGNED = enum.auto()  # a warp stores adjacent channels of a pixel, from a staging buffer
    SCALAR = enum.auto()  # single elements, from registers


class Vector(enum.IntEnum):
    """The fp32 values that the epilogue reads for each output channel."""

    BIAS = enum.auto()
    FILTER_SCALE = enum.auto()  # undoes the multiplier of a filter for scaled activations
    NORM_SCALE = enum.auto()
    NORM_SHIFT = enum.auto()
    NORM_MULTIPLIER = enum.auto()


class NamedBarrier(enum.IntEnum):
    TRANSFORM = 1
    VECTORS = 2
    PING_PONG = 3  # the first of one id per consumer warpgroup
    STAGED_ROW = 5  # the first of one id per staging buffer


@dataclass(frozen=True)
class TileConfig:
    """A warpgroup computes 64 * `mma_m_count` pixels by `tile_n` output channels. schedule.py describes the methods.

    A tile of one strip reads channels-last. A wider one reads NCDHW and transposes it on chip.
    """

    mma_m_count: int  # 64-pixel blocks per consumer warpgroup
    tile_n: int
    tile_k: int  # input channels per stage
    method: Method = "direct"
    strips: int = 1
    taps_per_stage: int = 3  # of the weights
    cluster_size: int = 2  # CTAs that share each weight load
    pixel_stages: int = 3
    raw_stages: int = 2  # for NCDHW only
    producer_groups: int = 1  # warpgroups that load and transform
    element_bytes: int = 2  # 4 for TF32, whose tiles read only channels-last
    stride: int = 1  # along H and W; 2 only for a direct channels-last tile
    is_ping_pong: bool = (
        False  # the warpgroups take alternate tiles, so that an epilogue overlaps the next tile's wgmmas
    )
    stacks_columns: bool = False  # a stacked tile of up to 4 output channels has the taps along W in N too

    @property
    def warpgroups(self) -> int:
        """The consumer warpgroups that share a tile."""
        return 1 if self.is_ping_pong else CONSUMER_GROUPS

    @property
    def is_winograd(self) -> bool:
        return self.method == "winograd"

    @property
    def is_stacked(self) -> bool:
        return self.method == "stacked"

    @property
    def is_channels_first(self) -> bool:
        return self.strips > 1

    @property
    def frames(self) -> int:
        """Output frames in the accumulators when the epilogue runs."""
        return 2 if self.is_winograd else 1

    @property
    def slots(self) -> int:
        """Halo tiles per stage: Winograd's two frames, or a strided tile's even and odd columns."""
        return 2 if self.is_winograd else self.stride

    @property
    def group_frames(self) -> int:
        """Output frames per work tile."""
        return STACKED_FRAMES if self.is_stacked else self.frames

    @property
    def mma_n(self) -> int:
        if self.stacks_columns:
            return round_up(9 * COLUMN_STACKED_CHANNELS, 8)
        return 3 * self.tile_n if self.is_stacked else self.tile_n

    @property
    def channel_count(self) -> int:
        """The output channels that the tile computes."""
        return COLUMN_STACKED_CHANNELS if self.stacks_columns else self.tile_n

    @property
    def margin(self) -> int:
        """Columns fetched on each side. Along an NCDHW row, a box starts on 16 bytes and fills a swizzle."""
        return self.width // 2 if self.is_channels_first else 1

    @property
    def width(self) -> int:
        return STRIP_WIDTH * self.strips - 2 * self.stacks_columns

    @property
    def height(self) -> int:
        return 64 * self.warpgroups * self.mma_m_count // (STRIP_WIDTH * self.strips)

    @property
    def row_bytes(self) -> int:
        """The size of a pixel in a halo tile or a filter in a weight tile, and the swizzle of both."""
        return self.element_bytes * self.tile_k

    @property
    def halo_pixels(self) -> int:
        rows, columns = self.halo_box
        return rows * (self.strips * HALO_WIDTH if self.is_channels_first else columns)

    @property
    def halo_box(self) -> tuple[int, int]:
        """The rows and columns that TMA fetches."""
        if self.stride == 2:
            return 2 * self.height + 1, STRIDED_HALO_WIDTH
        return self.height + 2, self.width + 2 * self.margin

    @property
    def halo_bytes(self) -> int:
        alignment = 2048 if self.is_winograd and not self.is_channels_first else 1024
        return round_up(self.halo_pixels * self.row_bytes, alignment)

    @property
    def raw_bytes(self) -> int:
        return self.halo_box[0] * self.halo_box[1] * self.row_bytes if self.is_channels_first else 0

    @property
    def transform_warps(self) -> int:
        return 4 * self.producer_groups - LOADER_WARPS

    @property
    def accumulator_count(self) -> int:
        """Per consumer thread."""
        return self.frames * self.mma_m_count * self.mma_n // 2

    def __str__(self) -> str:
        source = "NCDHW" if self.is_channels_first else "NDHWC"
        suffix = (
            " stacked" * self.is_stacked
            + " strided" * (self.stride == 2)
            + " columns" * self.stacks_columns
            + " ping-pong" * self.is_ping_pong
        )
        return f"{self.height}x{self.width}x{self.tile_n} k{self.tile_k} {source}{suffix}"


@dataclass(frozen=True)
class FusedRms:
    """An RMS norm in the epilogue, for tiles that hold every channel. `scale` and `shift` are dtypes, or empty."""

    scale: str
    shift: str
    silu: bool
    keeps_raw: bool
    is_scaled: bool = False  # the result is scaled activations


@dataclass(frozen=True)
class ConvSpec(KernelSpec):
    """`dtype` is that of x, and float32 is multiplied as TF32. With `is_scaled`, x holds scaled activations
    (kernels/scaling.py) and every other tensor is float32.
    """

    tile: TileConfig
    dtype: str
    store_mode: StoreMode
    residual: bool = False
    copies_border: bool = False  # replicate or reflect padding; TMA itself pads with zeros
    upsample: bool = False
    rms: FusedRms | None = None
    group_sums: bool = False  # each warp writes the fp64 sum and sum of squares of every 4 channels
    is_scaled: bool = False
    activation: str | None = None  # "relu" or "silu", after the residual, and never with a fused norm

    entry_point = "avkernels.kernels.hopper.conv.kernel:make_entry"

    @property
    def output_dtype(self) -> str:
        """Of y, the residual, the bias and the unpacked weights."""
        return "float32" if self.is_scaled else self.dtype

    @property
    def output_bytes(self) -> int:
        return get_element_bytes(self.output_dtype)

    @property
    def vectors(self) -> list[Vector]:
        """Those that the workspace holds."""
        is_used = True, self.is_scaled, self.rms, self.rms, self.rms and self.rms.is_scaled
        return list(itertools.compress(Vector, is_used))

    def get_vector_offset(self, vector: Vector, channel: Any) -> Any:
        """In bytes. The order is [tile of channels][vector][channel]."""
        tile_n = self.tile.tile_n
        return 4 * (channel + tile_n * (channel // tile_n * (len(self.vectors) - 1) + self.vectors.index(vector)))

    @property
    def stores_vectors(self) -> bool:
        return self.store_mode == StoreMode.NDHWC_VECTOR

    @property
    def has_transform(self) -> bool:
        """Whether warps modify a halo tile between TMA and wgmma."""
        return self.tile.is_winograd or self.tile.is_channels_first or self.copies_border

    @property
    def prefetches_residual(self) -> bool:
        return self.residual and self.stores_vectors and not self.tile.is_stacked

    @property
    def finishes_early(self) -> bool:
        """Whether Winograd's first frame is stored before the second's last pass, which halves each burst of stores."""
        return self.tile.is_winograd and not self.group_sums and not self.tile.is_ping_pong

    @property
    def uses_tanh(self) -> bool:
        """Whether SiLU takes half its input through the approximate tanh, whose error only bfloat16 hides."""
        return self.rms is not None and self.rms.silu and self.dtype == "bfloat16"

    @property
    def upsample_factor(self) -> int:
        return 2 if self.upsample else 1

    @property
    def phases(self) -> int:
        """A 3x3 filter over a 2x upsampled frame is four 2x2 filters over the frame itself."""
        return 4 if self.upsample else 1

    @property
    def taps_per_axis(self) -> int:
        return 2 if self.upsample else 3

    @property
    def taps(self) -> int:
        return self.taps_per_axis if self.tile.stacks_columns else self.taps_per_axis**2

    @property
    def taps_per_stage(self) -> int:
        return {1: 1, 3: self.taps_per_axis, 9: self.taps}[self.tile.taps_per_stage]

    @property
    def tap_bytes(self) -> int:
        return self.tile.mma_n * self.tile.row_bytes

    @property
    def weight_stage_bytes(self) -> int:
        return self.taps_per_stage * self.tap_bytes

    @property
    def staging_bytes(self) -> int:
        """Per consumer warp: 16 pixels of every channel for an NCDHW output, or 32 channels of a strip for NDHWC."""
        if self.store_mode == StoreMode.NDHWC_UNALIGNED:
            return STRIP_WIDTH * LINE_PITCH
        is_staged = self.store_mode in (StoreMode.NCDHW_TMA, StoreMode.NCDHW_UNALIGNED)
        return 16 * SMEM_ELEMENT_BYTES * self.tile.tile_n if is_staged else 0

    @property
    def shared_vector_bytes(self) -> int:
        """An RMS norm reads its vectors for each pixel. In global memory those loads would queue behind the stores."""
        return 4 * len(self.vectors) * self.tile.tile_n if self.rms else 0

    @property
    def weight_stages(self) -> int:
        """As many as fit in the remaining shared memory."""
        tile = self.tile
        pixels = tile.slots * (tile.pixel_stages * tile.halo_bytes + tile.raw_stages * tile.raw_bytes)
        free_bytes = SHARED_MEMORY_BYTES - _BARRIER_BYTES - pixels - CONSUMER_WARPS * self.staging_bytes
        return min((free_bytes - self.shared_vector_bytes) // self.weight_stage_bytes, _MAX_WEIGHT_STAGES)

    @property
    def consumer_registers(self) -> int:
        """Per thread. With those of the other roles, they are the 64K that the CTA starts with."""
        if self.tile.producer_groups == 2:
            return 200
        return 232 if self.tile.accumulator_count > 160 and not self.tile.is_channels_first else 224

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumer_registers == 232 else 56

    @property
    def weight_scale(self) -> float:
        """Sums of weights are stored scaled down, so that they cannot overflow."""
        return (0.5 if self.tile.is_winograd else 1.0) / self.phases

    @property
    def output_scale(self) -> float:
        """Undoes the scale of the weights and Winograd's halving of the pixels."""
        return (2 if self.tile.is_winograd else 1) / self.weight_scale

    @property
    def channels_per_thread(self) -> int:
        """Adjacent channels that one thread holds. Permuting the filters makes that a whole vector."""
        return VECTOR_BYTES // self.output_bytes if self.stores_vectors else 2

    def get_column_channel(self, column: Any) -> Any:
        """Return the channel, within the tile, that an accumulator column computes."""
        if self.channels_per_thread == 2:
            return column
        if self.channels_per_thread == 4:
            return (column & -16) + 4 * (column >> 1 & 3) + 2 * (column >> 3 & 1) + (column & 1)
        length = 8 - 4 * (column + 256 - (self.tile.tile_n & -32) >> 8)  # 4 channels per thread in a last 16 columns
        return (column & -32) + length * (column >> 1 & 3) + 2 * (column >> 3 & 3) + (column & 1)

    def count_products(self, depth: Any, checks_tap_balance: Any) -> Any:
        """Packed 2-D filters per pair of input and output channels. The direct 3 may follow Winograd's 4."""
        return {"direct": depth, "winograd": 4 + 3 * checks_tap_balance, "stacked": 1}[self.tile.method]

    def count_vector_bytes(self, out_channels: Any) -> Any:
        """The workspace starts with the vectors. The packed filters follow."""
        return round_up(4 * len(self.vectors) * round_up(out_channels, self.tile.tile_n), 1024)

    def get_flags_offset(self, in_channels: Any, out_channels: Any, product_count: Any) -> Any:
        """Return the end of the packed filters, where Winograd's tap balance flags start."""
        tiles = self.phases * ceil_div(out_channels, self.tile.tile_n) * ceil_div(in_channels, self.tile.tile_k)
        return self.count_vector_bytes(out_channels) + tiles * product_count * self.taps * self.tap_bytes

    def count_workspace_bytes(self, in_channels: int, out_channels: int, product_count: int) -> int:
        flag_bytes = 4 * (in_channels + out_channels) if self.tile.is_winograd else 0
        return self.get_flags_offset(in_channels, out_channels, product_count) + flag_bytes
