"""Fake tensors that stand for a launcher's arguments while it is compiled.

A launcher takes an address from such a tensor, and TVM-FFI takes the device and its current stream from it.
"""

from typing import Any

import cutlass
import cutlass.cute as cute

from avkernels.kernels.hopper.common.conversions import DTYPES


def make_fake_5d_tensor(dtype: str) -> Any:
    return make_fake_strided_tensor(dtype, 5)


def make_fake_strided_tensor(dtype: str, dimension_count: int) -> Any:
    sizes, strides = (tuple(cute.sym_int64() for _ in range(dimension_count)) for _ in range(2))
    return cute.runtime.make_fake_tensor(DTYPES[dtype], sizes, strides)


def make_fake_workspace(alignment: int = 16) -> Any:
    return cute.runtime.make_fake_compact_tensor(cutlass.Uint8, (cute.sym_int64(),), assumed_align=alignment)


def make_fake_fields(tuple_type: Any, dtype: Any) -> Any:
    """Return a named tuple of `tuple_type` whose fields are all run-time scalars of `dtype`."""
    return tuple_type._make(dtype(0) for _ in tuple_type._fields)
