"""A depthwise 2-D convolution on contiguous (B, H, W, C) tensors, with the activations of a gated MBConv block.

A thread owns two channels of `ROWS` output rows and iterates along W, with its filters and window in registers.
"""

# The kernel builds tuples of registers by concatenation.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div
from avkernels.kernels.triton.conformer_norm import compute_sigmoid, load_vector
from avkernels.kernels.triton.launch import launch_kernel

_TILE = 4, 32, 256  # rows, columns and channels


def depthwise_conv(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, input_bias: Tensor | None, is_gated: bool
) -> None:
    (batch, height, width, channels), (rows, columns, block) = y.shape, _TILE
    grid = (batch * ceil_div(height, rows) * ceil_div(width, columns) * ceil_div(channels, block),)
    values = height, width, channels, weight.shape[2], is_gated, *_TILE
    launch_kernel(_depthwise_kernel, grid, (y, x, weight, bias, input_bias), values, block // 64, 1)


@triton.jit
def _load_filters(weight, channel, in_bounds, K: tl.constexpr):  # type: ignore[no-untyped-def]
    filters = ()
    for tap in tl.static_range(K * K):
        filters = filters + (tl.load(weight + channel * (K * K) + tap, in_bounds, 0).to(tl.float32),)
    return filters


@triton.jit
def _load_column(x, top, column, height, width, in_bounds, C: tl.constexpr, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return a tuple of COUNT pixels from row `top` down, and a tuple of whether each lies inside the image."""
    pixels, masks = (), ()
    for index in tl.static_range(COUNT):
        row = top + index
        is_inside = tl.where((row >= 0) & (row < height) & (column >= 0) & (column < width), in_bounds, False)
        pixels = pixels + (tl.load(x + (row.to(tl.int64) * width + column) * C, is_inside, 0),)
        masks = masks + (is_inside,)
    return pixels, masks


@triton.jit
def _append_column(window, loaded, input_bias, IS_GATED: tl.constexpr, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    for index in tl.static_range(COUNT):
        value = loaded[0][index].to(tl.float32) + input_bias
        if IS_GATED:
            value *= compute_sigmoid(value)
        window = window + (tl.where(loaded[1][index], value, 0),)
    return window


@triton.jit
def _convolve_window(window, filters, total, ROW: tl.constexpr, K: tl.constexpr, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    for tap in tl.static_range(K * K):
        total += window[tap % K * COUNT + ROW + tap // K] * filters[tap]
    return total


@triton.jit(do_not_specialize=["height", "width"])
def _depthwise_kernel(  # type: ignore[no-untyped-def]
    y, x, weight, bias, input_bias, height, width, C: tl.constexpr, K: tl.constexpr, IS_GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """C counts the output's channels. A window holds its pixels column by column."""
    COUNT: tl.constexpr = ROWS + K - 1
    INPUT_C: tl.constexpr = 2 * C if IS_GATED else C
    tile, channel = tl.program_id(0) // tl.cdiv(C, BLOCK), tl.program_id(0) % tl.cdiv(C, BLOCK) * BLOCK
    channel += tl.arange(0, BLOCK)
    strip, left = tile // tl.cdiv(width, COLUMNS), tile % tl.cdiv(width, COLUMNS) * COLUMNS
    image, top = strip // tl.cdiv(height, ROWS), strip % tl.cdiv(height, ROWS) * ROWS
    x += image.to(tl.int64) * height * width * INPUT_C + channel
    y += image.to(tl.int64) * height * width * C + channel
    in_bounds, first_row, window = channel < C, top - K // 2, ()
    for _ in tl.static_range((K - 1) * COUNT):
        window = window + (tl.zeros((BLOCK,), tl.float32),)
    filters, shift = _load_filters(weight, channel, in_bounds, K), load_vector(input_bias, channel, C, 0)
    total = load_vector(bias, channel, C, 0)
    loaded = _load_column(x, first_row, left - K // 2, height, width, in_bounds, INPUT_C, COUNT)
    if IS_GATED:
        gate_filters, gate_window = _load_filters(weight, C + channel, in_bounds, K), window
        gate_shift = load_vector(input_bias, C + channel, INPUT_C, 0)
        gate_total = load_vector(bias, C + channel, INPUT_C, 0)
        gate_loaded = _load_column(x + C, first_row, left - K // 2, height, width, in_bounds, INPUT_C, COUNT)
    for column in range(left - (K - 1), tl.minimum(left + COLUMNS, width)):
        next_column = tl.cast(column + K // 2 + 1, tl.int32)
        values = _append_column(window, loaded, shift, IS_GATED, COUNT)
        loaded = _load_column(x, first_row, next_column, height, width, in_bounds, INPUT_C, COUNT)
        window = values[COUNT:]
        if IS_GATED:
            gates = _append_column(gate_window, gate_loaded, gate_shift, IS_GATED, COUNT)
            gate_loaded = _load_column(x + C, first_row, next_column, height, width, in_bounds, INPUT_C, COUNT)
            gate_window = gates[COUNT:]
        for row in tl.static_range(ROWS):
            result = _convolve_window(values, filters, total, row, K, COUNT)
            if IS_GATED:
                gate = _convolve_window(gates, gate_filters, gate_total, row, K, COUNT)
                result *= gate * compute_sigmoid(gate)
            is_stored = tl.where((top + row < height) & (tl.cast(column, tl.int32) >= left), in_bounds, False)
            tl.store(y + ((top + row).to(tl.int64) * width + column) * C, result, is_stored)
