"""Round the rows of x and of the weights to float8, each with its own scale, with a warp for each row.

With a norm, x is normalized here without the norm's bias, whose product with each weight row is kept in float32.
The workspace holds the rows of the weights and then those of x, followed by each row's scale and that product.
"""

import operator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import get_max_magnitude, get_warp_index, max_over_warp, select_value
from avkernels.kernels.hopper.common.copies import load_row_count, store_if
from avkernels.kernels.hopper.linear.config import ROW_TERM_BYTES, Addresses, Geometry, LinearSpec
from avkernels.kernels.hopper.linear.layer_norm import ROW_WARPS, WarpRow, sum_over_row
from avkernels.kernels.problems.linear import FLOAT8_MAX, MIN_ROW_MAGNITUDE

_PACK_FOUR = """{ .reg .b16 low, high;
cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0}; cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2};
mov.b32 {$w0}, { low, high }; }"""


def get_row_address(workspace: Int64, geometry: Geometry, row: Any) -> Int64:
    return workspace + Int64(row) * Int64(geometry.in_channels)


def get_terms_address(workspace: Int64, geometry: Geometry, row: Int32) -> Int64:
    return get_row_address(workspace, geometry, geometry.weight_rows + geometry.rows) + ROW_TERM_BYTES * Int64(row)


@cute.kernel
def quantization_kernel(
    spec: cutlass.Constexpr, workspace: Int64, addresses: Addresses, geometry: Geometry, eps: Float32
) -> None:
    row = cute.arch.block_idx()[0] * ROW_WARPS + get_warp_index()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if row < geometry.weight_rows + load_row_count(addresses.row_count, geometry.rows):
        if addresses.norm_weight == 0:
            _round_row(spec, workspace, addresses, geometry, row, eps, "plain")
        elif row < geometry.weight_rows:
            _round_row(spec, workspace, addresses, geometry, row, eps, "weight")
        else:
            _round_row(spec, workspace, addresses, geometry, row, eps, "normalized")


def _round_row(
    spec: LinearSpec, workspace: Int64, addresses: Addresses, geometry: Geometry, index: Int32, eps: Float32, kind: str
) -> None:
    row, product = WarpRow(spec.float8_width), Float32(0)
    values = row.load_values(_get_source_address(addresses, geometry, index), Int64(0), spec.dtype)
    if kind == "weight":
        product = sum_over_row([*map(operator.mul, values, row.load_values(addresses.norm_bias, Int64(0), spec.dtype))])
    elif kind == "normalized":
        gains = row.load_values(addresses.norm_weight, Int64(0), spec.dtype)
        values = [*map(operator.mul, row.standardize_values(values, eps), gains)]
    largest = max_over_warp(get_max_magnitude([Float32(MIN_ROW_MAGNITUDE), *values]))
    factor = FLOAT8_MAX / largest
    groups = [[value * factor for value in values[first : first + 4]] for first in range(0, len(values), 4)]
    words = [Int32(cute.arch.inline_ptx(_PACK_FOUR, write_only_types=[Int32], read_only_args=each)) for each in groups]
    row.store_words(get_row_address(workspace, geometry, index), words)
    terms = [largest * (1 / FLOAT8_MAX), product]
    store_if(cute.arch.lane_idx() == 0, get_terms_address(workspace, geometry, index), terms)


def _get_source_address(addresses: Addresses, geometry: Geometry, row: Int32) -> Int64:
    index = cutlass.min(row // geometry.out_channels, geometry.weight_count)
    base = select_value(index == 0, addresses.weight0, select_value(index == 1, *addresses[2:4], Int64), Int64)
    base = select_value(index == geometry.weight_count, addresses.x, base, Int64)
    return base + 2 * Int64(row - index * geometry.out_channels) * Int64(geometry.in_channels)
