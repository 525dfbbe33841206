"""The weight gradient's GEMM. wgmma reads channels-last operands transposed.

    warps  role       waits for  does                                            signals
    0-11   consumers  full       wgmma for one row of taps per warpgroup         empty
    12     loader     empty      TMA of a tile of dy, and of the halo tile of x  full
    13-14  row sums   full       sum dy over the pixels, for the bias            empty

One halo tile serves all nine taps. A warpgroup's row of taps moves its descriptor's start, and the three columns of
taps are blocks along N that lie one pixel apart.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as sm90
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from avkernels.kernels.hopper.common import tma, wgmma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import make_pointer, store_vector
from avkernels.kernels.hopper.common.pipeline import Pipeline, sync_barrier_init
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.weight_grad import reduction, row_sums
from avkernels.kernels.hopper.weight_grad.config import (
    DY_STAGE_BYTES,
    ELEMENT_BYTES,
    HALO_HEIGHT,
    HALO_WIDTH,
    TAP_GROUP_COUNT,
    TILE_HEIGHT,
    TILE_M,
    TILE_WIDTH,
    Addresses,
    Extents,
    Geometry,
    TapGroup,
    WeightGradSpec,
)
from avkernels.kernels.integers import ceil_div

_CONSUMER_WARPS = 12


class Work(NamedTuple):
    """A CTA's tile, and its `stage_count` stages: `split`, `split + group.split_count` and so on."""

    group: TapGroup
    row_tile: Int32
    column_tile: Int32
    split: Int32
    stage_count: Int32


def _get_work(geometry: Geometry) -> Work:
    extents, cta = geometry.extents, cute.arch.block_idx()[0]
    group = reduction.select_group(geometry.groups, "first_cta", cta)
    split, tile = _divide_with_remainder(cta - group.first_cta, group.tile_count)
    row_tile, column_tile = _divide_with_remainder(tile, extents.column_tile_count)
    tiles_per_frame = ceil_div(extents.height, TILE_HEIGHT) * ceil_div(extents.width, TILE_WIDTH)
    stage_count = ceil_div(extents.batch * group.frame_count * tiles_per_frame - split, group.split_count)
    return Work(group, group.first_row_tile + row_tile, column_tile, split, stage_count)


