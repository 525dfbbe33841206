"""The warps between TMA and wgmma. They transpose NCDHW, form Winograd's sums and differences, and copy borders.

Each value is transformed once per stage, and nine taps then read it.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from avkernels.kernels.hopper.common.arithmetic import multiply_add_pairs, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, pack_pair
from avkernels.kernels.hopper.common.copies import load_matrices, load_vector, store_if, store_matrices, store_vector
from avkernels.kernels.hopper.common.named_barriers import sync_warps
from avkernels.kernels.hopper.common.pipeline import fence_async_proxy
from avkernels.kernels.hopper.common.tma import swizzle_offset
from avkernels.kernels.hopper.conv.config import HALO_WIDTH, STRIDED_HALO_WIDTH, STRIP_WIDTH, NamedBarrier, TileConfig
from avkernels.kernels.hopper.conv.operands import round_operands
from avkernels.kernels.hopper.conv.schedule import Schedule, WorkTile
from avkernels.kernels.hopper.conv.storage import SharedStorage

_WARP_BYTES = 32 * 16


@dataclass(frozen=True)
class Transform:
    schedule: Schedule
    storage: SharedStorage
    warp: Int32
    lane: Int32

    @cute.jit
    def transform_tiles(self) -> None:
        schedule, config = self.schedule, self.schedule.spec.tile
        pixel_state, raw_state = Int32(0), Int32(0)
        iteration = Int32(0)
        while schedule.has_work_tile(iteration):
            tile, iteration = schedule.get_work_tile(iteration), iteration + 1
            for index in cutlass.range(schedule.count_passes(tile), unroll=1):
                if schedule.is_pass_active(tile, index):
                    for _ in cutlass.range(schedule.work.k_tile_count, unroll=1):
                        self.storage.raw.consumer_wait(raw_state)
                        if cutlass.const_expr(config.is_channels_first):
                            self.storage.pixels.producer_acquire(pixel_state)
                        if cutlass.const_expr(not config.is_winograd):
                            self._write_stage(tile, raw_state, pixel_state, (0,))
                        elif schedule.takes_direct_passes != 0:
                            self._write_stage(tile, raw_state, pixel_state, (0, 1), combines=False)
                        elif index == 0:
                            self._write_stage(tile, raw_state, pixel_state, (0, 1))
                        else:
                            self._write_stage(tile, raw_state, pixel_state, (1,))
                        fence_async_proxy()
                        cute.arch.sync_warp()
                        if self.lane == 0:
                            self.storage.pixels.producer_commit(pixel_state)
                            if cutlass.const_expr(config.is_channels_first):
                                self.storage.raw.consumer_release(raw_state)
                        pixel_state = self.storage.pixels.advance_state(pixel_state)
                        raw_state = self.storage.raw.advance_state(raw_state)

    def _write_stage(
        self, tile: WorkTile, raw_state: Int32, pixel_state: Int32, slots: tuple[int, ...], combines: bool = True
    ) -> None:
        """Write these halo tiles of one stage. Without `combines`, each holds its own frame."""
        spec, storage = self.schedule.spec, self.storage
        sources = tuple(Int32(storage.get_raw_tile(raw_state, slot).toint()) for slot in range(spec.tile.slots))
        targets = tuple(Int32(storage.get_halo_tile(pixel_state, slot).toint()) for slot in slots)
        if spec.tile.is_channels_first and combines:
            self._transpose_frames(sources, targets, slots)
        elif spec.tile.is_channels_first:
            for source, target in zip(sources, targets, strict=True):
                self._transpose_frames((source,), (target,), (0,))
        elif spec.tile.is_winograd and combines:
            self._combine_frames(sources, targets, slots)
        if spec.copies_border:
            self._copy_border(tile, targets)

    def _compute_operand(self, frames: list[list[Int32]], slot: int) -> list[Int32]:
        """Winograd's slot 0 is (a + b) / 2 and slot 1 is (b - a) / 2. Halving first means that neither overflows."""
        if len(frames) == 1:
            return frames[0]
        spec, dtype = self.schedule.spec, DTYPES[self.schedule.spec.dtype]
        if dtype is Float32:
            pairs = zip(*([word.bitcast(Float32) for word in frame] for frame in frames), strict=True)
            return round_operands(spec, [a * (0.5 - slot) + b * 0.5 for a, b in pairs])
        half, zero, signed = (pack_pair(value, value, dtype) for value in (0.5, -0.0, 0.5 - slot))
        halved = [multiply_add_pairs(b, half, zero, dtype) for b in frames[1]]
        return [multiply_add_pairs(a, signed, b, dtype) for a, b in zip(frames[0], halved, strict=True)]

    @cute.jit
    def _combine_frames(self, sources: Any, targets: Any, slots: cutlass.Constexpr) -> None:
        """Both frames' tiles have one layout, so they are combined as flat byte arrays."""
        config = self.schedule.spec.tile
        batch = 4 if config.transform_warps == 2 else 2  # loads in flight, which fewer warps need more of
        span = batch * _WARP_BYTES
        for first in cutlass.range(self.warp * span, config.halo_bytes, config.transform_warps * span, unroll=1):
            self._combine_vectors(sources, targets, slots, first + 16 * self.lane, batch)

    def _combine_vectors(self, sources: Any, targets: Any, slots: tuple[int, ...], first: Int32, count: int) -> None:
        offsets = [first + index * _WARP_BYTES for index in range(count)]
        vectors = [[load_vector(source + offset, Int32, 4) for source in sources] for offset in offsets]
        for offset, frames in zip(offsets, vectors, strict=True):
            for slot, target in zip(slots, targets, strict=True):
                store_vector(target + offset, self._compute_operand(frames, slot))

    @cute.jit
    def _transpose_frames(self, sources: Any, targets: Any, slots: cutlass.Constexpr) -> None:
        config = self.schedule.spec.tile
        unit_count = (config.height + 2) * config.tile_k // 16
        for unit in cutlass.range(self.warp, unit_count, config.transform_warps, unroll=1):
            self._transpose_row(sources, targets, slots, unit)

    def _transpose_row(self, sources: Any, targets: Any, slots: tuple[int, ...], unit: Int32) -> None:
        """Transpose 16 channels of one row, from [channel][pixel] to strips of [10 pixels][channel]."""
        config, lane = self.schedule.spec.tile, self.lane
        groups, raw_row_bytes, last = config.tile_k // 16, 4 * config.width, config.strips * HALO_WIDTH - 1
        row_start = (unit >> groups.bit_length() - 1) * ((last + 1) * config.row_bytes) + (unit & groups - 1) * 32

        def locate_raw(pixel: Any) -> Int32:
            within = (lane & 15) * raw_row_bytes + 2 * (config.margin + pixel)
            return unit * (16 * raw_row_bytes) + swizzle_offset(within, raw_row_bytes)

        def locate_halo(pixel: Any, byte: Any) -> Int32:
            return swizzle_offset(row_start + (pixel * config.row_bytes + byte), config.row_bytes)

        # Word 2s + k is the matrix of strip s, channels 8k to 8k + 7. The last is the pixel left or right of the tile.
        right, even_strips = lane >> 4, range(0, config.strips, 2)
        frames = [
            [
                word
                for s in even_strips
                for word in load_matrices(source + locate_raw(STRIP_WIDTH * (s + right)), transpose=True)
            ]
            + [Int32(load_vector(source + locate_raw((config.width + 1) * right - 1), cutlass.Uint16)[0])]
            for source in sources
        ]
        for slot, target in zip(slots, targets, strict=True):
            words = self._compute_operand(frames, slot)
            for s in even_strips:
                address = target + locate_halo(HALO_WIDTH * (s + right) + 1 + (lane & 7), 2 * (lane & 8))
                store_matrices(address, words[2 * s : 2 * s + 4])
            store_vector(target + locate_halo(last * right, 2 * (lane & 15)), [cutlass.Uint16(words[-1])])
            # Between strips, each one's halo is the other's edge: lanes 0-3 hold pixel 0 and lanes 28-31 pixel 7.
            for s, k in itertools.product(range(1, config.strips), range(2)):
                address = target + locate_halo(HALO_WIDTH * s - 1 + right, 16 * k + 4 * (lane & 3))
                edge = select_value(right == 0, words[2 * s + k], words[2 * s - 2 + k])
                store_if((lane < 4) | (lane >= 28), address, [edge])

    @cute.jit
    def _copy_border(self, tile: WorkTile, targets: Any) -> None:
        """Overwrite the zeros just outside the frame with replicate or reflect padding."""
        config, (height, width) = self.schedule.spec.tile, self.schedule.get_input_size()
        rows, strip_pitch = config.halo_box[0], _get_strip_pitch(config)
        last_row, last_column = height - 1 - config.stride * tile.top, width - 1 - config.stride * tile.left
        bottom, right = (last_row >= 0) & (last_row < rows - 2), last_column < config.strips * (strip_pitch - 2)
        if (tile.top == 0) | (tile.left == 0) | bottom | right:
            sync_warps(NamedBarrier.TRANSFORM.value, config.transform_warps)
            pitch = config.strips * strip_pitch
            far_column = last_column + 2 + (2 * (last_column >> 3) if config.is_channels_first else 0)
            for line in cutlass.range(4, unroll=1):  # above, below, left, right
                is_row, is_far = line < 2, (line & 1) == 1
                far_first = select_value(is_row, (last_row + 2) * pitch, far_column)
                has_row = select_value(is_far, bottom, tile.top == 0)
                present = select_value(is_row, has_row, select_value(is_far, right, tile.left == 0))
                length = present * select_value(is_row, pitch, rows)
                first = select_value(is_far, far_first, 0)
                self._copy_line(tile, targets, first, select_value(is_row, 1, pitch), length)

    @cute.jit
    def _copy_line(self, tile: WorkTile, targets: Any, first: Int32, step: Int32, length: Int32) -> None:
        config, (height, width) = self.schedule.spec.tile, self.schedule.get_input_size()
        vectors, strip_pitch = config.row_bytes // 16, _get_strip_pitch(config)
        for index in cutlass.range(32 * self.warp + self.lane, length * vectors, 32 * config.transform_warps, unroll=1):
            pixel, byte = first + index // vectors * step, index % vectors * 16
            strip, column = pixel // strip_pitch, pixel % strip_pitch
            row = strip // config.strips
            down = self._get_source_offset(config.stride * tile.top - 1 + row, height)
            x = config.stride * tile.left - 1 + STRIP_WIDTH * (strip % config.strips) + column
            across = self._get_source_offset(x, width)
            # A source outside the strip would only pad outputs that lie outside the frame.
            if (row + down >= 0) & (column + across >= 0):
                source = _locate_pixel(config, strip + down * config.strips, column + across)
                self._copy_vector(targets, source + byte, _locate_pixel(config, strip, column) + byte)

    def _get_source_offset(self, position: Int32, size: Int32) -> Int32:
        distance = 1 + self.schedule.extents.reflects
        return select_value(position == -1, distance, select_value(position == size, -distance, 0))

    def _copy_vector(self, tiles: Any, source: Int32, target: Int32) -> None:
        swizzle = self.schedule.spec.tile.row_bytes
        vectors = [load_vector(tile + swizzle_offset(source, swizzle), Int32, 4) for tile in tiles]
        for tile, vector in zip(tiles, vectors, strict=True):
            store_vector(tile + swizzle_offset(target, swizzle), vector)


def _get_strip_pitch(config: TileConfig) -> int:
    """Return the number of input columns that one strip reads."""
    return config.stride * (config.width // config.strips - 1) + 3


def _locate_pixel(config: TileConfig, strip: Int32, column: Int32) -> Int32:
    """Return a pixel's byte offset before the swizzle. `strip` counts the strips of all rows."""
    if config.stride == 1:
        return (strip * _get_strip_pitch(config) + column) * config.row_bytes
    return (column & 1) * config.halo_bytes + (strip * STRIDED_HALO_WIDTH + (column >> 1)) * config.row_bytes
