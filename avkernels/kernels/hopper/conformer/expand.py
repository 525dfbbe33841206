"""The first GEMM with the norm, the GLU, the depthwise convolution and the activation in its epilogue.

A CTA owns 64 inner channels, whose value and gate rows are the two accumulators, and iterates along a range of rows.
So the frames that a tile's convolution needs from the previous tile are in the other warpgroup's buffer, and only a
range's first tile repeats work. Clusters on one range read the same rows at the same time, so x leaves HBM once.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, read_bounded_lane_id, select_value
from avkernels.kernels.hopper.common.copies import load_vector, store_vector
from avkernels.kernels.hopper.conformer.config import (
    CHANNELS,
    STATISTICS_LOOKAHEAD_TILES,
    WARP_CHANNELS,
    Addresses,
    ConformerSpec,
    Geometry,
    Workspace,
)
from avkernels.kernels.hopper.conformer.depthwise import Depthwise
from avkernels.kernels.hopper.conformer.folded_norm import FoldedNorm
from avkernels.kernels.hopper.conformer.glu import Glu
from avkernels.kernels.hopper.conformer.packed_rows import limit_rows
from avkernels.kernels.hopper.conformer.row_statistics import RowStatistics
from avkernels.kernels.hopper.gemm.config import B_OFFSET, BLOCK_BYTES, ROW_BYTES
from avkernels.kernels.hopper.gemm.kernel import PRODUCER_WARP, GemmPlugin, launch_gemm, run_gemm
from avkernels.kernels.hopper.gemm.mainloop import EPILOGUE_ORDER, Mainloop, MmaPauseFlag, TileCopy, sync_warpgroup
from avkernels.kernels.integers import ceil_div

_FIRST_PAUSE_K_TILE = 7  # the earlier stages take as long as the other warpgroup needs to start its convolution
_PRODUCER_WARPGROUP = 2


def launch_expand(
    spec: ConformerSpec,
    x: Any,
    w1: Any,
    addresses: Addresses,
    geometry: Geometry,
    workspace: Workspace,
    eps: Any,
    stream: Any,
) -> None:
    kernel = expand_kernel(spec, x, w1, addresses, geometry, workspace, eps)
    launch_gemm(kernel, geometry.expand_clusters * spec.expand_cluster, spec.expand_cluster, stream)


@cute.kernel
def expand_kernel(
    spec: cutlass.Constexpr,
    x: tma.TensorMap,
    w1: tma.TensorMap,
    addresses: Addresses,
    geometry: Geometry,
    workspace: Workspace,
    eps: Float32,
) -> None:
    smem = cutlass.memory.SmemAllocator()
    buffers = smem.allocate(spec.expand_gemm.epilogue_bytes, 16).toint()
    pause_flag = MmaPauseFlag(smem.allocate(16, 16).toint(), _FIRST_PAUSE_K_TILE)
    pause_flag.set_requested(False)
    mainloop = Mainloop.allocate_stages(smem, spec.expand_gemm, spec.width)
    statistics = RowStatistics(spec, addresses, limit_rows(spec, addresses, geometry), workspace, eps)
    run_gemm(mainloop, Expand(spec, x, w1, statistics, buffers, pause_flag), get_warp_index())


@dataclass(frozen=True)
class RangeSchedule:
    """A CTA's tiles. The last range may have fewer clusters than the others, which then traverse it several times."""

    tile_frames: int
    first_row: Int32
    tile_count: Int32  # in the range
    first_channel: Int32
    channel_step: Int32
    step_count: Int32

    @cute.jit
    def get_tile(self, step: Int32) -> tuple[Int32, Int32]:
        """Return the tile's first channel and row."""
        channel, index = self.first_channel, step
        if step >= self.tile_count:
            channel, index = channel + step // self.tile_count * self.channel_step, step % self.tile_count
        return channel, self.first_row + index * self.tile_frames


