"""The batched transposition that implements both layout conversions."""

from typing import NamedTuple


class Transposition(NamedTuple):
    """target[b, column, row] = source[b, row, column], and zero for rows from `rows` up to `length`.

    The target is a contiguous (batch, columns, length). The source's columns are adjacent and its strides are in
    elements. Rows are channels in the conversion to NDHWC, and voxels in that to NCDHW.
    """

    batch: int
    rows: int
    columns: int
    length: int
    batch_stride: int
    row_stride: int
    rows_are_channels: bool
