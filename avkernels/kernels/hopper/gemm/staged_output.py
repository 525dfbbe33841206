"""An epilogue that adds a bias and a residual, and stores through TMA. A holds the weights, and B the rows.

Each accumulator has a staging buffer, which the warpgroups share: an auxiliary warp copies the residual into it, and a
warpgroup adds its product in place and copies it out. The staging pipeline has four pairs of barriers for its two
buffers, so that a warpgroup never waits on a barrier whose previous phase belongs to the other.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_matrices, store_matrices
from avkernels.kernels.hopper.common.pipeline import Pipeline, fence_async_proxy
from avkernels.kernels.hopper.gemm.config import BLOCK_M, ROW_BYTES, GemmConfig
from avkernels.kernels.hopper.gemm.kernel import GemmPlugin
from avkernels.kernels.hopper.gemm.mainloop import sync_warpgroup


@dataclass(frozen=True)
class Staging:
    """`residual` and `output` are tensor maps whose boxes have BLOCK_M channels. `has_residual` is 0 or 1."""

    config: GemmConfig
    dtype: str
    residual: Any
    output: Any
    has_residual: Int32
    buffers: cute.Pointer
    pipeline: Pipeline

    @staticmethod
    def allocate_buffers(
        smem: Any, config: GemmConfig, dtype: str, residual: Any, output: Any, has_residual: Int32
    ) -> "Staging":
        buffers = smem.allocate(config.epilogue_bytes, 1024)
        return Staging(config, dtype, residual, output, has_residual, buffers, Pipeline.allocate_barriers(smem, 4))

    @property
    def buffer_bytes(self) -> int:
        return self.config.tile_n * ROW_BYTES


@dataclass(frozen=True)
class StagedOutput(GemmPlugin):
    """The schedule's `get_tile(step)` returns a tuple that starts with the tile's first channel."""

    staging: Staging

    def list_boxes(self, tile: Any) -> list[tuple[int, tuple[Any, Any]]]:
        """For each copy to or from a staging buffer: its offset there, and its two outer coordinates."""
        raise NotImplementedError

    def load_channel_terms(self, tile: Any, channel: Int32) -> Any:
        """Return what `compute_output` needs of one channel: by default, its bias."""
        raise NotImplementedError

    def load_row_scales(self, tile: Any) -> list[Float32]:
        """Return, in lane l, the factors of the products of the tile's rows l, l + 32 and so on, or nothing."""
        return []

    def compute_output(self, product: Float32, channel_terms: Any, residual: Float32) -> Float32:
        return product + channel_terms + residual

    def init_barriers(self) -> None:
        self.staging.pipeline.init_barriers(producers=1, consumers=1)

    @cute.jit
    def run_auxiliary(self, schedule: Any, auxiliary_warp: Int32) -> None:
        if auxiliary_warp == 0:
            for count in cutlass.range(2 * schedule.step_count, unroll=1):
                self._load_residual(schedule, count)

    @cute.jit
    def _load_residual(self, schedule: Any, count: Int32) -> None:
        staging, pipeline, tile = self.staging, self.staging.pipeline, schedule.get_tile(count // 2)
        state, boxes = pipeline.make_state(count), self.list_boxes(tile)
        pipeline.producer_acquire(pipeline.make_state(count + 2))  # the barriers of this buffer's previous use
        with cute.arch.elect_one():
            pipeline.arrive_and_expect_tx(state, staging.has_residual * staging.buffer_bytes)
            if staging.has_residual != 0:
                for index in cutlass.range_constexpr(len(boxes)):
                    target = staging.buffers + count % 2 * staging.buffer_bytes + boxes[index][0]
                    position = tile[0] + count % 2 * BLOCK_M, *boxes[index][1]
                    tma.load_box(target, staging.residual, position, pipeline.get_full_barrier(state))

    def begin_tile(self, schedule: Any, step: Int32, carry: Any) -> Any:
        thread, tile = cute.arch.thread_idx()[0] % 128, schedule.get_tile(step)
        first = tile[0] + thread // 32 * 16 + thread % 32 // 4
        terms = [[self.load_channel_terms(tile, first + half + row) for row in (0, 8)] for half in (0, BLOCK_M)]
        return thread, tile, terms, self.load_row_scales(tile)

    @cute.jit
    def finish_tile(self, schedule: Any, step: Int32, accumulators: list[cute.Tensor], prefetched: Any) -> Any:
        (thread, tile, terms, row_scales), staging, pipeline = prefetched, self.staging, self.staging.pipeline
        for half in cutlass.range_constexpr(2):
            buffer = staging.buffers + half * staging.buffer_bytes
            pipeline.consumer_wait(pipeline.make_state(2 * step + half))
            self._add_to_buffer(accumulators[half], terms[half], row_scales, buffer.toint(), -staging.has_residual)
            fence_async_proxy()
            sync_warpgroup(step % 2)
            if thread == 0:
                boxes = self.list_boxes(tile)
                for index in cutlass.range_constexpr(len(boxes)):
                    position = tile[0] + half * BLOCK_M, *boxes[index][1]
                    tma.store_box(staging.output, position, buffer + boxes[index][0])
                cute.arch.cp_async_bulk_commit_group()
        if thread == 0:
            for half in cutlass.range_constexpr(2):
                cute.arch.cp_async_bulk_wait_group(1 - half, read=True)
                pipeline.consumer_release(pipeline.make_state(2 * step + half))
        return ()

    def _add_to_buffer(
        self, sums: cute.Tensor, terms: Any, row_scales: list[Float32], buffer: Int32, residual_mask: Int32
    ) -> None:
        """`residual_mask` is 0 if the buffer holds no residual, and otherwise has every bit set."""
        config, lane = self.staging.config, cute.arch.lane_idx()
        dtype, row, byte = (
            DTYPES[self.staging.dtype],
            lane // 16 * 8 + lane % 8,
            get_warp_index() % 4 * 32 + lane // 8 % 2 * 16,
        )
        first = buffer + tma.swizzle_offset(row * ROW_BYTES + byte, ROW_BYTES)
        for start in range(0, config.tile_n, 16):
            words = load_matrices(first + start * ROW_BYTES, transpose=True)
            residuals = convert_to_float32([word & residual_mask for word in words], dtype)
            products = [sums[start // 2 + index] for index in range(8)]
            if row_scales:
                sources = [lane % 4 * 2 + start % 32 + offset for offset in (0, 1, 8, 9)]
                factors = [cute.arch.shuffle_sync(row_scales[start // 32], source) for source in sources]
                products = [product * factors[index // 4 * 2 + index % 2] for index, product in enumerate(products)]
            totals = [self.compute_output(products[i], terms[i // 2 % 2], residuals[i]) for i in range(8)]
            store_matrices(first + start * ROW_BYTES, convert_from_float32(totals, dtype), transpose=True)
