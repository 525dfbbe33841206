"""Loads from optional vectors whose element type is a run-time tag in the top bits of their address."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import (
    select_value,
)
from avkernels.kernels.hopper.common.conversions import unpack_pair
from avkernels.kernels.hopper.common.copies import load_half_if
from avkernels.kernels.hopper.conformer.config import BFLOAT16, FLOAT32, TYPE_SHIFT


def split_tag(tagged: Int64) -> tuple[Int64, Int32]:
    """Return a vector's address and its element type."""
    return tagged & ((1 << TYPE_SHIFT) - 1), Int32(tagged >> TYPE_SHIFT)


def load_tagged_element(vector: Int64, index: Int32, predicate: Any, default: float) -> Float32:
    """Return element `index` of a float vector, or `default` if there is no vector or `predicate` is false."""
    base, kind = split_tag(vector)
    present, size = predicate & (vector != 0), select_value(kind == FLOAT32, 4, 2)
    address = base + Int64(index * size)
    low, high = load_half_if(present, address), load_half_if(present, address + Int64(size - 2)) << 16
    wide = select_value(kind == BFLOAT16, high, high | low).bitcast(Float32)
    value = select_value(kind <= BFLOAT16, wide, unpack_pair(low, cutlass.Float16)[0], Float32)
    return select_value(present, value, default, Float32)
