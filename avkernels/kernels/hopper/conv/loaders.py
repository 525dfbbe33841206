"""The two producer warps: one loads input pixels by TMA, the other packed filters by bulk copies."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import make_pointer
from avkernels.kernels.hopper.conv.arguments import Addresses, Axes, Geometry
from avkernels.kernels.hopper.conv.config import ConvSpec, StoreMode
from avkernels.kernels.hopper.conv.operands import get_operand_dtype
from avkernels.kernels.hopper.conv.schedule import Schedule, WorkTile
from avkernels.kernels.hopper.conv.storage import SharedStorage


def make_tensor_maps(spec: ConvSpec, geometry: Geometry, addresses: Addresses) -> tuple[Any, Any, Any]:
    """Return the maps of x, the cache, and either y (for TMA stores) or the residual (for prefetches)."""
    tile, extents, scale = spec.tile, geometry.extents, spec.upsample_factor
    sizes = Axes(extents.batch, extents.in_channels, extents.stored_frames, extents.height, extents.width)
    halo = Axes(1, tile.tile_k, 1, *tile.halo_box)
    if tile.stride == 2:
        sizes = sizes._replace(row=extents.stored_height, column=extents.stored_width)
        halo = halo._replace(column=2 * halo.column)

    def make_map(address: Int64, sizes: Axes, strides: Axes, box: Axes, is_residual: bool = False) -> Any:
        dtype = DTYPES[spec.output_dtype] if is_residual else get_operand_dtype(spec)
        base, box = make_pointer(address, dtype, 16), _to_tma_order(spec, box)
        swizzle = 0 if is_residual else tile.element_bytes * box[0]
        steps = _to_tma_order(spec, Axes(1, 1, 1, 1, 1 if is_residual else tile.stride))
        return tma.make_tensor_map(
            base, _to_tma_order(spec, sizes), _to_tma_order(spec, strides)[1:], box, swizzle, steps
        )

    x_map = y_map = make_map(addresses.x, sizes, geometry.x, halo)
    cache = select_value(extents.cached > 0, addresses.cache, addresses.x, Int64)  # even an unused map must be valid
    cache_map = make_map(cache, sizes._replace(frame=cutlass.max(extents.cached, 1)), geometry.cache, halo)
    sizes = Axes(extents.batch, extents.out_channels, extents.frames, scale * extents.height, scale * extents.width)
    if spec.store_mode == StoreMode.NCDHW_TMA:
        y_map = make_map(addresses.y, sizes, geometry.y, Axes(1, tile.tile_n, 1, 1, tile.width))
    elif spec.prefetches_residual:
        box = Axes(1, tile.tile_n, 1, tile.height, tile.width)
        y_map = make_map(addresses.residual, sizes, geometry.residual, box, is_residual=True)
    return x_map, cache_map, y_map


def _to_tma_order(spec: ConvSpec, axes: Axes) -> Any:
    """An NCDHW box lies in shared memory as [row][channel][column], and any other as [row][column][channel]."""
    inner = (axes.column, axes.channel) if spec.tile.is_channels_first else (axes.channel, axes.column)
    return *inner, axes.row, axes.frame, axes.batch


@cute.jit
def load_pixels(schedule: Schedule, storage: SharedStorage, x_map: Any, cache_map: Any, residual_map: Any) -> None:
    spec, config = schedule.spec, schedule.spec.tile
    acquired_pipeline = storage.raw if cutlass.const_expr(config.is_channels_first) else storage.pixels
    filled_pipeline = storage.raw if cutlass.const_expr(spec.has_transform) else storage.pixels
    box_bytes = config.raw_bytes or config.halo_pixels * config.row_bytes
    state = Int32(0)
    iteration = Int32(0)
    while schedule.has_work_tile(iteration):
        tile, iteration = schedule.get_work_tile(iteration), iteration + 1
        top, left = tile.top - 1, tile.left - config.margin
        if cutlass.const_expr(config.stride == 2):
            padding = schedule.extents.leading_padding
            top, left = 2 * tile.top - padding, 2 * tile.left - padding
        for index in cutlass.range(schedule.count_passes(tile), unroll=1):
            sources = schedule.list_source_frames(tile, index)
            if cutlass.const_expr(spec.prefetches_residual and spec.finishes_early):  # noqa: SIM102
                if index == 2:
                    with cute.arch.elect_one():
                        _prefetch_residual(schedule, tile, residual_map, (0,))
            if schedule.is_pass_active(tile, index):
                for k_tile in cutlass.range(schedule.work.k_tile_count, unroll=1):
                    acquired_pipeline.producer_acquire(state)
                    with cute.arch.elect_one():
                        filled_pipeline.arrive_and_expect_tx(state, config.slots * box_bytes)
                    for slot in cutlass.range_constexpr(config.slots):
                        column = left + slot * (config.stride - 1)
                        corner = Axes(tile.batch, k_tile * config.tile_k, sources[slot].frame, top, column)
                        position = _to_tma_order(spec, corner)
                        if sources[slot].cached:
                            _load_halo(storage, filled_pipeline, state, slot, cache_map, position)
                        else:
                            _load_halo(storage, filled_pipeline, state, slot, x_map, position)
                    state = acquired_pipeline.advance_state(state)
        if cutlass.const_expr(spec.prefetches_residual):  # the consumers are a few stages from their epilogue
            with cute.arch.elect_one():
                _prefetch_residual(schedule, tile, residual_map, range(spec.finishes_early, config.frames))


def _load_halo(storage: SharedStorage, pipeline: Any, state: Int32, slot: int, source: Any, position: Any) -> None:
    with cute.arch.elect_one():
        tma.load_box(storage.get_raw_tile(state, slot), source, position, pipeline.get_full_barrier(state))


def _prefetch_residual(schedule: Schedule, tile: WorkTile, residual_map: Any, frames: Any) -> None:
    """With upsampling, the four phases run side by side, and each prefetches a quarter of their common area."""
    config, scale, (down, across) = schedule.spec.tile, schedule.spec.upsample_factor, schedule.get_phase(tile)
    row, column = scale * tile.top + down * config.height, scale * tile.left + across * config.width
    for frame in frames:
        tma.prefetch_box(residual_map, (schedule.get_first_channel(tile), column, row, tile.frame + frame, tile.batch))


@cute.jit
def load_weights(schedule: Schedule, storage: SharedStorage, packed: Int64, checks_tap_balance: Int32) -> None:
    """Each CTA of a cluster loads its part of a stage and multicasts it."""
    spec, pipeline, cluster_size = schedule.spec, storage.weights, schedule.spec.tile.cluster_size
    stage_bytes = spec.weight_stage_bytes
    part_bytes = stage_bytes // cluster_size
    cta_mask = (1 << cluster_size) - 1 if cluster_size > 1 else 0
    stages_per_product = spec.taps // spec.taps_per_stage
    stages_per_filter = schedule.work.k_tile_count * stages_per_product
    state = Int32(0)
    cute.arch.griddepcontrol_wait()
    iteration = Int32(0)
    while schedule.has_work_tile(iteration):
        tile, iteration = schedule.get_work_tile(iteration), iteration + 1
        for index in cutlass.range(schedule.count_passes(tile), unroll=1):
            first, count = schedule.get_filter_range(index)
            first_filter = tile.filter_index * spec.count_products(schedule.extents.depth, checks_tap_balance) + first
            first_stage = first_filter * stages_per_filter
            if schedule.is_pass_active(tile, index):
                for step in cutlass.range(count * stages_per_filter, unroll=1):
                    stage = first_stage + step
                    if cutlass.const_expr(spec.tile.is_winograd):  # a direct pass streams each product's stages twice
                        product = Int32(cutlass.Uint32(step) // stages_per_product)
                        stage -= schedule.takes_direct_passes * stages_per_product * (product + 1 >> 1)
                    source = packed + Int64(stage) * stage_bytes + schedule.get_cta_rank() * part_bytes
                    offset = pipeline.get_stage(state) * stage_bytes + schedule.get_cta_rank() * part_bytes
                    target = storage.weight_tiles + offset
                    pipeline.producer_acquire(state)
                    with cute.arch.elect_one():
                        pipeline.arrive_and_expect_tx(state, stage_bytes)
                        pointer = make_pointer(source, Int32, 16)
                        tma.load_bulk(target, pointer, part_bytes, pipeline.get_full_barrier(state), cta_mask)
                    state = pipeline.advance_state(state)
    if cutlass.const_expr(cluster_size > 1):
        # The CTA must outlive the last arrivals from the other CTA of its cluster.
        for _ in cutlass.range(pipeline.stages, unroll=1):
            pipeline.producer_acquire(state)
            state = pipeline.advance_state(state)
