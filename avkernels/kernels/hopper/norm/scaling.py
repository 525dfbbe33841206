"""The powers of two that bring float32 values into float16's range. kernels/scaling.py defines them."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from avkernels.kernels.scaling import EXPONENT_MASK, MIN_BOUND_BITS, TARGET_BITS, UNIT_BITS


def get_multiplier(bound: Float32) -> Float32:
    exponent_bits = cutlass.max(Float32(bound).bitcast(Int32) & EXPONENT_MASK, Int32(MIN_BOUND_BITS))
    return Int32(TARGET_BITS - exponent_bits + UNIT_BITS).bitcast(Float32)


def get_channel_multiplier(radius: Any, scale: Any, shift: Any) -> Float32:
    """`radius` is a power of two, so every kernel gets the same bits, with or without a fused multiply-add."""
    return get_multiplier(cute.math.abs(Float32(scale)) * radius + cute.math.abs(Float32(shift)))


def invert_multiplier(multiplier: Float32) -> Float32:
    return Int32(2 * UNIT_BITS - multiplier.bitcast(Int32)).bitcast(Float32)
