"""A warp's loads of 16 source lines: each lane gets 8 pixels of 2 lines, as two words of levels for each channel.

A segment of the lines is staged in the warp's shared memory first. The bytes past its end are undefined, and are
multiplied by zero weights.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.copies import load_vector, store_vector
from avkernels.kernels.hopper.resize.mma import pack_bytes
from avkernels.kernels.resize_plan import STEP

SEGMENT = 2 * STEP  # the pixels of a line that are staged at a time
STAGE_BYTES = 16 * 3 * (SEGMENT + 16)

Levels = list[list[Int32]]


@dataclass(frozen=True)
class PackedReader:
    """Lines of planar (`pixel_bytes` 1) or interleaved (3) pixels, at any address below `image_end`.

    The segment is copied from the 16-byte boundary before it, and a lane realigns its bytes as it reads.
    """

    pixel_bytes: int
    channel_stride: Int64
    image_end: Int64

    @cute.jit
    def stage_segment(self, stage: Int32, lines: Sequence[Int64], first: Int32, count: Int32) -> None:
        """Start to copy `count` pixels of this lane's two lines, of which the second is not the lower."""
        sources = [line + Int64(first * self.pixel_bytes) for line in lines]
        planes = [plane for half in range(2) for plane in self._get_plane_addresses(stage, sources[half], half)]
        byte_count = count * self.pixel_bytes
        if planes[-1][0] + Int64(byte_count + 30) <= self.image_end:
            for index in cutlass.range_constexpr(len(planes)):
                self._copy_vectors(planes[index][0], planes[index][1], byte_count)
        else:
            self._copy_bytes(stage, sources, byte_count)

    @cute.jit
    def _copy_bytes(self, stage: Int32, sources: Sequence[Int64], byte_count: Int32) -> None:
        """For the end of an image, where a whole vector could reach past its memory."""
        for index in cutlass.range(6 // self.pixel_bytes, unroll=1):
            plane, half = index >> 1, index & 1
            source = select_value(half == 0, sources[0], sources[1], Int64) + Int64(plane) * self.channel_stride
            row = stage + _get_row_offset(self.pixel_bytes, plane, half) + (Int32(source) & 15)
            for offset in cutlass.range(cute.arch.lane_idx() & 3, byte_count, 4, unroll=1):
                store_vector(row + offset, load_vector(source + offset, cutlass.Int8))

    def _copy_vectors(self, source: Int64, row: Int32, byte_count: Int32) -> None:
        """Copy as many aligned vectors as the worst alignment needs. They end under 31 bytes past the last pixel."""
        lane_offset = 16 * (cute.arch.lane_idx() & 3)
        for offset in range(0, _get_row_pitch(self.pixel_bytes), 64):
            cute.arch.inline_ptx(
                f"cp.async.ca.shared.global [{{$r0}} + {offset}], [{{$r1}} + {offset}], 16;",
                read_only_args=[row + lane_offset, (source + Int64(lane_offset)) & -16],
                predicate=lane_offset + offset < byte_count + 15,
            )

    def read_levels(self, stage: Int32, line: Int64, half: int, step: int) -> Levels:
        """`line` has the alignment of the line's address."""
        rows = []
        for source, row in self._get_plane_addresses(0, line, half):
            first = row + (Int32(source) & 15) + 8 * self.pixel_bytes * (cute.arch.lane_idx() & 3)
            address = stage + (first & -4) + step * STEP * self.pixel_bytes
            words = [load_vector(address + 4 * index)[0] for index in range(2 * self.pixel_bytes + 1)]
            rows.append([_extract_word(low, high, first) for low, high in itertools.pairwise(words)])
        if self.pixel_bytes == 1:
            return rows
        return [[_select_channel(rows[0][word : word + 3], channel) for word in (0, 3)] for channel in range(3)]

    def _get_plane_addresses(self, stage: Int32, line: Int64, half: int) -> list[tuple[Int64, Int32]]:
        """Return the (global, shared) start address of each plane of the line."""
        return [
            (line + plane * self.channel_stride, stage + _get_row_offset(self.pixel_bytes, plane, half))
            for plane in range(3 // self.pixel_bytes)
        ]


@dataclass(frozen=True)
class StridedReader:
    """Any other layout, a byte at a time. In a vertical first pass, neighbouring lanes read neighbouring pixels."""

    pixel_stride: Int64
    channel_stride: Int64

    @cute.jit
    def stage_segment(self, stage: Int32, lines: Sequence[Int64], first: Int32, count: Int32) -> None:
        for pixel in cutlass.range(4 * (cute.arch.lane_idx() % 4), count, 16, unroll=1):
            offsets = [Int64(first + cutlass.min(pixel + index, count - 1)) * self.pixel_stride for index in range(4)]
            planes = [line + channel * self.channel_stride for line in lines for channel in range(3)]
            levels = [[Int32(load_vector(plane + offset, cutlass.Uint8)[0]) for offset in offsets] for plane in planes]
            for index in cutlass.range_constexpr(6):
                store_vector(stage + _get_row_offset(1, index % 3, index // 3) + pixel, [pack_bytes(levels[index], 0)])

    def read_levels(self, stage: Int32, line: Int64, half: int, step: int) -> Levels:
        first = stage + (step * STEP + 8 * (cute.arch.lane_idx() & 3))
        return [load_vector(first + _get_row_offset(1, plane, half), Int32, 2) for plane in range(3)]


Reader = PackedReader | StridedReader


def _get_row_pitch(pixel_bytes: int) -> int:
    return SEGMENT * pixel_bytes + 16


def _get_row_offset(pixel_bytes: int, plane: Any, half: Any) -> Int32:
    """The four lanes of a quad share a line."""
    return (16 * plane + 8 * half + (cute.arch.lane_idx() >> 2)) * _get_row_pitch(pixel_bytes)


def _extract_word(low: Int32, high: Int32, offset: Int32) -> Int32:
    """Return the four bytes from byte `offset % 4` of the two words."""
    code = "prmt.b32.f4e {$w0}, {$r0}, {$r1}, {$r2};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[low, high, offset])


def _select_channel(words: list[Int32], channel: int) -> Int32:
    """Return every third byte of three words, from byte `channel`."""
    first_selector, second_selector = ((0x630, 0x5210), (0x741, 0x6210), (0x52, 0x7410))[channel]
    return Int32(cute.arch.prmt(cute.arch.prmt(words[0], words[1], first_selector), words[2], second_selector))
