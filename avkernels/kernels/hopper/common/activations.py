"""Activation functions on float32 registers, built on the special-function unit's approximations."""

import math

import cutlass.cute as cute
from cutlass import Float32

from avkernels.kernels.hopper.common.arithmetic import multiply_add
from avkernels.kernels.problems.conformer_call import SWOOSH_OFFSET, SWOOSH_SLOPE

LOG2_E = math.log2(math.e)
# erf(u * sqrt(2)) = tanh(u * p(u * u)), fitted so that the GELU of 2u is within 3e-5. Both are 1 from u = 3 on.
_ERF_POLYNOMIAL = (1.59501556, 0.29604587, -0.01124897)


def apply_silu(value: Float32) -> Float32:
    return value * cute.arch.rcp_approx(1.0 + cute.math.exp2(value * -LOG2_E, fastmath=True))


def apply_silu_in_pairs(values: list[Float32]) -> list[Float32]:
    """Spare the special-function unit: two values share a reciprocal, whose argument a cap keeps finite."""
    divisors = [1.0 + cute.math.exp2(cute.arch.fmin(x * -LOG2_E, 60.0), fastmath=True) for x in values]
    shared = [cute.arch.rcp_approx(a * b) for a, b in zip(divisors[::2], divisors[1::2], strict=True)]
    return [value * (shared[index // 2] * divisors[index ^ 1]) for index, value in enumerate(values)]


def apply_gate(half_value: Float32, half_gate: Float32) -> Float32:
    """Return value * sigmoid(gate). Callers fold the halving into their constants, which leaves two instructions."""
    return multiply_add(half_value, cute.math.tanh(half_gate, approx=True), half_value)


def apply_activation(half: Float32, activation: str) -> Float32:
    """Return "silu", "gelu", "relu" or "swoosh_r" of 2 * `half`."""
    if activation == "relu":
        return cute.arch.fmax(half + half, Float32(0), nan=True)
    if activation == "silu":
        return apply_gate(half, half)
    if activation == "gelu":
        linear, cubic, quintic = _ERF_POLYNOMIAL
        square = cute.arch.fmin(half * half, Float32(9))
        return apply_gate(half, half * multiply_add(multiply_add(quintic, square, cubic), square, linear))
    shifted = multiply_add(half, 2, -1)
    small = cute.math.exp2(cute.math.abs(shifted) * -LOG2_E, approx=True, ftz=True)
    rest = multiply_add(half, -2 * SWOOSH_SLOPE, cute.arch.fmax(shifted, Float32(0)) - SWOOSH_OFFSET)
    return multiply_add(cute.math.log2(small + 1, approx=True, ftz=True), math.log(2), rest)
