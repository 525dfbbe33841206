"""Write a strip's tiles from its pixels in shared memory, by one of two methods.

aligned   tile rows are whole vectors: a thread reads adjacent pixels and stores one vector to each channel's plane
gathered  a thread gathers the pixels of one aligned vector, which may continue into the tile's next row
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.anyres.config import AnyResSplit
from avkernels.kernels.hopper.anyres.context import StripContext
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, select_value
from avkernels.kernels.hopper.common.conversions import convert_from_float32
from avkernels.kernels.hopper.common.copies import load_vector, store_vector
from avkernels.kernels.hopper.spec import VECTOR_BYTES


@dataclass(frozen=True)
class TileWriter:
    spec: AnyResSplit
    context: StripContext
    tiles: Int64
    thumbnail: Int64

    @property
    def vector_length(self) -> int:
        return VECTOR_BYTES // self.context.element_bytes

    @cute.jit
    def write_tiles(self) -> None:
        geometry = self.context.geometry
        image = self.tiles + Int64(self.context.image) * (3 * geometry.gh * geometry.gw) * geometry.plane_bytes
        rows = self.context.rows * geometry.gh
        item_count = geometry.gw * geometry.item_extents[0].divisor * geometry.item_extents[1].divisor
        for item in cutlass.range(cute.arch.thread_idx()[0], item_count, cute.arch.block_dim()[0], unroll=1):
            vector, row, grid_column = delinearize_index(item, geometry.item_extents)
            if row < rows:
                self._write_vectors(image, rows, row, grid_column, vector)

    def _write_vectors(self, image: Int64, rows: Int32, row: Int32, grid_column: Int32, vector: Int32) -> None:
        """Write one vector to each channel's plane."""
        context, vector_length = self.context, self.vector_length
        geometry, tile_size = context.geometry, context.tile_size
        tile_row, grid_row = delinearize_index(context.first_row * geometry.gh + row, (geometry.tile_size,))
        source = context.pixels + (row * geometry.gw + grid_column) * tile_size * 3
        tile = image + (grid_row * geometry.gw + grid_column) * 3 * geometry.plane_bytes
        target = tile + Int64(tile_row) * (tile_size * context.element_bytes)
        if self.spec.method == "aligned":
            intensities = _load_intensities(source + vector * 3 * vector_length, 3 * vector_length)
            for c in range(3):
                self._store_values(target + vector * VECTOR_BYTES + c * geometry.plane_bytes, intensities[c::3], c)
            return
        merges_previous = (row > 0) & (tile_row > 0) & (tile_size >= vector_length)
        merges_next = (row + 1 < rows) & (tile_row + 1 < tile_size) & (tile_size >= vector_length)
        for c in range(3):
            self._gather_vector(target + c * geometry.plane_bytes, source + c, vector, merges_previous, merges_next, c)

    @cute.jit
    def _gather_vector(
        self,
        target: Int64,
        source: Int32,
        vector: Int32,
        merges_previous: Any,
        merges_next: Any,
        channel: cutlass.Constexpr,
    ) -> None:
        """Write one of the aligned vectors that cover a tile row. A vector that spans two rows belongs to the first."""
        tile_size, vector_length, element_bytes = self.context.tile_size, self.vector_length, self.context.element_bytes
        first_column = vector * vector_length - (
            (Int32(target) & (VECTOR_BYTES - 1)) >> (element_bytes.bit_length() - 1)
        )
        remaining = tile_size - first_column
        current_row = source + 3 * first_column
        next_row = current_row + select_value(merges_next, 3 * tile_size * (self.context.geometry.gw - 1), 0)
        intensities = [
            _load_intensity(select_value(remaining > i, current_row, next_row) + 3 * i) for i in range(vector_length)
        ]
        address = target + first_column * element_bytes
        if (first_column >= 0) & ((remaining >= vector_length) | (merges_next & (remaining > 0))):
            self._store_values(address, intensities, channel)
        elif (remaining > 0) & ((first_column >= 0) | ~merges_previous):
            for i in cutlass.range_constexpr(vector_length):
                if (first_column + i >= 0) & (remaining > i):
                    self._store_values(address + i * element_bytes, [intensities[i]], channel)

    def _store_values(self, address: Int64, intensities: list[Float32], channel: int) -> None:
        scale, shift = self.context.affine[channel]
        words = convert_from_float32([intensity * scale + shift for intensity in intensities], self.context.dtype)
        store_vector(address, words)
        if self.spec.is_single_tile:
            store_vector(address + (self.thumbnail - self.tiles), words)


def _load_intensity(address: Int32) -> Float32:
    return Float32(Int32(load_vector(address, cutlass.Int8)[0]) & 0xFF)


def _load_intensities(address: Int32, count: int) -> list[Float32]:
    """Load `count` bytes. `address` must be a multiple of `count` / 3."""
    size = count // 3
    words = [word for i in range(3) for word in load_vector(address + i * size, Int32, size // 4)]
    return [_convert_byte_to_float(words[i // 4], i % 4) for i in range(count)]


def _convert_byte_to_float(word: Int32, byte: int) -> Float32:
    """Insert the byte into the mantissa of 2^23, which avoids the slow integer-to-float instruction."""
    return Int32(cute.arch.prmt(word, 0x4B000000, 0x7440 + byte)).bitcast(Float32) - 2.0**23
