"""One warpgroup's 64 x N matrix products on swizzled shared-memory tiles."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as sm90
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

MMA_M = 64
_MMA_K_BITS = 256


def get_mma_k(dtype: Any) -> int:
    return _MMA_K_BITS // dtype.width


def make_mma(
    dtype: Any, tile_n: int, b_major: Any = OperandMajorMode.K, a_source: Any = warpgroup.OperandSource.SMEM
) -> cute.TiledMma:
    """Return an MMA that adds to its accumulator."""
    mma = sm90.make_trivial_tiled_mma(
        dtype, dtype, OperandMajorMode.K, b_major, cutlass.Float32, (1, 1, 1), (MMA_M, tile_n), a_source
    )
    mma.set(warpgroup.Field.ACCUMULATE, True)
    return mma


def make_accumulator(tile_n: int) -> cute.Tensor:
    """Value 4j + 2r + e of lane l in warp w is row 16w + 8r + l // 4, column 8j + 2(l % 4) + e."""
    return cute.make_rmem_tensor((((2, 2, tile_n // 8), 1, 1)), cutlass.Float32)


def make_swizzled_pointer(tile: cute.Pointer, dtype: Any, row_bytes: int) -> cute.Pointer:
    """A 1024-byte aligned pointer with the swizzle for rows of 32, 64 or 128 bytes. Add offsets afterwards."""
    return cute.recast_ptr(tile, cute.make_swizzle((row_bytes // 16).bit_length() - 1, 4, 3), dtype)


def make_fragment_a(mma: cute.TiledMma, start: cute.Pointer, layout: cute.Layout) -> cute.Tensor:
    """Descriptors for a (row, k, ...) layout, indexed [None, row block, k block, ...]."""
    return mma.make_fragment_A(mma.get_slice(0).partition_A(cute.make_tensor(start, layout)))


def make_register_fragment_a(words: Sequence[Any], dtype: Any) -> cute.Tensor:
    """An A operand of a 16-bit `dtype`, indexed [None, 0, k block]. Its pairs are in an accumulator's order."""
    registers = cute.make_rmem_tensor(len(words), cutlass.Int32)
    for index, word in enumerate(words):
        registers[index] = word
    return cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=dtype), ((2, 2, 2), 1, len(words) // 4))


def make_fragment_b(mma: cute.TiledMma, start: cute.Pointer, layout: cute.Layout) -> cute.Tensor:
    """Descriptors for a (column, k, ...) layout, indexed [None, column block, k block, ...]."""
    return mma.make_fragment_B(mma.get_slice(0).partition_B(cute.make_tensor(start, layout)))
