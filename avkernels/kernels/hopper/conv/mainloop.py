"""The consumer warpgroups. All taps read the same halo tile, each from a different first pixel."""

import itertools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

from avkernels.kernels.hopper.common import wgmma
from avkernels.kernels.hopper.common.copies import load_if, store_if
from avkernels.kernels.hopper.common.named_barriers import sync_warps
from avkernels.kernels.hopper.conv.config import (
    CONSUMER_GROUPS,
    CONSUMER_WARPS,
    HALO_WIDTH,
    STRIDED_HALO_WIDTH,
    STRIP_WIDTH,
    NamedBarrier,
    TileConfig,
)
from avkernels.kernels.hopper.conv.epilogue import Epilogue
from avkernels.kernels.hopper.conv.operands import get_operand_dtype, make_mma
from avkernels.kernels.hopper.conv.registers import (
    get_accumulator_index,
    multiply_add_registers,
    read_registers,
    write_registers,
)
from avkernels.kernels.hopper.conv.schedule import Schedule, WorkTile
from avkernels.kernels.hopper.conv.storage import SharedStorage


def get_pixel_layout(config: TileConfig) -> tuple[Any, Any]:
    """Return the shape and strides, in elements, of (pixel, channel, block, tap row, tap column, slot, stage)."""
    pixel, slot = config.tile_k, config.halo_bytes // config.element_bytes
    strip = (STRIP_WIDTH if config.stacks_columns else HALO_WIDTH) * pixel
    row = config.strips * strip
    columns: Any = 3
    column: Any = row if config.stacks_columns else pixel  # the three taps of such a tile are its rows
    if config.stride == 2:  # the middle tap column reads the second slot
        row = STRIDED_HALO_WIDTH * pixel
        strip, columns, column = 2 * row, (2, 2), (slot, pixel)
    blocks = config.warpgroups * config.mma_m_count
    shape = (STRIP_WIDTH, 8), config.tile_k, blocks, 3, columns, config.slots, config.pixel_stages
    return shape, ((pixel, strip), 1, 8 * strip, row, column, slot, config.slots * slot)


