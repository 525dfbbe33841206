"""The split kernel's compile-time spec and shared memory layout. P and the grid are run-time values."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from avkernels.kernels.hopper.spec import VECTOR_BYTES, KernelSpec
from avkernels.kernels.integers import ceil_div, round_up

MARGIN_BYTES = 128  # on each side of the pixels, since gathers at the edges read slightly out of bounds

Method = Literal["aligned", "gathered"]


@dataclass(frozen=True)
class AnyResSplit(KernelSpec):
    """tiles.py describes `method`. With `is_single_tile` the grid is 1x1, and the tile is also the thumbnail."""

    dtype: str
    method: Method
    is_single_tile: bool = False

    entry_point = "avkernels.kernels.hopper.anyres.split:make_entry"


class Strip(NamedTuple):
    """The work of one CTA: whole thumbnail rows of one image, and the pixel rows that they average.

    The thumbnail rows are staged in shared memory from byte `staging_start`, with `staging_pitch` bytes per channel,
    at the alignment that they will have in global memory.
    """

    thumbnail_rows: Any
    threads: Any
    staging_start: Any
    staging_pitch: Any
    shared_bytes: Any
    prefetch_distance: Any = 0  # in bytes, from this strip to one that a later CTA loads; 0 for no prefetch


def count_row_vectors(method: Method, tile_size: Any, vector_length: int) -> Any:
    """Count the aligned vectors that cover a tile row. A gathered row may start anywhere in its first vector."""
    return ceil_div(tile_size + (vector_length - 1) * (method == "gathered"), vector_length)


def make_strip(tile_size: int, box_pixels: int, element_bytes: int, thumbnail_rows: int) -> Strip:
    """The caller sets `threads`."""
    start = round_up(3 * box_pixels * tile_size * thumbnail_rows + 2 * MARGIN_BYTES, VECTOR_BYTES)
    if box_pixels == 1:  # the thumbnail is written with the tile
        return Strip(thumbnail_rows, 0, start, 0, start)
    channel_bytes, plane_bytes = thumbnail_rows * tile_size * element_bytes, tile_size**2 * element_bytes
    pitch = round_up(channel_bytes, VECTOR_BYTES) + plane_bytes % VECTOR_BYTES
    return Strip(thumbnail_rows, 0, start, pitch, start + 3 * pitch + VECTOR_BYTES)
