"""The kernel that computes the weights: a CTA for each pass of each job, a thread for each row of a matrix.

Weights are computed in fp64, so that they round to the same integers as on a CPU. The kernel also writes each
index's target offset, and each block's job index.
"""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float64, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import is_in_bounds, select_value
from avkernels.kernels.hopper.common.copies import store_vector
from avkernels.kernels.hopper.resize import table as tables
from avkernels.kernels.hopper.resize.config import BLOCK
from avkernels.kernels.hopper.resize.mma import pack_bytes
from avkernels.kernels.hopper.resize.table import FRACTION_FIELD_BITS, PLANE_BYTES, Job, ResizePass
from avkernels.kernels.hopper.resize.target import Format, get_column, select_vector_width
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.resize_plan import (
    BICUBIC,
    BILINEAR,
    EMPTY_ROW_START,
    LANCZOS,
    MAX_FRACTION_BITS,
    SINC_COEFFICIENTS,
    STEP,
    TORCH_WEIGHT_SIZE,
)

THREADS = 512


def _evaluate_bilinear(x: Float64) -> Float64:
    return 1.0 - x


def _evaluate_bicubic(x: Float64) -> Float64:
    return select_value(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0, Float64)


def _evaluate_lanczos(x: Float64) -> Float64:
    """With u = pi * x / 3, sinc(u) * sinc(3u) = sinc(u)^2 * (1 - 4 * sin(u)^2 / 3), and sin(u) = sin(pi - u)."""
    reflected = select_value(x < 1.5, x, 3.0 - x, Float64)
    angle, series = reflected * (math.pi / 3), Float64(0.0)
    for coefficient in SINC_COEFFICIENTS:
        series = series * (angle * angle) + coefficient
    sine, sinc = series * angle, series * select_value(x < 1.5, 1.0, reflected / x, Float64)
    return sinc * sinc * (1.0 - sine * sine * (4 / 3))


_FILTERS = {BILINEAR: _evaluate_bilinear, BICUBIC: _evaluate_bicubic, LANCZOS: _evaluate_lanczos}


@dataclass(frozen=True)
class Window:
    """The pixels `low` to `high` of the padded axis, which one output reads."""

    centre: Float64
    step: Float64
    low: Int32
    high: Int32
    radius: int

    @staticmethod
    def from_output(axis: ResizePass, output: Int32, radius: int) -> "Window":
        """The window of an `output` in the canvas padding is empty."""
        scale = Float64(axis.padded_size) / Float64(axis.resized_size)
        width = select_value(scale > 1.0, scale, 1.0, Float64)
        centre, support = scale * (Float64(output) + 0.5), float(radius) * width
        low = cutlass.max(Int32(centre - support + 0.5), 0)
        high = cutlass.min(Int32(centre + support + 0.5), axis.padded_size)
        is_inside = is_in_bounds(output, axis.resized_size)
        return Window(centre, 1.0 / width, select_value(is_inside, low, 0), select_value(is_inside, high, 0), radius)

    def compute_weight(self, pixel: Int32) -> Float64:
        signed = (Float64(pixel) - self.centre + 0.5) * self.step
        x = select_value(signed < 0.0, -signed, signed, Float64)
        return select_value(x < float(self.radius), _FILTERS[self.radius](x), 0.0, Float64)

    def compute_fixed_weight(self, pixel: Int32, gain: Float64) -> Int32:
        value = self.compute_weight(pixel) * gain
        return Int32(value + select_value(value < 0.0, -0.5, 0.5, Float64))

    @cute.jit
    def compute_sum_and_max(self) -> tuple[Float64, Float64]:
        total, maximum = Float64(0.0), Float64(0.0)
        for pixel in cutlass.range(self.low, self.high):
            weight = self.compute_weight(pixel)
            total += weight
            maximum = select_value(weight > maximum, weight, maximum, Float64)
        return total, maximum


@dataclass(frozen=True)
class Grouping:
    """A matrix holds `index_count` canvas indices, in the order that `vector_width` gives to `get_column`."""

    is_first_pass: Boolean
    index_count: Int32
    vector_width: Int32

    def get_word_address(self, matrix: Int64, row: Int32, start: Int32, pixel: Int32, weight_size: int) -> Int64:
        """A lane has 8 consecutive pixels of a first-pass step, or the same 4 lines of each 16 in the second pass."""
        word = (pixel - start) >> 2
        lane = 4 * (row & 7) + (select_value(self.is_first_pass, word >> 1, pixel >> 2) & 3)
        half = select_value(self.is_first_pass, word, word >> 2) & 1
        return tables.get_step_address(matrix, word >> 3, lane, weight_size) + Int64(8 * half + 4 * (row >> 3))


