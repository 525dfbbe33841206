"""Both layout directions as one tiled transposition."""

import math

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.transposition import Transposition
from avkernels.kernels.triton.launch import launch_kernel

_WARPS = 8


@triton.jit(
    do_not_specialize=["rows", "column_units", "length_units", "columns", "batch_stride_units", "row_stride_units"]
)
def transpose_kernel(  # type: ignore[no-untyped-def]
    source,
    target,
    rows,
    column_units,
    length_units,
    columns,
    batch_stride_units,
    row_stride_units,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS_ARE_CHANNELS: tl.constexpr,
    SOURCE_UNIT: tl.constexpr,
    TARGET_UNIT: tl.constexpr,
):
    # Sizes are multiples of SOURCE_UNIT or TARGET_UNIT, so that the compiler can vectorize the accesses.
    length = length_units * TARGET_UNIT
    row_tiles, column_tiles = tl.cdiv(length, ROWS), tl.cdiv(columns, COLUMNS)
    batch_index, tile = tl.program_id(0) // (row_tiles * column_tiles), tl.program_id(0) % (row_tiles * column_tiles)
    if ROWS_ARE_CHANNELS:
        row_tile, column_tile = tile % row_tiles, tile // row_tiles
    else:
        row_tile, column_tile = tile // column_tiles, tile % column_tiles
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    batch_index = batch_index.to(tl.int64)

    source += (batch_index * batch_stride_units + row * row_stride_units) * SOURCE_UNIT + column
    values = tl.load(source, (row < rows) & (column < column_units * SOURCE_UNIT), other=0.0)
    target += (batch_index * columns + column) * length + row
    tl.store(target, values, (row < length) & (column < columns))


def _select_tile_shape(problem: Transposition, element_bytes: int, is_aligned: bool) -> tuple[int, int]:
    """Return (rows, columns)."""
    channels = problem.length if problem.rows_are_channels else problem.columns
    channel_tile = min(max(round_up_to_power_of_2(channels), 8), 128)
    # Unaligned rows use scalar accesses, and each element takes a register.
    voxel_tile = (32768 if is_aligned else 16384) // element_bytes // channel_tile
    return (channel_tile, voxel_tile) if problem.rows_are_channels else (voxel_tile, channel_tile)


def run_transposition(source: Tensor, target: Tensor, problem: Transposition) -> None:
    batch, rows, columns, length, batch_stride, row_stride, rows_are_channels = problem
    # A voxel's padding channels may be read along with the rest, which keeps its last load vectorized.
    readable_columns = columns if rows_are_channels else source.shape[-1]
    source_unit = 8 if math.gcd(readable_columns, batch_stride, row_stride) % 8 == 0 else 1
    target_unit = 8 if length % 8 == 0 else 1
    tile_rows, tile_columns = _select_tile_shape(problem, source.element_size(), source_unit == target_unit == 8)
    grid = (batch * ceil_div(length, tile_rows) * ceil_div(columns, tile_columns),)
    values = (
        rows, ceil_div(columns, source_unit), length // target_unit, columns,
        batch_stride // source_unit, row_stride // source_unit,
        tile_rows, tile_columns, rows_are_channels, source_unit, target_unit,
    )  # fmt: skip
    launch_kernel(transpose_kernel, grid, (source, target), values, _WARPS)
