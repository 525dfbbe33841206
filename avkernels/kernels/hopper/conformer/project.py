"""The second GEMM, with the bias and the residual in its epilogue."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index
from avkernels.kernels.hopper.common.copies import load_vector
from avkernels.kernels.hopper.common.tile_scheduler import count_persistent_ctas, get_work_range
from avkernels.kernels.hopper.conformer.config import (
    BLOCK_FRAMES,
    CHANNELS,
    Addresses,
    ConformerSpec,
    Geometry,
    Workspace,
)
from avkernels.kernels.hopper.conformer.packed_rows import limit_rows
from avkernels.kernels.hopper.gemm.config import B_OFFSET, BLOCK_BYTES, ROW_BYTES
from avkernels.kernels.hopper.gemm.kernel import launch_gemm, run_gemm
from avkernels.kernels.hopper.gemm.mainloop import Mainloop, TileCopy
from avkernels.kernels.hopper.gemm.staged_output import StagedOutput, Staging
from avkernels.kernels.integers import ceil_div

_CLUSTER_SIZE = 2


def launch_project(
    spec: ConformerSpec,
    hidden: Any,
    w2: Any,
    x: Any,
    y: Any,
    addresses: Addresses,
    geometry: Geometry,
    workspace: Workspace,
    stream: Any,
) -> None:
    cta_count = count_persistent_ctas(_count_tile_pairs(spec, geometry), geometry.multiprocessors, _CLUSTER_SIZE)
    launch_gemm(
        project_kernel(spec, hidden, w2, x, y, addresses, geometry, workspace), cta_count, _CLUSTER_SIZE, stream
    )


def _count_tile_pairs(spec: ConformerSpec, geometry: Geometry) -> Int32:
    row_tiles = ceil_div(geometry.batch * geometry.pitch, spec.tile_frames)
    return row_tiles * (spec.width_tiles // 2) if spec.shares_frames else ceil_div(row_tiles, 2) * spec.width_tiles


@cute.kernel
def project_kernel(
    spec: cutlass.Constexpr,
    hidden: tma.TensorMap,
    w2: tma.TensorMap,
    x: tma.TensorMap,
    y: tma.TensorMap,
    addresses: Addresses,
    geometry: Geometry,
    workspace: Workspace,
) -> None:
    smem, warp = cutlass.memory.SmemAllocator(), get_warp_index()
    staging = Staging.allocate_buffers(smem, spec.project_gemm, spec.dtype, x, y, geometry.residual)
    mainloop = Mainloop.allocate_stages(smem, spec.project_gemm, spec.inner)
    first, stop, stride = get_work_range(_count_tile_pairs(spec, limit_rows(spec, addresses, geometry)), _CLUSTER_SIZE)
    schedule = PairSchedule(spec, first, stride, ceil_div(stop - first, stride))
    run_gemm(mainloop, Project(staging, spec, hidden, w2, geometry, workspace, schedule), warp)


@dataclass(frozen=True)
class PairSchedule:
    """A cluster takes every `stride`-th pair of tiles, from `first`."""

    spec: ConformerSpec
    first: Int32
    stride: Int32
    step_count: Int32

    def get_tile(self, step: Int32) -> tuple[Int32, Int32]:
        """Return the first channel and row of this CTA's tile."""
        pair, rank, width_tiles = self.first + step * self.stride, cute.arch.block_idx()[0] % 2, self.spec.width_tiles
        if self.spec.shares_frames:
            column, row = (2 * pair + rank) % width_tiles, 2 * pair // width_tiles
        else:
            column, row = pair % width_tiles, pair // width_tiles * 2 + rank
        return column * (2 * CHANNELS), row * self.spec.tile_frames


@dataclass(frozen=True)
class Project(StagedOutput):
    spec: ConformerSpec
    hidden: Any
    w2: Any
    geometry: Geometry
    workspace: Workspace
    schedule: PairSchedule

    def make_schedule(self) -> PairSchedule:
        return self.schedule

    def begin_load(self, schedule: PairSchedule, step: Int32) -> list[TileCopy]:
        spec, (channel, row), rank = self.spec, schedule.get_tile(step), cute.arch.block_idx()[0] % 2
        own = rank * spec.hidden_box_channels % CHANNELS
        copies = [
            TileCopy(
                self.hidden, (0, own, row // BLOCK_FRAMES + block), offset + own * ROW_BYTES, spec.shares_frames, 1
            )
            for block, offset in enumerate(range(B_OFFSET, spec.project_gemm.stage_bytes, BLOCK_BYTES))
        ]
        for half in (0, 1) if spec.shares_frames else (rank,):
            position = 0, channel + half * CHANNELS, 0
            copies.append(TileCopy(self.w2, position, half * BLOCK_BYTES, not spec.shares_frames))
        return copies

    def list_boxes(self, tile: Any) -> list[tuple[int, tuple[Any, Any]]]:
        spec, pitch = self.spec, self.geometry.pitch
        starts = range(0, spec.tile_frames, spec.box_frames)
        return [(start * ROW_BYTES, spec.get_box_position(tile[1] + start, pitch)) for start in starts]

    def load_channel_terms(self, tile: Any, channel: Int32) -> Float32:
        return load_vector(self.workspace.b2 + Int64(channel) * 4, Float32)[0]
