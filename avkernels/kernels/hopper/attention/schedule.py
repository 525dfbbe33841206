"""A work tile's queries and key tiles, and the queries that each of its threads holds."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.attention.config import TILE_KEYS, TILE_QUERIES, Addresses, AttentionSpec, Geometry
from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.copies import load_if
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.attention import Window

QUERY_TILES = 2  # one for each warpgroup


@dataclass(frozen=True)
class WorkTile:
    """A step is one tile of keys. A work tile whose queries are all padding has none.

    The last step ends at the last visible key, so `first_key` may be negative. TMA fills those rows with zeros, and no
    padded frame, which may hold NaN, is ever loaded.

    With clipped distances only a band of tiles around the queries needs the table. Those steps come first.
    """

    batch: Int32  # the index that the batch strides multiply
    first_row: Int64  # of the utterance in the output, `key_mask` and `padding_weights`
    row_count: Int32
    head: Int32
    length: Int32
    first_query: Int32
    first_key: Int32
    step_count: Int32
    band_start: Any  # the first of the band's tiles
    band_step_count: Int32

    @property
    def position_tile_count(self) -> Int32:
        """The tiles that pass through the stages of the positions: the queries, and then the blocks of distances."""
        return select_value(self.step_count > 0, QUERY_TILES + self.band_step_count + 2, 0)

    def get_first_key(self, step: Any, is_in_band: Any) -> Int32:
        if is_in_band is True:
            return self.first_key + (self.band_start + step) * TILE_KEYS
        is_before = step < self.band_start + self.band_step_count
        outside = select_value(is_before, step - self.band_step_count, step)
        return self.first_key + select_value(is_in_band, self.band_start + step, outside) * TILE_KEYS


def count_work_tiles(geometry: Geometry) -> Int32:
    return ceil_div(geometry.frame_count, TILE_QUERIES) * geometry.head_count * geometry.batch


def get_work_tile(spec: AttentionSpec, addresses: Addresses, geometry: Geometry, index: Int32) -> WorkTile:
    """Each sequence rotates the order of its tiles, so that no CTA gets only the last ones, which may be padding."""
    tile_count = ceil_div(geometry.frame_count, TILE_QUERIES)
    sequence = index // tile_count
    first_query = (index - sequence * tile_count + sequence) % tile_count * TILE_QUERIES
    batch, first_row, row_count, length = locate_utterance(addresses, geometry, sequence // geometry.head_count)
    start = get_visible_keys(geometry, length, first_query)[0]
    end = get_visible_keys(geometry, length, first_query + TILE_QUERIES - 1)[1]
    step_count = select_value(first_query < length, ceil_div(end - start, TILE_KEYS), 0)
    first_key, head = end - step_count * TILE_KEYS, sequence % geometry.head_count
    band: Any = 0, step_count
    if spec.is_clipped:
        before = cutlass.max(first_query - geometry.clip_left - first_key + 1, Int32(0)) // TILE_KEYS
        band_end = ceil_div(first_query + TILE_QUERIES - 1 + geometry.clip_right - first_key, TILE_KEYS)
        band_start, band_end = cutlass.min(before, step_count - 1), cutlass.min(band_end, step_count)
        extra = (step_count - band_end + band_start) & spec.steps_per_update - 1  # a step that would remain outside
        band = band_start - select_value(band_end == step_count, extra, 0), band_end - band_start + extra
    return WorkTile(batch, first_row, row_count, head, length, first_query, first_key, step_count, *band)


def locate_utterance(addresses: Addresses, geometry: Geometry, index: Int32) -> tuple[Int32, Int64, Int32, Int32]:
    """Return the fields `batch`, `first_row`, `row_count` and `length` of a WorkTile."""
    is_packed, frame_count = addresses.offsets != 0, geometry.frame_count
    start, end = (load_if(is_packed, addresses.offsets + 4 * Int64(index + side))[0] for side in range(2))
    start, end = map(cute.arch.make_warp_uniform, (start, end))
    row_count = select_value(is_packed, cutlass.min(end - start, frame_count), frame_count)
    length = _load_length(addresses.lengths + Int64(index) * Int64(geometry.length_bytes), geometry)
    first_row = select_value(is_packed, start, Int64(index) * Int64(frame_count), Int64)
    return select_value(is_packed, start, index), first_row, row_count, cutlass.min(length, row_count)


def get_visible_keys(geometry: Geometry, length: Int32, query: Int32) -> tuple[Int32, Int32]:
    """Return the first key that `query` attends to, and the end of those keys."""
    start, end = Window(geometry.left, geometry.right, geometry.chunk_size).get_key_range(query)
    return cutlass.max(start, Int32(0)), cutlass.min(end, length)


def _load_length(address: Int64, geometry: Geometry) -> Int32:
    """Return the utterance's length, clamped to [0, frame_count], from an int32 or a little-endian int64."""
    low = load_if(geometry.length_bytes > 0, address)[0]
    high = load_if(geometry.length_bytes > 4, address + 4)[0]
    high = select_value(geometry.length_bytes > 4, high, low >> 31)
    is_whole = (geometry.length_bytes == 0) | (high > 0) | (low < 0) | (low > geometry.frame_count)
    return cute.arch.make_warp_uniform(select_value(high < 0, 0, select_value(is_whole, geometry.frame_count, low)))


def get_row_query(warp: Int32, row_group: Int32, half: int) -> Int32:
    """Return which of a warpgroup's 64 queries lies in row `8 * half + row_group` of a warp's accumulators.

    With this order, both the aligned stores and the skewed loads of `PositionScores` are free of bank conflicts.
    """
    return (row_group >> 1) * 8 + (row_group & 1) + (warp & 3) * 2 + 32 * half
