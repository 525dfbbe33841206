"""What the Conformer kernels have compiled in, and their run-time arguments. Imports without the DSL."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from avkernels.kernels.hopper.gemm.config import ROW_BYTES, GemmConfig
from avkernels.kernels.hopper.spec import KernelSpec
from avkernels.kernels.integers import ceil_div, round_up

TILE_FRAMES = (64, 128, 192)
CHANNELS = 64  # of one accumulator, and of one pipeline stage: 128 bytes
WARP_CHANNELS = 16
BLOCK_FRAMES = 64  # the hidden tensor is (rows / 64, channels, 64): frames are adjacent, as the convolution leaves them
STRIDED_BOX = 32  # frames per copy when utterances are not evenly spaced rows
STATISTICS_LOOKAHEAD_TILES = 3  # from the tile being multiplied to the one whose row statistics are being computed
MAX_TAPS = 129
MAX_WIDTH = 16384
MAX_ROWS = 2**30

# A vector is passed as one integer: its address, or 0 for None, with its element type in the top bits.
TYPE_SHIFT = 60
FLOAT32, BFLOAT16, FLOAT16 = range(3)
INT32, INT64 = range(2)

NO_NORM, LAYER_NORM, RMS_NORM = range(3)


class Addresses(NamedTuple):
    """Each is an Int64: first the call's tensors, in its order. Matrices have rows of a multiple of 16 bytes."""

    x: Any
    ln_w: Any
    ln_b: Any
    w1: Any
    b1: Any
    dw: Any
    dw_bias: Any
    bn_w: Any
    bn_b: Any
    bn_mean: Any
    bn_var: Any
    w2: Any
    b2: Any
    lengths: Any
    mask: Any
    cache: Any
    row_count: Any
    y: Any
    next_cache: Any
    frame_stride: Any  # of x, in elements
    batch_stride: Any


class Geometry(NamedTuple):
    """Each is an Int32. Frame t of utterance b is row b * pitch + t."""

    batch: Any
    frames: Any
    pitch: Any
    left: Any
    lag: Any  # of a tile's outputs behind its GLU frames: the right padding, rounded up to 8
    pre_norm: Any
    mid_norm: Any
    residual: Any
    ranges: Any  # the expand kernel cuts the rows into ranges, and a cluster iterates along one
    range_tiles: Any  # in each but the last
    expand_clusters: Any
    deferred_rows: Any  # of the rows before this one, prepare covers only each range's first tiles
    multiprocessors: Any


class Workspace(NamedTuple):
    """Addresses of the buffers that the kernels pass to one another."""

    taps: Any  # per channel: words that hold two consecutive taps, then BatchNorm's float32 scale and shift
    glu_terms: Any  # (channels, 2, 2) float32: the weight sum and the bias, of the value and of the gate
    # and then (channels, 2) float32: the inverses of their float16 weight scales
    mid_affine: Any  # (channels, 2) float32
    b2: Any  # float32
    w1: Any  # with the first norm's scale folded in
    hidden: Any
    row_statistics: Any  # (rows, 2) float32: the first norm's scale and shift
    lengths: Any  # (B,) int32
    end: Any


@dataclass(frozen=True)
class ConformerSpec(KernelSpec):
    dtype: str
    width: int
    inner: int
    taps: int
    history: int  # earlier frames that a tile reads: the two paddings, each rounded up to 8
    activation: str
    row_norm: bool  # whether the middle norm reduces over the channels
    streaming: bool
    strided: bool
    tile_frames: int
    is_packed: bool = False  # whether the kernels read the number of rows from memory

    entry_point = "avkernels.kernels.hopper.conformer.launcher:make_entry"

    @property
    def width_pitch(self) -> int:
        return round_up(self.width, 8)

    @property
    def inner_pitch(self) -> int:
        return round_up(self.inner, 8)

    @property
    def inner_tiles(self) -> int:
        return ceil_div(self.inner, CHANNELS)

    @property
    def width_tiles(self) -> int:
        return ceil_div(self.width, 2 * CHANNELS)

    @property
    def table_channels(self) -> int:
        return self.inner_tiles * CHANNELS

    @property
    def expand_cluster(self) -> int:
        return 1 if self.inner_tiles % 2 else 2

    @property
    def overlap_rows(self) -> int:
        """The number of rows that a range shares with the previous one."""
        return round_up(self.history, STRIDED_BOX if self.strided else 1)

    def get_range_stride(self, tiles: Any) -> Any:
        return tiles * self.tile_frames - self.overlap_rows

    @property
    def box_frames(self) -> int:
        return STRIDED_BOX if self.strided else self.tile_frames // 2

    def get_box_position(self, row: Any, pitch: Any) -> tuple[Any, Any]:
        """Return a row's (frame, utterance) in the tensor map of x or y. Unless `strided`, that has one utterance."""
        return (row % pitch, row // pitch) if self.strided else (row, 0)

    @property
    def expand_gemm(self) -> GemmConfig:
        buffer_bytes = 2 * CHANNELS * self.glu_pitch + 4 * 8 * self.tile_frames
        return GemmConfig(self.dtype, self.tile_frames, self.expand_cluster, buffer_bytes)

    @property
    def project_gemm(self) -> GemmConfig:
        return GemmConfig(self.dtype, self.tile_frames, 2, 2 * self.tile_frames * ROW_BYTES, True)

    @property
    def shares_frames(self) -> bool:
        """Whether the two tiles of a cluster of the second GEMM have their frames in common, or else their weights."""
        return self.width_tiles % 2 == 0

    @property
    def hidden_box_channels(self) -> int:
        return CHANNELS // 2 if self.shares_frames else CHANNELS

    @property
    def window_steps(self) -> int:
        """The number of 8-frame steps in the window that 8 outputs read."""
        return self.history // 8 + 1

    @property
    def tap_bytes(self) -> int:
        return 32 * (self.window_steps + 1)

    @property
    def glu_pitch(self) -> int:
        """Bytes per channel of a GLU buffer: an odd multiple of 16, which spreads 8 channels over all banks."""
        return 16 * ((self.history + self.tile_frames) // 8 | 1)

    def get_hidden_address(self, base: Any, row: Any, channel: Any) -> Any:
        return base + ((row >> 6) * self.table_channels + channel) * ROW_BYTES + (row & 63) * 2

    @cached_property
    def _table_offsets(self) -> tuple[int, ...]:
        channels, offsets = self.table_channels, [0]
        floats = (self.tap_bytes // 4 * channels, 6 * channels, 2 * channels, self.width_tiles * 2 * CHANNELS)
        for size in (*(4 * count for count in floats), 4 * self.inner * self.width_pitch):
            offsets.append(offsets[-1] + round_up(size, 256))
        return tuple(offsets)

    def get_workspace(self, base: Any, rows: Any, batch: Any) -> Workspace:
        """The arguments are Python integers or 64-bit DSL integers."""
        *tables, hidden = (base + offset for offset in self._table_offsets)
        row_statistics = self.get_hidden_address(hidden, round_up(rows, BLOCK_FRAMES), 0)
        lengths = row_statistics + rows * 8
        return Workspace._make((*tables, hidden, row_statistics, lengths, lengths + batch * 4))
