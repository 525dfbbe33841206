"""The relative shift: position scores are computed by distance, and read back by key."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32

from avkernels.kernels.hopper.attention.config import TILE_KEYS, WARPGROUP_QUERIES
from avkernels.kernels.hopper.attention.schedule import get_row_query
from avkernels.kernels.hopper.common.copies import load_vector, store_vector

_CIRCULAR_ROW_BYTES = 4 * 2 * TILE_KEYS
ROW_PITCH_BYTES = _CIRCULAR_ROW_BYTES + 32
WARP_BUFFER_BYTES = 16 * ROW_PITCH_BYTES


@dataclass(frozen=True)
class PositionScores:
    """One warp's circular buffer of two blocks, each with the float32 scores of its 16 queries for 64 distances.

    At step t, query i of the warpgroup and key j of the tile use column j + 63 - i, counted from the start of block t.
    """

    buffer: Int32
    warp: Int32
    lane: Int32

    def store_block(self, block: Int32, accumulator: cute.Tensor) -> None:
        first = self._get_row_address() + (block & 1) * (4 * TILE_KEYS) + (self.lane & 3) * 8
        cute.arch.sync_warp()
        for index in range(0, cute.size(accumulator), 2):
            address = first + index // 2 % 2 * 8 * ROW_PITCH_BYTES + index // 4 * 32
            store_vector(address, [accumulator[index], accumulator[index + 1]])
        cute.arch.sync_warp()

    def load_skewed(self, step: Int32, accumulator: cute.Tensor) -> None:
        row_address, query = self._get_row_address(), get_row_query(self.warp, self.lane >> 2, 0)
        first = 4 * (step * TILE_KEYS + (self.lane & 3) * 2 + WARPGROUP_QUERIES - 1 - query)
        for index in range(cute.size(accumulator)):
            half = index // 2 % 2
            offset = first + 4 * (index // 4 * 8 + index % 2 - 32 * half) & _CIRCULAR_ROW_BYTES - 1
            accumulator[index] = load_vector(row_address + offset + half * 8 * ROW_PITCH_BYTES, Float32)[0]

    def _get_row_address(self) -> Int32:
        return self.buffer + (self.lane >> 2) * ROW_PITCH_BYTES
