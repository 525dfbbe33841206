"""GroupNorm's two passes over an NCDHW tensor. A warp processes one channel's plane.

A plane's tiles are counted from the 64-byte boundary before it, so only its two ends write parts of sectors.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import convert_to_plain_sums, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_if, store_if, store_vector
from avkernels.kernels.hopper.norm import elements
from avkernels.kernels.hopper.norm.config import THREADS, NormSpec
from avkernels.kernels.integers import ceil_div

_WARPS = THREADS // 32
_ALIGNMENT = 32  # elements


def start_sums(
    spec: NormSpec, x: Int64, partials: Int64, batch: Int64, voxels: Int64, count: Int32, stream: Any
) -> None:
    warps = batch * spec.channels * count
    _launch_warps(ncdhw_sums(spec, x, partials, voxels, count, warps), warps, stream)


def start_apply(
    spec: NormSpec, x: Int64, y: Int64, coefficients: Int64, batch: Int64, voxels: Int64, stream: Any
) -> None:
    tiles = ceil_div(voxels + _ALIGNMENT - spec.ncdhw_width, spec.ncdhw_tile)
    warps = batch * spec.channels * tiles
    _launch_warps(ncdhw_apply(spec, x, y, coefficients, voxels, tiles, warps), warps, stream)


def _launch_warps(kernel: Any, warps: Int64, stream: Any) -> None:
    kernel.launch(grid=(ceil_div(warps, _WARPS), 1, 1), block=(THREADS, 1, 1), stream=stream)


@cute.kernel
def ncdhw_sums(spec: cutlass.Constexpr, x: Int64, partials: Int64, voxels: Int64, count: Int32, warps: Int64) -> None:
    warp = warps - 1 - _get_global_warp()  # the end of x is what its producer left in L2
    if warp >= 0:
        plane, part = warp // count, warp % count
        pivot_index = cutlass.min(part * spec.ncdhw_tile + Int64(cute.arch.lane_idx()), voxels - 1)
        pivot = elements.load_floats(x, plane * voxels + pivot_index, spec.dtype, 1)[0]
        distances, squares, summed = Float32(0), Float32(0), Int32(0)
        tile = part
        while tile * spec.ncdhw_tile < voxels + _ALIGNMENT:
            sums = _sum_tile(spec, x, plane, tile, voxels, pivot)
            distances, squares, summed = (distances + sums[0], squares + sums[1], summed + sums[2])
            tile += count
        pair = [sum_over_lanes(each, 32) for each in convert_to_plain_sums(pivot, distances, squares, summed)]
        if cute.arch.lane_idx() == 0:
            store_vector(partials + 16 * warp, pair)


def _sum_tile(spec: NormSpec, x: Int64, plane: Int64, tile: Int64, voxels: Int64, pivot: Float32) -> Any:
    total, squares, summed = Float32(0), Float32(0), Int32(0)
    for in_bounds, _, values in _load_tile(spec, x, plane, tile, voxels):
        distances = [select_value(in_bounds, value - pivot, 0, Float32) for value in values]
        total, squares = sum(distances, total), sum((each * each for each in distances), squares)
        summed += select_value(in_bounds, len(values), 0)
    return total, squares, summed


@cute.kernel
def ncdhw_apply(
    spec: cutlass.Constexpr, x: Int64, y: Int64, coefficients: Int64, voxels: Int64, tiles: Int64, warps: Int64
) -> None:
    warp = _get_global_warp()
    if warp < warps:
        _apply_tile(spec, x, y, coefficients, warp // tiles, warp % tiles, voxels)


def _apply_tile(
    spec: NormSpec, x: Int64, y: Int64, coefficients: Int64, plane: Int64, tile: Int64, voxels: Int64
) -> None:
    loaded = _load_tile(spec, x, plane, tile, voxels)
    first = plane + plane // spec.channels * (2 * spec.channels)
    mean, factor, shift = (
        elements.load_floats(coefficients, first + i * spec.channels, "float32", 1)[0] for i in range(3)
    )
    for in_bounds, offset, values in loaded:
        results = [(value - mean) * factor + shift for value in values]
        store_if(in_bounds, y + offset, elements.round_activated(spec, results))


def _get_global_warp() -> Int64:
    return Int64(cute.arch.block_idx()[0]) * _WARPS + Int64(cute.arch.thread_idx()[0] >> 5)


def _load_tile(
    spec: NormSpec, x: Int64, plane: Int64, tile: Int64, voxels: Int64
) -> list[tuple[Any, Int64, list[Float32]]]:
    """For each of this thread's loads: whether it lies in the plane, its offset in bytes, and its values."""
    width, size, dtype = spec.ncdhw_width, spec.element_bytes, DTYPES[spec.dtype]
    start = plane * voxels
    first = (start & -_ALIGNMENT) + tile * spec.ncdhw_tile + Int64(cute.arch.lane_idx() * width)
    left = Int32(cutlass.min(start + voxels - first, Int64(spec.ncdhw_tile)))
    steps = range(0, spec.ncdhw_tile, 32 * width)
    accesses = [((left > step) & (first >= start if step == 0 else True), size * first + size * step) for step in steps]
    access = (Int32, width // 2) if width > 1 and size == 2 else (dtype, width)
    loaded = [load_if(in_bounds, x + offset, *access) for in_bounds, offset in accesses]
    return [(*location, convert_to_float32(words, dtype)) for location, words in zip(accesses, loaded, strict=True)]
