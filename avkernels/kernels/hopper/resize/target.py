"""Normalise a warp's levels and store them in the target's layout, which kernels/resize_plan.py describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from avkernels.kernels.hopper.common.arithmetic import read_lane_id_volatile, select_value
from avkernels.kernels.hopper.common.conversions import convert_from_float32
from avkernels.kernels.hopper.common.copies import load_vector, store_vector
from avkernels.kernels.hopper.resize import mma
from avkernels.kernels.hopper.resize.config import BLOCK
from avkernels.kernels.resize_plan import MIN_GROUP_ROWS

WHOLE_PATCH = MIN_GROUP_ROWS  # the vector width of a strip that is one patch of this size
OFFSETS_BYTES = 4 * BLOCK + 16

PerChannel = tuple[Float32, Float32, Float32]
Format = tuple[Int64, Int32, Int32, Int32, Int32, Int32]  # a TargetFormat, with the strip's width as its last field


def select_vector_width(target_format: Format, first_axis: Int32) -> Int32:
    """Columns lie along the first pass, so they are contiguous in the target only if that is horizontal."""
    vector_width = select_value(target_format[-1] < BLOCK, WHOLE_PATCH, target_format[1])
    return select_value(first_axis == 1, vector_width, 1)


def get_column(row: Int32, vector_width: Int32) -> Int32:
    """Return the column, of 16, for a row of the first pass's weights. A quad's vectors are adjacent in each store."""
    return select_value(vector_width >= 4, 2 * (row & 6) + 2 * (row >> 3) + (row & 1), row)


@dataclass(frozen=True)
class OutputStrip:
    """A warp's 16 columns of a canvas, whose offsets in `target` are in shared memory at `offsets_address`."""

    target: cute.Pointer
    offsets_address: Int32
    channel_stride: Int64
    vector_width: Int32
    copy_count: Int32
    copy_stride: Int32
    scale: PerChannel
    shift: PerChannel

    @cute.jit
    def store_offsets(self, job_offset: Int64, column_offsets: list[Int32]) -> None:
        """`column_offsets[half]` is that of this lane's MMA row, or -1 past the canvas. Lanes read them as columns."""
        lane = cute.arch.lane_idx()
        if lane % 4 == 0:
            store_vector(self.offsets_address + 4 * BLOCK, [job_offset])
            for half in cutlass.range_constexpr(2):
                store_vector(self.offsets_address + 16 * (lane // 8) + 8 * half + lane % 8, [column_offsets[half]])

    @cute.jit
    def store_line(self, line_offset: Int32, levels: list[list[Int32]]) -> None:
        """`levels[channel]` holds this lane's four columns, unclamped. `line_offset` is -1 past the canvas."""
        column_offsets = load_vector(self.offsets_address + 16 * (read_lane_id_volatile() & 3), Int32, 4)
        (job_offset,) = load_vector(self.offsets_address + 4 * BLOCK, Int64)
        if (self.vector_width == WHOLE_PATCH) & (self.target.dtype.width > 8):  # intermediates have no patches
            self._store_patch_lines(job_offset, line_offset, levels)
        elif line_offset >= 0:
            values = [[self._normalize_level(level, channel) for level in levels[channel]] for channel in range(3)]
            for copy in cutlass.range(self.copy_count, unroll=1):
                line = self.target + (job_offset + Int64(line_offset + copy * self.copy_stride))
                if self.vector_width == 4:
                    if self.channel_stride == 1:
                        self._store_interleaved(line, column_offsets, values)
                    else:
                        self._store_planar(line, column_offsets, values, 4)
                elif self.vector_width == 2:
                    self._store_planar(line, column_offsets, values, 2)
                else:
                    self._store_planar(line, column_offsets, values, 1)

    @cute.jit
    def _store_patch_lines(self, job_offset: Int64, line_offset: Int32, levels: list[list[Int32]]) -> None:
        """The warp's 8 lines are 56 pairs of columns. Lane i collects pairs 2i and 2i + 1, which are one vector."""
        lane = Uint32(read_lane_id_volatile() & 31)
        lines = [Int32((2 * lane + index) // (WHOLE_PATCH // 2)) for index in range(2)]
        pairs = [2 * Int32(lane) + index - lines[index] * (WHOLE_PATCH // 2) for index in range(2)]
        source_lanes = [4 * lines[index] + (pairs[index] >> 1) for index in range(2)]
        selector = 0x5410 + 0x22 * (pairs[0] & 1) + 0x2200 * (pairs[1] & 1)
        words = [mma.pack_levels(channel_levels) for channel_levels in levels]
        words = [
            cute.arch.prmt(*[cute.arch.shuffle_sync(word, source) for source in source_lanes], selector)
            for word in words
        ]
        first_offset = Int32(cute.arch.shuffle_sync(line_offset, source_lanes[0]))
        if (lines[0] < 8) & (first_offset >= 0):
            values = [
                [
                    self._normalize_byte(Int32(cute.arch.prmt(words[channel], 0, 0x4440 + byte)), channel)
                    for byte in range(4)
                ]
                for channel in range(3)
            ]
            first = self.target + (
                job_offset + Int64(first_offset + load_vector(self.offsets_address)[0] + 2 * pairs[0])
            )
            for copy in cutlass.range(self.copy_count, unroll=1):
                self._store_planar(first, [copy * self.copy_stride], values, 4)

    def _normalize_byte(self, level: Int32, channel: int) -> Any:
        return level if self.target.dtype.width == 8 else Float32(level) * self.scale[channel] + self.shift[channel]

    def _normalize_level(self, level: Int32, channel: int) -> Any:
        code = "min.relu.s32 {$w0}, {$r0}, 255;"
        return self._normalize_byte(
            cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[level]), channel
        )

    @cute.jit
    def _store_planar(
        self, line: cute.Pointer, column_offsets: list[Int32], values: list[list[Any]], width: cutlass.Constexpr
    ) -> None:
        for column in cutlass.range_constexpr(0, 4, width):
            if column_offsets[column] >= 0:
                pointer = line + column_offsets[column]
                for channel in cutlass.range_constexpr(3):
                    _store_values(pointer + channel * self.channel_stride, values[channel][column : column + width])

    @cute.jit
    def _store_interleaved(self, line: cute.Pointer, column_offsets: list[Int32], values: list[list[Any]]) -> None:
        elements = [values[index % 3][index // 3] for index in range(12)]
        if column_offsets[0] >= 0:
            pointer = line + column_offsets[0]
            for first in cutlass.range_constexpr(0, 12, 4):
                _store_values(pointer + first, elements[first : first + 4])


def _store_values(pointer: cute.Pointer, values: Sequence[Any]) -> None:
    if pointer.dtype.width == 8:
        word = mma.pack_levels([*values, *[Int32(0)] * (4 - len(values))])
        store_vector(pointer.toint(), [word.to({1: cutlass.Int8, 2: cutlass.Int16, 4: Int32}[len(values)])])
    else:
        store_vector(pointer.toint(), convert_from_float32(values, pointer.dtype))


@cute.jit
def store_zeros(first_element: cute.Pointer, count: Int32) -> None:
    for index in cutlass.range(cute.arch.lane_idx(), count, 32, unroll=4):
        store_vector((first_element + index).toint(), [first_element.dtype(0)])
