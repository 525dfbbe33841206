"""Transposition by TMA, for rows that start on 16-byte boundaries.

A CTA loads one box, transposes it in place and stores it as one box. TMA zero-fills the padding on load and clips
out-of-bounds elements on store. Each thread transposes one square block, 16 bytes wide, in registers. Blocks are
assigned along diagonals, so the threads of a quarter warp differ in both block row and block column: their loads and
stores are free of bank conflicts for any tile shape.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental import primitives

from avkernels.kernels.hopper.common import pipeline, tma
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import load_vector, make_pointer, store_vector
from avkernels.kernels.hopper.layout.config import BoxTranspose, TransposeJob
from avkernels.kernels.hopper.layout.tiling import (
    Tiling,
    allow_overlap,
    get_tile_origin,
    make_fake_arguments,
    make_tiling,
)
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import round_up

_HEADER_BYTES = 128  # holds the barrier and keeps the tile aligned for TMA


class _Matrix(NamedTuple):
    """The source or the target. A tile that is contiguous in memory uses a bulk copy, which is faster than a box."""

    address: Int64
    batch_bytes: Int64
    rows: Int32
    last_row_bytes: Int32
    has_contiguous_tiles: cutlass.Boolean


class BoxKernel:
    def __init__(self, dtype: str) -> None:
        self.dtype = DTYPES[dtype]
        self.element_bytes = self.dtype.width // 8
        self.vector_length = VECTOR_BYTES // self.element_bytes

    @cute.jit
    def launch_kernel(self, source: cute.Tensor, target: Int64, job: TransposeJob, stream: Any) -> None:
        problem, tile, can_overlap = job
        batch, rows, columns, length, batch_stride, row_stride, _ = problem
        element_bytes, image_stride = self.element_bytes, Int64(length) * columns
        base, result = source.iterator, make_pointer(target, self.dtype)
        is_source_contiguous = (row_stride == tile.columns) & (rows == length)  # only box loads zero-fill
        tiling, cta_count = make_tiling(job, length)
        row_blocks, column_blocks = tile.rows // self.vector_length, tile.columns // self.vector_length
        last_row_bytes = round_up(columns, self.vector_length) * element_bytes
        self.run_cta(
            tma.make_tensor_map(
                base, (columns, rows, batch), (row_stride, batch_stride), (tile.columns, tile.rows, 1), 0
            ),
            tma.make_tensor_map(
                result, (length, columns, batch), (length, image_stride), (tile.rows, tile.columns, 1), 0
            ),
            _Matrix(base.toint(), batch_stride * element_bytes, rows, last_row_bytes, is_source_contiguous),
            _Matrix(target, image_stride * element_bytes, columns, length * element_bytes, length == tile.rows),
            tiling,
            make_fast_divmod(row_blocks),
            make_fast_divmod(column_blocks),
            tma.get_read_policy(Int64(batch) * rows * columns * element_bytes),
        ).launch(
            grid=(cta_count, 1, 1),
            block=(row_blocks * column_blocks, 1, 1),
            max_number_threads=(1024, 1, 1),
            smem=max(_HEADER_BYTES + tile.rows * tile.columns * element_bytes, tile.reserved_shared_bytes),
            use_pdl=can_overlap,
            stream=stream,
        )

    @cute.kernel
    def run_cta(
        self, source_map: tma.TensorMap, target_map: tma.TensorMap, source: _Matrix, target: _Matrix, tiling: Tiling,
        row_blocks: Any, column_blocks: Any, policy: Int64,
    ) -> None:  # fmt: skip
        allow_overlap()
        thread = cute.arch.thread_idx()[0]
        origin = get_tile_origin(tiling)
        barrier = cute.arch.get_dyn_smem(Int64, _HEADER_BYTES)
        tile = Int32(barrier.toint()) + _HEADER_BYTES
        tile_pointer = make_pointer(tile, self.dtype, _HEADER_BYTES)
        if thread == 0:
            cute.arch.mbarrier_init(barrier, 1)
            cute.arch.mbarrier_init_fence()
            self.start_load(tile_pointer, source_map, source, tiling, origin, barrier, policy)
        block_row, diagonal = delinearize_index(thread, (row_blocks,))
        block_column = delinearize_index(diagonal + block_row, (column_blocks,))[0]
        cute.arch.sync_threads()
        cute.arch.mbarrier_wait(barrier, 0)

        start = tile + (block_row * tiling.columns + block_column) * VECTOR_BYTES
        block = [
            load_vector(start + i * tiling.columns * self.element_bytes, Int32, 4) for i in range(self.vector_length)
        ]
        cute.arch.sync_threads()
        start = tile + (block_column * tiling.rows + block_row) * VECTOR_BYTES
        for i in cutlass.range_constexpr(self.vector_length):
            store_vector(start + i * tiling.rows * self.element_bytes, _extract_column(block, i))
        pipeline.fence_async_proxy()
        cute.arch.sync_threads()
        if thread == 0:
            self.store_tile(tile_pointer, target_map, target, tiling, origin)

    @cute.jit
    def start_load(
        self, tile: cute.Pointer, source_map: Any, source: _Matrix, tiling: Tiling, origin: Any, barrier: cute.Pointer,
        policy: Int64,
    ) -> None:  # fmt: skip
        image, row, column = origin
        tile_pointer, barrier_pointer = tma.get_raw_pointer(tile), tma.get_raw_pointer(barrier)
        if source.has_contiguous_tiles:
            pointer, size = self.get_contiguous_range(source, image, row, tiling.rows, tiling.columns)
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)
            primitives.cp_async_bulk_shared_cluster_global(
                tile_pointer, tma.get_raw_pointer(pointer), barrier_pointer, size, l2_cache_hint=policy
            )
        else:
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, tiling.rows * tiling.columns * self.element_bytes)
            primitives.cp_async_bulk_tensor_shared_cluster_global(
                tile_pointer, source_map.get_ptr(), [column, row, image], barrier_pointer, [], l2_cache_hint=policy
            )

    @cute.jit
    def store_tile(self, tile: cute.Pointer, target_map: Any, target: _Matrix, tiling: Tiling, origin: Any) -> None:
        image, row, column = origin
        if target.has_contiguous_tiles:
            pointer, size = self.get_contiguous_range(target, image, column, tiling.columns, tiling.rows)
            tma.store_bulk(pointer, tile, size)
        else:
            tma.store_box(target_map, (row, column, image), tile)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def get_contiguous_range(
        self, matrix: _Matrix, image: Int32, first_row: Int32, rows: Int32, pitch: Int32
    ) -> tuple[cute.Pointer, Int32]:
        """Return the pointer to a contiguous tile, and its size in bytes."""
        address = matrix.address + image * matrix.batch_bytes + Int64(first_row) * (pitch * self.element_bytes)
        size = (min(rows, matrix.rows - first_row) - 1) * pitch * self.element_bytes + matrix.last_row_bytes
        return make_pointer(address, self.dtype, VECTOR_BYTES), size


def _extract_column(block: list[list[Int32]], index: int) -> list[Int32]:
    """Return the words of column `index` of a square block whose rows are four words each."""
    if len(block) == 4:
        return [row[index] for row in block]
    selector = 0x7632 if index % 2 else 0x5410
    return [Int32(cute.arch.prmt(block[i][index // 2], block[i + 1][index // 2], selector)) for i in range(0, 8, 2)]


def make_entry(spec: BoxTranspose) -> tuple[Any, tuple[Any, ...]]:
    return BoxKernel(spec.dtype).launch_kernel, make_fake_arguments(spec.dtype)
