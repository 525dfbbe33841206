"""GroupNorm + SiLU in three launches. Sums are taken in a fixed order, so every run gives the same bits.

| kernel | a block | writes |
|---|---|---|
| `group_sums` | strides over one clip | a (sum, sum of squares) pair for each run of channels |
| `group_coefficients` | adds up one group's pairs | mean, factor, shift and any multiplier for each of its channels |
| `group_apply` | a range of voxels | the result |

A thread processes fixed channels. It sums their distances from its own first value in fp32, and only
then widens to plain fp64 sums, so neither a large mean nor an outlier cancels. The first launch is skipped if the
kernel that produced x has already written the pairs. They are stored as [clip][run][partial], so a group's are
contiguous. group_ncdhw.py has the first and the last kernel for NCDHW. The caller gets only the
coefficients if `y` is 0, and supplies them if `count` is 0.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Float64, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import convert_to_plain_sums, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.copies import load_vector, store_if, store_vector
from avkernels.kernels.hopper.common.placeholders import make_fake_5d_tensor
from avkernels.kernels.hopper.norm import elements, group_ncdhw, scaling
from avkernels.kernels.hopper.norm.config import THREADS, NormSpec
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.scaling import get_radius

_SUM_LOADS = 8


def make_entry(spec: NormSpec) -> tuple[Any, tuple[Any, ...]]:
    block, threads = (spec.lanes, spec.voxels_per_step, 1), _count_coefficient_threads(spec)

    @cute.jit
    def launch_kernel(
        x: cute.Tensor,
        y: Int64,
        scale: Int64,
        shift: Int64,
        partials: Int64,
        coefficients: Int64,
        voxels: Int64,
        count: Int32,
        eps: Float32,
        stream: Any,
    ) -> None:
        batch, source = x.shape[0], x.iterator.toint()
        if count > 0:
            if cutlass.const_expr(spec.ncdhw_width):
                group_ncdhw.start_sums(spec, source, partials, batch, voxels, count, stream)
            elif cutlass.const_expr(not spec.has_partials):
                sums = group_sums(spec, source, partials, voxels, count)
                sums.launch(grid=(batch * count, 1, 1), block=block, stream=stream)
            finish = group_coefficients(spec, partials, scale, shift, coefficients, voxels, count, eps)
            finish.launch(grid=(batch * spec.groups, 1, 1), block=(threads, 1, 1), stream=stream)
        if y != 0:
            if cutlass.const_expr(spec.ncdhw_width):
                group_ncdhw.start_apply(spec, source, y, coefficients, batch, voxels, stream)
            else:
                blocks = Int32(ceil_div(voxels, spec.voxels_per_block))
                apply = group_apply(spec, source, y, coefficients, voxels, blocks)
                apply.launch(grid=(batch * blocks, 1, 1), block=block, stream=stream)

    return launch_kernel, (make_fake_5d_tensor(spec.dtype), *[Int64(0)] * 6, Int32(0), Float32(0))


def _count_coefficient_threads(spec: NormSpec) -> int:
    """A conv writes tens of thousands of partials."""
    return 1024 if spec.has_partials else THREADS


@cute.kernel
def group_sums(spec: cutlass.Constexpr, x: Int64, partials: Int64, voxels: Int64, count: Int32) -> None:
    lane, row, _ = cute.arch.thread_idx()
    block = cute.arch.block_idx()[0]
    runs = spec.width // spec.channels_per_sum
    # Counted from the clip's end, which its producer left in L2; `group_apply` then finds the start there.
    last = (Int64(block // count + 1) * voxels - 1) * spec.channels + lane * spec.width
    tile = _SUM_LOADS * spec.voxels_per_step
    first = Int64(block % count) * tile + row
    pivots = _load_voxel(spec, x, last, cutlass.min(first, voxels - 1))[:: spec.channels_per_sum]
    moments = cute.make_rmem_tensor((2, runs), Float32)
    moments.fill(0.0)
    voxel_count = Int32(0)
    start = first
    while start < voxels:
        voxel_count += _accumulate_moments(spec, x, last, start, voxels, pivots, moments)
        start += Int64(count) * tile

    layout = cute.make_layout((2, spec.channels // spec.channels_per_sum, spec.voxels_per_step))
    sums = cutlass.memory.SmemAllocator().allocate_tensor(Float64, layout, 16)
    for run in cutlass.range_constexpr(runs):
        value_count = voxel_count * spec.channels_per_sum
        total, squares = convert_to_plain_sums(pivots[run], moments[0, run], moments[1, run], value_count)
        sums[0, lane * runs + run, row], sums[1, lane * runs + run, row] = total, squares
    cute.arch.sync_threads()
    outputs = 2 * spec.channels // spec.channels_per_sum
    for output in cutlass.range(row * spec.lanes + lane, outputs, spec.lanes * spec.voxels_per_step):
        moment = Float64(0)
        for other in cutlass.range(spec.voxels_per_step, unroll=4):
            moment += sums[output % 2, output // 2, other]
        pair_index = (Int64(block // count) * (outputs // 2) + output // 2) * count + block % count
        store_vector(partials + 16 * pair_index + 8 * (output % 2), [moment])


def _load_voxel(spec: NormSpec, x: Int64, last: Int64, distance: Int64) -> list[Float32]:
    return elements.load_floats(x, last - distance * spec.channels, spec.dtype, spec.width)


def _accumulate_moments(
    spec: NormSpec, x: Int64, last: Int64, start: Int64, voxels: Int64, pivots: list[Float32], moments: cute.Tensor
) -> Int32:
    """Add this thread's part of one tile to `moments`, and return its voxel count."""
    indices = [start + step * spec.voxels_per_step for step in range(_SUM_LOADS)]
    loaded = [_load_voxel(spec, x, last, cutlass.min(index, voxels - 1)) for index in indices]
    for run, pivot in enumerate(pivots):
        tile_sum, tile_squares = Float32(0), Float32(0)
        for index, voxel in zip(indices, loaded, strict=True):
            for value in voxel[run * spec.channels_per_sum : (run + 1) * spec.channels_per_sum]:
                distance = select_value(index < voxels, value - pivot, 0.0, Float32)
                tile_sum, tile_squares = tile_sum + distance, tile_squares + distance * distance
        moments[0, run] += tile_sum
        moments[1, run] += tile_squares
    return Int32(cutlass.min(ceil_div(voxels - start, spec.voxels_per_step), Int64(_SUM_LOADS)))


