"""For scaled activations: the powers of two that bring each float32 filter into float16's range.

A weight is divided by its input channel's multiplier, and then multiplied by one that depends on the largest result
in its filter. This kernel runs before the packing kernel, with a block for each output channel.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import get_max_magnitude, max_over_warp, select_value
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_if
from avkernels.kernels.hopper.conv.arguments import Addresses, Geometry
from avkernels.kernels.hopper.conv.config import ConvSpec, Vector
from avkernels.kernels.hopper.norm import scaling
from avkernels.kernels.integers import round_up

_THREADS = 512
_WARPS = _THREADS // 32
_LOADS_IN_FLIGHT = 4


def launch_kernel(spec: ConvSpec, addresses: Addresses, workspace: Int64, geometry: Geometry, stream: Any) -> None:
    grid = round_up(geometry.extents.out_channels, spec.tile.tile_n), 1, 1
    filter_scales(spec, addresses, workspace, geometry).launch(grid=grid, block=(_THREADS, 1, 1), stream=stream)


def load_input_factor(addresses: Addresses, geometry: Geometry, channel: Int32, exists: Any) -> Float32:
    """Return the inverse of an input channel's multiplier."""
    scale, shift = (
        load_if(exists & (address != 0), address + 4 * Int64(channel), Float32)[0]
        for address in (addresses.input_scale, addresses.input_shift)
    )
    scale = select_value(addresses.input_scale != 0, scale, 1.0, Float32)
    return scaling.invert_multiplier(scaling.get_channel_multiplier(geometry.input_radius, scale, shift))


@cute.kernel
def filter_scales(spec: cutlass.Constexpr, addresses: Addresses, workspace: Int64, geometry: Geometry) -> None:
    thread, output, extents = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], geometry.extents
    count = select_value(output < extents.out_channels, 9 * extents.in_channels, 0)
    peak = Float32(0)
    for first in cutlass.range(thread, count, _LOADS_IN_FLIGHT * _THREADS, unroll=1):
        peak = get_max_magnitude([peak, *_load_weights(addresses, geometry, output, first, count)])
    partials = Int32(cute.arch.alloc_smem(Float32, _WARPS).toint())
    store_if(thread & 31 == 0, partials + 4 * (thread >> 5), [max_over_warp(peak)])
    cute.arch.sync_threads()
    peak = max_over_warp(load_vector(partials + 4 * (thread & _WARPS - 1), Float32)[0])
    target = workspace + Int64(spec.get_vector_offset(Vector.FILTER_SCALE, output))
    store_if(thread == 0, target, [scaling.invert_multiplier(scaling.get_multiplier(peak))])


def _load_weights(addresses: Addresses, geometry: Geometry, output: Int32, first: Int32, count: Int32) -> list[Float32]:
    """Return the time taps of this thread's next (channel, row, column) positions, each times its input's factor."""
    strides, values = geometry.weight, []
    for position in (first + step * _THREADS for step in range(_LOADS_IN_FLIGHT)):
        channel, tap, exists = cutlass.Uint32(position) // 9, cutlass.Uint32(position) % 9, position < count
        offset = Int64(output) * strides.batch + Int64(channel) * strides.channel
        offset += Int64(tap // 3) * strides.row + Int64(tap % 3) * strides.column
        factor = load_input_factor(addresses, geometry, channel, exists)
        for time in range(3):
            address = addresses.weight + 4 * (offset + time * strides.frame)
            values.append(load_if(exists & (time < geometry.extents.depth), address, Float32)[0] * factor)
    return values
