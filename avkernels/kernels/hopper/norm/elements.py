"""Loads of adjacent elements as fp32, and their activation and rounding."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int64

from avkernels.kernels.hopper.common.activations import apply_silu
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_vector
from avkernels.kernels.hopper.norm.config import NormSpec


def load_floats(base: Int64, index: Any, dtype: str, count: int) -> list[Float32]:
    """Load elements [index, index + count) of an array, where `index` is a multiple of `count`."""
    element = DTYPES[dtype]
    size = element.width // 8
    address = base + Int64(index) * size
    if size == 2 and count > 1:
        return convert_to_float32(load_vector(address, cutlass.Int32, count // 2), element)
    step = min(count, 16 // size)
    vectors = [load_vector(address + start * size, element, step) for start in range(0, count, step)]
    return convert_to_float32([value for vector in vectors for value in vector], element)


def load_optional(base: Int64, index: Any, dtype: str, count: int, default: float) -> list[Any]:
    return load_floats(base, index, dtype, count) if dtype else [default] * count


def round_activated(spec: NormSpec, values: Sequence[Float32], multipliers: Sequence[Float32] = ()) -> list[Any]:
    """Return the rounded results, ready for `store_vector`. `multipliers` are those of scaled activations."""
    if spec.silu:
        values = [apply_silu(value) for value in values]
    if spec.is_scaled:
        values = [value * multiplier for value, multiplier in zip(values, multipliers, strict=True)]
    return convert_from_float32(values, DTYPES[spec.output_dtype])
