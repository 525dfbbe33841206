"""The K loop of one tile, on the producer's side and on a consumer's."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from avkernels.kernels.hopper.common import tma, wgmma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.named_barriers import PingPongBarrier, sync_warps
from avkernels.kernels.hopper.common.pipeline import Pipeline
from avkernels.kernels.hopper.gemm.config import B_OFFSET, BLOCK_BYTES, BLOCK_M, ROW_BYTES, GemmConfig
from avkernels.kernels.integers import ceil_div


class NamedBarrier(enum.IntEnum):
    """The first id of each group. Id 0 is the CTA's."""

    MMA_ORDER = 1  # two ids
    EPILOGUE_ORDER = 3  # two ids
    WARPGROUP = 5  # one id for each of the three


_MMA_ORDER, EPILOGUE_ORDER = (
    PingPongBarrier(NamedBarrier.MMA_ORDER.value),
    PingPongBarrier(NamedBarrier.EPILOGUE_ORDER.value),
)


def sync_warpgroup(warpgroup_index: Any) -> None:
    sync_warps(NamedBarrier.WARPGROUP.value + warpgroup_index, 4)


class TileCopy(NamedTuple):
    """One TMA copy to byte `offset` of every stage of a tile. The stage's first k is added to `position[k_axis]`."""

    tensor_map: Any
    position: tuple[Any, Any, Any]
    offset: Any
    is_multicast: bool = False
    k_axis: int = 0


@dataclass(frozen=True)
class MmaPauseFlag:
    """A shared word for each tensor core, by which an epilogue asks the other warpgroup to stop issuing wgmmas.

    It affects only speed: beside a stream of wgmmas an mma.sync takes about 100 cycles, and alone 6. One warp's pause
    soon stalls its whole cluster, so all should pause at once: requests come early and count from `first_k_tile` on.
    """

    address: Int32
    first_k_tile: int

    def set_requested(self, is_requested: Any) -> None:
        operands = [self._get_own_address(), Int32(is_requested)]
        cute.arch.inline_ptx("st.volatile.shared.b32 [{$r0}], {$r1};", read_only_args=operands)

    def is_requested(self, k_tile: Any) -> Any:
        code = "ld.volatile.shared.b32 {$w0}, [{$r0}];"
        word = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[self._get_own_address()])
        return (word != 0) & (k_tile >= self.first_k_tile)

    @cute.jit
    def wait_while_paused(self, k_tile: Int32) -> None:
        while cute.arch.vote_any_sync(self.is_requested(k_tile)):
            pass

    def _get_own_address(self) -> Int32:
        return self.address + get_warp_index() % 4 * 4


