"""The addresses, padding and norm factor of a slab's voxels."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.placeholders import make_fake_fields
from avkernels.kernels.hopper.nested.config import (
    ELEMENT_BYTES,
    PEAKS_PER_SEGMENT,
    NormLimits,
    Slab,
    SlabSizes,
    Strides,
)


class Segment(NamedTuple):
    """`index` counts from the slab's first segment. `frame` is the group's first, or -1 before an unpaired frame."""

    index: Int32
    batch: Int32
    line: Int32
    frame: Int32


def make_fake_slab() -> Slab:
    sizes, strides = make_fake_fields(SlabSizes, Int32), make_fake_fields(Strides, Int64)
    limits = make_fake_fields(NormLimits, Float32)
    return Slab(sizes, strides, strides, strides, strides, limits, limits)


def make_segment_divisors(sizes: SlabSizes) -> tuple[Any, Any]:
    return make_fast_divmod(sizes.frame_groups), make_fast_divmod(sizes.lines)


def get_segment(sizes: SlabSizes, divisors: Any, depth: int, index: Int32) -> Segment:
    """Pairs of frames are counted from the end of the clip."""
    group, line, batch = delinearize_index(sizes.first_segment + index, divisors)
    return Segment(index, batch, line, group if depth == 1 else 2 * group - (sizes.frames & 1))


def get_voxel_offset(strides: Strides, batch: Any, frame: Any, row: Any, column: Any) -> Int64:
    """In bytes."""
    clip = Int64(batch) * strides.batch + Int64(frame) * strides.frame
    return ELEMENT_BYTES * (clip + Int64(row) * strides.row + Int64(column) * strides.column)


def locate_voxel(slab: Slab, x: Int64, cache: Int64, batch: Int32, frame: Int32, row: Int32, column: Int32) -> Any:
    """Return a voxel's address, which is always valid, and False if the voxel is zero padding."""
    sizes = slab.sizes
    stored = cutlass.min(cutlass.max(frame, -sizes.cached), sizes.frames - 1)
    row, row_exists = _resolve_padding(sizes, row, sizes.rows)
    column, column_exists = _resolve_padding(sizes, column, sizes.columns)
    in_x = x + get_voxel_offset(slab.x, batch, stored, row, column)
    in_cache = cache + get_voxel_offset(slab.cache, batch, stored + sizes.cached, row, column)
    exists = ((stored == frame) | (sizes.replicates_time != 0)) & row_exists & column_exists
    return select_value(stored < 0, in_cache, in_x, Int64), exists


def _resolve_padding(sizes: SlabSizes, index: Int32, size: Int32) -> tuple[Int32, Boolean]:
    nearest = select_value(index < 0, sizes.reflects, select_value(index >= size, size - 1 - sizes.reflects, index))
    return nearest, (nearest == index) | ((sizes.copies_border != 0) & (index <= size))


def get_norm_factor(limits: NormLimits, mean_square: Float32) -> Float32:
    """Return one over a voxel's root mean square, with the norm's epsilon and floor. NaN is propagated."""
    mean_square += limits.eps
    floor = limits.min_mean_square
    return cute.math.rsqrt(select_value(mean_square < floor, floor, mean_square, Float32), fastmath=True)


def get_peak_address(sizes: SlabSizes, peaks: Int64, segment: Segment) -> Int64:
    """A segment has the fp32 peak activation of each frame that it reads."""
    return peaks + 4 * PEAKS_PER_SEGMENT * Int64(sizes.first_segment + segment.index)


def record_peaks(sizes: SlabSizes, peaks: Int64, segment: Segment, peak: Float32, count: int) -> None:
    """Raise `count` adjacent peaks in one request to L2, a lane for each. A maximum does not depend on their order."""
    lane, address = cute.arch.lane_idx(), get_peak_address(sizes, peaks, segment)
    code = "{ .reg .pred p; setp.lt.s32 p, {$r2}, 0; @p red.relaxed.gpu.global.max.s32 [{$r0}], {$r1}; }"
    cute.arch.inline_ptx(code, read_only_args=[address + Int64(4 * lane), peak.bitcast(Int32), lane - count])