@dataclass(frozen=True)
class Expand(GemmPlugin):
    """`buffers` holds each warpgroup's GLU frames, and then four tiles of row statistics."""

    spec: ConformerSpec
    x: Any
    w1: Any
    statistics: RowStatistics
    buffers: Int32
    pause_flag: MmaPauseFlag

    def get_pause_flag(self) -> MmaPauseFlag:
        return self.pause_flag

    def make_schedule(self) -> RangeSchedule:
        spec, geometry, block = self.spec, self.statistics.geometry, cute.arch.block_idx()[0]
        row_count = self.statistics.rows
        index, channel_tile = block // spec.inner_tiles, block % spec.inner_tiles
        is_last = index == geometry.ranges - 1
        first_row = index * spec.get_range_stride(geometry.range_tiles)
        remaining = ceil_div(row_count + geometry.lag - first_row, spec.tile_frames)
        tile_count = select_value(is_last, remaining, geometry.range_tiles)
        if spec.is_packed:  # a range past the last row runs one tile, which stores nothing
            tile_count = cutlass.max(cutlass.min(tile_count, remaining), Int32(1))
        ctas = cutlass.min(cute.arch.grid_dim()[0] - index * spec.inner_tiles, Int32(spec.inner_tiles))
        first_channel, channel_step = channel_tile * CHANNELS, ctas * CHANNELS
        step_count = tile_count * ceil_div(spec.inner_tiles - channel_tile, ctas)
        return RangeSchedule(spec.tile_frames, first_row, tile_count, first_channel, channel_step, step_count)

    def begin_load(self, schedule: RangeSchedule, step: Int32) -> list[TileCopy]:
        spec, (channel, row), copies = self.spec, schedule.get_tile(step), []
        self._sync_with_auxiliary_warps(schedule)
        own_frames = spec.tile_frames // spec.expand_cluster
        for start in range(0, own_frames, spec.box_frames):
            frame = cute.arch.block_idx()[0] % spec.expand_cluster * own_frames + start
            position = spec.get_box_position(row + frame, self.statistics.geometry.pitch)
            copies.append(TileCopy(self.x, (0, *position), B_OFFSET + frame * ROW_BYTES, spec.expand_cluster == 2))
        return copies + [TileCopy(self.w1, (0, channel, half), half * BLOCK_BYTES) for half in range(2)]

    @cute.jit
    def _sync_with_auxiliary_warps(self, schedule: RangeSchedule) -> None:
        if schedule.first_row < self.statistics.geometry.deferred_rows:
            sync_warpgroup(_PRODUCER_WARPGROUP)

    @cute.jit
    def run_auxiliary(self, schedule: RangeSchedule, auxiliary_warp: Int32) -> None:
        """Compute the statistics of later tiles' rows, in step with the producer."""
        if schedule.first_row < self.statistics.geometry.deferred_rows:
            thread = cute.arch.thread_idx()[0] - 32 * (PRODUCER_WARP + 1)
            for step in cutlass.range(schedule.step_count, unroll=1):
                sync_warpgroup(_PRODUCER_WARPGROUP)
                if step + STATISTICS_LOOKAHEAD_TILES < schedule.step_count:
                    row = schedule.first_row + step * schedule.tile_frames
                    self.statistics.compute_tile_share(row, schedule.first_channel // CHANNELS, thread)

    def _list_own_frames(self) -> list[Int32]:
        """Return the frames whose statistics this thread copies to shared memory."""
        thread, frames = get_warp_index() % 4 * 32 + read_bounded_lane_id(), self.spec.tile_frames
        return [cutlass.min(start + thread, Int32(frames - 1)) for start in range(0, frames, 128)]

    def init_carry(self, schedule: RangeSchedule, step: Int32) -> list[list[Float32]]:
        """The carry is the row statistics of this thread's frames, which may still be pending."""
        row = schedule.get_tile(step)[1]
        return [list(self.statistics.load_statistics(row + frame)) for frame in self._list_own_frames()]

    def begin_tile(self, schedule: RangeSchedule, step: Int32, carry: list[list[Float32]]) -> Any:
        spec, statistics, first = self.spec, self.statistics, get_warp_index() % 4 * WARP_CHANNELS
        own, other = (self.buffers + (side * CHANNELS + first) * spec.glu_pitch for side in (step & 1, 1 - (step & 1)))
        # Two for each warpgroup, since a slow warp may still be reading those of its previous step.
        row_statistics = self.buffers + 2 * CHANNELS * spec.glu_pitch + (step & 3) * (8 * spec.tile_frames)
        channel, row = schedule.get_tile(step)
        for frame, pair in zip(self._list_own_frames(), carry, strict=True):
            store_vector(row_statistics + frame * 8, statistics.wait_for_statistics(row + frame, *pair))
        sync_warpgroup(step & 1)
        first_terms = statistics.workspace.glu_terms + Int64((channel + first + read_bounded_lane_id() // 4) * 16)
        channel_terms = [load_vector(first_terms + offset, Float32, 4) for offset in (0, 8 * 16)]
        folded_norm = FoldedNorm(statistics, channel + first, row)
        has_scaled_weights = spec.dtype == "float16" and folded_norm.has_scaled_weights()
        return own, other, row_statistics, channel_terms, folded_norm, has_scaled_weights

    def finish_tile(
        self, schedule: RangeSchedule, step: Int32, accumulators: list[cute.Tensor], prefetched: Any
    ) -> Any:
        """Write the GLU frames and copy their history, in tile order, and then convolve them."""
        spec, statistics, (values, gates) = self.spec, self.statistics, accumulators
        own, other, row_statistics, channel_terms, folded_norm, has_scaled_weights = prefetched
        if spec.dtype == "float16":
            folded_norm.unscale_accumulators(has_scaled_weights, values, gates)
        glu, lane = Glu(spec, own, row_statistics, read_bounded_lane_id(), folded_norm), read_bounded_lane_id()
        EPILOGUE_ORDER.wait_for_previous_step(step)
        self.pause_flag.set_requested(True)
        glu.write_frames(values, gates, channel_terms, other, step > 0)
        EPILOGUE_ORDER.signal_next_warpgroup(step, schedule.step_count)
        carry = self.init_carry(schedule, step + 2)
        tile = own, folded_norm.channel, folded_norm.row, schedule.first_row
        Depthwise(
            spec, statistics.addresses, statistics.geometry, statistics.workspace, self.pause_flag, lane, *tile
        ).convolve_tile()
        return carry
