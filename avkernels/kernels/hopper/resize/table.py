"""Load the job table, whose format is in kernels/resize_plan.py, and the weights.

The weights of a strip's columns, or of 16 lines, are one dense matrix over the source pixels that they read. It is
stored as its source range, a header for each row and then, for each STEP pixels, `mma.Planes` in lane order.
"""

from dataclasses import dataclass, fields
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from avkernels.kernels.hopper.common.copies import load_vector
from avkernels.kernels.hopper.resize.config import BLOCK
from avkernels.kernels.hopper.resize.mma import Planes
from avkernels.kernels.resize_plan import FIELD_OFFSETS, HEADER_BYTES, JOB_WORDS

MATRIX_HEADER_BYTES, PLANE_BYTES = 16 + 8 * BLOCK, 32 * 16
FRACTION_FIELD_BITS = 5  # `RowHeader.packed` holds the background weight above the number of fraction bits


def _load_fields(record_class: Any, table: cute.Tensor, first_word: Int32) -> dict[str, Any]:
    """Load the words that have the names of the class's fields, as the fields' types."""
    return {field.name: field.type(table[first_word + FIELD_OFFSETS[field.name]]) for field in fields(record_class)}  # type: ignore[operator]


@dataclass(frozen=True)
class Job:
    """The fields of a job that belong to neither axis."""

    address: Int64
    frame_stride: Int64
    channel_stride: Int64
    target_offset: Int64
    zero_count: Int64
    first_block: Int32
    block_count: Int32
    frame_count: Int32
    last_source_frame: Int32
    first_axis: Int32

    @staticmethod
    def load_record(table: cute.Tensor, job_index: Int32) -> "Job":
        return Job(**_load_fields(Job, table, job_index * JOB_WORDS))


@dataclass(frozen=True)
class RowHeader:
    """A row past the canvas has a `target_offset` of -1."""

    packed: Int32
    target_offset: Int32

    def compute_addend(self, background: Int32, channel: int) -> Int32:
        """Return the background's part of a weighted sum, plus the half that makes `shift_to_level` round."""
        level = (background >> 8 * channel) & 255
        return (self.packed >> FRACTION_FIELD_BITS) * level + ((1 << self._fraction_bits) >> 1)

    def shift_to_level(self, total: Int32) -> Int32:
        return total >> self._fraction_bits

    @property
    def _fraction_bits(self) -> Int32:
        return self.packed & ((1 << FRACTION_FIELD_BITS) - 1)


@dataclass(frozen=True)
class MatrixHeader:
    """The matrix reads source pixels `start` to `end`. `rows` are this lane's two."""

    start: Int32
    end: Int32
    rows: tuple[RowHeader, ...]

    @staticmethod
    def load_record(matrix: Int64 | Int32) -> "MatrixHeader":
        """`matrix` may also be the shared-memory address of a copy of its first MATRIX_HEADER_BYTES."""
        words = load_vector(get_header_address(matrix, cute.arch.lane_idx() >> 2), Int32, 4)
        start, end = load_vector(matrix, Int32, 2)
        return MatrixHeader(start, end, (RowHeader(*words[:2]), RowHeader(*words[2:])))


def count_planes(weight_size: int) -> int:
    return min(weight_size, 3)


def get_header_address(matrix: Any, row: Int32) -> Any:
    return matrix + (16 + 16 * (row & 7) + (row & 8))


def get_step_address(matrix: Int64, step: Int32, lane: Int32, weight_size: int) -> Int64:
    """Return the address of the lane's four words in the step's first plane."""
    step_offset = Int64(Uint32(step)) * (count_planes(weight_size) * PLANE_BYTES)
    return matrix + Int64(Uint32(BLOCK * HEADER_BYTES + 16 * lane)) + step_offset


def load_planes(matrix: Int64, step: Int32, weight_size: int) -> Planes:
    address = get_step_address(matrix, step, cute.arch.lane_idx(), weight_size)
    return [load_vector(address + plane * PLANE_BYTES, Int32, 4) for plane in range(count_planes(weight_size))]


@dataclass(frozen=True)
class ResizePass:
    """One axis of a job. `weights` is an address."""

    source_stride: Int64
    weights: Int64
    row_bytes: Int32
    source_size: Int32
    pad_before: Int32
    padded_size: Int32
    resized_size: Int32
    canvas_offset: Int32
    canvas_size: Int32
    tile_size: Int32
    tile_stride: Int32
    patch_size: Int32
    patch_stride: Int32
    pixel_stride: Int32

    @staticmethod
    def load_record(table: cute.Tensor, workspace: Int64, job_index: Int32, axis: Int32) -> "ResizePass":
        values = _load_fields(ResizePass, table, job_index * JOB_WORDS + axis)
        return ResizePass(**values | {"weights": workspace + values["weights"]})

    def get_matrix_address(self, index: Int32) -> Int64:
        return self.weights + Int64(Uint32(BLOCK * index)) * Int64(Uint32(self.row_bytes))

    def compute_target_offset(self, index: Int32) -> Int32:
        tile, patch = index // self.tile_size, index % self.tile_size // self.patch_size
        return tile * self.tile_stride + patch * self.patch_stride + index % self.patch_size * self.pixel_stride
