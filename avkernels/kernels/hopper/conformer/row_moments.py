"""The mean and the inverse deviation of a row, for a LayerNorm or an RMS norm."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int64

from avkernels.kernels.hopper.common.arithmetic import (
    multiply_add,
    select_value,
    sum_over_lanes,
)
from avkernels.kernels.hopper.common.conversions import unpack_pair
from avkernels.kernels.hopper.common.copies import load_eight_floats, load_vector
from avkernels.kernels.integers import ceil_div


def count_lanes_per_row(width: int) -> int:
    return 8 if width <= 512 else 16 if width <= 1024 else 32


@cute.jit
def compute_row_moments(
    row: Int64,
    is_centred: Any,
    eps: Float32,
    width: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
) -> tuple[Float32, Float32]:
    """Return the scale and the mean of a row's norm, from `count_lanes_per_row` lanes of a converged warp."""
    lanes = count_lanes_per_row(width)
    lane, chunks = cute.arch.lane_idx() % lanes, ceil_div(width, 8)
    pivot = select_value(is_centred, unpack_pair(load_vector(row)[0], dtype)[0], 0, Float32)
    total, squares = Float32(0), Float32(0)
    for step in cutlass.range(ceil_div(chunks, lanes), unroll=8):
        chunk = step * lanes + lane
        values = load_eight_floats(row + Int64(min(chunk, chunks - 1) * 16), dtype)
        for index in cutlass.range_constexpr(8):
            offset = values[index] - pivot
            if cutlass.const_expr(width % (8 * lanes) != 0):
                offset = select_value(chunk * 8 + index < width, offset, 0, Float32)
            total, squares = total + offset, multiply_add(offset, offset, squares)
    total, squares = sum_over_lanes(total, lanes), sum_over_lanes(squares, lanes)
    return compute_scale_and_mean(total, squares, pivot, is_centred, eps, width)


def compute_scale_and_mean(
    total: Float32, squares: Float32, pivot: Float32, is_centred: Any, eps: Float32, width: int
) -> tuple[Float32, Float32]:
    """Take sums of distances from `pivot`, one of the row's elements, so that a large mean costs no precision.

    A constant row gets a scale of 0, which is exact and keeps rounding errors from being magnified by 1 / sqrt(eps).
    Every product that is added is an explicit fma, so that each inlined copy of this function rounds alike.
    """
    total = select_value(is_centred, total, 0, Float32)
    centred_squares = multiply_add(total * (-1 / width), total, squares)
    scale = cute.math.rsqrt(multiply_add(centred_squares, 1 / width, eps), approx=True)
    return select_value(is_centred & (centred_squares <= 0), 0, scale, Float32), multiply_add(total, 1 / width, pivot)
