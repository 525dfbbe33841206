"""Whether a filter's time taps are balanced enough for Winograd F(2,3). Decided on the device, on every call.

Winograd's rounding error follows the largest tap and the largest frame, while an output follows their products. With
e the total of the taps' sums of squares and ek the smallest, the worst input (one bright frame) amplifies the variance
of one rounding by about 1.55 e / ek - 1. The operands contribute e / ek - 1, since a + b and a - b round in opposite
directions, and the filters the rest. If e / ek exceeds `_MAX_ENERGY_RATIO` for any output or input channel, the whole
call takes direct passes. The activations are not read, so a later frame cannot change an earlier one.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float64, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_if, store_vector
from avkernels.kernels.hopper.conv.arguments import Geometry
from avkernels.kernels.hopper.layout.realign import THREADS
from avkernels.kernels.hopper.spec import get_element_bytes

_MAX_ENERGY_RATIO = 5.0  # 3 for equal taps; at this limit the error is 2.9 times that of a direct conv
_MIN_FLOAT16_MEAN_SQUARE = 2.0**-26  # below this, the transformed weights lose bits as subnormals
_LOADS_IN_FLIGHT = 5
_WARPS = THREADS // 32


def count_flags(geometry: Geometry) -> Int32:
    """Return the number of flags: one int32 for each output channel and then each input channel, or none."""
    return geometry.checks_tap_balance * (geometry.extents.out_channels + geometry.extents.in_channels)


@cute.jit
def write_flag(dtype: cutlass.Constexpr, weight: Int64, geometry: Geometry, flags: Int64, index: Int32) -> None:
    """From a whole CTA: set flag `index` to whether that channel's taps are unbalanced."""
    extents, strides, thread = geometry.extents, geometry.weight, cute.arch.thread_idx()[0]
    is_output = index < extents.out_channels
    offset = select_value(is_output, index * strides.batch, (index - extents.out_channels) * strides.channel, Int64)
    channel_stride = select_value(is_output, strides.channel, strides.batch, Int64)
    count = 9 * select_value(is_output, extents.in_channels, extents.out_channels)
    sums = [Float64(0)] * 3  # float64 holds the square of any bfloat16
    for first in cutlass.range(thread, count, _LOADS_IN_FLIGHT * THREADS, unroll=1):
        start = weight + get_element_bytes(dtype) * offset
        sums = _add_squares(sums, dtype, start, channel_stride, strides, first, count)
    e0, e1, e2 = _sum_over_cta(sums)
    total = e0 + e1 + e2
    is_balanced = total <= _MAX_ENERGY_RATIO * cutlass.min(e0, e1, e2)
    if cutlass.const_expr(dtype == "float16"):
        is_balanced &= (total == 0) | (total >= Float64(3 * count) * _MIN_FLOAT16_MEAN_SQUARE)
    store_if(thread == 0, flags + 4 * Int64(index), [Int32(is_balanced) ^ 1])


def _add_squares(
    sums: list[Float64], dtype: str, start: Int64, channel_stride: Int64, strides: Any, first: Int32, count: Int32
) -> list[Float64]:
    """Add the three time taps of this thread's next (channel, row, column) positions."""
    loaded = []
    for position in (first + step * THREADS for step in range(_LOADS_IN_FLIGHT)):
        channel, tap = cutlass.Uint32(position) // 9, cutlass.Uint32(position) % 9
        offset = Int64(channel) * channel_stride + Int64(tap // 3) * strides.row + Int64(tap % 3) * strides.column
        addresses = [start + get_element_bytes(dtype) * (offset + time * strides.frame) for time in range(3)]
        loaded.append([load_if(position < count, address, DTYPES[dtype])[0] for address in addresses])
    values = [[Float64(cutlass.Float32(value)) for value in taps] for taps in loaded]
    return [sum((taps[time] * taps[time] for taps in values), sums[time]) for time in range(3)]


@cute.jit
def _sum_over_cta(sums: list[Float64]) -> list[Float64]:
    partials, thread = Int32(cute.arch.alloc_smem(Float64, 3 * _WARPS).toint()), cute.arch.thread_idx()[0]
    sums = [sum_over_lanes(value, 32) for value in sums]
    if thread & 31 == 0:
        for time in cutlass.range_constexpr(3):
            store_vector(partials + 8 * (time * _WARPS + (thread >> 5)), [sums[time]])
    cute.arch.sync_threads()
    own = partials + 8 * (thread & _WARPS - 1)
    return [sum_over_lanes(load_vector(own + 8 * time * _WARPS, Float64)[0], _WARPS) for time in range(3)]


@cute.jit
def read_flags(flags: Int64, count: Int32) -> Int32:
    """From a whole CTA of the conv: wait for the packing kernel, and return 1 if it set any flag and otherwise 0."""
    is_set = Int32(0)
    if count > 0:
        cute.arch.griddepcontrol_wait()
        for index in cutlass.range(cute.arch.thread_idx()[0], count, cute.arch.block_dim()[0], unroll=1):
            is_set |= load_if(True, flags + 4 * Int64(index))[0]
        code = "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; bar.red.or.pred p, 0, p; selp.b32 {$w0}, 1, 0, p; }"
        is_set = Int32(cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[is_set]))
    # The mask proves that the pass loop runs at least once. Otherwise ptxas serialises every wgmma.
    return cute.arch.make_warp_uniform(is_set) & 1
