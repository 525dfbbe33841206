"""Select the tile config of a Hopper conv: list the candidates that can run, and rank them by estimated cycles."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.hopper.conv.arguments import Extents
from avkernels.kernels.hopper.conv.config import ConvSpec, FusedRms, Method, StoreMode, TileConfig
from avkernels.kernels.hopper.spec import VECTOR_BYTES, get_dtype_name
from avkernels.kernels.integers import ceil_div, round_up

# (method, input channels per stage, strips): the available (mma_m_count, tile_n), from the widest that fit in
# registers to those for thin layers and small volumes. Channels-last stages of 16 serve thin and ragged inputs.
_TILE_SHAPES: dict[tuple[Method, int, int], list[tuple[int, int]]] = {
    ("direct", 32, 1): [(1, 256), (2, 192), (2, 160), (2, 128), (4, 96), (1, 192), (1, 128), (2, 96), (2, 80), (1, 64)],
    ("direct", 16, 1): [(2, 160), (1, 128), (2, 96), (2, 48), (2, 16)],
    ("direct", 16, 2): [(1, 192), (1, 128)],
    ("direct", 16, 4): [(1, 256), (2, 128), (2, 96), (4, 64), (1, 64), (2, 48), (2, 16)],
    ("winograd", 32, 1): [(1, 192), (1, 160), (1, 128), (2, 96), (1, 96), (2, 80), (2, 64), (1, 64)],
    ("winograd", 16, 1): [(1, 160), (1, 128), (2, 96), (2, 80)],
    ("winograd", 16, 2): [(1, 192), (1, 160)],
    ("winograd", 16, 4): [(1, 192), (1, 160), (1, 128), (2, 96), (2, 80), (2, 64)],
    ("stacked", 32, 1): [(2, 32), (2, 16), (2, 8)],
    ("stacked", 16, 4): [(2, 16)],
}
_SPECIALIZED_TILES = [
    TileConfig(2, 96, 32, "winograd", pixel_stages=4, is_ping_pong=True),
    TileConfig(2, 96, 32, taps_per_stage=9, pixel_stages=8, is_ping_pong=True),  # fits only an upsampler's four taps
    TileConfig(2, 192, 32, pixel_stages=6, is_ping_pong=True),
    TileConfig(2, 8, 32, "stacked", taps_per_stage=9, pixel_stages=8, stacks_columns=True),
]
_STRIDED_TILE_CHANNELS = 256, 160, 128, 96, 64
_MIN_WEIGHT_STAGES = 3
_PREFERRED_WEIGHT_STAGES = 5
_SMALL_STAGE_BYTES = 20 * 1024
_MAX_ACCUMULATORS_WITH_FUSION = 128  # group sums, or a residual with unaligned NCDHW stores
_MAX_PING_PONG_NORM_CHANNELS = 96  # wider tiles spill

_MMA_K_BYTES = 32

# Per multiprocessor.
_SMEM_BYTES_PER_CYCLE = 128
_HBM_BYTES_PER_CYCLE = 13
# The remaining constants are fitted to timings of the likely candidates on random shapes.
_SMEM_BOUND_FACTOR = 0.824  # the fraction of shared memory's busy cycles that is a lower bound
_TMA_OVERHEAD_FACTOR = 0.281  # the fraction of TMA's busy cycles that is not overlapped
_CYCLES_PER_TRANSPOSED_STAGE = 189
_CYCLES_PER_WINOGRAD_BYTE = 0.0068  # of a halo tile
_CYCLES_PER_STACKED_PASS = {False: 204, True: 292}  # by whether the tile reads NCDHW
_CYCLES_PER_TMA_ROW = {False: 0.69, True: 5.83}
_CYCLES_PER_TMA_CHANNEL = 0.047  # of a channels-last row
_PROLOGUE_CYCLES_PER_ROW = 4.0
_PROLOGUE_CYCLES_PER_WEIGHT_BYTE = 0.0051
# Of the packing kernel, per pair of channels and beyond a direct conv's, by whether it checks the tap balance.
_CYCLES_PER_WINOGRAD_FILTER = {False: 0.02, True: 0.13}
_CYCLES_PER_TILE = 594
_CYCLES_PER_PING_PONG_TILE = 500
_PING_PONG_WINOGRAD_FACTOR = 1.12  # its epilogue and its transform compete with the wgmmas for shared memory
_CYCLES_PER_OUTPUT = {
    StoreMode.NDHWC_VECTOR: 0.055,
    StoreMode.NCDHW_TMA: 0.068,
    StoreMode.NCDHW_UNALIGNED: 0.051,
    StoreMode.NDHWC_UNALIGNED: 0.102,
    StoreMode.SCALAR: 0.102,
}
_CYCLES_PER_STACKED_OUTPUT = 0.097
# Partial sector writes to L2 are slow. A tile row of 16 pixels has no whole sector unless it is aligned.
_CYCLES_PER_STORED_OUTPUT = {StoreMode.NDHWC_UNALIGNED: 0.029, StoreMode.SCALAR: 0.548}
_CYCLES_PER_SPLIT_OUTPUT = {StoreMode.NCDHW_TMA: 0.116, StoreMode.NCDHW_UNALIGNED: 0.186}
_CYCLES_PER_COPIED_INPUT = 0.207
_CYCLES_PER_NORMALIZED_OUTPUT = 0.1
_CYCLES_PER_SUMMED_OUTPUT = 0.05


class LayoutOption(NamedTuple):
    """An input layout that tiles can read, and the fastest store mode for y and the residual with that layout."""

    is_channels_first: bool
    store_mode: StoreMode


class TileProblem(NamedTuple):
    """`rms` and `group_sums` request epilogue fusions. A config that cannot fuse them is charged for a norm pass.

    `dtype` and `is_scaled` are those of ConvSpec.
    """

    extents: Extents
    dtype: torch.dtype
    layout_options: tuple[LayoutOption, ...]
    algorithm: str = "auto"
    residual: bool = False
    copies_border: bool = False
    upsample: bool = False
    rms: FusedRms | None = None
    group_sums: bool = False
    is_scaled: bool = False
    stride: int = 1
    activation: str | None = None
    checks_tap_balance: bool = False


class Candidate(NamedTuple):
    """With `swaps_axes` the kernel swaps H and W, so that its tile's long side lies along W."""

    spec: ConvSpec
    swaps_axes: bool