def _divide_with_remainder(value: Any, divisor: Any) -> tuple[Int32, Int32]:
    """For values that are not negative."""
    quotient = Int32(cutlass.Uint32(value) // cutlass.Uint32(divisor))
    return quotient, value - quotient * divisor


def _make_tensor_maps(spec: WeightGradSpec, geometry: Geometry, addresses: Addresses) -> list[Any]:
    extents = geometry.extents

    def make_map(address: Int64, strides: Any, sizes: Any, box: Any, second_axis: int = 4) -> Any:
        base = make_pointer(address, DTYPES[spec.dtype], 16)
        outer_strides = [strides[axis] for axis in (second_axis, 3, 2, 0)]
        return tma.make_tensor_map(base, (*sizes, extents.batch), outer_strides, (*box, 1, 1), box[0] * ELEMENT_BYTES)

    frame = extents.in_channels, extents.width + 2 * extents.border, extents.height + 2 * extents.border
    stored_frames = (extents.frames + extents.doubles_frames) >> extents.doubles_frames
    halo = spec.tile_n, HALO_WIDTH, HALO_HEIGHT
    dy_sizes = *_order_dy_axes(spec, extents.out_channels, extents.width), extents.height, extents.frames
    dy_box = *_order_dy_axes(spec, spec.dy_block, TILE_WIDTH), spec.dy_box_height
    return [
        make_map(addresses.x, geometry.x, (*frame, stored_frames), halo),
        make_map(addresses.cache, geometry.cache, (*frame, cutlass.max(extents.cached, 1)), halo),
        make_map(addresses.dy, geometry.dy, dy_sizes, dy_box, _order_dy_axes(spec, 1, 4)[1]),
    ]


def _order_dy_axes(spec: WeightGradSpec, channel: Any, column: Any) -> tuple[Any, Any]:
    return (column, channel) if spec.is_dy_ncdhw else (channel, column)


@dataclass(frozen=True)
class WeightGrad:
    spec: WeightGradSpec

    @cute.jit
    def launch_kernels(self, workspace: cute.Tensor, geometry: Geometry, addresses: Addresses, stream: Any) -> None:
        partials = Int64(workspace.iterator.toint())
        maps = _make_tensor_maps(self.spec, geometry, addresses)
        self.weight_grad_kernel(*maps, geometry, partials, addresses.bias_grad).launch(
            grid=(geometry.extents.cta_count, 1, 1),
            block=(32 * (_CONSUMER_WARPS + 1 + row_sums.WARPS), 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )
        reduction.launch_kernel(self.spec, geometry, partials, addresses, stream)

    @cute.kernel
    def weight_grad_kernel(
        self,
        x_map: tma.TensorMap,
        cache_map: tma.TensorMap,
        dy_map: tma.TensorMap,
        geometry: Geometry,
        partials: Int64,
        bias_grad: Int64,
    ) -> None:
        spec, smem, warp = self.spec, cutlass.memory.SmemAllocator(), get_warp_index()
        tiles = smem.allocate(spec.stages * spec.stage_bytes, 1024)
        pipeline = Pipeline.allocate_barriers(smem, spec.stages)
        if cute.arch.thread_idx()[0] == 0:
            pipeline.init_barriers(producers=1, consumers=_CONSUMER_WARPS + row_sums.WARPS)
        sync_barrier_init()
        work, partial = _get_work(geometry), partials + Int64(cute.arch.block_idx()[0]) * spec.partial_bytes
        if warp < _CONSUMER_WARPS:
            self._compute_tile(tiles, pipeline, work.stage_count, warp >> 2, partial)
        elif warp > _CONSUMER_WARPS:
            is_needed = (bias_grad != 0) & (work.column_tile == 0)
            row_sums.sum_rows(spec, tiles, pipeline, work.stage_count, is_needed, warp - _CONSUMER_WARPS - 1, partial)
        else:
            state = Int32(0)
            for index in cutlass.range(work.stage_count, unroll=1):
                pipeline.producer_acquire(state)
                with cute.arch.elect_one():
                    self._load_stage(tiles, pipeline, state, geometry.extents, work, index, (x_map, cache_map, dy_map))
                state = pipeline.advance_state(state)

    def _load_stage(
        self, tiles: cute.Pointer, pipeline: Pipeline, state: Int32, extents: Extents, work: Work, index: Any, maps: Any
    ) -> None:
        """Frames change fastest, so the tiles of different time taps find each other's frames in L2."""
        spec, group = self.spec, work.group
        rest, frame = _divide_with_remainder(work.split + index * group.split_count, group.frame_count)
        rest, column = _divide_with_remainder(rest, ceil_div(extents.width, TILE_WIDTH))
        batch, row = _divide_with_remainder(rest, ceil_div(extents.height, TILE_HEIGHT))
        frame, top, left = frame + group.first_frame, row * TILE_HEIGHT, column * TILE_WIDTH
        tile, barrier = tiles + pipeline.get_stage(state) * spec.stage_bytes, pipeline.get_full_barrier(state)
        pipeline.arrive_and_expect_tx(state, DY_STAGE_BYTES + HALO_HEIGHT * HALO_WIDTH * spec.tile_n * ELEMENT_BYTES)
        for block in range(spec.dy_block_count):  # rows past the last tap are computed and never read
            tap, channel_block = _divide_with_remainder(
                work.row_tile * spec.dy_block_count + block, extents.blocks_per_tap
            )
            corner = _order_dy_axes(spec, channel_block * spec.dy_block, left)
            for step in range(0, TILE_HEIGHT, spec.dy_box_height):
                offset = (step * TILE_M + block * spec.dy_block * spec.dy_box_height) * TILE_WIDTH * ELEMENT_BYTES
                position = *corner, top + step, frame + extents.history - tap, batch
                tma.load_box(tile + offset, maps[2], position, barrier)
        nearest = cutlass.min(cutlass.max(frame, -extents.cached), extents.frames - 1)  # replicate padding
        undoubled = (nearest + extents.doubles_frames) >> extents.doubles_frames
        stored = select_value(nearest < 0, nearest + extents.cached, undoubled)
        source = tma.TensorMapChoice(maps[:2], Int32(nearest < 0))
        position = work.column_tile * spec.tile_n, left + extents.border - 1, top + extents.border - 1, stored, batch
        tma.load_box(tile + DY_STAGE_BYTES, source, position, barrier)

    @cute.jit
    def _compute_tile(
        self, tiles: cute.Pointer, pipeline: Pipeline, stage_count: Int32, tap_row: Int32, partial: Int64
    ) -> None:
        """One stage's wgmmas stay in flight, so a stage is released once the next one's have been issued."""
        acc = wgmma.make_accumulator(3 * self.spec.tile_n)
        acc.fill(0.0)
        state, previous = Int32(0), Int32(0)
        for index in cutlass.range(stage_count, unroll=1):
            pipeline.consumer_wait(state)
            self._issue_wgmmas(tiles, pipeline.get_stage(state), tap_row, acc)
            warpgroup.wait_group(1)
            if index > 0:
                with cute.arch.elect_one():
                    pipeline.consumer_release(previous)
            previous = state
            state = pipeline.advance_state(state)
        warpgroup.wait_group(0)
        cute.arch.griddepcontrol_launch_dependents()
        self._store_partials(acc, partial)

    def _issue_wgmmas(self, tiles: cute.Pointer, stage: Int32, tap_row: Int32, acc: cute.Tensor) -> None:
        spec, dtype, major = self.spec, DTYPES[self.spec.dtype], OperandMajorMode.MN
        dy_block, tile_n, stage_size = spec.dy_block, spec.tile_n, spec.stage_bytes // ELEMENT_BYTES
        dy_major = OperandMajorMode.K if spec.is_dy_ncdhw else major
        mma = sm90.make_trivial_tiled_mma(dtype, dtype, dy_major, major, Float32, (1, 1, 1), (TILE_M, 3 * tile_n))
        mma.set(warpgroup.Field.ACCUMULATE, True)
        pixel_count, row_size = TILE_HEIGHT * TILE_WIDTH, HALO_WIDTH * tile_n
        dy_strides = (1, pixel_count * dy_block), dy_block, TILE_WIDTH * dy_block, stage_size
        if spec.is_dy_ncdhw:
            dy_strides = (TILE_WIDTH, dy_block * TILE_WIDTH), 1, TILE_M * TILE_WIDTH, stage_size
        dy_shape = (dy_block, spec.dy_block_count), TILE_WIDTH, TILE_HEIGHT, spec.stages
        dy_layout = cute.make_layout(dy_shape, stride=dy_strides)  # ((channel, block), pixel, tile row, stage)
        x_layout = cute.make_layout(  # ((channel, tap column), pixel, tile row, tap row, stage)
            ((tile_n, 3), TILE_WIDTH, TILE_HEIGHT, 3, spec.stages),
            stride=((1, tile_n), tile_n, row_size, row_size, stage_size),
        )
        sA = wgmma.make_swizzled_pointer(tiles, dtype, spec.dy_row_bytes)
        sB = wgmma.make_swizzled_pointer(tiles + DY_STAGE_BYTES, dtype, tile_n * ELEMENT_BYTES)
        tCrA = wgmma.make_fragment_a(mma, sA, dy_layout)[None, None, 0, None, stage]
        tCrB = wgmma.make_fragment_b(mma, sB, x_layout)[None, None, 0, None, tap_row, stage]
        warpgroup.fence()
        for row in range(TILE_HEIGHT):
            cute.gemm(mma, acc, tCrA[None, None, row], tCrB[None, None, row], acc)
        warpgroup.commit_group()

    def _store_partials(self, acc: cute.Tensor, partial: Int64) -> None:
        spec, thread = self.spec, cute.arch.thread_idx()[0]
        row = 3 * TILE_M * (thread >> 7) + 16 * (thread >> 5 & 3) + (thread >> 2 & 7)
        start = partial + Int64(4 * (row * spec.tile_n + 2 * (thread & 3)))
        for index in range(0, cute.size(acc), 2):
            tap_column, channel = divmod(index // 4 * 8, spec.tile_n)
            offset = (tap_column * TILE_M + index % 4 * 4) * spec.tile_n + channel
            store_vector(start + 4 * offset, [acc[index], acc[index + 1]])


def make_entry(spec: WeightGradSpec) -> tuple[Any, tuple[Any, ...]]:
    groups = tuple(make_fake_fields(TapGroup, Int32) for _ in range(TAP_GROUP_COUNT))
    geometry = Geometry._make((make_fake_fields(Extents, Int32), groups, *[(Int64(0),) * 5] * 4))
    return WeightGrad(spec).launch_kernels, (make_fake_workspace(), geometry, make_fake_fields(Addresses, Int64))
