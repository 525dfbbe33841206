"""The input pass of F(4,3) along both spatial axes, for the widest layers.

A position is a tile of 4 x 4 outputs, which has 6 x 6 points and needs no taps. Each voxel is in 4.5 tiles, too many to
normalise it in each, so the input pass reads activations, which the previous layer's output pass can write. A thread
takes two channels.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import (
    delinearize_index,
    get_max_magnitude,
    make_fast_divmod,
    max_over_warp,
    select_value,
)
from avkernels.kernels.hopper.common.conversions import unpack_pair
from avkernels.kernels.hopper.common.copies import load_matrices, load_vector
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.nested import config, staging, voxels, winograd
from avkernels.kernels.hopper.nested.config import ELEMENT_BYTES, INPUT_VECTORS, WARP_CHANNELS, Addresses, Slab
from avkernels.kernels.hopper.nested.winograd import TILE_SIZE
from avkernels.kernels.integers import ceil_div

_SIDE = TILE_SIZE + 2
_POINTS = _SIDE * _SIDE
_VOXEL_BYTES = ELEMENT_BYTES * WARP_CHANNELS


def make_entry(spec: config.TileInputSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(workspace: cute.Tensor, slab: Slab, addresses: Addresses, stream: Any) -> None:
        sizes, warps = slab.sizes, config.count_warps(spec.channels)
        divisors = (make_fast_divmod(warps), make_fast_divmod(sizes.segments)), voxels.make_segment_divisors(sizes)
        tile_inputs(spec, slab, divisors, addresses, Int64(workspace.iterator.toint())).launch(
            grid=(warps * sizes.segments * ceil_div(sizes.columns, TILE_SIZE), 1, 1),
            block=(32, 1, 1),
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    return launch_kernel, (make_fake_workspace(), voxels.make_fake_slab(), make_fake_fields(Addresses, Int64))


@cute.kernel
def tile_inputs(spec: cutlass.Constexpr, slab: Slab, divisors: Any, addresses: Addresses, workspace: Int64) -> None:
    """A block is one warp, which copies 64 channels of a tile's four frames to shared memory."""
    sizes, lane = slab.sizes, cute.arch.lane_idx()
    warp, index, tile = delinearize_index(cute.arch.block_idx()[0], divisors[0])
    segment = voxels.get_segment(sizes, divisors[1], 3, index)
    (staged,), channel = staging.allocate_shared(4 * _POINTS * _VOXEL_BYTES), warp * WARP_CHANNELS + 2 * lane
    staging.wait_for_previous_kernel()
    _stage_tile(spec, slab, addresses, segment, tile, warp, staged)
    divisor_index = (INPUT_VECTORS - 1) * spec.channels + cutlass.min(channel, spec.channels - 2)
    factors = [1.0 / divisor for divisor in load_vector(workspace + Int64(4 * divisor_index), Float32, 2)]
    staging.wait_for_copies()
    position, peak = index * ceil_div(sizes.columns, TILE_SIZE) + tile, Float32(0)
    target = addresses.operands + Int64(ELEMENT_BYTES * (position * 4 * _POINTS * spec.channels + channel))
    for product in cutlass.range(4, unroll=1):  # d2 - d1, d1 + d2, d0 - d2 and d3 - d1
        frame = 0x3012 >> 4 * product & 3
        address = target + Int64(product * ELEMENT_BYTES * spec.channels)
        frame_peak = _transform_product(spec, staged, factors, product, frame, channel, address)
        peak = select_value(lane == frame, frame_peak, peak, Float32)
    voxels.record_peaks(sizes, addresses.peaks, segment, peak, 4)


def _stage_tile(
    spec: Any, slab: Slab, addresses: Addresses, segment: voxels.Segment, tile: Int32, warp: Int32, staged: Int32
) -> None:
    lane = cute.arch.lane_idx()
    for first in range(0, 4 * _POINTS, 32):
        voxel = cutlass.Uint32(first + lane)
        frame, row, column = Int32(voxel // _POINTS), Int32(voxel // _SIDE % _SIDE), Int32(voxel % _SIDE)
        position = segment.frame + frame - slab.sizes.history, TILE_SIZE * segment.line + row - 1
        source, exists = voxels.locate_voxel(
            slab, addresses.x, addresses.cache, segment.batch, *position, TILE_SIZE * tile + column - 1
        )
        count, target = min(4 * _POINTS - first, 32), staged + first * _VOXEL_BYTES
        staging.copy_voxels(source, exists, warp, spec.channels, target, _VOXEL_BYTES, count)


def _transform_product(
    spec: Any, staged: Int32, factors: list[Float32], product: Int32, frame: Int32, channel: Int32, address: Int64
) -> Float32:
    """Store the points of `frame` plus or minus the product's other frame, and return the peak of `frame`."""

    def load_frame(index: Int32) -> list[tuple[Float32, Float32]]:
        first = staged + index * _POINTS * _VOXEL_BYTES + 16 * cute.arch.lane_idx()
        words = [word for voxel in range(0, _POINTS, 4) for word in load_matrices(first + voxel * _VOXEL_BYTES)]
        return [unpack_pair(word, cutlass.BFloat16) for word in words]

    left, right = load_frame(frame), load_frame(0x1221 >> 4 * product & 3)
    sign, peak, points = select_value(product == 1, 1.0, -1.0, Float32), Float32(0), []
    for half, factor in enumerate(factors):
        scaled, signed_factor = [pair[half] * factor for pair in left], sign * factor
        peak = cute.arch.fmax(peak, get_max_magnitude(scaled))
        values = [value + pair[half] * signed_factor for value, pair in zip(scaled, right, strict=True)]
        points.append(winograd.transform_both_axes(winograd.transform_inputs, values))
    predicate = spec.channels % WARP_CHANNELS == 0 or channel < spec.channels
    for point, pair in enumerate(zip(*points, strict=True)):
        staging.store_pair(predicate, address + point * 4 * ELEMENT_BYTES * spec.channels, pair)
    return max_over_warp(peak)