@dataclass(frozen=True)
class Consumer:
    schedule: Schedule
    storage: SharedStorage
    epilogue: Epilogue
    warpgroup_index: Int32
    lane: Int32

    @cute.jit
    def compute_tiles(self) -> None:
        states = Int32(0), Int32(0)  # of the pixels and of the weights
        iteration, step = Int32(0), CONSUMER_GROUPS // self.schedule.spec.tile.warpgroups
        if cutlass.const_expr(self.schedule.spec.tile.is_ping_pong):
            iteration = self.warpgroup_index
            if self.warpgroup_index == 1:
                self._release_pipelines(states)
        while self.schedule.has_work_tile(iteration):
            states, iteration = self._compute_tile(self.schedule.get_work_tile(iteration), states), iteration + step
        self.epilogue.staged_output.wait_for_stores()

    def _acquire_pipelines(self, states: Any) -> Any:
        """A ping-pong warpgroup waits until the other has issued its tile's wgmmas, and continues from its states."""
        if not self.schedule.spec.tile.is_ping_pong:
            return states
        sync_warps(NamedBarrier.PING_PONG.value + self.warpgroup_index, CONSUMER_WARPS)
        address = Int32(self.storage.states.toint()) + 8 * self.warpgroup_index
        return tuple(map(cute.arch.make_warp_uniform, load_if(True, address, Int32, 2)))

    def _release_pipelines(self, states: Any) -> None:
        other = self.warpgroup_index ^ 1
        store_if(cute.arch.thread_idx()[0] & 127 == 0, Int32(self.storage.states.toint()) + 8 * other, states)
        cute.arch.barrier_arrive(barrier_id=NamedBarrier.PING_PONG.value + other, number_of_threads=32 * CONSUMER_WARPS)

    def _compute_tile(self, tile: WorkTile, states: Any) -> Any:
        return getattr(self, f"_compute_{self.schedule.spec.tile.method}")(tile, states)

    @cute.jit
    def _compute_direct(self, tile: WorkTile, states: Any) -> Any:
        y = _make_accumulators(self.schedule.spec.tile)
        self.epilogue.add_bias(tile, y)
        states, pass_count = self._acquire_pipelines(states), self.schedule.count_passes(tile)
        for index in cutlass.range(pass_count, unroll=1):
            states = self._run_pass(tile, index, ((0, y),), states, is_last=index == pass_count - 1)
        self.epilogue.store_results(tile, {0: y})
        return states

    @cute.jit
    def _compute_winograd(self, tile: WorkTile, states: Any) -> Any:
        """Direct passes reuse the wgmmas of Winograd's pass 0, and skip the butterfly and the other two passes."""
        spec, is_direct = self.schedule.spec, self.schedule.takes_direct_passes
        y0, y1 = _make_accumulators(spec.tile), _make_accumulators(spec.tile)
        self.epilogue.add_bias(tile, y0, y1)
        states = self._acquire_pipelines(states)
        for index in cutlass.range(1 + 2 * is_direct, unroll=1):
            states = self._run_pass(tile, index, ((0, y0), (1, y1)), states)
        _apply_butterfly(y0, y1, 1 - is_direct)
        if cutlass.const_expr(spec.finishes_early):
            # A run-time loop compiles the pass and the epilogue once.
            for frame in cutlass.range(2, unroll=1):
                states = self._run_pass(tile, 1 + frame, ((1, y0),), states, is_direct == 0)
                self.epilogue.store_results(WorkTile(tile.batch, tile.frame + frame, *tile[2:]), {0: y0})
                _copy_accumulators(y0, y1)
        else:
            states = self._run_pass(tile, 1, ((1, y0),), states, is_direct == 0)
            states = self._run_pass(tile, 2, ((1, y1),), states, is_direct == 0, is_last=True)
            # The group sums take their pivots from the first frame listed, and only frame 1 always exists.
            self.epilogue.store_results(tile, {1: y1, 0: y0})
        return states

    @cute.jit
    def _compute_stacked(self, tile: WorkTile, states: Any) -> Any:
        config = self.schedule.spec.tile
        window = _make_accumulators(config)
        for index in cutlass.range(self.schedule.count_passes(tile), unroll=1):
            products = _make_accumulators(config)
            states = self._run_pass(tile, index, ((0, products),), states)
            _shift_window(window, products, 3 if config.stacks_columns else config.tile_n // 4)
            if index >= 2:
                y = [_sum_columns(block) for block in window] if cutlass.const_expr(config.stacks_columns) else window
                self.epilogue.add_bias(tile, y)
                self.epilogue.store_results(WorkTile(tile.batch, tile.frame + index - 2, *tile[2:]), {0: y})
        return states

    @cute.jit
    def _run_pass(
        self,
        tile: WorkTile,
        index: Any,
        products: cutlass.Constexpr,
        states: Any,
        is_enabled: Any = True,
        is_last: Any = False,
    ) -> Any:
        """`products` pairs each slot of a stage with the accumulators that it adds to. `is_last` is within the tile.

        One batch of wgmmas stays in flight, so a stage is released once the batch after its last has been issued.
        """
        spec, pixels, weights = self.schedule.spec, self.storage.pixels, self.storage.weights
        pixel_state, weight_state = states
        if self.schedule.is_pass_active(tile, index) & is_enabled:
            previous_pixels, previous_weights = pixel_state, weight_state
            # Unless the loop provably runs, ptxas serialises every wgmma.
            for k_tile in cutlass.range(cutlass.max(self.schedule.work.k_tile_count, 1), unroll=1):
                operands = self._make_operands()
                pixels.consumer_wait(pixel_state)
                for product in cutlass.range_constexpr(len(products)):
                    for first_tap in cutlass.range_constexpr(0, spec.taps, spec.taps_per_stage):
                        weights.consumer_wait(weight_state)
                        self._issue_wgmmas(tile, operands, products[product], first_tap, pixel_state, weight_state)
                        warpgroup.wait_group(1)
                        if cutlass.const_expr(product > 0 or first_tap > 0):
                            self._release_stages(previous_weights)
                        elif k_tile > 0:
                            self._release_stages(previous_weights, previous_pixels)
                        self.epilogue.staged_output.continue_stores()
                        previous_weights = weight_state
                        weight_state = weights.advance_state(weight_state)
                previous_pixels = pixel_state
                pixel_state = pixels.advance_state(pixel_state)
            self._release_pipelines_if(is_last, (pixel_state, weight_state))
            warpgroup.wait_group(0)
            self._release_stages(previous_weights, previous_pixels)
        else:
            self._release_pipelines_if(is_last, (pixel_state, weight_state))
        return pixel_state, weight_state

    @cute.jit
    def _release_pipelines_if(self, condition: Any, states: Any) -> None:
        if cutlass.const_expr(self.schedule.spec.tile.is_ping_pong):  # noqa: SIM102 (one test is at compile time)
            if condition:
                self._release_pipelines(states)

    def _make_operands(self) -> tuple[cute.TiledMma, cute.Tensor, cute.Tensor]:
        """Return the MMA, and the descriptors of all stages of the pixels and of the weights."""
        spec, config, storage = self.schedule.spec, self.schedule.spec.tile, self.storage
        mma, dtype, (shape, strides) = make_mma(spec), get_operand_dtype(spec), get_pixel_layout(config)
        sA = wgmma.make_swizzled_pointer(storage.pixel_tiles, dtype, config.row_bytes)
        tCrA = wgmma.make_fragment_a(mma, sA, cute.make_layout(shape, stride=strides))
        sB = wgmma.make_swizzled_pointer(storage.weight_tiles, dtype, config.row_bytes)
        filters = config.mma_n, config.tile_k, spec.taps_per_stage, spec.weight_stages
        return mma, tCrA, wgmma.make_fragment_b(mma, sB, cute.make_ordered_layout(filters, (1, 0, 2, 3)))

    def _issue_wgmmas(
        self, tile: WorkTile, operands: Any, product: Any, first_tap: int, pixel_state: Int32, weight_state: Int32
    ) -> None:
        spec, config, storage = self.schedule.spec, self.schedule.spec.tile, self.storage
        dtype, (slot, accumulators) = get_operand_dtype(spec), product
        mma, tCrA, tCrB = operands
        # Run-time offsets first, so that each wgmma's descriptors are a constant away from these.
        pixel_stage, (down, across) = storage.pixels.get_stage(pixel_state), self.schedule.get_phase(tile)
        first_block = self.warpgroup_index * (config.warpgroups - 1) * config.mma_m_count
        first = tCrA[None, None, None, first_block, down, across, slot, pixel_stage]
        tCrA = cute.make_tensor(first.iterator, tCrA.layout)
        tCrB = tCrB[None, None, None, None, storage.weights.get_stage(weight_state)]
        warpgroup.fence()
        for tap in range(spec.taps_per_stage):
            row, column = divmod(first_tap + tap, spec.taps_per_axis)
            for k in range(config.tile_k // wgmma.get_mma_k(dtype)):
                weights = tCrB[None, None, k, tap]
                for block, acc in enumerate(accumulators):
                    cute.gemm(mma, acc, tCrA[None, None, k, block, row, column, 0, 0], weights, acc)
        warpgroup.commit_group()

    @cute.jit
    def _release_stages(self, weight_state: Int32, pixel_state: Any = None) -> None:
        cluster_size = self.schedule.spec.tile.cluster_size
        if self.lane < cluster_size:
            cta_rank = self.lane if cutlass.const_expr(cluster_size > 1) else None
            self.storage.weights.consumer_release(weight_state, cta_rank)
        if cutlass.const_expr(pixel_state is not None):  # noqa: SIM102 (one test is at compile time)
            if self.lane == 0:
                self.storage.pixels.consumer_release(pixel_state)


def _shift_window(window: list[cute.Tensor], blocks: list[cute.Tensor], frame_size: int) -> None:
    """Drop the finished frame, which is the first `frame_size` values of each pixel, and add a pass's products."""
    for sums, products in zip(window, blocks, strict=True):
        kept, values = read_registers(sums), read_registers(products)
        for value, half in itertools.product(range(2 * frame_size), range(2)):
            values[get_accumulator_index(value, half)] += kept[get_accumulator_index(value + frame_size, half)]
        write_registers(sums, values)


def _sum_columns(window: cute.Tensor) -> cute.Tensor:
    """Return a finished frame as an accumulator of 8 channels. Lane 4g + c of `window` has channel c of column g."""
    taps, lane, block = read_registers(window), cute.arch.lane_idx(), wgmma.make_accumulator(8)
    values = []
    for half in range(2):
        left, middle, right = (taps[get_accumulator_index(tap, half)] for tap in range(3))
        total = left + cute.arch.shuffle_sync_down(middle, 4) + cute.arch.shuffle_sync_down(right, 8)
        values += [cute.arch.shuffle_sync(total, (lane & 28) + 2 * (lane & 1) + channel) for channel in range(2)]
    write_registers(block, values)
    return block


def _make_accumulators(config: TileConfig) -> list[cute.Tensor]:
    blocks = [wgmma.make_accumulator(config.mma_n) for _ in range(config.mma_m_count)]
    for block in blocks:
        block.fill(0.0)
    return blocks


def _copy_accumulators(targets: list[cute.Tensor], sources: list[cute.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        write_registers(target, read_registers(source))


def _apply_butterfly(first: list[cute.Tensor], second: list[cute.Tensor], predicate: Int32) -> None:
    """(m, n) becomes (m + n, m - n) if `predicate` is not 0, in a form that needs no spare register."""
    for m, n in zip(first, second, strict=True):
        differences = read_registers(n)
        sums = multiply_add_registers(read_registers(m), 1.0, differences, predicate)
        write_registers(m, sums)
        write_registers(n, multiply_add_registers(differences, -2.0, sums, predicate))
