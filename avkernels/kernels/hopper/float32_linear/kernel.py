"""The GEMM of split rows. A holds 128 rows of x, which the two CTAs of a cluster share, and B holds weight rows.

| warps | role | waits for | signals |
|---|---|---|---|
| 0-3, 4-7 | two consumer warpgroups, with 64 rows of each tile each | full | empty in both CTAs |
| 8 | the producer | empty | full |

The tensor cores truncate their sums, which over a whole row would be less accurate than float32. So the product of the
high parts restarts in each stage, and is added to its total with rounding to nearest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float16, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from avkernels.kernels.hopper.common import tma, wgmma
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, multiply_add
from avkernels.kernels.hopper.common.copies import load_row_count, make_pointer
from avkernels.kernels.hopper.common.pipeline import sync_barrier_init
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.common.tile_scheduler import count_persistent_ctas, get_work_range
from avkernels.kernels.hopper.float32_linear.config import LOW_PART_SCALE, Float32LinearSpec
from avkernels.kernels.hopper.float32_linear.epilogue import Epilogue
from avkernels.kernels.hopper.float32_linear.splitting import launch_splitting
from avkernels.kernels.hopper.gemm.config import B_OFFSET, BLOCK_BYTES, BLOCK_M, ROW_BYTES, TILE_M
from avkernels.kernels.hopper.gemm.kernel import PRODUCER_WARP, launch_gemm
from avkernels.kernels.hopper.gemm.mainloop import Mainloop, TileCopy
from avkernels.kernels.hopper.linear.config import CLUSTER_SIZE, Addresses, Geometry
from avkernels.kernels.integers import ceil_div

_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 240, 24
# The k blocks of A and of B in a stage. Blocks 0 and 1 are the high parts, and blocks 2 and 3 the low parts.
_HIGH_PRODUCTS, _LOW_PRODUCTS = ((0, 0), (1, 1)), ((0, 2), (2, 0), (1, 3), (3, 1))
_TF32_PRODUCTS = ((0, 0), (1, 1), (2, 2), (3, 3))
# Truncation shrinks a sum by 1.5 times this on average. A larger correction could change a sum that is exact.
_TRUNCATION_BIAS = 2.0**-25


def make_entry(spec: Float32LinearSpec) -> tuple[Callable[..., None], tuple[Any, ...]]:
    @cute.jit
    def launch_linear(
        buffer: cute.Tensor, addresses: Addresses, geometry: Geometry, scale: Float32, stream: Any
    ) -> None:
        _launch_kernels(spec, buffer.iterator.toint(), addresses, geometry, scale, stream)

    fields = make_fake_fields(Addresses, Int64), make_fake_fields(Geometry, Int32)
    return launch_linear, (make_fake_workspace(), *fields, Float32(0))


def _launch_kernels(
    spec: Float32LinearSpec, workspace: Int64, addresses: Addresses, geometry: Geometry, scale: Float32, stream: Any
) -> None:
    def make_tensor_map(first_row: Any, rows: Int32, box_rows: int) -> Any:
        base, box = make_pointer(workspace + 2 * Int64(first_row) * Int64(width), Float16, 16), ROW_BYTES // 2
        return tma.make_tensor_map(base, (width, rows, 1), (width, width), (box, box_rows, 1), ROW_BYTES)

    width = spec.get_row_bytes(geometry) // 2
    x = make_tensor_map(geometry.weight_rows, geometry.rows, BLOCK_M)
    weights = make_tensor_map(0, geometry.weight_rows, spec.tile_channels)
    launch_splitting(spec, workspace, addresses, geometry, stream)
    pair_count = ceil_div(geometry.rows, TILE_M) * _count_pairs_per_row_tile(spec, geometry)
    kernel = float32_linear_kernel(spec, x, weights, workspace, addresses, geometry, scale)
    launch_gemm(kernel, count_persistent_ctas(pair_count, geometry.multiprocessors, CLUSTER_SIZE), CLUSTER_SIZE, stream)


def _count_pairs_per_row_tile(spec: Float32LinearSpec, geometry: Geometry) -> Int32:
    return ceil_div(geometry.weight_rows, CLUSTER_SIZE * spec.tile_channels)


@cute.kernel
def float32_linear_kernel(
    spec: cutlass.Constexpr,
    x: tma.TensorMap,
    weights: tma.TensorMap,
    workspace: Int64,
    addresses: Addresses,
    geometry: Geometry,
    scale: Float32,
) -> None:
    base = Mainloop.allocate_stages(cutlass.memory.SmemAllocator(), spec.gemm, spec.get_row_bytes(geometry) // 2)
    mainloop = SplitMainloop(base.config, base.k_extent, base.pipeline, base.stage_buffers, spec.is_tf32)
    if cute.arch.thread_idx()[0] == 0:
        mainloop.pipeline.init_barriers(producers=1, consumers=PRODUCER_WARP * CLUSTER_SIZE)
    sync_barrier_init(CLUSTER_SIZE)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    row_count, pairs = load_row_count(addresses.row_count, geometry.rows), _count_pairs_per_row_tile(spec, geometry)
    first, stop, stride = get_work_range(ceil_div(row_count, TILE_M) * pairs, CLUSTER_SIZE)
    step_count, rank = ceil_div(stop - first, stride), cute.arch.block_idx()[0] % CLUSTER_SIZE
    if get_warp_index() >= PRODUCER_WARP:
        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        if get_warp_index() == PRODUCER_WARP:
            for step in cutlass.range(step_count, unroll=1):
                row, channel = _locate_tile(spec, first + step * stride, pairs, rank)
                rows = TileCopy(x, (0, row + rank * BLOCK_M, 0), rank * BLOCK_BYTES, is_multicast=True)
                mainloop.load_tile(step, [rows, TileCopy(weights, (0, channel, 0), B_OFFSET)])
            mainloop.producer_tail(step_count)
    else:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        for step in cutlass.range(step_count, unroll=1):
            sums = mainloop.multiply_block(step)
            epilogue = Epilogue(spec, workspace, addresses, geometry, scale, row_count)
            epilogue.store_tile(sums, *_locate_tile(spec, first + step * stride, pairs, rank))


def _locate_tile(spec: Float32LinearSpec, pair: Int32, pairs_per_row_tile: Int32, rank: Int32) -> tuple[Int32, Int32]:
    """Return the first row and the first output channel."""
    return pair // pairs_per_row_tile * TILE_M, (pair % pairs_per_row_tile * CLUSTER_SIZE + rank) * spec.tile_channels


@dataclass(frozen=True)
class SplitMainloop(Mainloop):
    is_tf32: bool

    @cute.jit
    def multiply_block(self, step: Int32) -> cute.Tensor:
        """Return this warpgroup's products of the scaled rows."""
        tile_n = self.config.tile_n
        running, partial, total = (
            wgmma.make_accumulator(tile_n),
            wgmma.make_accumulator(tile_n),
            wgmma.make_accumulator(tile_n),
        )
        running.fill(0.0)
        total.fill(0.0)
        state = self.pipeline.make_state(step * self.k_tile_count)
        for _ in cutlass.range(self.k_tile_count, unroll=1):
            self.pipeline.consumer_wait(state)
            warpgroup.fence()
            if cutlass.const_expr(self.is_tf32):
                self._multiply_parts(running, state, _TF32_PRODUCTS, True)
            else:
                self._multiply_parts(partial, state, _HIGH_PRODUCTS, False)
                self._multiply_parts(running, state, _LOW_PRODUCTS, True)
                warpgroup.wait_group(1)
                total.store(total.load() + partial.load())
            warpgroup.wait_group(0)
            self._release_stage(state)
            state = self.pipeline.advance_state(state)
        if cutlass.const_expr(not self.is_tf32):
            for index in cutlass.range_constexpr(tile_n // 2):
                low = multiply_add(total[index], _TRUNCATION_BIAS * LOW_PART_SCALE, running[index])
                running[index] = multiply_add(low, 1 / LOW_PART_SCALE, total[index])
        return running

    def _multiply_parts(self, sums: cute.Tensor, state: Int32, products: Any, accumulates: bool) -> None:
        (mma, _, tCrB), config, stage = self._make_fragments(), self.config, self.pipeline.get_stage(state)
        strides = config.tile_k, 1, config.stage_bytes // 2, BLOCK_BYTES // 2
        layout = cute.make_layout((BLOCK_M, config.tile_k, config.stages, 2), stride=strides)
        tCrA = wgmma.make_fragment_a(mma, wgmma.make_swizzled_pointer(self.stage_buffers, Float16, ROW_BYTES), layout)
        block = get_warp_index() // 4
        for index, (a, b) in enumerate(products):
            mma.set(warpgroup.Field.ACCUMULATE, accumulates or index > 0)
            cute.gemm(mma, sums, tCrA[None, None, a, stage, block], tCrB[None, None, b, stage], sums)
        warpgroup.commit_group()
