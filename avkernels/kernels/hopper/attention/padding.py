"""The output of padded queries, where a call has `padding_weights`. A CTA sums 64 channels of one utterance."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.attention.config import BOX_CHANNELS, Addresses, AttentionSpec, Geometry, Strides
from avkernels.kernels.hopper.attention.schedule import locate_utterance
from avkernels.kernels.hopper.common.arithmetic import multiply_add, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32
from avkernels.kernels.hopper.common.copies import load_eight_floats, load_vector, store_vector

_WARPS = 8
_LANES_PER_FRAME = BOX_CHANNELS // 8
_FRAMES_PER_PASS = 32 * _WARPS // _LANES_PER_FRAME


def launch_padding_kernel(
    spec: AttentionSpec, addresses: Addresses, strides: Strides, geometry: Geometry, stream: Any
) -> None:
    padding_kernel(spec, addresses, strides, geometry).launch(
        grid=(geometry.batch * geometry.head_count, spec.box_count, 1),
        block=(32 * _WARPS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def padding_kernel(spec: cutlass.Constexpr, addresses: Addresses, strides: Strides, geometry: Geometry) -> None:
    partials = cutlass.memory.SmemAllocator().allocate(4 * _WARPS * BOX_CHANNELS, 16).toint()
    (sequence, box, _), thread, dtype = cute.arch.block_idx(), cute.arch.thread_idx()[0], DTYPES[spec.dtype]
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    batch, first_row, row_count, length = locate_utterance(addresses, geometry, sequence // geometry.head_count)
    head, first_frame = Int64(sequence % geometry.head_count), thread // _LANES_PER_FRAME
    channel = Int64(cutlass.min(box * BOX_CHANNELS + thread % _LANES_PER_FRAME * 8, Int32(spec.head_size - 8)))
    if length < row_count:
        source = addresses.value + 2 * (Int64(batch) * strides.value_batch + head * strides.value_head + channel)
        sums = cute.make_rmem_tensor(8, Float32)
        sums.fill(0.0)
        for frame in cutlass.range(first_frame, row_count, _FRAMES_PER_PASS, unroll=4):
            weight = load_vector(addresses.padding_weights + 4 * (first_row + Int64(frame)), Float32)[0]
            values = load_eight_floats(source + 2 * Int64(frame) * strides.value_frame, dtype)
            for index in cutlass.range_constexpr(8):
                sums[index] = multiply_add(select_value(weight == 0, 0.0, values[index], Float32), weight, sums[index])
        words = convert_from_float32(_sum_over_frames(sums, partials, thread), dtype)
        for frame in cutlass.range(length + first_frame, row_count, _FRAMES_PER_PASS, unroll=1):
            row = (first_row + Int64(frame)) * Int64(geometry.head_count) + head
            store_vector(addresses.output + 2 * (row * spec.head_size + channel), words)


@cute.jit
def _sum_over_frames(sums: cute.Tensor, partials: Int32, thread: Int32) -> list[Float32]:
    """Return the totals over the threads of the CTA that hold the same channels."""
    own, warp_bytes = partials + thread % _LANES_PER_FRAME * 32, 4 * BOX_CHANNELS
    totals = [sum_over_lanes(sums[index], 32 // _LANES_PER_FRAME, _LANES_PER_FRAME) for index in range(8)]
    if thread % 32 < _LANES_PER_FRAME:
        store_vector(own + thread // 32 * warp_bytes, totals[:4])
        store_vector(own + thread // 32 * warp_bytes + 16, totals[4:])
    cute.arch.sync_threads()
    return [sum(load_vector(own + warp * warp_bytes + 4 * i, Float32)[0] for warp in range(_WARPS)) for i in range(8)]
