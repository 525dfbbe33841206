"""The strided depthwise convolution. A thread keeps the filters of 8 channels, and computes two bins at a time."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from avkernels.kernels.hopper.common.arithmetic import get_warp_index, is_in_bounds, multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_eight_floats, load_if, store_if
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.hopper.subsampling.config import Addresses, Geometry, SubsamplingSpec
from avkernels.kernels.integers import ceil_div

TAPS = [(row, column) for row in range(3) for column in range(3)]
_WARPS, _CTAS_PER_MULTIPROCESSOR = 4, 3


class HiddenWindow(NamedTuple):
    """The depthwise convolution's inputs for some adjacent positions: where they start, and which are not padding."""

    batch: Int32
    first_frame: Int32
    first_bin: Int32
    length: Int32
    bins: Int32

    def is_visible(self, row: int, column: int) -> Any:
        return is_in_bounds(self.first_frame + row, self.length) & is_in_bounds(self.first_bin + column, self.bins)


def divide_index(index: Int32, divisor: Int32) -> tuple[Int32, Int32]:
    """`divmod` of values that are not negative, which needs fewer instructions."""
    quotient = Int32(Uint32(index) // Uint32(divisor))
    return quotient, index - quotient * divisor


def locate_window(addresses: Addresses, geometry: Geometry, row: Int32, bin_index: Int32) -> HiddenWindow:
    """`row` counts the output frames of the whole batch."""
    (batch, frame), padding = divide_index(row, geometry.frames), geometry.padding
    length = load_if(addresses.lengths != 0, addresses.lengths + 8 * Int64(batch), Int64)[0]
    is_cut = (addresses.lengths != 0) & (length < Int64(geometry.hidden_frames))
    length = select_value(is_cut, Int32(cutlass.max(length, Int64(0))), geometry.hidden_frames)
    return HiddenWindow(batch, 2 * frame - padding, 2 * bin_index - padding, length, geometry.hidden_bins)


def _count_pairs(geometry: Geometry) -> Int32:
    return geometry.batch * geometry.frames * ceil_div(geometry.bins, 2)


def launch_depthwise(spec: SubsamplingSpec, y: Int64, addresses: Addresses, geometry: Geometry, stream: Any) -> None:
    ctas = cutlass.min(ceil_div(_count_pairs(geometry), _WARPS), geometry.multiprocessors * _CTAS_PER_MULTIPROCESSOR)
    depthwise_kernel(spec, y, addresses, geometry).launch(
        grid=(ctas, ceil_div(geometry.channels, 256), 1),
        block=(32 * _WARPS, 1, 1),
        min_blocks_per_mp=_CTAS_PER_MULTIPROCESSOR,
        preferred_smem_carveout=0,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def depthwise_kernel(spec: cutlass.Constexpr, y: Int64, addresses: Addresses, geometry: Geometry) -> None:
    channel = cute.arch.block_idx()[1] * 256 + cute.arch.lane_idx() * 8
    first, stride = cute.arch.block_idx()[0] * _WARPS + get_warp_index(), cute.arch.grid_dim()[0] * _WARPS
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if channel < geometry.channels:
        filters = _load_filters(addresses, Int64(channel), DTYPES[spec.dtype])
        for pair in cutlass.range(first, _count_pairs(geometry), stride, unroll=1):
            _convolve_pair(y, addresses, geometry, pair, Int64(channel), *filters, DTYPES[spec.dtype])


def _load_filters(addresses: Addresses, channel: Int64, dtype: Any) -> tuple[list[Any], list[Any]]:
    """Return the weights, ordered by channel and then by tap, and the biases."""
    first = addresses.weight + 2 * len(TAPS) * channel
    weights = [value for index in range(len(TAPS)) for value in load_eight_floats(first + index * VECTOR_BYTES, dtype)]
    return weights, load_eight_floats(addresses.bias + 2 * channel, dtype)


def _convolve_pair(
    y: Int64, addresses: Addresses, geometry: Geometry, pair: Int32, channel: Int64, weights: Any, bias: Any, dtype: Any
) -> None:
    (output_row, index), pitch = divide_index(pair, ceil_div(geometry.bins, 2)), 2 * Int64(geometry.channels)
    window, bins = locate_window(addresses, geometry, output_row, 2 * index), geometry.hidden_bins
    first = (window.batch * geometry.hidden_frames + window.first_frame) * bins + window.first_bin
    vectors = {
        (row, column): load_if(
            window.is_visible(row, column),
            addresses.x + Int64(first + row * bins + column) * pitch + 2 * channel,
            Int32,
            4,
        )
        for column in range(5)
        for row in range(3)
    }
    for offset in range(2):
        sums, bin_index = bias, 2 * index + offset
        for tap, (row, column) in enumerate(TAPS):
            values = convert_to_float32(vectors[row, 2 * offset + column], dtype)
            sums = [*map(multiply_add, values, weights[tap :: len(TAPS)], sums)]
        target = y + Int64(output_row * geometry.bins + bin_index) * pitch + 2 * channel
        store_if(bin_index < geometry.bins, target, convert_from_float32(sums, dtype))