@cute.kernel
def compute_weights(
    table: cute.Tensor,
    workspace: Int64,
    block_jobs: Int64,
    filter_radius: Int32,
    target_format: Format,
    weight_size: cutlass.Constexpr,
) -> None:
    job_index, axis_index = cute.arch.block_idx()[0] // 2, cute.arch.block_idx()[0] % 2
    job, axis = Job.load_record(table, job_index), ResizePass.load_record(table, workspace, job_index, axis_index)
    for block in cutlass.range(axis_index * THREADS + cute.arch.thread_idx()[0], job.block_count, 2 * THREADS):
        store_vector(block_jobs + 4 * Int64(job.first_block + block), [Int32(job_index)])
    minima = cutlass.memory.SmemAllocator().allocate_tensor(Int32, cute.make_layout(THREADS // 32))
    is_first = axis_index == job.first_axis
    vector_width = select_value(is_first, select_vector_width(target_format, job.first_axis), 1)
    grouping = Grouping(is_first, select_value(is_first, target_format[-1], BLOCK), vector_width)
    if filter_radius == BICUBIC:
        _write_rows(axis, grouping, minima, BICUBIC, weight_size)
    elif filter_radius == BILINEAR:
        _write_rows(axis, grouping, minima, BILINEAR, weight_size)
    else:
        _write_rows(axis, grouping, minima, LANCZOS, weight_size)


@cute.jit
def _write_rows(
    axis: ResizePass, grouping: Grouping, minima: cute.Tensor, radius: cutlass.Constexpr, weight_size: cutlass.Constexpr
) -> None:
    thread, fraction_bits = cute.arch.thread_idx()[0], Int32(MAX_FRACTION_BITS)
    if cutlass.const_expr(weight_size == TORCH_WEIGHT_SIZE):
        max_weight = Float64(0.0)
        for output in cutlass.range(thread, axis.resized_size, THREADS):
            total, maximum = Window.from_output(axis, output, radius).compute_sum_and_max()
            max_weight = select_value(maximum / total > max_weight, maximum / total, max_weight, Float64)
        fraction_bits = _reduce_cta_min(_count_fraction_bits(max_weight), minima)
    matrix_count = ceil_div(axis.canvas_size, grouping.index_count)
    for slot in cutlass.range(thread, 32 * ceil_div(matrix_count, 32 // BLOCK), THREADS):  # whole warps
        matrix_index, row = slot // BLOCK, slot % BLOCK
        position = get_column(row, grouping.vector_width)
        index = matrix_index * grouping.index_count + position
        is_valid = (position < grouping.index_count) & (index < axis.canvas_size)
        window = Window.from_output(axis, select_value(is_valid, index - axis.canvas_offset, -1), radius)
        first = cutlass.max(window.low - axis.pad_before, 0)
        stop = cutlass.min(window.high - axis.pad_before, axis.source_size)
        is_empty = (first >= stop) | (window.low >= window.high)
        first, stop = select_value(is_empty, EMPTY_ROW_START, first), select_value(is_empty, 0, stop)
        start, end = _reduce_source_range(first, stop)
        start = start & select_value(grouping.is_first_pass, -1, -4)
        matrix = axis.get_matrix_address(matrix_index)
        if matrix_index < matrix_count:
            _clear_matrix(matrix, row, cutlass.max(ceil_div(end - start, STEP), 1), weight_size)
        cute.arch.sync_warp()
        gain = Float64(1 << fraction_bits) / window.compute_sum_and_max()[0]
        for group in cutlass.range(start + ((first - start) & -4), stop, 4):
            weights = [
                select_value((tap >= first) & (tap < stop), window.compute_fixed_weight(tap + axis.pad_before, gain), 0)
                for tap in [group + offset for offset in range(4)]
            ]
            address = grouping.get_word_address(matrix, row, start, group, weight_size)
            for plane in cutlass.range_constexpr(tables.count_planes(weight_size)):
                store_vector(address + plane * PLANE_BYTES, [pack_bytes(weights, plane)])
        packed = (_sum_background_weights(axis, window, gain) << FRACTION_FIELD_BITS) | fraction_bits
        if matrix_index < matrix_count:
            target_offset = select_value(is_valid, axis.compute_target_offset(index), -1)
            store_vector(tables.get_header_address(matrix, row), [packed, target_offset])
            if row == 0:
                store_vector(matrix, [start, end])


def _count_fraction_bits(max_weight: Float64) -> Int32:
    """Return the largest number of fraction bits with which `max_weight` fits in int16."""
    return sum(Int32(max_weight * float(2 << bits) + 0.5 < 32768.0) for bits in range(MAX_FRACTION_BITS))


def _reduce_cta_min(value: Int32, minima: cute.Tensor) -> Int32:
    minima[cute.arch.thread_idx()[0] // 32] = cute.arch.warp_redux_sync(value, "min")
    cute.arch.sync_threads()
    return Int32(cute.arch.warp_redux_sync(minima[cute.arch.lane_idx() % (THREADS // 32)], "min"))


def _reduce_source_range(start: Int32, end: Int32) -> tuple[Int32, Int32]:
    """Return the range that covers those of a matrix's 16 lanes, or (0, 0) if they are all empty."""
    for distance in (1, 2, 4, 8):
        start = cutlass.min(start, Int32(cute.arch.shuffle_sync_bfly(start, distance)))
        end = cutlass.max(end, Int32(cute.arch.shuffle_sync_bfly(end, distance)))
    return cutlass.min(start, end), end


@cute.jit
def _clear_matrix(matrix: Int64, row: Int32, step_count: Int32, weight_size: cutlass.Constexpr) -> None:
    for step in cutlass.range(step_count, unroll=1):
        address = tables.get_step_address(matrix, step, row, weight_size)
        for offset in cutlass.range_constexpr(0, tables.count_planes(weight_size) * PLANE_BYTES, 16 * BLOCK):
            store_vector(address + offset, [Int32(0)] * 4)


@cute.jit
def _sum_background_weights(axis: ResizePass, window: Window, gain: Float64) -> Int32:
    background = Int32(0)
    for pixel in cutlass.range(window.low, cutlass.min(window.high, axis.pad_before)):
        background += window.compute_fixed_weight(pixel, gain)
    for pixel in cutlass.range(cutlass.max(window.low, axis.pad_before + axis.source_size), window.high):
        background += window.compute_fixed_weight(pixel, gain)
    return background