@Overridable
def select_config(problem: TileProblem, tiles: Sequence[TileConfig] | None = None) -> Candidate:
    return min(list_candidates(problem, tiles), key=lambda candidate: estimate_cycles(problem, candidate))


def list_candidates(problem: TileProblem, tiles: Sequence[TileConfig] | None = None) -> Iterator[Candidate]:
    tiles = tiles or (list_tf32_tile_configs() if problem.dtype == torch.float32 else list_tile_configs())
    for (is_ncdhw, store_mode), tile in itertools.product(problem.layout_options, tiles):
        is_requested = problem.algorithm in ("auto", "winograd" if tile.is_winograd else "direct")
        if (
            is_requested
            and (tile.is_channels_first, tile.stride) == (is_ncdhw, problem.stride)
            and _supports_problem(tile, problem, store_mode)
        ):
            spec = _make_spec(problem, tile, store_mode)
            is_unaligned = spec.store_mode == StoreMode.NCDHW_UNALIGNED
            spills = is_unaligned and spec.residual and tile.accumulator_count > _MAX_ACCUMULATORS_WITH_FUSION
            if spec.weight_stages >= _MIN_WEIGHT_STAGES and not spills:
                yield Candidate(spec, False)
                if store_mode == StoreMode.NDHWC_VECTOR:
                    yield Candidate(spec, True)


def _supports_problem(tile: TileConfig, problem: TileProblem, store_mode: StoreMode) -> bool:
    if tile.stacks_columns and (problem.upsample or problem.extents.out_channels > tile.channel_count):
        return False
    if tile.is_ping_pong and store_mode != StoreMode.NDHWC_VECTOR:
        return False
    if tile.is_ping_pong and problem.rms and tile.tile_n > _MAX_PING_PONG_NORM_CHANNELS:
        return False
    return problem.extents.depth == 3 or tile.method == "direct"


@functools.cache
def list_tile_configs() -> list[TileConfig]:
    configs = []
    for (method, tile_k, strips), shapes in _TILE_SHAPES.items():
        for mma_m_count, tile_n in shapes:
            tile = TileConfig(mma_m_count, tile_n, tile_k, method, strips)
            if 9 * tile.mma_n * tile.row_bytes <= _SMALL_STAGE_BYTES:
                tile = replace(tile, taps_per_stage=9)
            if tile.is_channels_first and tile.accumulator_count <= 128 and tile.mma_n < 256:
                tile = replace(tile, producer_groups=2)
            configs.append(_select_pixel_stages(tile))
    configs += _SPECIALIZED_TILES
    return configs + [_select_pixel_stages(TileConfig(1, n, 32, stride=2)) for n in _STRIDED_TILE_CHANNELS]


