"""Scale the rows of the weights and of x, and split them into float16 parts, with a CTA for each row."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import get_warp_index, max_over_warp, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import convert_from_float32, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_if, load_row_count, store_if, store_vector
from avkernels.kernels.hopper.float32_linear.config import LOW_PART_SCALE, Float32LinearSpec, RowTerm
from avkernels.kernels.hopper.gemm.config import ROW_BYTES
from avkernels.kernels.hopper.linear.config import Addresses, Geometry
from avkernels.kernels.integers import round_up

_WARPS, _THREAD_CHANNELS = 4, 8
_STEP_CHANNELS = 32 * _WARPS * _THREAD_CHANNELS
_INFINITY_BITS, _EXPONENT_BIAS, _MANTISSA_BITS = 0x7F800000, 127, 23
_MIN_SCALED_EXPONENT, _MIN_NORMAL_FLOAT16 = 13, 2.0**-14
# A value that underflows loses at most 2**-36 and meets a factor below 2**15. That is 2**-24 of this magnitude.
_THRESHOLD_PER_UNDERFLOW = 8.0


def get_term_address(spec: Float32LinearSpec, workspace: Int64, geometry: Geometry, term: RowTerm, row: Any) -> Int64:
    return workspace + spec.get_term_offset(Geometry._make(map(Int64, geometry)), term) + 4 * Int64(row)


def get_source_addresses(addresses: Addresses, geometry: Geometry, row: Int32) -> tuple[Int64, Int64]:
    """Return the addresses of a workspace row's float32 values and of its bias, which is 0 if it has none."""
    index = cutlass.min(row // geometry.out_channels, geometry.weight_count)
    values, bias, offset = addresses.x, Int64(0), Int64(row - index * geometry.out_channels)
    for each, (weight, vector) in enumerate(zip(addresses[1:4], addresses[4:7], strict=True)):
        is_selected = (index == each) & (weight != 0)
        values = select_value(is_selected, weight, values, Int64)
        bias = select_value(is_selected & (vector != 0), vector + 4 * offset, bias, Int64)
    return values + 4 * offset * Int64(geometry.in_channels), bias


def launch_splitting(
    spec: Float32LinearSpec, workspace: Int64, addresses: Addresses, geometry: Geometry, stream: Any
) -> None:
    splitting_kernel(spec, workspace, addresses, geometry).launch(
        grid=(geometry.weight_rows + geometry.rows, 1, 1), block=(32 * _WARPS, 1, 1), stream=stream, use_pdl=True
    )


@cute.kernel
def splitting_kernel(spec: cutlass.Constexpr, workspace: Int64, addresses: Addresses, geometry: Geometry) -> None:
    smem = cutlass.memory.SmemAllocator()
    maxima, counts = smem.allocate_tensor(Int32, _WARPS), smem.allocate_tensor(Int32, _WARPS)
    row, thread = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], cute.arch.thread_idx()[0]  # L2 has x's end
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if row < geometry.weight_rows + load_row_count(addresses.row_count, geometry.rows):
        (source, bias), first = get_source_addresses(addresses, geometry, row), thread * _THREAD_CHANNELS
        max_bits = Int32(0)  # of a magnitude. NaN has larger bits than infinity
        for channel in cutlass.range(first, geometry.in_channels, _STEP_CHANNELS, unroll=2):
            max_bits = _get_max_bits(max_bits, _load_values(source, channel, geometry))
        maxima[get_warp_index()] = max_over_warp(max_bits.bitcast(Float32)).bitcast(Int32)
        cute.arch.sync_threads()
        max_bits = cutlass.max(cutlass.max(maxima[0], maxima[1]), cutlass.max(maxima[2], maxima[3]))
        root_exponent = ((max_bits >> _MANTISSA_BITS) - _EXPONENT_BIAS - _MIN_SCALED_EXPONENT) >> 1
        target, underflow_count = workspace + Int64(row) * Int64(spec.get_row_bytes(geometry)), Int32(0)
        for channel in cutlass.range(first, round_up(geometry.in_channels, spec.stage_channels), _STEP_CHANNELS):
            values = _load_values(source, channel, geometry)
            underflow_count += _store_parts(spec, target, channel, values, _make_power_of_two(-root_exponent))
        counts[get_warp_index()] = sum_over_lanes(underflow_count, 32)
        cute.arch.sync_threads()
        threshold = _get_threshold(max_bits, counts[0] + counts[1] + counts[2] + counts[3])
        terms = _make_power_of_two(root_exponent), threshold, load_if(bias != 0, bias, Float32)[0]
        for term in cutlass.range_constexpr(len(RowTerm)):
            store_if(thread == 0, get_term_address(spec, workspace, geometry, term, row), [terms[term]])


def _load_values(source: Int64, channel: Int32, geometry: Geometry) -> list[Float32]:
    addresses = [source + 4 * Int64(channel + offset) for offset in range(0, _THREAD_CHANNELS, 4)]
    return [value for address in addresses for value in load_if(channel < geometry.in_channels, address, Float32, 4)]


def _get_max_bits(max_bits: Int32, values: list[Float32]) -> Int32:
    for value in values:
        max_bits = cutlass.max(max_bits, value.bitcast(Int32) & 0x7FFFFFFF)
    return max_bits


def _make_power_of_two(exponent: Int32) -> Float32:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(Float32)


def _store_parts(spec: Float32LinearSpec, target: Int64, channel: Int32, values: list[Float32], root: Float32) -> Int32:
    """Return how many of the values underflow. Their scale is the square of `root`, which float32 may not hold."""
    scaled = [value * root * root for value in values]
    address = target + Int64(channel // spec.stage_channels * ROW_BYTES + channel % spec.stage_channels * 2)
    store_vector(address, high_words := convert_from_float32(scaled, Float16))
    if not spec.is_tf32:
        pairs = zip(scaled, convert_to_float32(high_words, Float16), strict=True)
        low_parts = [(value - high) * LOW_PART_SCALE for value, high in pairs]
        store_vector(address + ROW_BYTES // 2, convert_from_float32(low_parts, Float16))
    pairs = zip(values, scaled, strict=True)
    return sum(Int32((value != 0) & (cute.math.abs(each) < _MIN_NORMAL_FLOAT16)) for value, each in pairs)


def _get_threshold(max_bits: Int32, underflow_count: Int32) -> Float32:
    """A row of zeros is recomputed only against an infinity, and a row with a NaN never: its products are all NaN."""
    threshold = select_value(max_bits == 0, -math.ldexp(1, 100), underflow_count * _THRESHOLD_PER_UNDERFLOW, Float32)
    return select_value(max_bits >= _INFINITY_BITS, max_bits.bitcast(Float32), threshold, Float32)
