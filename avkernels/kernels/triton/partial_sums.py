"""Add the partial sums of a backward kernel in a fixed order, straight into the gradients of its parameters."""

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div
from avkernels.kernels.triton.launch import launch_kernel

_BLOCK_PARTIALS, _BLOCK_COLUMNS = 128, 32


def reduce_partial_sums(
    partials: Tensor,
    grads: tuple[Tensor | None, ...],
    row_counts: tuple[int, int] = (1, 1),
    totals: Tensor | None = None,
) -> None:
    """Sum float32 (N, rows, C) `partials` over N, into up to three contiguous `grads` of any dtype.

    The first takes `row_counts[0]` rows as (C, rows), the second `row_counts[1]` rows as (rows, C), and the third the
    last row. `totals` takes all rows.
    """
    count, rows, width = partials.shape
    tensors = partials, totals, *grads, *[None] * (3 - len(grads))
    values = count, rows, width, *row_counts, _BLOCK_PARTIALS, _BLOCK_COLUMNS
    launch_kernel(_reduce_partials_kernel, (ceil_div(width, _BLOCK_COLUMNS), rows), tensors, values)


@triton.jit
def sum_rows(source, count, column, STRIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros((ROWS, column.shape[0]), source.dtype.element_ty)
    for first in range(0, count, ROWS):
        row = (first + tl.arange(0, ROWS))[:, None].to(tl.int64)
        total += tl.load(source + row * STRIDE + column[None, :], (row < count) & (column[None, :] < WIDTH), 0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["count"])
def _reduce_partials_kernel(  # type: ignore[no-untyped-def]
    partials, totals, first, second, third, count, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    FIRST_ROWS: tl.constexpr, SECOND_ROWS: tl.constexpr, BLOCK_PARTIALS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = sum_rows(partials + row * WIDTH, count, column, ROWS * WIDTH, WIDTH, BLOCK_PARTIALS)
    has_column, second_row = column < WIDTH, row - FIRST_ROWS
    if totals is not None:
        tl.store(totals + row * WIDTH + column, total, has_column)
    if second_row < 0:
        if first is not None:
            tl.store(first + column * FIRST_ROWS + row, total, has_column)
    elif second_row < SECOND_ROWS:
        if second is not None:
            tl.store(second + second_row * WIDTH + column, total, has_column)
    elif third is not None:
        tl.store(third + column, total, has_column)
