"""Scale, transform and pack the weights. A block takes one output channel, and a thread two input channels of it.
The blocks also zero the peaks that the input pass then updates.

The order is [point][column tile][product][stage of input channels][tap][column][channel], swizzled. Scales are
computed in fp64, which holds the square of any product of a weight and a norm's scale.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Float64, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import make_opaque_address, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_vector
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.nested import staging, winograd
from avkernels.kernels.hopper.nested.config import (
    ELEMENT_BYTES,
    INPUT_VECTORS,
    WARP_CHANNELS,
    FilterAddresses,
    FilterLayout,
    FilterSpec,
    count_warps,
)
from avkernels.kernels.hopper.norm import elements
from avkernels.kernels.hopper.point_gemm.config import ROW_BYTES, TILE_K, get_column_channel
from avkernels.kernels.integers import ceil_div

_MIN_SCALE, _MAX_SCALE = 2.0**-124, 2.0**127


def make_entry(spec: FilterSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(workspace: cute.Tensor, layout: FilterLayout, addresses: FilterAddresses, stream: Any) -> None:
        columns = spec.gemm.tile_n
        kernel = nested_filters(spec, layout, addresses, Int64(workspace.iterator.toint()))
        grid = (columns, ceil_div(layout.out_channels, columns), 1)
        kernel.launch(grid=grid, block=(32 * count_warps(spec.channels), 1, 1), stream=stream)

    layout = FilterLayout(*[Int32(0)] * 4, *[Int64(0)] * 3, *[Float32(0)] * 2)
    return launch_kernel, (make_fake_workspace(), layout, make_fake_fields(FilterAddresses, Int64))


def _count_channel_bytes(spec: FilterSpec) -> int:
    return ELEMENT_BYTES * 9 * spec.gemm.depth


@cute.kernel
def nested_filters(spec: cutlass.Constexpr, layout: FilterLayout, addresses: FilterAddresses, workspace: Int64) -> None:
    weight, bias, scale, shift, packed, peaks = addresses
    thread = cute.arch.thread_idx()[0]
    column, column_tile, _ = cute.arch.block_idx()
    output = column_tile * spec.gemm.tile_n + get_column_channel(column)
    exists = output < layout.out_channels
    warps, channel_bytes = count_warps(spec.channels), _count_channel_bytes(spec)
    staged, partials = staging.allocate_shared(warps * WARP_CHANNELS * channel_bytes, 24 * warps)
    source = weight + Int64(cutlass.min(output, layout.out_channels - 1)) * (spec.channels * channel_bytes)
    _stage_weights(spec, source, staged)
    per_input = _compute_input_vectors(spec, layout, scale, shift, cutlass.min(2 * thread, spec.channels - 2))
    staging.wait_for_copies()

    weights = staged + thread * (2 * channel_bytes)
    energies = _sum_tap_energies(spec, weights, per_input[-1], partials)
    total = sum(energies[1:], energies[0])
    output_scale = _get_output_scale(layout, total)
    factors = [_narrow_scale(Float64(divisor) / Float64(output_scale)) for divisor in per_input[-1]]
    if (output == 0) & (2 * thread < spec.channels):
        for index in cutlass.range_constexpr(INPUT_VECTORS):
            store_vector(workspace + Int64(4 * (index * spec.channels + 2 * thread)), per_input[index])
    if exists & (thread == 0):
        (bias_value,) = load_if(bias != 0, bias + ELEMENT_BYTES * Int64(output) * layout.bias_stride, cutlass.BFloat16)
        target = workspace + Int64(4 * (INPUT_VECTORS * spec.channels + output))
        store_vector(target, [output_scale])
        store_vector(target + Int64(4 * layout.out_channels), [Float32(bias_value)])
        for time in cutlass.range_constexpr(spec.gemm.depth):
            share = select_value(total > 0, Float32(energies[time] / total), 1 / spec.gemm.depth, Float32)
            store_vector(target + Int64(4 * (2 + time) * layout.out_channels), [share])
    _pack_filters(spec, layout, weights, factors, packed)
    block, threads = column_tile * spec.gemm.tile_n + column, 32 * count_warps(spec.channels)
    grid_threads = cute.arch.grid_dim()[1] * spec.gemm.tile_n * threads
    for index in cutlass.range(block * threads + thread, layout.peak_count, grid_threads, unroll=1):
        store_vector(peaks + 4 * Int64(index), [Float32(0)])


def _stage_weights(spec: FilterSpec, source: Int64, staged: Int32) -> None:
    """Each warp copies its own channels. Its last lanes copy its last bytes again."""
    warp, lane = cute.arch.thread_idx()[0] >> 5, cute.arch.lane_idx()
    size, warp_bytes = (channels * _count_channel_bytes(spec) for channels in (spec.channels, WARP_CHANNELS))
    for first in range(0, warp_bytes, 32 * 16):
        offset = warp * warp_bytes + cutlass.min(first + 16 * lane, warp_bytes - 16)
        staging.start_copy(staged + offset, source + Int64(cutlass.min(offset, size - 16)), offset < size)


def _compute_input_vectors(
    spec: FilterSpec, layout: FilterLayout, scale: Int64, shift: Int64, first: Int32
) -> list[Any]:
    """Return the norm's scale, its shift and the activation's divisor, each for two channels."""

    def load_pair(address: Int64, stride: Int64, dtype: str, absent: float) -> list[Float32]:
        indices = [Int64(first + index) * stride for index in range(2)]
        return [Float32(elements.load_optional(address, index, dtype, 1, absent)[0]) for index in indices]

    scales = load_pair(scale, layout.scale_stride, spec.scale, 1.0)
    shifts = load_pair(shift, layout.shift_stride, spec.shift, 0.0)
    sizes = [[cutlass.max(value, -value) / layout.headroom for value in pair] for pair in (scales, shifts)]
    return [scales, shifts, [cutlass.max(a + b, Float32(_MIN_SCALE)) for a, b in zip(*sizes, strict=True)]]


def _load_weight(address: Int32) -> Float32:
    return Float32(load_vector(address, cutlass.BFloat16)[0])


def _narrow_scale(value: Float64) -> Float32:
    return cutlass.min(Float32(value), Float32(_MAX_SCALE))


def _sum_tap_energies(spec: FilterSpec, weights: Int32, divisors: list[Float32], partials: Int32) -> list[Float64]:
    """Return each time tap's sum of squares over the block, with every weight times its channel's divisor."""
    for time in range(spec.gemm.depth):
        total = Float64(0)
        for index, divisor in enumerate(divisors):
            first = weights + index * _count_channel_bytes(spec)
            values = [Float64(_load_weight(first + ELEMENT_BYTES * (9 * time + tap))) for tap in range(9)]
            total += sum((value * value for value in values), Float64(0)) * Float64(divisor) * Float64(divisor)
        store_vector(partials + 24 * (cute.arch.thread_idx()[0] >> 5) + 8 * time, [sum_over_lanes(total, 32)])
    cute.arch.sync_threads()
    warp_offsets = range(0, 24 * count_warps(spec.channels), 24)
    starts = [partials + 8 * time for time in range(spec.gemm.depth)]
    return [sum(load_vector(start + offset, Float64)[0] for offset in warp_offsets) for start in starts]


def _get_output_scale(layout: FilterLayout, total: Float64) -> Float32:
    scale = _narrow_scale(cute.math.sqrt(total) * Float64(layout.output_scale_factor))
    return cutlass.max(scale, Float32(_MIN_SCALE))


def _pack_filters(
    spec: FilterSpec, layout: FilterLayout, weights: Int32, factors: list[Float32], packed: Int64
) -> None:
    gemm = spec.gemm
    channel, (column, column_tile, _) = 2 * cute.arch.thread_idx()[0], cute.arch.block_idx()
    stage_bytes = gemm.taps * gemm.tap_bytes
    product_bytes = spec.stages * stage_bytes
    tile_bytes = spec.gemm.products * product_bytes
    tap_offset = tma.swizzle_offset(column * ROW_BYTES + ELEMENT_BYTES * (channel % TILE_K), ROW_BYTES)
    first = packed + Int64(column_tile) * tile_bytes + Int64(channel // TILE_K * stage_bytes + tap_offset)
    point_bytes = Int64(cute.arch.grid_dim()[1]) * tile_bytes

    def transform_pair(tap: int) -> list[Any]:
        source = weights + ELEMENT_BYTES * tap * layout.column_stride
        return [_transform_tap(spec, layout, source + i * _count_channel_bytes(spec), factors[i]) for i in range(2)]

    def store_points(product: int, tap: int, channels: list[list[Float32]]) -> None:
        address = first + (product * product_bytes + tap * gemm.tap_bytes)
        for pair in zip(*channels, strict=True):
            staging.store_pair(True, address, pair)
            address = make_opaque_address(address + point_bytes) if gemm.taps == 1 else address + point_bytes

    if gemm.taps == 3:
        for tap in range(3):
            for product, channels in enumerate(zip(*transform_pair(tap), strict=True)):
                store_points(product, tap, list(channels))
        return
    for product in range(spec.gemm.products):
        cute.arch.sync_warp()  # so that the weights are loaded again, since they do not fit in registers
        by_channel = zip(*([half[product] for half in transform_pair(tap)] for tap in range(3)), strict=True)
        store_points(product, 0, [_transform_columns(taps) for taps in by_channel])


def _transform_columns(taps: Any) -> list[Float32]:
    return [point for row in zip(*taps, strict=True) for point in winograd.transform_filter(row, winograd.TILE_SIZE)]


def _transform_tap(spec: FilterSpec, layout: FilterLayout, source: Int32, factor: Float32) -> list[list[Float32]]:
    """Return one tap of one channel, by product and point."""
    along_time = []
    for row in range(3):
        first = source + ELEMENT_BYTES * row * layout.row_stride
        g = [_load_weight(first + ELEMENT_BYTES * 9 * time) * factor for time in range(spec.gemm.depth)]
        if spec.gemm.depth == 3:
            ends = (g[0] + g[2]) * 0.5
            g = [ends - g[1] * 0.5, ends + g[1] * 0.5, g[0], g[2]]
        along_time.append(g)
    size = winograd.ROWS if spec.gemm.taps == 3 else winograd.TILE_SIZE
    return [winograd.transform_filter(rows, size) for rows in zip(*along_time, strict=True)]
