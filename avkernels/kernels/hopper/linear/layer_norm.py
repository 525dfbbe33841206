"""LayerNorm with a warp for each row, which stays in registers between the mean, the variance and the output."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import get_warp_index, multiply_add, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, convert_to_float32
from avkernels.kernels.hopper.common.copies import load_if, load_row_count, load_vector, store_if
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_strided_tensor
from avkernels.kernels.hopper.linear.config import LayerNormSpec, NormAddresses
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import ceil_div

ROW_WARPS = 4
_LANE_CHANNELS = 8


def make_entry(spec: LayerNormSpec) -> tuple[Callable[..., None], tuple[Any, ...]]:
    @cute.jit
    def launch_layer_norm(y: cute.Tensor, addresses: NormAddresses, rows: Int32, eps: Float32, stream: Any) -> None:
        launch_row_kernel(layer_norm_kernel(spec, y.iterator.toint(), addresses, rows, eps), rows, stream)

    addresses = make_fake_fields(NormAddresses, Int64)
    return launch_layer_norm, (make_fake_strided_tensor(spec.dtype, 3), addresses, Int32(0), Float32(0))


def launch_row_kernel(kernel: Any, rows: Int32, stream: Any) -> None:
    kernel.launch(grid=(ceil_div(rows, ROW_WARPS), 1, 1), block=(32 * ROW_WARPS, 1, 1), stream=stream, use_pdl=True)


@cute.kernel
def layer_norm_kernel(spec: cutlass.Constexpr, y: Int64, addresses: NormAddresses, rows: Int32, eps: Float32) -> None:
    row = cute.arch.block_idx()[0] * ROW_WARPS + get_warp_index()
    cute.arch.griddepcontrol_launch_dependents()  # early, so that the next kernel can prefetch its weights
    if row == 0:
        for offset in cutlass.range(
            128 * cute.arch.lane_idx(), spec.width * DTYPES[spec.affine_dtype].width // 8, 4096
        ):
            prefetch_line(addresses.weight + Int64(offset))
            prefetch_line(addresses.bias + Int64(offset))
    cute.arch.griddepcontrol_wait()
    if row < load_row_count(addresses.row_count, rows):
        _normalize_row(spec, y, addresses, Int64(row) * spec.width, eps)


def prefetch_line(address: Int64) -> None:
    """Into L2, which is coherent, so this may precede the wait for the previous kernel."""
    cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])


def _normalize_row(spec: LayerNormSpec, y: Int64, addresses: NormAddresses, start: Int64, eps: Any) -> None:
    row, dtype = WarpRow(spec.width), DTYPES[spec.dtype]
    values = row.load_values(addresses.x, start, spec.input_dtype)
    gains, shifts = (row.load_values(vector, Int64(0), spec.affine_dtype) for vector in addresses[1:3])
    outputs = [*map(multiply_add, row.standardize_values(values, eps), gains, shifts)]
    row.store_words(y + start * (dtype.width // 8), convert_from_float32(outputs, dtype))


class WarpRow:
    """A row of `width` channels. Each lane holds 8 of every 256, and zeros past the row."""

    def __init__(self, width: int) -> None:
        self.width, step = width, 32 * _LANE_CHANNELS
        self.chunks = [first + cute.arch.lane_idx() * _LANE_CHANNELS for first in range(0, width, step)]
        self.is_inside = [True if width % step == 0 else first < width for first in self.chunks]

    def load_values(self, base: Int64, start: Int64, dtype_name: str) -> list[Float32]:
        chunks = zip(self.chunks, self.is_inside, strict=True)
        return [value for first, ok in chunks for value in _load_chunk(base, start + Int64(first), dtype_name, ok)]

    def standardize_values(self, values: list[Float32], eps: Float32) -> list[Float32]:
        mean, centred = sum_over_row(values) * (1 / self.width), []
        for index, value in enumerate(values):
            is_inside = self.is_inside[index // _LANE_CHANNELS]
            centred.append(value - mean if is_inside is True else select_value(is_inside, value - mean, 0, Float32))
        variance = multiply_add(sum_over_row([value * value for value in centred]), 1 / self.width, eps)
        scale = cute.math.rsqrt(variance, approx=True)
        return [value * scale for value in centred]

    def store_words(self, address: Int64, words: list[Any]) -> None:
        count = len(words) // len(self.chunks)
        for chunk, (first, is_inside) in enumerate(zip(self.chunks, self.is_inside, strict=True)):
            for index in range(0, count, 4):
                target = address + Int64(first // _LANE_CHANNELS * 4 * count + 4 * index)
                store_if(is_inside, target, words[chunk * count + index : chunk * count + min(index + 4, count)])


def sum_over_row(values: list[Float32]) -> Float32:
    return sum_over_lanes(sum(sum(values[first::_LANE_CHANNELS]) for first in range(_LANE_CHANNELS)), 32)


def _load_chunk(base: Int64, index: Int64, dtype_name: str, is_inside: Any) -> list[Float32]:
    """Return 8 values from element `index` on, or zeros."""
    dtype = DTYPES[dtype_name]
    word_type, first = Float32 if dtype is Float32 else Int32, base + index * (dtype.width // 8)
    addresses = [first + offset for offset in range(0, dtype.width, VECTOR_BYTES)]
    vectors = [
        load_vector(a, word_type, 4) if is_inside is True else load_if(is_inside, a, word_type, 4) for a in addresses
    ]
    return convert_to_float32([word for vector in vectors for word in vector], dtype)