@functools.cache
def list_tf32_tile_configs() -> list[TileConfig]:
    """Return the channels-last tiles with half the channels in a stage, which keeps their layout in bytes."""
    tiles = (tile for tile in list_tile_configs() if not tile.is_channels_first)
    return [replace(tile, tile_k=tile.tile_k // 2, element_bytes=4) for tile in tiles]


def _select_pixel_stages(tile: TileConfig) -> TileConfig:
    """Return `tile` with the most pixel stages that leave enough stages for the weights."""
    stage_counts = (3, 2) if tile.is_channels_first or tile.stride == 2 else (6, 4, 3)
    *deeper, shallowest = (replace(tile, pixel_stages=stages) for stages in stage_counts)
    store_mode = StoreMode.NCDHW_TMA if tile.is_channels_first else StoreMode.NDHWC_VECTOR
    weight_stages = _MIN_WEIGHT_STAGES if tile.stride == 2 else _PREFERRED_WEIGHT_STAGES
    return next((t for t in deeper if ConvSpec(t, "", store_mode).weight_stages >= weight_stages), shallowest)


@functools.lru_cache(64)
def count_passes_per_group(extents: Extents, method: Method, group_frames: int) -> list[tuple[int, int]]:
    """Return (2-D convolutions per frame group, number of such groups) pairs, in the kernel scheduler's order."""

    def is_frame_nonzero(position: int) -> bool:
        return bool(extents.replicates_time) or -extents.cached <= position - extents.history < input_frames

    input_frames = max(extents.frames, extents.stored_frames)

    def count_passes(group: int) -> int:
        first = group * group_frames
        if method != "winograd":
            last = (min(first + group_frames, extents.frames) - 1) * extents.time_stride + extents.depth
            return sum(is_frame_nonzero(position) for position in range(first * extents.time_stride, last))
        first -= extents.frames % 2
        d0, d1, d2, d3 = (is_frame_nonzero(first + tap) for tap in range(4))
        return 2 * (d1 or d2) + (first >= 0 and (d0 or d2)) + (d1 or d3)

    groups = ceil_div(extents.frames, group_frames)
    starts = sorted({0, *(min(group, groups) for group in (1, 2)), groups - 1, groups})  # the middle ones are all alike
    return sorted(((count_passes(start), stop - start) for start, stop in itertools.pairwise(starts)), reverse=True)


def count_executed_flops(extents: Extents, spec: ConvSpec) -> int:
    """Count the multiplies and adds on real pixels and channels, without tile padding."""
    tile = spec.tile
    per_product = (
        2 * spec.phases * spec.taps_per_axis**2 * extents.in_channels * extents.out_channels * (1 + 2 * tile.is_stacked)
    )
    total = sum(count * groups for count, groups in count_passes_per_group(extents, tile.method, tile.group_frames))
    return extents.batch * extents.height * extents.width * per_product * total


def count_tiles_per_frame(extents: Extents, tile: TileConfig) -> int:
    """The count is rounded up to whole clusters."""
    count = ceil_div(extents.height, tile.height) * ceil_div(extents.width, tile.width)
    return ceil_div(count, tile.cluster_size) * tile.cluster_size


def get_oriented_extents(extents: Extents, candidate: Candidate) -> Extents:
    if not candidate.swaps_axes:
        return extents
    swapped = extents._replace(height=extents.width, width=extents.height)
    return swapped._replace(stored_height=extents.stored_width, stored_width=extents.stored_height)


def estimate_cycles(problem: TileProblem, candidate: Candidate) -> float:
    """For the busiest multiprocessor, including the separate pass of a norm that is not fused."""
    spec, tile, extents = candidate.spec, candidate.spec.tile, get_oriented_extents(problem.extents, candidate)
    element_bytes = problem.dtype.itemsize
    n_tile_count = ceil_div(extents.out_channels, tile.tile_n)
    per_group = extents.batch * count_tiles_per_frame(extents, tile) * spec.phases * n_tile_count
    outputs = min(tile.group_frames, max(extents.frames, tile.frames)) * tile.height * tile.width * tile.tile_n
    norm_cycles = _CYCLES_PER_NORMALIZED_OUTPUT * (1 + spec.residual) * bool(spec.rms)
    norm_cycles += _CYCLES_PER_SUMMED_OUTPUT * spec.group_sums
    per_output = _CYCLES_PER_OUTPUT[spec.store_mode] + _CYCLES_PER_STACKED_OUTPUT * tile.is_stacked + norm_cycles
    epilogue = _CYCLES_PER_TILE + outputs * per_output
    product = ceil_div(extents.in_channels, tile.tile_k) * _estimate_stage_cycles(spec, element_bytes)
    product += tile.is_stacked * _CYCLES_PER_STACKED_PASS[tile.is_channels_first]
    product *= _PING_PONG_WINOGRAD_FACTOR if tile.is_ping_pong and tile.is_winograd else 1
    # The first loads are not overlapped.
    total = _PROLOGUE_CYCLES_PER_ROW * tile.halo_pixels * tile.slots
    total += _PROLOGUE_CYCLES_PER_WEIGHT_BYTE * spec.taps * spec.tap_bytes
    filter_count = tile.is_winograd * extents.in_channels * extents.out_channels * spec.phases
    total += _CYCLES_PER_WINOGRAD_FILTER[problem.checks_tap_balance] * filter_count
    tile_count = 0
    for count, groups in count_passes_per_group(problem.extents, tile.method, tile.group_frames):
        previous_tile_count, tile_count = tile_count, tile_count + groups * per_group
        waves = ceil_div(tile_count, extents.multiprocessors) - ceil_div(previous_tile_count, extents.multiprocessors)
        if tile.is_ping_pong:  # one warpgroup takes twice as long for an epilogue, which the other's tile overlaps
            total += waves * (max(count * product, count * product / 2 + epilogue) + _CYCLES_PER_PING_PONG_TILE)
        else:
            total += waves * (count * product + epilogue)
    total += 2 * epilogue * tile.is_ping_pong
    passes = 2 * (problem.rms != spec.rms) + (problem.group_sums != spec.group_sums)
    stored = extents.batch * extents.out_channels * extents.frames * extents.height * extents.width * spec.phases
    splits_sectors = tile.strips == 2 and (spec.store_mode == StoreMode.NCDHW_UNALIGNED or extents.width % 16 != 0)
    per_stored = _CYCLES_PER_STORED_OUTPUT.get(spec.store_mode, 0)
    per_stored += splits_sectors * _CYCLES_PER_SPLIT_OUTPUT.get(spec.store_mode, 0)
    total += stored * per_stored / min(tile_count, extents.multiprocessors)
    if len(problem.layout_options) > 1:
        copied_count = _count_copied_inputs(extents, tile.is_channels_first, element_bytes)
        total += _CYCLES_PER_COPIED_INPUT * copied_count / extents.multiprocessors
    return total + passes * spec.output_bytes * stored / (_HBM_BYTES_PER_CYCLE * extents.multiprocessors)


def _count_copied_inputs(extents: Extents, is_ncdhw: bool, element_bytes: int) -> int:
    padded, other = (extents.width, extents.in_channels) if is_ncdhw else (extents.in_channels, extents.width)
    line_count = extents.batch * extents.stored_frames * extents.height * other
    return line_count * round_up(padded, VECTOR_BYTES // element_bytes)


def _make_spec(problem: TileProblem, tile: TileConfig, store_mode: StoreMode) -> ConvSpec:
    store_mode = store_mode if tile.tile_n % 16 == 0 else StoreMode.SCALAR
    can_fuse = store_mode == StoreMode.NDHWC_VECTOR and not tile.is_stacked
    rms = problem.rms if can_fuse and problem.extents.out_channels <= tile.tile_n else None
    can_sum = (
        can_fuse
        and not tile.is_ping_pong
        and tile.tile_n % 32 == 0
        and tile.accumulator_count <= _MAX_ACCUMULATORS_WITH_FUSION
    )
    options = problem.residual, problem.copies_border, problem.upsample
    fusions = rms, problem.group_sums and can_sum
    return ConvSpec(
        tile,
        get_dtype_name(problem.dtype),
        store_mode,
        *options,
        *fusions,
        problem.is_scaled,
        activation=problem.activation,
    )


def _estimate_stage_cycles(spec: ConvSpec, element_bytes: int) -> float:
    """For all taps of one stage of input channels. The bottleneck is the tensor cores, shared memory or TMA."""
    tile = spec.tile
    wgmmas = spec.taps * tile.tile_k * element_bytes // _MMA_K_BYTES * tile.warpgroups * tile.mma_m_count
    halo, loads = tile.halo_pixels * tile.row_bytes, 1.5 if tile.is_winograd else tile.stride
    fetched = loads * (tile.raw_bytes or halo)
    transformed = (loads + 1) * halo if tile.is_winograd or tile.is_channels_first else 0
    shared_bytes = wgmmas * _MMA_K_BYTES * (64 + tile.mma_n) + spec.taps * spec.tap_bytes + fetched + transformed
    rows = loads * (tile.halo_box[0] * tile.tile_k if tile.is_channels_first else tile.halo_pixels)
    channel_cycles = 0 if tile.is_channels_first else _CYCLES_PER_TMA_CHANNEL * tile.tile_k
    tma_cycles = rows * (_CYCLES_PER_TMA_ROW[tile.is_channels_first] + channel_cycles)
    bound_cycles = max(wgmmas * tile.mma_n / 2, _SMEM_BOUND_FACTOR * shared_bytes / _SMEM_BYTES_PER_CYCLE, tma_cycles)
    # At the power limit, moving bytes costs time even where it is not the bottleneck.
    cycles = bound_cycles + _TMA_OVERHEAD_FACTOR * tma_cycles + _CYCLES_PER_TRANSPOSED_STAGE * tile.is_channels_first
    return cycles + _CYCLES_PER_WINOGRAD_BYTE * halo * tile.is_winograd
