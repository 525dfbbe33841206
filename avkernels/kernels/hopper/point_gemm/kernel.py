"""The kernel's launcher, tile schedule and loaders.

| warps | role | waits for | signals |
|---|---|---|---|
| 0-7 | consumers: wgmma, and the stores of earlier results | operands.full, filters.full | both empty barriers |
| 8 | filter loader: bulk copies, multicast | filters.empty of the cluster | filters.full |
| 9 | operand loader: TMA | operands.empty | operands.full |
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, get_warp_index, make_fast_divmod
from avkernels.kernels.hopper.common.copies import make_pointer
from avkernels.kernels.hopper.common.pipeline import Pipeline, sync_barrier_init
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.common.tile_scheduler import count_persistent_ctas, get_work_range
from avkernels.kernels.hopper.point_gemm.config import (
    BLOCK_POSITIONS,
    CLUSTER_SIZE,
    ROW_BYTES,
    TILE_K,
    GemmAddresses,
    GemmSizes,
    PointGemmSpec,
)
from avkernels.kernels.hopper.point_gemm.consumer import Consumer
from avkernels.kernels.integers import ceil_div

_CONSUMER_WARPS = 8
_CONSUMER_REGISTERS, _LOADER_REGISTERS = 232, 40


class Tile(NamedTuple):
    point: Int32
    position: Int32
    column_tile: Int32


@dataclass(frozen=True)
class Schedule:
    """Column tiles change fastest and points slowest, so the tiles that run together share operands and filters."""

    spec: PointGemmSpec
    sizes: GemmSizes
    divisors: Any
    tile_count: Int32

    @property
    def k_tile_count(self) -> Int32:
        return self.sizes.in_channels + (TILE_K - 1) >> TILE_K.bit_length() - 1

    def get_work_range(self) -> tuple[Int32, Int32, Int32]:
        return get_work_range(self.tile_count, CLUSTER_SIZE)

    def get_tile(self, index: Int32) -> Tile:
        column_tile, cluster, point = delinearize_index(index, self.divisors)
        return Tile(point, (cluster * CLUSTER_SIZE + _get_cta_rank()) * self.spec.tile_m, column_tile)


def _get_cta_rank() -> Int32:
    return cute.arch.block_idx()[0] & CLUSTER_SIZE - 1


def make_entry(spec: PointGemmSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(workspace: cute.Tensor, sizes: GemmSizes, addresses: GemmAddresses, stream: Any) -> None:
        channels, rows = sizes.in_channels, sizes.points * spec.products
        operand_map = tma.make_tensor_map(
            make_pointer(addresses.operands, cutlass.Float16, 16),
            (channels, rows, sizes.positions),
            (channels, rows * channels),
            (TILE_K, 1, spec.box_positions),
            ROW_BYTES,
        )
        column_tiles = ceil_div(sizes.out_channels, spec.tile_n)
        clusters = ceil_div(sizes.positions, CLUSTER_SIZE * spec.tile_m)
        divisors = make_fast_divmod(column_tiles), make_fast_divmod(clusters)
        tile_count = column_tiles * clusters * sizes.points
        point_gemm(spec, operand_map, sizes, divisors, tile_count, addresses).launch(
            grid=(count_persistent_ctas(tile_count, sizes.multiprocessors, CLUSTER_SIZE), 1, 1),
            block=(32 * _CONSUMER_WARPS + 128, 1, 1),
            cluster=(CLUSTER_SIZE, 1, 1),
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    arguments = make_fake_workspace(), make_fake_fields(GemmSizes, Int32), make_fake_fields(GemmAddresses, Int64)
    return launch_kernel, arguments


@cute.kernel
def point_gemm(
    spec: cutlass.Constexpr,
    operand_map: tma.TensorMap,
    sizes: GemmSizes,
    divisors: Any,
    tile_count: Int32,
    addresses: GemmAddresses,
) -> None:
    smem, warp = cutlass.memory.SmemAllocator(), get_warp_index()
    operands = Pipeline.allocate_barriers(smem, spec.operand_stages)
    filters = Pipeline.allocate_barriers(smem, spec.filter_stages)
    operand_tiles = smem.allocate(spec.operand_stages * spec.blocks * spec.block_bytes, 1024)
    filter_tiles = smem.allocate(spec.filter_stages * spec.tap_bytes, 1024)
    if cute.arch.thread_idx()[0] == 0:
        operands.init_barriers(producers=1, consumers=_CONSUMER_WARPS)
        filters.init_barriers(producers=1, consumers=CLUSTER_SIZE * _CONSUMER_WARPS)
    sync_barrier_init(CLUSTER_SIZE)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    schedule = Schedule(spec, sizes, divisors, tile_count)
    if warp < _CONSUMER_WARPS:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        Consumer(schedule, operands, operand_tiles, filters, filter_tiles, addresses.sums, warp).compute_tiles()
    else:
        cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
        if warp == _CONSUMER_WARPS:
            _load_filters(schedule, filters, filter_tiles, addresses.filters)
        elif warp == _CONSUMER_WARPS + 1:
            _load_operands(schedule, operands, operand_tiles, operand_map)


@cute.jit
def _load_operands(schedule: Schedule, pipeline: Pipeline, tiles: cute.Pointer, operand_map: Any) -> None:
    spec, state = schedule.spec, Int32(0)
    start, stop, step = schedule.get_work_range()
    for index in cutlass.range(start, stop, step, unroll=1):
        tile = schedule.get_tile(index)
        for product in cutlass.range(tile.point * spec.products, (tile.point + 1) * spec.products, unroll=1):
            for channel in cutlass.range(0, schedule.sizes.in_channels, TILE_K, unroll=1):
                pipeline.producer_acquire(state)
                with cute.arch.elect_one():
                    pipeline.arrive_and_expect_tx(state, spec.blocks * spec.box_positions * ROW_BYTES)
                    for block in cutlass.range_constexpr(spec.blocks):
                        target = tiles + (pipeline.get_stage(state) * spec.blocks + block) * spec.block_bytes
                        corner = channel, product, tile.position + block * BLOCK_POSITIONS
                        tma.load_box(target, operand_map, corner, pipeline.get_full_barrier(state))
                state = pipeline.advance_state(state)


@cute.jit
def _load_filters(schedule: Schedule, pipeline: Pipeline, tiles: cute.Pointer, filters: Int64) -> None:
    """Each CTA of a cluster loads its part of a stage and multicasts it."""
    spec, state = schedule.spec, Int32(0)
    part_bytes, stage_count = spec.tap_bytes // CLUSTER_SIZE, spec.products * spec.taps * schedule.k_tile_count
    start, stop, step = schedule.get_work_range()
    for index in cutlass.range(start, stop, step, unroll=1):
        tile = schedule.get_tile(index)
        first = (tile.point * ceil_div(schedule.sizes.out_channels, spec.tile_n) + tile.column_tile) * stage_count
        for stage in cutlass.range(first, first + stage_count, unroll=1):
            source = make_pointer(filters + Int64(CLUSTER_SIZE * stage + _get_cta_rank()) * part_bytes, Int32, 16)
            target = tiles + (CLUSTER_SIZE * pipeline.get_stage(state) + _get_cta_rank()) * part_bytes
            pipeline.producer_acquire(state)
            with cute.arch.elect_one():
                pipeline.arrive_and_expect_tx(state, spec.tap_bytes)
                tma.load_bulk(target, source, part_bytes, pipeline.get_full_barrier(state), (1 << CLUSTER_SIZE) - 1)
            state = pipeline.advance_state(state)
    # The CTA must outlive the last arrivals from the other CTA of its cluster.
    for _ in cutlass.range(pipeline.stages, unroll=1):
        pipeline.producer_acquire(state)
        state = pipeline.advance_state(state)
