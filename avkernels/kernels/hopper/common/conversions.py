"""Conversions between float32 registers and 32-bit words that hold pairs of 16-bit values."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

DTYPES = {
    "bfloat16": cutlass.BFloat16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float16": cutlass.Float16,
    "float32": cutlass.Float32,
    "float64": cutlass.Float64,
}


def get_bits_dtype(dtype: str) -> Any:
    """Return the integer type that moves a value of `dtype` unchanged."""
    return Int32 if dtype == "float32" else cutlass.Int16


def pack_pair(low: Any, high: Any, dtype: Any) -> Int32:
    """Round two floats to the 16-bit `dtype` and pack them into one word."""
    pair = cute.make_rmem_tensor(2, Float32)
    pair[0], pair[1] = Float32(low), Float32(high)
    rounded = cute.make_rmem_tensor(2, dtype)
    rounded.store(pair.load().to(dtype))
    return cute.recast_tensor(rounded, Int32)[0]


def unpack_pair(word: Int32, dtype: Any) -> tuple[Float32, Float32]:
    if dtype is cutlass.BFloat16:
        return (word << 16).bitcast(Float32), (word & -0x10000).bitcast(Float32)
    words = cute.make_rmem_tensor(1, Int32)
    words[0] = word
    pair = cute.make_tensor(cute.recast_ptr(words.iterator, dtype=dtype), 2)
    return pair[0].to(Float32), pair[1].to(Float32)


def pack_words(values: Sequence[Any]) -> list[Int32]:
    """Join values of the type that `get_bits_dtype` returns into words."""
    if values[0].dtype is Int32:
        return list(values)
    pairs = zip(values[::2], values[1::2], strict=True)
    return [Int32(cute.arch.prmt(Int32(low), Int32(high), 0x5410)) for low, high in pairs]


def convert_from_float32(values: Sequence[Any], dtype: Any) -> list[Any]:
    """Round once to `dtype`, ready for `store_vector`. 16-bit values are packed in pairs, unless there is only one."""
    if dtype is Float32 or len(values) == 1:
        return [value.to(dtype) for value in values]
    return [pack_pair(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]


def convert_to_float32(loaded: Sequence[Any], dtype: Any) -> list[Float32]:
    """Convert loaded values of `dtype`, or words of their pairs."""
    if loaded[0].dtype is Int32:
        return [value for word in loaded for value in unpack_pair(word, dtype)]
    return [value.to(Float32) for value in loaded]
