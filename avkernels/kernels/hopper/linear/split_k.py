"""The linear layers for few rows, where latency dominates. The CTAs of a cluster split K for one tile of 64 channels.

| warps | role | waits for | signals |
|---|---|---|---|
| 0-3 | multiply, then add the cluster's partial sums of some rows | full, cluster | empty, cluster |
| 4 | the producer: TMA copies of the weights and of x | empty | full |

Two CTAs fit a multiprocessor, so a kernel prefetches its weights into L2 while its predecessor still runs.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from avkernels.kernels.hopper.common import tma, wgmma
from avkernels.kernels.hopper.common.activations import apply_activation
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_if, make_pointer, store_if, store_vector
from avkernels.kernels.hopper.common.named_barriers import sync_warps
from avkernels.kernels.hopper.common.pipeline import Pipeline, sync_barrier_init
from avkernels.kernels.hopper.gemm.config import BLOCK_BYTES, BLOCK_M, ROW_BYTES
from avkernels.kernels.hopper.linear.config import Addresses, Geometry, SplitLinearSpec
from avkernels.kernels.integers import ceil_div

_TILE_K = ROW_BYTES // 2
_PRODUCER_WARP = 4
_STAGE_BUFFER_BYTES = 96 * 1024
_SUM_PITCH_BYTES = 4 * BLOCK_M + 16
_LANES_PER_ROW, _ROWS_PER_PASS = BLOCK_M // 4, 8
_LOAD_FROM_CTA = """{ .reg .b32 address; mapa.shared::cluster.u32 address, {$r0}, {$r1};
ld.shared::cluster.v4.f32 { {$w0}, {$w1}, {$w2}, {$w3} }, [address]; }"""


def launch_split_linear(
    spec: SplitLinearSpec, y: Int64, addresses: Addresses, geometry: Geometry, scale: Any, eps: Any, stream: Any
) -> None:
    def make_tensor_map(address: Int64, rows: Int32, box_rows: int) -> Any:
        base = make_pointer(select_value(address != 0, address, y, Int64), DTYPES[spec.dtype], 16)
        width = geometry.in_channels
        return tma.make_tensor_map(base, (width, rows), (width,), (_TILE_K, box_rows), ROW_BYTES)

    x = make_tensor_map(addresses.x, geometry.rows, spec.tile_rows)
    weights = [make_tensor_map(address, geometry.out_channels, BLOCK_M) for address in addresses[1:4]]
    grid = ceil_div(geometry.out_channels, BLOCK_M) * spec.split_count, geometry.weight_count
    split_linear_kernel(spec, x, *weights, y, addresses, geometry, scale).launch(
        grid=(*grid, ceil_div(geometry.rows, spec.tile_rows)),
        block=(32 * (_PRODUCER_WARP + 1), 1, 1),
        cluster=(spec.split_count, 1, 1),
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def split_linear_kernel(
    spec: cutlass.Constexpr,
    x: tma.TensorMap,
    weight0: tma.TensorMap,
    weight1: tma.TensorMap,
    weight2: tma.TensorMap,
    y: Int64,
    addresses: Addresses,
    geometry: Geometry,
    scale: Float32,
) -> None:
    smem, warp = cutlass.memory.SmemAllocator(), get_warp_index()
    tile = _make_tile(spec, smem, geometry)
    if cute.arch.thread_idx()[0] == 0:
        tile.pipeline.init_barriers(producers=1, consumers=_PRODUCER_WARP)
    sync_barrier_init()
    if warp == _PRODUCER_WARP:
        tile.load_operands(x, tma.TensorMapChoice((weight0, weight1, weight2), tile.weight_index))
        _sync_cluster()
    else:
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        tile.compute_outputs(y, addresses, geometry, scale)
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()  # the other CTAs have read this one's sums


def _sync_cluster() -> None:
    """Only shared memory is released, which takes far less time than a full fence."""
    cute.arch.inline_ptx("fence.release.sync_restrict::shared::cta.cluster;")
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


def _make_tile(spec: SplitLinearSpec, smem: Any, geometry: Geometry) -> "SplitTile":
    buffers = smem.allocate(_STAGE_BUFFER_BYTES, 1024)
    pipeline = Pipeline.allocate_barriers(smem, _STAGE_BUFFER_BYTES // (BLOCK_BYTES + spec.tile_rows * ROW_BYTES))
    column, weight_index, row_tile = cute.arch.block_idx()
    rank, step_count = column % spec.split_count, ceil_div(geometry.in_channels, _TILE_K * spec.split_count)
    first_channel = column // spec.split_count * BLOCK_M
    return SplitTile(spec, pipeline, buffers, weight_index, first_channel, row_tile * spec.tile_rows, rank, step_count)


@dataclass(frozen=True)
class SplitTile:
    """Every CTA has `step_count` steps. Those past K read zeros."""

    spec: SplitLinearSpec
    pipeline: Pipeline
    buffers: cute.Pointer  # the stages, and then the partial sums by row
    weight_index: Int32
    first_channel: Int32
    first_row: Int32
    rank: Int32
    step_count: Int32

    @property
    def stage_bytes(self) -> int:
        return BLOCK_BYTES + self.spec.tile_rows * ROW_BYTES

    @cute.jit
    def load_operands(self, x: Any, weight: Any) -> None:
        first_k, state = self.rank * self.step_count * _TILE_K, Int32(0)
        with cute.arch.elect_one():
            tma.prefetch_box(x, (first_k, self.first_row))  # for its descriptor
        for step in cutlass.range(self.step_count, unroll=1):
            with cute.arch.elect_one():
                tma.prefetch_box(weight, (first_k + step * _TILE_K, self.first_channel))
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for step in cutlass.range(self.step_count, unroll=1):
            self.pipeline.producer_acquire(state)
            with cute.arch.elect_one():
                self._load_stage(x, weight, state, first_k + step * _TILE_K)
            state = self.pipeline.advance_state(state)

    def _load_stage(self, x: Any, weight: Any, state: Int32, k: Int32) -> None:
        stage = self.buffers + self.pipeline.get_stage(state) * self.stage_bytes
        self.pipeline.arrive_and_expect_tx(state, self.stage_bytes)
        tma.load_box(stage, weight, (k, self.first_channel), self.pipeline.get_full_barrier(state))
        tma.load_box(stage + BLOCK_BYTES, x, (k, self.first_row), self.pipeline.get_full_barrier(state))

    def compute_outputs(self, y: Int64, addresses: Addresses, geometry: Geometry, scale: Float32) -> None:
        """A thread has four channels of one row in each pass."""
        spec, thread, dtype = self.spec, cute.arch.thread_idx()[0], DTYPES[self.spec.dtype]
        share, channel = spec.tile_rows // spec.split_count, self.first_channel + thread % _LANES_PER_ROW * 4
        base = select_value(self.weight_index == 1, addresses.bias1, addresses.bias2, Int64)
        base = select_value(self.weight_index == 0, addresses.bias0, base, Int64)
        bias = load_if((base != 0) & (channel < geometry.out_channels), base + 2 * Int64(channel), Int32, 2)
        passes = []
        for first in range(0, share, _ROWS_PER_PASS):
            row = self.rank * share + (first + thread // _LANES_PER_ROW) % share
            is_stored = (self.first_row + row < geometry.rows) & (channel < geometry.out_channels)
            is_stored &= first + thread // _LANES_PER_ROW < share
            index = Int64(self.first_row + row) * Int64(geometry.weight_count) + Int64(self.weight_index)
            offset = 2 * (index * Int64(geometry.out_channels) + Int64(channel))
            has_residual = is_stored & (addresses.residual != 0)
            residual = load_if(has_residual, addresses.residual + offset, Int32, 2) if spec.activation == "none" else []
            passes.append((row, is_stored, offset, residual))
        self._store_partial_sums(self._multiply_stages())
        _sync_cluster()
        sums = [self._add_partial_sums(row, thread % _LANES_PER_ROW) for row, *_ in passes]
        for products, (_, is_stored, offset, residual) in zip(sums, passes, strict=True):
            values = [product + term for product, term in zip(products, convert_to_float32(bias, dtype), strict=True)]
            if spec.activation == "none":
                terms = zip(values, convert_to_float32(residual, dtype), strict=True)
                values = [multiply_add(value, scale, term) for value, term in terms]
            else:
                values = [apply_activation(0.5 * value, spec.activation) for value in values]
            store_if(is_stored, y + offset, convert_from_float32(values, dtype))

    @cute.jit
    def _multiply_stages(self) -> cute.Tensor:
        sums, state = wgmma.make_accumulator(self.spec.tile_rows), Int32(0)
        self._multiply_stage(sums, state, True)
        for _ in cutlass.range(1, self.step_count, unroll=1):
            next_state = self.pipeline.advance_state(state)
            self._multiply_stage(sums, next_state, False)
            warpgroup.wait_group(1)
            with cute.arch.elect_one():
                self.pipeline.consumer_release(state)
            state = next_state
        warpgroup.wait_group(0)
        return sums

    def _multiply_stage(self, sums: cute.Tensor, state: Int32, is_first: bool) -> None:
        dtype, stages, strides = DTYPES[self.spec.dtype], self.pipeline.stages, (_TILE_K, 1, self.stage_bytes // 2)
        mma, base = (
            wgmma.make_mma(dtype, self.spec.tile_rows),
            wgmma.make_swizzled_pointer(self.buffers, dtype, ROW_BYTES),
        )
        a = wgmma.make_fragment_a(mma, base, cute.make_layout((BLOCK_M, _TILE_K, stages), stride=strides))
        b_layout = cute.make_layout((self.spec.tile_rows, _TILE_K, stages), stride=strides)
        b, stage = wgmma.make_fragment_b(mma, base + BLOCK_BYTES // 2, b_layout), self.pipeline.get_stage(state)
        self.pipeline.consumer_wait(state)
        warpgroup.fence()
        for k in range(_TILE_K // wgmma.get_mma_k(dtype)):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not is_first)
            cute.gemm(mma, sums, a[None, None, k, stage], b[None, None, k, stage], sums)
        warpgroup.commit_group()

    def _store_partial_sums(self, sums: cute.Tensor) -> None:
        thread = cute.arch.thread_idx()[0]
        first = self.buffers.toint() + thread % 4 * 2 * _SUM_PITCH_BYTES + 4 * (thread // 32 * 16 + thread % 32 // 4)
        sync_warps(1, _PRODUCER_WARP)  # every warp has read the stages
        for index in range(cute.size(sums)):
            store_vector(first + (index // 4 * 8 + index % 2) * _SUM_PITCH_BYTES + index // 2 % 2 * 32, [sums[index]])

    def _add_partial_sums(self, row: Int32, lane: Int32) -> list[Float32]:
        address = self.buffers.toint() + row * _SUM_PITCH_BYTES + 16 * lane
        parts = [
            cute.arch.inline_ptx(_LOAD_FROM_CTA, write_only_types=[Float32] * 4, read_only_args=[address, Int32(rank)])
            for rank in range(self.spec.split_count)
        ]
        return [sum(values[1:], values[0]) for values in zip(*parts, strict=True)]
