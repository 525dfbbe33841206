"""The passes around the matrix product of an upsampling conv, which kernels/upsampling.py defines.

A window is 2 x 2 adjacent input pixels. Its 16 products give the 2 x 2 outputs between their centres.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.upsampling import FILTER_BOUND, MIN_BOUND, PIXEL_BOUND, TF32_ERROR, UNDERFLOW_ERROR

MAX_PRODUCT_BYTES = 2**28  # of one matrix product, which takes whole frames and at least one
_MAX_BLOCK_CHANNELS = 128  # of one warp
_ROUNDED_ELEMENTS = 2048  # per program


def run_upsampling_conv(
    x: Tensor,
    matrix: Tensor,
    input_scales: Tensor | None,
    output_scales: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shortcut: Tensor | None,
    time_factor: int,
) -> Tensor:
    """Every tensor is contiguous. `shortcut` has the output's channel count, or twice that."""
    (batch, frames, height, width, _), channels = x.shape, matrix.shape[0] // 9
    y = x.new_empty((batch, frames, 2 * height, 2 * width, channels))
    block_channels = min(triton.next_power_of_2(channels), _MAX_BLOCK_CHANNELS)
    tile_count = (height + 1) * (width + 1) * triton.cdiv(channels, block_channels)
    shortcut_frames, shortcut_channels = (0, 0) if shortcut is None else (shortcut.shape[1], shortcut.shape[4])
    step = max(1, MAX_PRODUCT_BYTES // (height * width * matrix.shape[0] * matrix.element_size()))
    for first_frame in range(0, batch * frames, step):
        pixels = x.flatten(0, 1)[first_frame : first_frame + step]
        products, pixel_scales = _multiply_pixels(pixels.flatten(0, 2), matrix, input_scales)
        _sum_products_kernel[(len(pixels) * tile_count,)](
            products, pixel_scales, output_scales, pixels, weight, bias, shortcut, y,
            first_frame, frames, shortcut_frames, height, width,
            x.shape[4], channels, shortcut_channels, time_factor, block_channels, num_warps=1,
        )  # fmt: skip
        del products
    return y


def _multiply_pixels(pixels: Tensor, matrix: Tensor, input_scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the products, and for each float32 pixel their power of two and the magnitude that makes one accurate."""
    if input_scales is None:
        return pixels @ matrix.T, None
    (count, channels), rounded = pixels.shape, torch.empty_like(pixels, dtype=torch.float16)
    pixel_scales, block_channels = pixels.new_empty((count, 2)), triton.next_power_of_2(channels)
    block_pixels = max(1, _ROUNDED_ELEMENTS // block_channels)
    _round_pixels_kernel[(triton.cdiv(count, block_pixels),)](
        pixels, input_scales, rounded, pixel_scales, count,
        PIXEL_BOUND, MIN_BOUND, FILTER_BOUND, UNDERFLOW_ERROR / TF32_ERROR, channels, block_pixels, block_channels,
    )  # fmt: skip
    if torch.backends.cuda.matmul.allow_fp16_accumulation:  # a flag for float16 models, which this is not
        return rounded.float() @ matrix.float().T, pixel_scales
    return rounded @ matrix.T, pixel_scales


@triton.jit(do_not_specialize=["count"])
def _round_pixels_kernel(  # type: ignore[no-untyped-def]
    pixels, input_scales, rounded, pixel_scales, count,
    BOUND: tl.constexpr, MIN_BOUND: tl.constexpr, FILTER_BOUND: tl.constexpr, ERROR_RATIO: tl.constexpr,
    C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    pixel, channel = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_C)[None, :]
    offsets, mask = pixel.to(tl.int64)[:, None] * C + channel, (pixel < count)[:, None] & (channel < C)
    values = tl.load(pixels + offsets, mask, other=0.0) * tl.load(input_scales + channel, channel < C, other=0.0)
    largest = tl.max(tl.abs(values), 1)
    peak = tl.minimum(tl.maximum(largest, MIN_BOUND), 2.0**127)
    scale = (peak.to(tl.int32, bitcast=True) & (255 << 23)).to(tl.float32, bitcast=True) * (2 / BOUND)
    inverse = ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    values *= inverse[:, None]
    threshold = (tl.sum(tl.abs(values), 1) + (FILTER_BOUND + 1)) * ERROR_RATIO * scale
    tl.store(rounded + offsets, values.to(tl.float16), mask)
    tl.store(pixel_scales + 2 * pixel, scale, pixel < count)
    tl.store(pixel_scales + 2 * pixel + 1, tl.where(largest > 0, threshold, 0.0), pixel < count)


@triton.jit
def _load_products(  # type: ignore[no-untyped-def]
    products, pixel_scales, pixel, exists, channel, ROW: tl.constexpr, COLUMN: tl.constexpr, C: tl.constexpr
):
    """Return the terms of a window's pixel for all four outputs, for its row, for its column, and for its own.

    The threshold of their magnitudes follows.
    """
    pointers, mask = products + pixel * (9 * C) + channel, channel < tl.where(exists, C, 0)
    scale = 1.0 if pixel_scales is None else tl.load(pixel_scales + 2 * pixel, exists, other=0.0)
    return (
        tl.load(pointers + (6 * ROW + 2 * COLUMN) * C, mask, other=0.0).to(tl.float32) * scale,
        tl.load(pointers + (3 + 2 * COLUMN) * C, mask, other=0.0).to(tl.float32) * scale,
        tl.load(pointers + (6 * ROW + 1) * C, mask, other=0.0).to(tl.float32) * scale,
        tl.load(pointers + 4 * C, mask, other=0.0).to(tl.float32) * scale,
        0.0 if pixel_scales is None else tl.load(pixel_scales + 2 * pixel + 1, exists, other=0.0),
    )


@triton.jit
def _is_inaccurate(terms, INDEX: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return whether a window's output has products that are too small for their bound on underflow."""
    magnitude = tl.abs(terms[0][0]) + tl.abs(terms[1][0]) + tl.abs(terms[2][0]) + tl.abs(terms[3][0])
    magnitude += tl.abs(terms[INDEX & 2][1]) + tl.abs(terms[INDEX | 1][1]) + tl.abs(terms[INDEX][3])
    magnitude += tl.abs(terms[INDEX & 1][2]) + tl.abs(terms[INDEX | 2][2])
    return magnitude < 4 * terms[INDEX][4] + 2 * (terms[INDEX ^ 1][4] + terms[INDEX ^ 2][4]) + terms[INDEX ^ 3][4]


@triton.jit
def _add_direct_outputs(  # type: ignore[no-untyped-def]
    x, weight, y, flags, row, column, channel, height, width, IN_C: tl.constexpr, C: tl.constexpr
):
    """Add the float32 conv of the frame `x` to each output of a window whose bit of `flags` is set."""
    tl.debug_barrier()
    for index in range(4):
        y_row, y_column, total = 2 * row - 1 + index // 2, 2 * column - 1 + index % 2, tl.zeros(flags.shape, tl.float32)
        for tap in range(9):
            down, across = y_row + tap // 3 - 1, y_column + tap % 3 - 1
            exists = (down >= 0) & (down < 2 * height) & (across >= 0) & (across < 2 * width)
            sources = x + ((down // 2).to(tl.int64) * width + across // 2) * IN_C
            taps = weight + channel.to(tl.int64) * (9 * IN_C) + tap
            for source in range(IN_C):
                total += tl.load(sources + source, exists, other=0.0) * tl.load(taps + 9 * source, channel < C)
        targets, mask = y + (y_row.to(tl.int64) * 2 * width + y_column) * C + channel, (flags >> index) & 1 != 0
        tl.store(targets, tl.load(targets, mask) + total, mask)


@triton.jit(do_not_specialize=["first_frame", "frames", "shortcut_frames", "height", "width"])
def _sum_products_kernel(  # type: ignore[no-untyped-def]
    products, pixel_scales, output_scales, x, weight, bias, shortcut, y,
    first_frame, frames, shortcut_frames, height, width, IN_C: tl.constexpr,
    C: tl.constexpr, SHORTCUT_C: tl.constexpr, TIME_FACTOR: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Frames are counted across clips. Window (row, column) has that pixel at its lower right.

    A program takes one window, since Triton moves tensors of per-pixel values through shared memory.
    """
    tile, first_channel = tl.program_id(0) // tl.cdiv(C, BLOCK_C), tl.program_id(0) % tl.cdiv(C, BLOCK_C) * BLOCK_C
    tiles_per_frame = (height + 1) * (width + 1)
    window = tile % tiles_per_frame
    row, column, channel = window // (width + 1), window % (width + 1), first_channel + tl.arange(0, BLOCK_C)
    rows, columns = (row > 0, row < height), (column > 0, column < width)
    pixel = ((tile // tiles_per_frame).to(tl.int64) * height + row - 1) * width + column - 1
    terms = (
        _load_products(products, pixel_scales, pixel, rows[0] & columns[0], channel, 0, 0, C),
        _load_products(products, pixel_scales, pixel + 1, rows[0] & columns[1], channel, 0, 1, C),
        _load_products(products, pixel_scales, pixel + width, rows[1] & columns[0], channel, 1, 0, C),
        _load_products(products, pixel_scales, pixel + width + 1, rows[1] & columns[1], channel, 1, 1, C),
    )
    common = terms[0][0] + terms[1][0] + terms[2][0] + terms[3][0]
    factor = 1.0 if output_scales is None else tl.load(output_scales + channel, channel < C)
    addend = 0.0 if bias is None else tl.load(bias + channel, channel < C).to(tl.float32)
    frame = first_frame + tile // tiles_per_frame
    spread_frame = frame + (frame // frames + 1) * (TIME_FACTOR * shortcut_frames - frames)
    flags = tl.zeros((BLOCK_C,), tl.int32)
    for index in tl.static_range(4):
        values = common + terms[index & 2][1] + terms[index | 1][1] + terms[index & 1][2] + terms[index | 2][2]
        values, channel_count = values + terms[index][3], tl.where(rows[index // 2] & columns[index % 2], C, 0)
        if weight is not None:
            is_inaccurate = _is_inaccurate(terms, index) & (channel < channel_count) & (factor > 0)
            flags |= is_inaccurate.to(tl.int32) << index
            values = tl.where(is_inaccurate, 0.0, values)
        values = values * factor + addend
        if shortcut is not None:
            source = ((spread_frame // TIME_FACTOR).to(tl.int64) * height + row - 1 + index // 2) * width
            pointers = shortcut + (source + column - 1 + index % 2) * SHORTCUT_C
            if SHORTCUT_C > C:  # even channels fill the first half of a block, and odd ones the second
                pair = 2 * first_channel + tl.arange(0, 2 * BLOCK_C)
                even, odd = tl.split(tl.reshape(tl.load(pointers + pair, pair < 2 * channel_count), BLOCK_C, 2))
                values += tl.where(spread_frame % 2 == 1 if TIME_FACTOR == 2 else index < 2, odd, even).to(tl.float32)
            else:
                values += tl.load(pointers + channel, channel < channel_count).to(tl.float32)
        target = (frame.to(tl.int64) * 2 * height + 2 * row - 1 + index // 2) * 2 * width + 2 * column - 1 + index % 2
        tl.store(y + target * C + channel, values.to(y.dtype.element_ty), channel < channel_count)
    if weight is not None:  # noqa: SIM102 (one test is at compile time)
        if tl.max(flags) > 0:
            x_frame = x + (tile // tiles_per_frame).to(tl.int64) * height * width * IN_C
            y_frame = y + frame.to(tl.int64) * 4 * height * width * C
            _add_direct_outputs(x_frame, weight, y_frame, flags, row, column, channel, height, width, IN_C, C)
