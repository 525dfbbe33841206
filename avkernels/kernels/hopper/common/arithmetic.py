"""Scalar arithmetic, index arithmetic and warp reductions."""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Float64, Int32, Int64
from cutlass._mlir.dialects import llvm


def select_value(condition: Any, if_true: Any, if_false: Any, dtype: Any = Int32) -> Any:
    """Select one of two values without a branch."""
    return dtype(cutlass.select_(Boolean(condition).ir_value(), dtype(if_true), dtype(if_false)))


def is_in_bounds(index: Int32, size: Any) -> Any:
    return (index >= 0) & (index < size)


def make_fast_divmod(divisor: Any) -> Any:
    """In a launcher: prepare a run-time divisor, so that kernels divide by it with a multiply and a shift."""
    return cute.fast_divmod_create_divisor_v2(Int32(divisor))


def delinearize_index(index: Int32, divisors: Sequence[Any]) -> list[Int32]:
    """Return the coordinates of a linear index, fastest axis first, followed by the last quotient."""
    coordinates = []
    for divisor in divisors:
        index, coordinate = divmod(index, divisor)
        coordinates.append(Int32(coordinate))
    return [*coordinates, Int32(index)]


def multiply_add(a: Any, b: Any, c: Any) -> Float32:
    """Return a * b + c as one fma, whatever the compiler would contract."""
    return Float32(cute.math.fma(Float32(a), Float32(b), Float32(c)))


def multiply_add_pairs(a: Int32, b: Int32, c: Int32, dtype: Any) -> Int32:
    """Return a * b + c on both 16-bit halves, rounded once."""
    return (cute.arch.fma_packed_bf16x2 if dtype is cutlass.BFloat16 else cute.arch.fma_packed_f16x2)(a, b, c)


def multiply_add_in_place(value: Float32, factor: Any, addend: Float32, predicate: Int32) -> Float32:
    """Return value * factor + addend in the register that holds `value`, or `value` if the run-time `predicate` is 0.

    ptxas must keep a predicated result in its register. With a plain fma it moves accumulators between two wgmma
    sequences and then spills them, so unconditional uses pass any nonzero run-time value.
    """
    operands = [operand.ir_value() for operand in (value, Float32(factor), addend, predicate)]
    code = "{ .reg .pred p; setp.ne.b32 p, $4, 0; @p fma.rn.f32 $0, $0, $2, $3; }"
    return Float32(llvm.inline_asm(Float32.mlir_type, operands, code, "=f,0,f,f,r"))


def sum_over_lanes(value: Any, lanes: int, spacing: int = 1) -> Any:
    """Return, to every thread of an aligned group of `lanes` lanes that lie `spacing` apart, the group's sum."""
    while (lanes := lanes // 2) > 0:
        value += cute.arch.shuffle_sync_bfly(value, lanes * spacing)
    return value


def get_max_magnitude(values: Sequence[Float32]) -> Float32:
    """NaN values are ignored."""
    return functools.reduce(cute.arch.fmax, map(cute.math.abs, values), Float32(0))


def max_over_warp(magnitude: Float32) -> Float32:
    """Return the warp's largest `magnitude`. Floats that are not negative compare as their bits do."""
    code = "redux.sync.max.s32 {$w0}, {$r0}, 0xffffffff;"
    bits = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[Float32(magnitude).bitcast(Int32)])
    return Int32(bits).bitcast(Float32)


def get_warp_index() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


def read_lane_id_volatile() -> Int32:
    """Read the lane again, so that values derived from it are recomputed here instead of held in registers."""
    return Int32(llvm.inline_asm(Int32.mlir_type, [], "mov.u32 $0, %laneid;", "=r", has_side_effects=True))


def read_bounded_lane_id() -> Int32:
    """`read_lane_id_volatile` with a mask, which lets the compiler divide it by a power of two with a shift."""
    return read_lane_id_volatile() & 31


def make_opaque_address(address: Int64) -> Int64:
    """Hide an address from LLVM, which would keep it in registers to derive distant addresses from it."""
    return Int64(llvm.inline_asm(Int64.mlir_type, [address.ir_value()], "", "=l,0"))


def convert_to_plain_sums(pivot: Float32, distances: Float32, squares: Float32, count: Any) -> tuple[Float64, Float64]:
    """Return the sum and the sum of squares of `count` values, from those of their distances from `pivot`."""
    wide, total = Float64(pivot), Float64(count) * Float64(pivot) + Float64(distances)
    return total, (total + Float64(distances)) * wide + Float64(squares)
