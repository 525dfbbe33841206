"""The synchronous mma.sync of one warp, on operands in registers."""

import itertools
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32


def multiply_fragments(a: list[Int32], b: list[Int32], sums: list[Float32], dtype: Any) -> list[Float32]:
    """Return `sums` plus the 16 x 8 product of `a` and `b`, whose K is 8 or 16."""
    kind, numbers = "bf16" if dtype is cutlass.BFloat16 else "f16", itertools.count()
    results = ", ".join(f"{{$w{index}}}" for index in range(4))
    operands = ", ".join("{ " + ", ".join(f"{{$r{next(numbers)}}}" for _ in group) + " }" for group in (a, b, sums))
    code = f"mma.sync.aligned.m16n8k{8 * len(b)}.row.col.f32.{kind}.{kind}.f32 {{ {results} }}, {operands};"
    return list(cute.arch.inline_ptx(code, write_only_types=[Float32] * 4, read_only_args=[*a, *b, *sums]))
