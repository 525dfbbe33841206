"""The first convolution, its activation and the depthwise convolution, on tiles of 128 output positions.

For each depthwise tap, one wgmma multiplies the first filters with the 3x3 input patches of that tap's hidden
positions. A tenth term is the bias, and the patch of a padded position is all zeros. The result stays in registers.

| warps | role | waits for | signals |
|---|---|---|---|
| 0-15 | four consumer warpgroups of 64 channels each, which store through TMA | full | empty |
| 16-19 | the producer: a thread writes the nine patches of one position | empty | full |
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from avkernels.kernels.hopper.common import tma, wgmma
from avkernels.kernels.hopper.common.activations import apply_activation
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, is_in_bounds, multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, pack_pair, unpack_pair
from avkernels.kernels.hopper.common.copies import load_half_if, make_pointer, store_matrices, store_vector
from avkernels.kernels.hopper.common.named_barriers import WARPGROUP_THREADS, sync_warps
from avkernels.kernels.hopper.common.pipeline import Pipeline, fence_async_proxy, sync_barrier_init
from avkernels.kernels.hopper.common.tile_scheduler import count_persistent_ctas, get_work_range
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.hopper.subsampling.config import Addresses, Geometry, SubsamplingSpec
from avkernels.kernels.hopper.subsampling.depthwise import TAPS, divide_index, locate_window
from avkernels.kernels.integers import ceil_div

_CONSUMERS, _STAGES = 4, 2
_TILE_POSITIONS, _MMA_POSITIONS = WARPGROUP_THREADS, 32
_PATCH_BYTES, _OUTPUT_ROW_BYTES = 32, 2 * wgmma.MMA_M
_TAP_BYTES, _OUTPUT_BYTES = _TILE_POSITIONS * _PATCH_BYTES, _TILE_POSITIONS * _OUTPUT_ROW_BYTES
_STAGE_BYTES = len(TAPS) * _TAP_BYTES
_WINDOW_SIZE = 7  # the inputs of one output position along each axis


def launch_fused(spec: SubsamplingSpec, y: Int64, addresses: Addresses, geometry: Geometry, stream: Any) -> None:
    sizes, box = (geometry.channels, geometry.position_count), (wgmma.MMA_M, _TILE_POSITIONS)
    output = tma.make_tensor_map(make_pointer(y, DTYPES[spec.dtype], 16), sizes, sizes[:1], box, _OUTPUT_ROW_BYTES)
    ctas = count_persistent_ctas(ceil_div(geometry.position_count, _TILE_POSITIONS), geometry.multiprocessors)
    subsampling_kernel(spec, output, addresses, geometry).launch(
        grid=(ctas, ceil_div(geometry.channels, _CONSUMERS * wgmma.MMA_M), 1),
        block=((_CONSUMERS + 1) * WARPGROUP_THREADS, 1, 1),
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def subsampling_kernel(
    spec: cutlass.Constexpr, output: tma.TensorMap, addresses: Addresses, geometry: Geometry
) -> None:
    smem, group = cutlass.memory.SmemAllocator(), get_warp_index() // 4
    patches, staging = smem.allocate(_STAGES * _STAGE_BYTES, 1024), smem.allocate(2 * _CONSUMERS * _OUTPUT_BYTES, 1024)
    pipeline, state = Pipeline.allocate_barriers(smem, _STAGES), Int32(0)
    if cute.arch.thread_idx()[0] == 0:
        pipeline.init_barriers(producers=WARPGROUP_THREADS, consumers=_CONSUMERS)
    sync_barrier_init()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    first, stop, stride = get_work_range(ceil_div(geometry.position_count, _TILE_POSITIONS))
    if group == _CONSUMERS:
        for tile in cutlass.range(first, stop, stride, unroll=1):
            pipeline.producer_acquire(state)
            _store_patches(spec, addresses, geometry, tile, patches.toint() + pipeline.get_stage(state) * _STAGE_BYTES)
            fence_async_proxy()
            pipeline.producer_commit(state)
            state = pipeline.advance_state(state)
    else:
        first_channel = (cute.arch.block_idx()[1] * _CONSUMERS + group) * wgmma.MMA_M
        filters = _load_filters(spec, addresses, geometry, first_channel)
        for tile in cutlass.range(first, stop, stride, unroll=1):
            stage = pipeline.get_stage(state)
            buffer = staging + (2 * group + stage) * _OUTPUT_BYTES
            pipeline.consumer_wait(state)
            for block in cutlass.range(_TILE_POSITIONS // _MMA_POSITIONS, unroll=1):
                filters.convolve_block(patches, stage, block, buffer.toint())
            fence_async_proxy()
            cute.arch.cp_async_bulk_wait_group(0, read=True)  # the other buffer is free after the barrier
            sync_warps(1 + group, 4)
            if cute.arch.thread_idx()[0] % WARPGROUP_THREADS == 0:
                pipeline.consumer_release(state)
                tma.store_box(output, (first_channel, tile * _TILE_POSITIONS), buffer)
                cute.arch.cp_async_bulk_commit_group()
            state = pipeline.advance_state(state)
        cute.arch.cp_async_bulk_wait_group(0, read=True)


def _store_patches(spec: SubsamplingSpec, addresses: Addresses, geometry: Geometry, tile: Int32, stage: Int32) -> None:
    thread, bins = cute.arch.thread_idx()[0] % WARPGROUP_THREADS, geometry.input_bins
    position = cutlass.min(tile * _TILE_POSITIONS + thread, geometry.position_count - 1)
    window = locate_window(addresses, geometry, *divide_index(position, geometry.bins))
    frame, bin_index = 2 * window.first_frame - geometry.padding, 2 * window.first_bin - geometry.padding
    inputs = {}
    for row in range(_WINDOW_SIZE):
        start = addresses.x + 2 * Int64((window.batch * geometry.input_frames + frame + row) * bins + bin_index)
        for column in range(_WINDOW_SIZE):
            is_inside = is_in_bounds(frame + row, geometry.input_frames) & is_in_bounds(bin_index + column, bins)
            inputs[row, column] = load_half_if(is_inside, start + 2 * column)
    for tap, (row, column) in enumerate(TAPS):
        is_visible = window.is_visible(row, column)
        terms = [*[inputs[2 * row + i, 2 * column + j] for i, j in TAPS], pack_pair(1.0, 0.0, DTYPES[spec.dtype])]
        words = [
            select_value(is_visible, low | high << 16, 0) for low, high in zip(terms[::2], terms[1::2], strict=True)
        ]
        words += [Int32(0)] * 3
        for half in range(2):
            offset = tma.swizzle_offset(thread * _PATCH_BYTES + half * VECTOR_BYTES, _PATCH_BYTES)
            store_vector(stage + tap * _TAP_BYTES + offset, words[4 * half : 4 * half + 4])


def _load_filters(spec: SubsamplingSpec, addresses: Addresses, geometry: Geometry, first_channel: Int32) -> "Filters":
    dtype, lane = DTYPES[spec.dtype], cute.arch.lane_idx()
    first = first_channel + get_warp_index() % 4 * 16 + lane // 4
    channels = [Int64(cutlass.min(first + row, geometry.channels - 1)) for row in (0, 8)]

    def load_term(weight: Int64, bias: Int64, channel: Int64, term: Any) -> Int32:
        address = select_value(term == len(TAPS), bias + 2 * channel, weight + 2 * (len(TAPS) * channel + term), Int64)
        return load_half_if(term <= len(TAPS), address)

    halves = [
        load_term(addresses.first_weight, addresses.first_bias, channel, start + lane % 4 * 2 + index)
        for start in (0, 8)
        for channel in channels
        for index in range(2)
    ]
    terms = [
        [unpack_pair(load_term(addresses.weight, addresses.bias, channel, term), dtype)[0] for channel in channels]
        for term in range(len(TAPS) + 1)
    ]
    words = [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
    return Filters(spec, wgmma.make_register_fragment_a(words, dtype), terms[:-1], terms[-1])


@dataclass(frozen=True)
class Filters:
    """A warpgroup's first filters as wgmma's A operand, and the depthwise terms of this thread's two channels."""

    spec: SubsamplingSpec
    first: cute.Tensor
    weights: list[list[Float32]]  # by tap
    biases: list[Float32]

    def convolve_block(self, patches: cute.Pointer, stage: Int32, block: Int32, buffer: Int32) -> None:
        sums, lane = [self.biases[index // 2 % 2] for index in range(_MMA_POSITIONS // 2)], cute.arch.lane_idx()
        pending = self._multiply_patches(patches, stage, block, 0)
        for tap, weights in enumerate(self.weights):
            hidden, has_next = pending, tap + 1 < len(TAPS)
            pending = self._multiply_patches(patches, stage, block, tap + 1) if has_next else None
            warpgroup.wait_group(int(has_next))
            sums = [
                multiply_add(self._apply_activation(hidden[index]), weights[index // 2 % 2], total)
                for index, total in enumerate(sums)
            ]
        row, byte = block * _MMA_POSITIONS + lane // 16 * 8 + lane % 8, get_warp_index() % 4 * 32 + lane // 8 % 2 * 16
        first = buffer + tma.swizzle_offset(row * _OUTPUT_ROW_BYTES + byte, _OUTPUT_ROW_BYTES)
        for start in range(0, _MMA_POSITIONS, 16):
            words = convert_from_float32(sums[start // 2 : start // 2 + 8], DTYPES[self.spec.dtype])
            store_matrices(first + start * _OUTPUT_ROW_BYTES, words, transpose=True)

    def _apply_activation(self, value: Float32) -> Float32:
        if self.spec.activation == "relu":
            return cute.arch.fmax(value, Float32(0), nan=True)
        return apply_activation(0.5 * value, "silu")

    def _multiply_patches(self, patches: cute.Pointer, stage: Int32, block: Int32, tap: int) -> cute.Tensor:
        dtype, terms, hidden = DTYPES[self.spec.dtype], _PATCH_BYTES // 2, wgmma.make_accumulator(_MMA_POSITIONS)
        mma = wgmma.make_mma(dtype, _MMA_POSITIONS, a_source=warpgroup.OperandSource.RMEM)
        shape = _MMA_POSITIONS, terms, _TILE_POSITIONS // _MMA_POSITIONS, len(TAPS), _STAGES
        layout = cute.make_layout(shape, stride=(terms, 1, _MMA_POSITIONS * terms, _TAP_BYTES // 2, _STAGE_BYTES // 2))
        b = wgmma.make_fragment_b(mma, wgmma.make_swizzled_pointer(patches, dtype, _PATCH_BYTES), layout)
        mma.set(warpgroup.Field.ACCUMULATE, False)
        warpgroup.fence()
        cute.gemm(mma, hidden, self.first[None, None, 0], b[None, None, 0, block, tap, stage], hidden)
        warpgroup.commit_group()
        return hidden
