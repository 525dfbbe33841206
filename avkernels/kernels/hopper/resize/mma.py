"""Exact products of 16-bit or 24-bit weights and uint8 levels on the 8-bit tensor cores, for one warp.

With g = lane // 4 and t = lane % 4, a lane supplies the weights of rows g and g + 8 and the levels of column g, for
the t-th quarter of each half of K. Its sums are those of (row g, then g + 8) x (columns 2t, 2t + 1).
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32

Planes = list[list[Int32]]  # the weights' bytes, lowest first, each laid out as MMA operand A; the last is signed


def accumulate_product(sums: cute.Tensor, planes: Planes, levels: Sequence[Int32]) -> None:
    """Add the weights x `levels`, which are two words, to `sums`."""
    totals = _issue_mma("s8", planes[-1], levels, [Int32(0)] * 4)
    for plane in planes[-2:0:-1]:
        totals = _issue_mma("u8", plane, levels, [total << 8 for total in totals])
    totals = _issue_mma("u8", planes[0], levels, [(totals[index] << 8) + sums[index] for index in range(4)])
    for index in range(4):
        sums[index] = totals[index]


def pack_levels(values: Sequence[Int32]) -> Int32:
    """Clamp four integers to uint8 and pack them into one word."""
    word = Int32(0)
    for low, high in (values[2:], values[:2]):
        word = cute.arch.inline_ptx(
            "cvt.pack.sat.u8.s32.b32 {$w0}, {$r0}, {$r1}, {$r2};",
            write_only_types=[Int32],
            read_only_args=[high, low, word],
        )
    return word


def pack_bytes(values: Sequence[Int32], byte: int) -> Int32:
    """Pack byte number `byte` of four integers into one word."""
    pairs = [cute.arch.prmt(*values[first : first + 2], 0x40 + 0x11 * byte) for first in (0, 2)]
    return Int32(cute.arch.prmt(*pairs, 0x5410))


def _issue_mma(weight_type: str, *operands: Sequence[Int32]) -> tuple[Int32, ...]:
    names = iter(f"{{$r{index}}}" for index in range(sum(map(len, operands))))
    vectors = [[f"{{$w{index}}}" for index in range(4)], *([next(names) for _ in operand] for operand in operands)]
    text = ", ".join(f"{{ {', '.join(vector)} }}" for vector in vectors)
    return cute.arch.inline_ptx(
        f"mma.sync.aligned.m16n8k32.row.col.s32.{weight_type}.u8.s32 {text};",
        write_only_types=[Int32] * 4,
        read_only_args=[value for operand in operands for value in operand],
    )