@dataclass(frozen=True)
class Mainloop:
    """A step is one of a CTA's tiles. Even steps belong to the first consumer warpgroup, and odd ones to the second."""

    config: GemmConfig
    k_extent: Any  # a constant or a run-time value
    pipeline: Pipeline
    stage_buffers: cute.Pointer

    @staticmethod
    def allocate_stages(smem: Any, config: GemmConfig, k_extent: Any) -> "Mainloop":
        """Call this after allocating the epilogue's buffers."""
        pipeline = Pipeline.allocate_barriers(smem, config.stages)
        return Mainloop(config, k_extent, pipeline, smem.allocate(config.stages * config.stage_bytes, 1024))

    @property
    def k_tile_count(self) -> Any:
        return ceil_div(self.k_extent, self.config.tile_k)

    @cute.jit
    def load_tile(self, step: Int32, copies: list[TileCopy]) -> None:
        state = self.pipeline.make_state(step * self.k_tile_count)
        for k in cutlass.range(0, self.k_extent, self.config.tile_k, unroll=1):
            self.pipeline.producer_acquire(state)
            with cute.arch.elect_one():
                self._load_stage(state, k, copies)
            state = self.pipeline.advance_state(state)

    def _load_stage(self, state: Int32, k: Int32, copies: list[TileCopy]) -> None:
        stage = self.stage_buffers + self.pipeline.get_stage(state) * self.config.stage_bytes
        self.pipeline.arrive_and_expect_tx(state, self.config.stage_bytes)
        for copy in copies:
            position = [value + k if axis == copy.k_axis else value for axis, value in enumerate(copy.position)]
            barrier = self.pipeline.get_full_barrier(state)
            tma.load_box(stage + copy.offset, copy.tensor_map, position, barrier, 0b11 * copy.is_multicast)

    @cute.jit
    def producer_tail(self, step_count: Int32) -> None:
        """Keep this CTA resident until the other CTA of the cluster has made its last arrival here."""
        end = step_count * self.k_tile_count
        for count in cutlass.range(end, end + self.pipeline.stages, unroll=1):
            self.pipeline.producer_acquire(self.pipeline.make_state(count))

    @cute.jit
    def multiply_tile(self, step: Int32, step_count: Int32, pause_flag: Any = None) -> list[cute.Tensor]:
        """Return the tile's two accumulators, one for each block of A's rows."""
        accumulators = [wgmma.make_accumulator(self.config.tile_n) for _ in range(2)]
        state = self.pipeline.make_state(step * self.k_tile_count)
        _MMA_ORDER.wait_for_previous_step(step)
        self.pipeline.consumer_wait(state)
        must_wait = self._multiply_stage(accumulators, state, step, step_count, 0, pause_flag)
        for k_tile in cutlass.range(1, self.k_tile_count, unroll=1):
            next_state = self.pipeline.advance_state(state)
            if cute.arch.vote_any_sync(must_wait):
                self.pipeline.consumer_wait(next_state)
                if cutlass.const_expr(pause_flag is not None):
                    pause_flag.wait_while_paused(k_tile)
            must_wait = self._multiply_stage(accumulators, next_state, step, step_count, k_tile, pause_flag)
            warpgroup.wait_group(1)
            self._release_stage(state)
            state = next_state
        warpgroup.wait_group(0)
        self._release_stage(state)
        return accumulators

    def _multiply_stage(
        self,
        accumulators: list[cute.Tensor],
        state: Int32,
        step: Int32,
        step_count: Int32,
        k_tile: Any,
        pause_flag: Any,
    ) -> Any:
        """Return whether the next stage has to wait. Testing that halfway hides the latency of shared memory."""
        (mma, a_blocks, tCrB), stage = self._make_fragments(), self.pipeline.get_stage(state)
        k_block_count = self.config.tile_k // wgmma.get_mma_k(DTYPES[self.config.dtype])
        warpgroup.fence()
        for k in range(k_block_count):
            if k == k_block_count // 2:
                _MMA_ORDER.signal_next_warpgroup(step, step_count * Int32(k_tile == self.k_tile_count - 1))
                must_wait = ~self.pipeline.consumer_try_wait(self.pipeline.advance_state(state))
                must_wait = must_wait if pause_flag is None else must_wait | pause_flag.is_requested(k_tile + 1)
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not isinstance(k_tile, int))  # the first stage is peeled
            for tCrA, accumulator in zip(a_blocks, accumulators, strict=True):
                cute.gemm(mma, accumulator, tCrA[None, None, k, stage], tCrB[None, None, k, stage], accumulator)
        warpgroup.commit_group()
        return must_wait

    def _make_fragments(self) -> tuple[cute.TiledMma, list[cute.Tensor], cute.Tensor]:
        """Return the MMA, and descriptors of A's two blocks and of B, indexed [None, None, k block, stage]."""
        config, dtype = self.config, DTYPES[self.config.dtype]
        element_bytes, tile_k = dtype.width // 8, config.tile_k
        base = wgmma.make_swizzled_pointer(self.stage_buffers, dtype, ROW_BYTES)
        stage_stride = config.stage_bytes // element_bytes
        n_shape: Any = config.tile_n
        b_strides: Any = (tile_k, 1)
        if config.is_b_n_major:
            n_shape, b_strides = (tile_k, config.tile_n // tile_k), ((1, tile_k * tile_k), tile_k)
        mma = wgmma.make_mma(dtype, config.tile_n, OperandMajorMode.MN if config.is_b_n_major else OperandMajorMode.K)
        a_layout = cute.make_layout((BLOCK_M, tile_k, config.stages), stride=(tile_k, 1, stage_stride))
        b_layout = cute.make_layout((n_shape, tile_k, config.stages), stride=(*b_strides, stage_stride))
        a_blocks = [wgmma.make_fragment_a(mma, base + i * BLOCK_BYTES // element_bytes, a_layout) for i in range(2)]
        return mma, a_blocks, wgmma.make_fragment_b(mma, base + B_OFFSET // element_bytes, b_layout)

    @cute.jit
    def _release_stage(self, state: Int32) -> None:
        lane, cluster_size = cute.arch.lane_idx(), self.config.cluster_size
        if lane < cluster_size:
            self.pipeline.consumer_release(state, lane if cutlass.const_expr(cluster_size > 1) else None)
