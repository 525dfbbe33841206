"""The output pass of F(4,3) along both spatial axes, and the RMS norm of its result.

A block takes one tile of one frame, and a thread two channels of it. With a norm, a block has all channels.
"""

import itertools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_silu_in_pairs
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.conversions import pack_pair, unpack_pair
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_if, store_vector
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.nested import staging, voxels, winograd
from avkernels.kernels.hopper.nested.config import (
    ELEMENT_BYTES,
    INPUT_VECTORS,
    MAX_TILE_NORM_CHANNELS,
    Addresses,
    Slab,
    Strides,
    TileOutputSpec,
    count_warps,
)
from avkernels.kernels.hopper.nested.recompute import Recompute, has_dark_frame
from avkernels.kernels.hopper.nested.winograd import TILE_SIZE
from avkernels.kernels.hopper.norm import elements
from avkernels.kernels.integers import ceil_div

_POINTS = (TILE_SIZE + 2) ** 2
_VOXELS = TILE_SIZE**2
_WARPS = 4  # of a block without a norm
_MAX_WARPS = count_warps(MAX_TILE_NORM_CHANNELS)


def make_entry(spec: TileOutputSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(workspace: cute.Tensor, slab: Slab, addresses: Addresses, stream: Any) -> None:
        sizes, channel_warps = slab.sizes, count_warps(slab.sizes.out_channels)
        warps = _WARPS if cutlass.const_expr(spec.norm is None) else channel_warps
        parts, tiles = ceil_div(channel_warps, warps), ceil_div(sizes.columns, TILE_SIZE)
        divisors = (make_fast_divmod(2 * parts), make_fast_divmod(tiles)), voxels.make_segment_divisors(sizes)
        tile_outputs(spec, slab, divisors, addresses, Int64(workspace.iterator.toint())).launch(
            grid=(2 * parts * sizes.positions, 1, 1),
            block=(32 * warps, 1, 1),
            max_number_threads=(32 * _MAX_WARPS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=10,  # if omitted, the DSL queries a GPU while compiling
            use_pdl=True,
            stream=stream,
        )

    return launch_kernel, (make_fake_workspace(), voxels.make_fake_slab(), make_fake_fields(Addresses, Int64))


@cute.kernel
def tile_outputs(spec: cutlass.Constexpr, slab: Slab, divisors: Any, addresses: Addresses, workspace: Int64) -> None:
    sizes = slab.sizes
    part, tile, index = delinearize_index(cute.arch.block_idx()[0], divisors[0])
    segment = voxels.get_segment(sizes, divisors[1], 3, index)
    pair, frame = (part >> 1) * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0], segment.frame + (part & 1)
    # On the cold path, four lanes each take one column of their 8 channels.
    outputs = Recompute(spec, slab, addresses, workspace, segment, frame, TILE_SIZE * tile + (pair & 3), 2 * pair & -8)
    staging.wait_for_previous_kernel()
    if frame >= 0:
        peaks, channel = outputs.load_peaks(), 2 * pair
        words = _transform_tile(outputs, tile, channel)
        is_dark = has_dark_frame(peaks)
        if is_dark | (addresses.y != addresses.activated):
            _store_tile(outputs, addresses.y, tile, channel, words)
        if is_dark:
            cute.arch.sync_warp()
            if (outputs.column < sizes.columns) & (channel < sizes.out_channels):
                outputs.replace_inaccurate_outputs(peaks)
            if cutlass.const_expr(spec.norm is not None):
                cute.arch.sync_warp()
                words = _load_tile(outputs, addresses.y, slab.y, tile, channel)
        if cutlass.const_expr(spec.norm is not None):
            _store_tile(outputs, addresses.activated, tile, channel, _normalize_tile(outputs, channel, words))


def _list_accesses(outputs: Recompute, base: Int64, strides: Strides, tile: Int32, channel: Int32) -> list[Any]:
    """Return whether this thread's pair of each voxel exists, and its address."""
    sizes, segment = outputs.slab.sizes, outputs.segment
    top, left = TILE_SIZE * segment.line, TILE_SIZE * tile
    corner = base + voxels.get_voxel_offset(strides, segment.batch, outputs.frame, top, left)
    corner += Int64(ELEMENT_BYTES * channel)
    row_count = select_value(channel < sizes.out_channels, sizes.rows - top, 0)
    return [
        (
            (row_count > row) & (left + column < sizes.columns),
            corner + ELEMENT_BYTES * (row * strides.row + column * strides.column),
        )
        for row, column in itertools.product(range(TILE_SIZE), repeat=2)
    ]


def _load_tile(outputs: Recompute, base: Int64, strides: Strides, tile: Int32, channel: Int32) -> list[Int32]:
    return [load_if(*access)[0] for access in _list_accesses(outputs, base, strides, tile, channel)]


def _store_tile(outputs: Recompute, base: Int64, tile: Int32, channel: Int32, words: list[Int32]) -> None:
    accesses = _list_accesses(outputs, base, outputs.slab.y, tile, channel)
    for (exists, address), word in zip(accesses, words, strict=True):
        store_if(exists, address, [word])


def _transform_tile(outputs: Recompute, tile: Int32, channel: Int32) -> list[Int32]:
    slab, addresses, segment = outputs.slab, outputs.addresses, outputs.segment
    sizes, stored_channel = slab.sizes, cutlass.min(channel, slab.sizes.out_channels - 2)
    position = segment.index * ceil_div(sizes.columns, TILE_SIZE) + tile
    first = ((outputs.frame - segment.frame) * sizes.positions + position) * sizes.out_channels + stored_channel
    point_stride = 2 * sizes.positions * sizes.out_channels
    offsets = [first + point * point_stride for point in range(_POINTS)]
    words = [load_vector(addresses.sums + ELEMENT_BYTES * Int64(offset))[0] for offset in offsets]
    if outputs.spec.residual:
        residuals = _load_tile(outputs, addresses.residual, slab.residual, tile, channel)
    vector = outputs.workspace + Int64(4 * (INPUT_VECTORS * sizes.in_channels + stored_channel))
    scales, biases = (load_vector(vector + Int64(4 * index * sizes.out_channels), Float32, 2) for index in range(2))
    halves = zip(*(unpack_pair(word, cutlass.Float16) for word in words), strict=True)
    channels = [
        [value * scale + bias for value in winograd.transform_both_axes(winograd.transform_outputs, half)]
        for half, scale, bias in zip(halves, scales, biases, strict=True)
    ]
    results = []
    for index, (low, high) in enumerate(zip(*channels, strict=True)):
        if outputs.spec.residual:
            extra = unpack_pair(residuals[index], BFloat16)
            low, high = low + extra[0], high + extra[1]
        results.append(pack_pair(low, high, BFloat16))
    return results


def _normalize_tile(outputs: Any, channel: Int32, words: list[Int32]) -> list[Int32]:
    norm, slab, addresses = outputs.spec.norm, outputs.slab, outputs.addresses
    channels = slab.sizes.out_channels
    stored_channel = cutlass.min(channel, channels - 2)
    scales = elements.load_optional(addresses.output_scale, stored_channel, norm.scale, 2, 1.0)
    shifts = elements.load_optional(addresses.output_shift, stored_channel, norm.shift, 2, -0.0)
    pairs = [unpack_pair(word, BFloat16) for word in words]
    squares = _sum_over_block([low * low + high * high for low, high in pairs], channel < channels)
    own_factor, results = voxels.get_norm_factor(slab.output_norm, squares / Float32(channels)), []
    for voxel, pair in enumerate(pairs):
        factor = Float32(cute.arch.shuffle_sync(own_factor, voxel))
        values = [value * factor * scale + shift for value, scale, shift in zip(pair, scales, shifts, strict=True)]
        low, high = apply_silu_in_pairs(values) if norm.silu else values
        results.append(pack_pair(low, high, BFloat16))
    return results


@cute.jit
def _sum_over_block(values: list[Float32], exists: Any) -> Float32:
    """Return to lane l the block's sum of `values[l % 16]`, over the threads for which `exists` is true."""
    (partials,), thread = staging.allocate_shared(4 * 32 * _MAX_WARPS), cute.arch.thread_idx()[0]
    store_vector(partials + 4 * thread, [_sum_over_half_warp([select_value(exists, v, 0.0, Float32) for v in values])])
    cute.arch.sync_threads()
    total = Float32(0)
    for index in cutlass.range(thread & 31, cute.arch.block_dim()[0], 32, unroll=4):
        total += load_vector(partials + 4 * index, Float32)[0]
    return total + cute.arch.shuffle_sync_bfly(total, _VOXELS)


def _sum_over_half_warp(values: list[Float32]) -> Float32:
    """In each step, a lane sends half of its values to another and keeps the sums of the other half."""
    while (half := len(values) // 2) > 0:
        is_upper = cute.arch.lane_idx() & half != 0
        values = [
            select_value(is_upper, upper, lower, Float32)
            + cute.arch.shuffle_sync_bfly(select_value(is_upper, lower, upper, Float32), half)
            for lower, upper in zip(values[:half], values[half:], strict=True)
        ]
    return values[0]
