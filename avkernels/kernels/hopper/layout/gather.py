"""Transposition for rows at any alignment, with only whole 16-byte vectors going to and from global memory.

A CTA copies the aligned vectors that cover each of its source rows into shared memory. Each thread then gathers the
elements of one aligned target vector from there. Where target rows are unaligned, the tile's range of each row is
shifted back to a sector boundary, so no two CTAs write the same sector, and the CTA loads a halo of earlier rows to
match. Only the two ends of a whole target row are stored by element.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.conversions import get_bits_dtype
from avkernels.kernels.hopper.common.copies import copy_bytes, load_vector, store_vector
from avkernels.kernels.hopper.layout.config import GatherTranspose, TransposeJob
from avkernels.kernels.hopper.layout.tiling import (
    Tiling,
    allow_overlap,
    get_tile_origin,
    make_fake_arguments,
    make_tiling,
)
from avkernels.kernels.hopper.spec import SECTOR_BYTES, VECTOR_BYTES

_THREADS = 512


class _Matrix(NamedTuple):
    """The source or the target. The strides are in bytes."""

    address: Int64
    batch_stride: Int64
    row_stride: Int64
    rows: Int32
    columns: Int32
    tile_vectors: Any  # FastDivmod of the vectors per tile row


class GatherKernel:
    def __init__(self, spec: GatherTranspose) -> None:
        self.spec = spec
        self.bits = get_bits_dtype(spec.dtype)
        self.element_bytes = self.bits.width // 8
        self.vector_length = VECTOR_BYTES // self.element_bytes
        self.halo_rows = SECTOR_BYTES // self.element_bytes if spec.is_target_unaligned else 0

    @cute.jit
    def launch_kernel(self, source: cute.Tensor, target: Int64, job: TransposeJob, stream: Any) -> None:
        problem, tile, can_overlap = job
        batch, rows, columns, length, batch_stride, row_stride, _ = problem
        address, element_bytes, pitch = source.iterator.toint(), self.element_bytes, Int64(length) * self.element_bytes
        source_vectors = tile.columns // self.vector_length + int(self.spec.is_source_unaligned)
        target_vectors = tile.rows // self.vector_length
        batch_bytes, row_bytes = batch_stride * element_bytes, row_stride * element_bytes
        tiling, cta_count = make_tiling(job, length + self.halo_rows)
        self.run_cta(
            _Matrix(address, batch_bytes, row_bytes, rows, columns, make_fast_divmod(source_vectors)),
            _Matrix(target, pitch * columns, pitch, columns, length, make_fast_divmod(target_vectors)),
            tiling,
            address + ((batch - 1) * batch_stride + (rows - 1) * row_stride + columns) * element_bytes,
            tma.get_read_policy(Int64(batch) * rows * columns * element_bytes),
        ).launch(
            grid=(cta_count, 1, 1),
            block=(_THREADS, 1, 1),
            smem=max(self.get_row_offset(tile.rows + self.halo_rows, source_vectors), tile.reserved_shared_bytes),
            use_pdl=can_overlap,
            stream=stream,
        )

    @cute.kernel
    def run_cta(self, source: _Matrix, target: _Matrix, tiling: Tiling, end: Int64, policy: Int64) -> None:
        allow_overlap()
        tile = Int32(cute.arch.get_dyn_smem(Int32, VECTOR_BYTES).toint())
        image, row, column = get_tile_origin(tiling)
        tile_address = source.address + image * source.batch_stride + (row - self.halo_rows) * source.row_stride
        tile_address += Int64(column) * self.element_bytes
        self.load_tile(source, tiling, tile, tile_address, row - self.halo_rows, column, end, policy)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        self.store_tile(source, target, tiling, tile, tile_address, image, row, column)

    def get_row_offset(self, row: Any, vectors: Int32) -> Int32:
        """Adjacent threads read rows `vector_length` apart, so those are skewed by a vector to avoid bank conflicts."""
        return (row * vectors + (row >> (self.vector_length.bit_length() - 1))) * VECTOR_BYTES

    def get_row_misalignment(self, source: _Matrix, tile_address: Int64, row: Any) -> Any:
        """Return the byte offset of a tile row's start within its first vector."""
        if not self.spec.is_source_unaligned:
            return 0
        return (Int32(tile_address) + row * Int32(source.row_stride)) & (VECTOR_BYTES - 1)

    @cute.jit
    def load_tile(
        self, source: _Matrix, tiling: Tiling, tile: Int32, tile_address: Int64, first_row: Int32, column: Int32,
        end: Int64, policy: Int64,
    ) -> None:  # fmt: skip
        vectors = source.tile_vectors.divisor
        row_bytes = min(tiling.columns, source.columns - column) * self.element_bytes
        for item in cutlass.range(
            cute.arch.thread_idx()[0], (tiling.rows + self.halo_rows) * vectors, _THREADS, unroll=1
        ):
            vector, row = delinearize_index(item, (source.tile_vectors,))
            start = vector * VECTOR_BYTES - self.get_row_misalignment(source, tile_address, row)
            is_in_bounds = (first_row + row >= 0) & (first_row + row < source.rows)
            size = select_value(is_in_bounds, max(min(row_bytes - start, VECTOR_BYTES), 0), 0)
            address = tile_address + row * source.row_stride + start
            shared_address = tile + self.get_row_offset(row, vectors) + vector * VECTOR_BYTES
            if (size > 0) & (address + VECTOR_BYTES > end):
                copy_bytes(shared_address, address, Int32(0), size)
            else:
                _copy_async(shared_address, address, size, policy)

    @cute.jit
    def store_tile(
        self, source: _Matrix, target: _Matrix, tiling: Tiling, tile: Int32, tile_address: Int64, image: Int32,
        first_row: Int32, first_column: Int32,
    ) -> None:  # fmt: skip
        origin = target.address + image * target.batch_stride + first_column * target.row_stride
        origin += Int64(first_row) * self.element_bytes
        item_count = min(tiling.columns, target.rows - first_column) * target.tile_vectors.divisor
        for item in cutlass.range(cute.arch.thread_idx()[0], item_count, _THREADS, unroll=1):
            vector, column = delinearize_index(item, (target.tile_vectors,))
            address = origin + column * target.row_stride
            row = vector * self.vector_length
            if cutlass.const_expr(self.spec.is_target_unaligned):
                row -= (Int32(address) & (SECTOR_BYTES - 1)) >> (self.element_bytes.bit_length() - 1)
            address += row * self.element_bytes
            values = self.gather_vector(source, tile + column * self.element_bytes, tile_address, row + self.halo_rows)
            position = first_row + row
            if (position >= 0) & (position + self.vector_length <= target.columns):
                store_vector(address, values)
            elif cutlass.const_expr(self.spec.is_target_unaligned):
                for i in cutlass.range_constexpr(self.vector_length):
                    if (position + i >= 0) & (position + i < target.columns):
                        store_vector(address + i * self.element_bytes, [values[i]])

    def gather_vector(self, source: _Matrix, column_address: Int32, tile_address: Int64, row: Int32) -> list[Any]:
        """Load `vector_length` elements of a tile column, starting at `row`."""
        vectors = source.tile_vectors.divisor
        if not self.spec.is_target_unaligned:  # `row` is a multiple of `vector_length`, the period of the offsets
            column_address, row = column_address + self.get_row_offset(row, vectors), 0
        rows = [row + i for i in range(self.vector_length)]
        offsets = (self.get_row_offset(r, vectors) + self.get_row_misalignment(source, tile_address, r) for r in rows)
        return [load_vector(column_address + offset, self.bits)[0] for offset in offsets]


def _copy_async(target: Int32, source: Int64, size_bytes: Int32, policy: Int64) -> None:
    """Fill a vector of shared memory with `size_bytes` from global memory, then zeros."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::cache_hint [{$r0}], [{$r1}], 16, {$r2}, {$r3};",
        read_only_args=[target, source, size_bytes, policy],
    )


def make_entry(spec: GatherTranspose) -> tuple[Any, tuple[Any, ...]]:
    return GatherKernel(spec).launch_kernel, make_fake_arguments(spec.dtype)
