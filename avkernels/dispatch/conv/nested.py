"""Select the GEMM tile and the slabs of a nested Winograd conv, whose passes kernels/hopper/nested describes."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.hopper.nested import config
from avkernels.kernels.hopper.nested.winograd import ROWS, TILE_SIZE
from avkernels.kernels.hopper.point_gemm.config import CLUSTER_SIZE, TILE_K, PointGemmSpec
from avkernels.kernels.integers import ceil_div, round_up

DTYPE = torch.bfloat16  # not float16, whose rounding error is smaller than this algorithm's
_OPERAND_DTYPE = torch.float16  # of the transformed inputs, filters and sums
_TILES = (2, 128), (1, 192), (1, 128)  # blocks of positions, and output channels
GEMM_SPECS = [PointGemmSpec(*tile, 3, depth) for depth in (3, 1) for tile in _TILES]
GEMM_SPECS += [PointGemmSpec(1, tile_n, 1, 3) for tile_n in (256, 192)]
_MIN_TILED_CHANNELS = 512  # below this, a third transformed axis moves too many bytes
_MAX_TILED_CHANNELS = 1024  # above this, the filter pass spills registers
_PART_COUNTS = 1, 2, 4
_SHORT_SLAB_BYTES, _LONG_SLAB_BYTES = 2**27, 2**29
_MAX_SLAB_BYTES = 2**31  # longer slabs gain nothing, and this keeps every count of threads within 32 bits
_MAX_POSITIONS = 2**27  # of all slabs, which keeps the counts of peaks and partial sums within 32 bits

# Per multiprocessor, at the power limit.
_FLOPS_PER_MICROSECOND = 6.1e6
_FLOPS_PER_LOADED_BYTE = 15.0  # the energy of loading a byte into shared memory, as a product's
_FUSED_FLOPS_PER_MICROSECOND = 4.7e6
_HBM_BYTES_PER_MICROSECOND = 27e3
_MICROSECONDS_PER_TILE = 1.0
_MICROSECONDS_PER_SLAB = 10.0
_MICROSECONDS_PER_CALL = 15.0
_MICROSECONDS_PER_FUSED_CALL = 25.0  # its launches and its last, partial wave
_MAX_TIME_RATIO = 0.95


class Layer(NamedTuple):
    """The sizes that determine whether nested Winograd is faster. `cached` counts frames.

    `max_workspace_bytes` limits the transformed filters plus a slab, unless it is 0.
    """

    batch: int
    in_channels: int
    out_channels: int
    frames: int
    cached: int
    height: int
    width: int
    multiprocessors: int
    depth: int = 3
    can_tile: bool = False
    is_activated: bool = False
    max_workspace_bytes: int = 0

    @property
    def frame_groups(self) -> int:
        return ceil_div(self.frames, config.count_group_frames(self.depth))

    @property
    def products(self) -> int:
        """Per frame group."""
        return 4 if self.depth == 3 else 1

    def count_input_bytes(self) -> int:
        return DTYPE.itemsize * self.batch * (self.frames + self.cached) * self.height * self.width * self.in_channels

    def get_slab_budget(self) -> int:
        """Twice the input's bytes, or once if that makes long slabs. It is also about twice the filters', since each
        slab reads them all.
        """
        size, for_filters = self.count_input_bytes(), 2**7 * self.products * self.in_channels * self.out_channels
        return min(max(size, min(2 * size, _LONG_SLAB_BYTES), _SHORT_SLAB_BYTES, for_filters), _MAX_SLAB_BYTES)


class Slabs(NamedTuple):
    """With `swaps_axes` the transform runs along W. A slab has `segments` segments, and the last one the remainder.

    All passes run `part_count` times, each time for `layer.out_channels` other output channels.
    """

    layer: Layer
    gemm: PointGemmSpec
    swaps_axes: bool
    segments: int
    part_count: int = 1

    @property
    def rows_and_columns(self) -> tuple[int, int]:
        return (self.layer.width, self.layer.height) if self.swaps_axes else (self.layer.height, self.layer.width)

    @property
    def is_tiled(self) -> bool:
        """Whether both spatial axes are transformed."""
        return self.gemm.taps == 1

    @property
    def points(self) -> int:
        return config.count_points(self.gemm)

    @property
    def lines(self) -> int:
        return ceil_div(self.rows_and_columns[0], TILE_SIZE if self.is_tiled else ROWS)

    @property
    def total_segments(self) -> int:
        return self.layer.batch * self.lines * self.layer.frame_groups

    def list_spans(self) -> list[tuple[int, int]]:
        """Return the first segment and the number of segments of each slab."""
        total = self.total_segments
        return [(first, min(self.segments, total - first)) for first in range(0, total, self.segments)]

    def count_positions(self, segments: int) -> int:
        columns = self.rows_and_columns[1]
        return segments * (ceil_div(columns, TILE_SIZE) if self.is_tiled else columns + 2)

    def count_buffer_bytes(self, segments: int) -> tuple[int, int]:
        """Return the sizes of a slab's operands and of its sums."""
        layer, per_channel = self.layer, _OPERAND_DTYPE.itemsize * self.points * self.count_positions(segments)
        return (
            per_channel * layer.products * layer.in_channels,
            per_channel * self.gemm.frames * layer.out_channels,
        )

    def count_filter_bytes(self) -> int:
        return config.FilterSpec(self.gemm, self.layer.in_channels, "", "").count_packed_bytes(self.layer.out_channels)

    def estimate_microseconds(self) -> float:
        layer, gemm = self.layer, self.gemm
        bandwidth = _HBM_BYTES_PER_MICROSECOND * layer.multiprocessors
        loaded_bytes = _OPERAND_DTYPE.itemsize * (gemm.tile_m + gemm.taps * gemm.tile_n / CLUSTER_SIZE)
        channel_flops = 2 * gemm.taps * gemm.tile_m * gemm.tile_n + _FLOPS_PER_LOADED_BYTE * loaded_bytes
        tile_flops = gemm.products * round_up(layer.in_channels, TILE_K) * channel_flops
        per_tile = _MICROSECONDS_PER_TILE + tile_flops / _FLOPS_PER_MICROSECOND
        per_cluster = self.points * ceil_div(layer.out_channels, gemm.tile_n)
        tap_bytes = _OPERAND_DTYPE.itemsize * layer.in_channels * layer.out_channels
        weights, filters = 9 * layer.depth * tap_bytes, self.gemm.taps * layer.products * self.points * tap_bytes
        total, moved_bytes = _MICROSECONDS_PER_CALL, weights + filters
        if self.is_tiled and not layer.is_activated:
            moved_bytes += 2 * layer.count_input_bytes()
        full_count, remainder = divmod(self.total_segments, self.segments)
        for count, segments in ((full_count, self.segments), (min(remainder, 1), remainder)):
            clusters = per_cluster * ceil_div(self.count_positions(segments), gemm.tile_m * CLUSTER_SIZE)
            waves = ceil_div(clusters, layer.multiprocessors // CLUSTER_SIZE)
            buffers = sum(self.count_buffer_bytes(segments))
            total += count * (_MICROSECONDS_PER_SLAB + max(waves * per_tile, (buffers + filters) / bandwidth))
            moved_bytes += count * buffers
        outputs = layer.batch * layer.frames * layer.height * layer.width * layer.out_channels
        moved_bytes += layer.count_input_bytes() + DTYPE.itemsize * outputs
        return self.part_count * (total + moved_bytes / bandwidth)


def _list_smallest_slabs(layer: Layer) -> list[Slabs]:
    """Return the slabs of one segment, for each tile and orientation that can run."""
    channels = layer.in_channels, layer.out_channels
    if any(count % 8 or not 0 < count <= config.MAX_CHANNELS for count in channels):
        return []
    if layer.batch * layer.frames * layer.height * layer.width == 0:
        return []
    specs = [gemm for gemm in GEMM_SPECS if gemm.depth == layer.depth]
    return [
        slabs
        for slabs in (Slabs(layer, gemm, swaps_axes, 1) for gemm in specs for swaps_axes in (False, True))
        if (layer.can_tile or not slabs.is_tiled)
        and slabs.count_positions(slabs.total_segments) <= _MAX_POSITIONS
        and sum(slabs.count_buffer_bytes(1)) <= _MAX_SLAB_BYTES
    ]


def _list_channel_splits(candidates: list[Slabs]) -> Iterator[Slabs]:
    """A part holds only its own filters, and transforms the inputs again. A fused output norm needs all channels."""
    for slabs, count in itertools.product(candidates, _PART_COUNTS):
        out_channels, remainder = divmod(slabs.layer.out_channels, count)
        if count == 1 or not (slabs.is_tiled or remainder or out_channels % 8):
            yield slabs._replace(layer=slabs.layer._replace(out_channels=out_channels), part_count=count)


def list_candidates(layer: Layer) -> Iterator[Slabs]:
    """Yield slab sizes within the workspace budget that give the fewest slabs, or one more."""
    smallest = _list_smallest_slabs(layer)
    for slabs in _list_channel_splits(smallest) if layer.max_workspace_bytes else smallest:
        total, budget = slabs.total_segments, layer.get_slab_budget()
        if layer.max_workspace_bytes:
            budget = min(budget, layer.max_workspace_bytes - slabs.count_filter_bytes())
        if longest := bisect.bisect(range(1, total + 1), budget, key=lambda n: sum(slabs.count_buffer_bytes(n))):
            shortest = max(ceil_div(total, ceil_div(total, longest) + 1), longest - 64)
            yield from (slabs._replace(segments=segments) for segments in range(longest, shortest - 1, -1))


@Overridable
@functools.lru_cache(256)
def select_slabs(layer: Layer, forced: bool = False) -> Slabs | None:
    """Return the fastest slabs, or None if a norm pass and the plain conv are faster."""
    best = min(list_candidates(layer), key=Slabs.estimate_microseconds, default=None)
    if forced:
        return best or next(iter(_list_smallest_slabs(layer)), None)
    if best is None or (layer.frames == 1 and layer.depth == 3):
        return None
    return best if best.estimate_microseconds() < _MAX_TIME_RATIO * estimate_fused_microseconds(layer) else None


def estimate_fused_microseconds(layer: Layer) -> float:
    """For a norm pass and the F(2,3) conv, or with depth 1 the direct one."""
    products = 2 * layer.frames + layer.frames % 2 * (1 if layer.cached else -1) if layer.depth == 3 else layer.frames
    flops = 18 * products * layer.batch * layer.height * layer.width * layer.in_channels * layer.out_channels
    filter_bytes = DTYPE.itemsize * 9 * (layer.depth + layer.products) * layer.in_channels * layer.out_channels
    moved_bytes = filter_bytes + (0 if layer.is_activated else 2 * layer.count_input_bytes())
    microseconds = flops / _FUSED_FLOPS_PER_MICROSECOND + moved_bytes / _HBM_BYTES_PER_MICROSECOND
    return _MICROSECONDS_PER_FUSED_CALL + microseconds / layer.multiprocessors


def can_tile_channels(in_channels: int, out_channels: int) -> bool:
    """Return whether a layer behind an RMS norm may transform both spatial axes."""
    return _MIN_TILED_CHANNELS <= in_channels <= _MAX_TILED_CHANNELS and out_channels >= _MIN_TILED_CHANNELS