@cute.kernel
def group_coefficients(
    spec: cutlass.Constexpr,
    partials: Int64,
    scale: Int64,
    shift: Int64,
    coefficients: Int64,
    voxels: Int64,
    count: Int32,
    eps: Float32,
) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    clip, group = Int64(block // spec.groups), block % spec.groups
    size = spec.group_size
    pair_count, threads = count * (size // spec.channels_per_sum), _count_coefficient_threads(spec)
    total, squares = Float64(0), Float64(0)
    for first in cutlass.range(thread, pair_count, _SUM_LOADS * threads, unroll=1):
        step_total, step_squares = _add_pairs(partials + 16 * Int64(block) * pair_count, first, threads, pair_count)
        total, squares = total + step_total, squares + step_squares

    warps = cutlass.memory.SmemAllocator().allocate_tensor(Float64, cute.make_layout((2, threads // 32)), 16)
    total, squares = sum_over_lanes(total, 32), sum_over_lanes(squares, 32)
    if thread % 32 == 0:
        warps[0, thread // 32], warps[1, thread // 32] = total, squares
    cute.arch.sync_threads()
    total = sum_over_lanes(warps[0, thread % (threads // 32)], threads // 32)
    squares = sum_over_lanes(warps[1, thread % (threads // 32)], threads // 32)

    values = Float64(voxels * size)
    mean = total / values
    variance = Float32(squares / values - mean * mean)
    factor = cute.math.rsqrt(cutlass.max(variance, Float32(0)) + eps)
    for channel in cutlass.range(group * size + thread, (group + 1) * size, threads, unroll=1):
        (channel_scale,) = elements.load_optional(scale, channel, spec.scale, 1, 1.0)
        (channel_shift,) = elements.load_optional(shift, channel, spec.shift, 1, 0.0)
        address = coefficients + (clip * (3 + spec.is_scaled) * spec.channels + channel) * 4
        store_vector(address, [Float32(mean)])
        store_vector(address + 4 * spec.channels, [factor * channel_scale])
        store_vector(address + 8 * spec.channels, [Float32(channel_shift)])
        if cutlass.const_expr(spec.is_scaled):
            multiplier = scaling.get_channel_multiplier(get_radius(spec.groups), channel_scale, channel_shift)
            store_vector(address + 12 * spec.channels, [multiplier])


def _add_pairs(pairs: Int64, first: Int32, stride: int, end: Int32) -> list[Any]:
    """Return the sum of this thread's next `_SUM_LOADS` pairs."""
    totals = [Float64(0), Float64(0)]
    for step in range(_SUM_LOADS):
        index = first + step * stride
        for moment, value in enumerate(load_vector(pairs + 16 * Int64(cutlass.min(index, end - 1)), Float64, 2)):
            totals[moment] += select_value(index < end, value, 0.0, Float64)
    return totals


@cute.kernel
def group_apply(spec: cutlass.Constexpr, x: Int64, y: Int64, coefficients: Int64, voxels: Int64, blocks: Int32) -> None:
    _apply_block(spec, x, y, coefficients, voxels, blocks)


def _apply_block(spec: NormSpec, x: Int64, y: Int64, coefficients: Int64, voxels: Int64, blocks: Int32) -> None:
    lane, row, _ = cute.arch.thread_idx()
    block = cutlass.Uint32(cute.arch.block_idx()[0])
    clip, column = Int64(block // cutlass.Uint32(blocks)), lane * spec.width
    first = Int64(block % cutlass.Uint32(blocks)) * spec.voxels_per_block + row
    rows = [first + step * spec.voxels_per_step for step in range(spec.steps)]
    starts = [(clip * voxels + cutlass.min(row, voxels - 1)) * spec.channels + column for row in rows]
    loaded = [elements.load_floats(x, start, spec.dtype, spec.width) for start in starts]
    count = 3 + spec.is_scaled
    means, factors, shifts, *multipliers = (
        elements.load_floats(coefficients, (clip * count + index) * spec.channels + column, "float32", spec.width)
        for index in range(count)
    )
    for row, start, voxel in zip(rows, starts, loaded, strict=True):
        values = [(value - mean) * a + b for value, mean, a, b in zip(voxel, means, factors, shifts, strict=True)]
        store_if(row < voxels, y + start * spec.output_bytes, elements.round_activated(spec, values, *multipliers))
