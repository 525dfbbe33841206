"""A pipeline whose stages each hold 64 rows of one head: keys, values, or queries and positions."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from avkernels.kernels.hopper.attention.config import BOX_BYTES, BOX_CHANNELS, ROW_BYTES, TILE_KEYS, AttentionSpec
from avkernels.kernels.hopper.common import tma, wgmma
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.pipeline import Pipeline


@dataclass(frozen=True)
class OperandStages:
    """Tiles are numbered in the order of their loads, from `first_tile`. A stage has a box for each 64 channels."""

    spec: AttentionSpec
    tensor_map: Any
    pipeline: Pipeline
    buffers: cute.Pointer
    first_tile: Int32

    def skip_tiles(self, count: Any) -> "OperandStages":
        return replace(self, first_tile=self.first_tile + count)

    def get_stage_address(self, tile: Int32) -> Int32:
        return self.buffers.toint() + self.pipeline.get_stage(self._make_state(tile)) * self.spec.stage_bytes

    def _make_state(self, tile: Int32) -> Int32:
        return self.pipeline.make_state(Uint32(self.first_tile + tile)).to(Int32)

    @cute.jit
    def load_tile(self, tile: Int32, position: Any) -> None:
        """From the producer warp. `position` omits the channel."""
        state = self._make_state(tile)
        self.pipeline.producer_acquire(state)
        with cute.arch.elect_one():
            self._copy_boxes(state, position)

    def _copy_boxes(self, state: Int32, position: Any) -> None:
        stage = self.buffers + self.pipeline.get_stage(state) * self.spec.stage_bytes
        barrier = self.pipeline.get_full_barrier(state)
        self.pipeline.arrive_and_expect_tx(state, self.spec.stage_bytes)
        for box in range(self.spec.box_count):
            tma.load_box(stage + box * BOX_BYTES, self.tensor_map, (box * BOX_CHANNELS, *position), barrier)

    def wait_for_tile(self, tile: Int32) -> None:
        self.pipeline.consumer_wait(self._make_state(tile))

    @cute.jit
    def release_tile(self, tile: Int32) -> None:
        """From every consumer warp."""
        with cute.arch.elect_one():
            self.pipeline.consumer_release(self._make_state(tile))

    def multiply_transposed(self, tile: Int32, a: cute.Tensor, accumulator: cute.Tensor, *, accumulate: bool) -> None:
        """Commit `a @ rows.T`, a sum over the channels, as one wgmma group."""
        layout = (TILE_KEYS, (BOX_CHANNELS, self.spec.box_count)), (BOX_CHANNELS, (1, BOX_BYTES // 2))
        self._multiply_tile(tile, a, accumulator, OperandMajorMode.K, layout, accumulate)

    def multiply_rows(self, tile: Int32, a: cute.Tensor, accumulator: cute.Tensor) -> None:
        """Commit `accumulator += a @ rows`, a sum over the rows, as one wgmma group."""
        layout = ((BOX_CHANNELS, self.spec.box_count), TILE_KEYS), ((1, BOX_BYTES // 2), BOX_CHANNELS)
        self._multiply_tile(tile, a, accumulator, OperandMajorMode.MN, layout, True)

    def _multiply_tile(
        self, tile: Int32, a: cute.Tensor, accumulator: cute.Tensor, major: Any, layout: Any, accumulate: bool
    ) -> None:
        """`layout` is the shape and the strides of a stage, as (N, K)."""
        dtype, (shape, strides) = DTYPES[self.spec.dtype], layout
        mma = wgmma.make_mma(dtype, cute.size(shape[0]), major, warpgroup.OperandSource.RMEM)
        staged = cute.make_layout((*shape, self.pipeline.stages), stride=(*strides, self.spec.stage_bytes // 2))
        b = wgmma.make_fragment_b(mma, wgmma.make_swizzled_pointer(self.buffers, dtype, ROW_BYTES), staged)
        stage = self.pipeline.get_stage(self._make_state(tile))
        warpgroup.fence()
        for k in range(cute.size(a, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
            cute.gemm(mma, accumulator, a[None, None, k], b[None, None, k, stage], accumulator)
        warpgroup.commit_group()
