"""The ragged resize in Triton: one kernel computes the weights, and one computes a block of a canvas from the source.

Each pass is a product with a banded matrix. It is exact in int8, which Triton has only signed: the
weights are split into bytes, and the levels are centred on 0.
"Columns" lie along the axis of the first pass and "lines" along that of the second.
"""

# mypy: disable-error-code="no-untyped-def"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels import resize_plan
from avkernels.kernels.triton.normalize import store_normalized

BLOCK = 32
WARPS = 2
_WEIGHT_DTYPES = {resize_plan.TORCH_WEIGHT_SIZE: torch.int16, resize_plan.PILLOW_WEIGHT_SIZE: torch.int32}


def _get_field_offsets(names: str) -> list[tl.constexpr]:
    """Return the fields' word offsets in a job record. `record + 1` addresses the horizontal member of a pair."""
    return [tl.constexpr(resize_plan.FIELD_OFFSETS[name]) for name in names.split()]


_HEADER_WORDS = tl.constexpr(resize_plan.HEADER_BYTES // 4)
_EMPTY_ROW_START, _MAX_FRACTION_BITS = (
    tl.constexpr(resize_plan.EMPTY_ROW_START),
    tl.constexpr(resize_plan.MAX_FRACTION_BITS),
)
_JOB_WORDS = tl.constexpr(resize_plan.JOB_WORDS)
_BILINEAR, _BICUBIC = tl.constexpr(resize_plan.BILINEAR), tl.constexpr(resize_plan.BICUBIC)
_SINC_COEFFICIENTS = tl.constexpr(resize_plan.SINC_COEFFICIENTS)
_SINC_TERM_COUNT, _THIRD_OF_PI = tl.constexpr(len(resize_plan.SINC_COEFFICIENTS)), tl.constexpr(math.pi / 3)
_ADDRESS, _CHANNEL_STRIDE, _SOURCE_STRIDE, _FIRST_AXIS, _FIRST_BLOCK, _BLOCK_COUNT = _get_field_offsets(
    "address channel_stride source_stride first_axis first_block block_count"
)
_SOURCE_SIZE, _PAD_BEFORE, _PADDED_SIZE, _RESIZED_SIZE, _CANVAS_OFFSET, _CANVAS_SIZE = _get_field_offsets(
    "source_size pad_before padded_size resized_size canvas_offset canvas_size"
)
_TILE_SIZE, _TILE_STRIDE, _PATCH_SIZE, _PATCH_STRIDE, _PIXEL_STRIDE = _get_field_offsets(
    "tile_size tile_stride patch_size patch_stride pixel_stride"
)
_FRAME_STRIDE, _FRAME_COUNT, _LAST_SOURCE_FRAME = _get_field_offsets("frame_stride frame_count last_source_frame")
_TARGET_OFFSET, _ZERO_COUNT, _WEIGHTS, _ROW_BYTES = _get_field_offsets("target_offset zero_count weights row_bytes")


def launch_resize(
    table: Tensor,
    workspace: Tensor,
    block_count: int,
    layout: resize_plan.BatchLayout,
    colors: resize_plan.ColorParams,
    target: Tensor,
) -> None:
    """`workspace` holds the weights, then an int32 job index for each block."""
    rows, block_jobs = (
        workspace.view(_WEIGHT_DTYPES[layout.weight_size]),
        workspace[layout.weight_bytes :].view(torch.int32),
    )
    grid = (2 * len(layout.jobs),)
    _compute_weights_kernel[grid](table, rows, block_jobs, RADIUS=layout.filter_radius, OUTPUTS=256, num_warps=8)
    plane_stride, _, *repeats, _ = layout.target
    arguments = (target, plane_stride, *repeats, colors.scale, colors.shift, colors.packed_background)
    _resize_kernel[(block_count,)](table, rows, block_jobs, *arguments, BLOCK=BLOCK, num_warps=WARPS)


@triton.jit
def _load_field(record, index: tl.constexpr):
    return tl.load(record + index).to(tl.int32)


@triton.jit
def _get_row_pointers(record, rows, output):
    """Return each output's int32 header, and its weights, which have the dtype of `rows`."""
    offset = tl.load(record + _WEIGHTS) + output * tl.load(record + _ROW_BYTES)
    header = rows.to(tl.pointer_type(tl.int32)) + offset // 4
    return header, (header + _HEADER_WORDS).to(rows.dtype)


@triton.jit
def _compute_window(record, output, RADIUS: tl.constexpr):
    """Return each output's centre on the padded axis, the filter step, and its source range `low` to `high`."""
    padded_size = _load_field(record, _PADDED_SIZE)
    scale = padded_size.to(tl.float64) / _load_field(record, _RESIZED_SIZE).to(tl.float64)
    width = tl.where(scale > 1, scale, 1)
    centre = scale * (output.to(tl.float64) + 0.5)
    low, high = (centre - RADIUS * width + 0.5).to(tl.int32), (centre + RADIUS * width + 0.5).to(tl.int32)
    return centre, 1 / width, tl.maximum(low, 0), tl.minimum(high, padded_size)


@triton.jit
def _evaluate_lanczos(x):
    """With u = pi * x / 3, sinc(u) * sinc(3u) = sinc(u)^2 * (1 - 4 * sin(u)^2 / 3), and sin(u) = sin(pi - u)."""
    reflected = tl.minimum(x, 3 - x)
    angle, series = reflected * tl.full((), _THIRD_OF_PI, tl.float64), tl.zeros_like(x)
    for term in tl.static_range(_SINC_TERM_COUNT):
        series = series * (angle * angle) + tl.full((), _SINC_COEFFICIENTS[term], tl.float64)
    sine, sinc = series * angle, series * tl.where(x < 1.5, 1, reflected / tl.maximum(x, 1.5))
    return sinc * sinc * (1 - sine * sine * 4 / 3)


@triton.jit
def _compute_weight(pixel, centre, step, high, RADIUS: tl.constexpr):
    x = tl.abs((pixel.to(tl.float64) - centre + 0.5) * step)
    if RADIUS == _BILINEAR:
        weight = 1 - x
    elif RADIUS == _BICUBIC:
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    else:
        weight = _evaluate_lanczos(x)
    return tl.where((x < RADIUS) & (pixel < high), weight, 0)


@triton.jit
def _compute_weight_sum_and_max(centre, step, low, high, RADIUS: tl.constexpr):
    total, maximum = tl.zeros_like(centre), tl.zeros_like(centre)
    tap, taps = 0, tl.max(high - low)
    while tap < taps:
        weight = _compute_weight(low + tap, centre, step, high, RADIUS)
        total, maximum, tap = total + weight, tl.maximum(maximum, weight), tap + 1
    return total, maximum


@triton.jit
def _count_fraction_bits(record, resized_size, RADIUS: tl.constexpr, OUTPUTS: tl.constexpr):
    """Return the largest number of fraction bits with which every weight of the pass fits in int16."""
    max_weight = tl.zeros((OUTPUTS,), tl.float64)
    block = 0
    while block < resized_size:
        output = tl.minimum(block + tl.arange(0, OUTPUTS), resized_size - 1)
        centre, step, low, high = _compute_window(record, output, RADIUS)
        total, maximum = _compute_weight_sum_and_max(centre, step, low, high, RADIUS)
        max_weight = tl.maximum(max_weight, maximum / total)
        block += OUTPUTS
    bits = tl.arange(0, 32)
    fits_int16 = tl.max(max_weight) * (2 << tl.minimum(bits, _MAX_FRACTION_BITS)).to(tl.float64) + 0.5 < 32768
    return tl.sum((fits_int16 & (bits < _MAX_FRACTION_BITS)).to(tl.int32))


@triton.jit
def _compute_weights_kernel(table, rows, block_jobs, RADIUS: tl.constexpr, OUTPUTS: tl.constexpr):
    job_index, axis = tl.program_id(0) // 2, tl.program_id(0) % 2
    job = table + job_index * _JOB_WORDS
    first, block_count = axis * OUTPUTS, _load_field(job, _BLOCK_COUNT)
    while first < block_count:
        blocks = first + tl.arange(0, OUTPUTS)
        tl.store(block_jobs + _load_field(job, _FIRST_BLOCK) + blocks, job_index, blocks < block_count)
        first += 2 * OUTPUTS

    record = job + axis
    resized_size, pad_before, source_size = (
        _load_field(record, _RESIZED_SIZE),
        _load_field(record, _PAD_BEFORE),
        _load_field(record, _SOURCE_SIZE),
    )
    fraction_bits = tl.full((), _MAX_FRACTION_BITS, tl.int32)
    if rows.dtype.element_ty == tl.int16:
        fraction_bits = _count_fraction_bits(record, resized_size, RADIUS, OUTPUTS)

    block = 0
    while block < resized_size:
        output = block + tl.arange(0, OUTPUTS)
        valid = output < resized_size
        centre, step, low, high = _compute_window(record, tl.minimum(output, resized_size - 1), RADIUS)
        total, _ = _compute_weight_sum_and_max(centre, step, low, high, RADIUS)
        gain = (1 << fraction_bits).to(tl.float64) / total
        start, end = tl.maximum(low - pad_before, 0), tl.minimum(high - pad_before, source_size)
        header, weights = _get_row_pointers(record, rows, output)
        background_weight, weight_sum = tl.zeros_like(output), tl.zeros_like(output)
        tap, taps = 0, tl.max(high - low)
        while tap < taps:
            value = _compute_weight(low + tap, centre, step, high, RADIUS) * gain
            weight = (value + tl.where(value < 0, -0.5, 0.5)).to(tl.int32)
            pixel = low + tap - pad_before
            in_window = (pixel >= start) & (pixel < end)
            tl.store(weights + (pixel - start), weight.to(rows.dtype.element_ty), valid & in_window)
            background_weight, weight_sum, tap = (
                background_weight + tl.where(in_window, 0, weight),
                weight_sum + weight,
                tap + 1,
            )
        tl.store(header, tl.where(start < end, start, _EMPTY_ROW_START), valid)
        tl.store(header + 1, tl.where(start < end, end, 0), valid)
        tl.store(header + 2, background_weight, valid)
        tl.store(header + 3, (weight_sum - background_weight) * 32 + fraction_bits, valid)
        block += OUTPUTS


@triton.jit
def _load_row_headers(record, rows, index):
    """Return (weights, start, end, sums) for each canvas `index`. Outputs in the canvas padding have empty rows.

    The sums are the weights of the background and of the pixels, and the fraction bits. The last two share a word.
    """
    output = index - _load_field(record, _CANVAS_OFFSET)
    valid = (output >= 0) & (output < _load_field(record, _RESIZED_SIZE))
    header, weights = _get_row_pointers(record, rows, output)
    start, end, packed = (
        tl.load(header, valid, _EMPTY_ROW_START),
        tl.load(header + 1, valid, 0),
        tl.load(header + 3, valid, 0),
    )
    return weights, start, end, (tl.load(header + 2, valid, 0), packed >> 5, packed & 31)


@triton.jit
def _load_byte_planes(weights, start, end, pixel):
    """Return (output, pixel) matrices of signed bytes, lowest first, of the negated weights: int8 has no 128."""
    in_window = (pixel[None, :] >= start[:, None]) & (pixel[None, :] < end[:, None])
    negated_weights = -tl.load((weights - start)[:, None] + pixel[None, :], in_window, 0)
    upper = (negated_weights + 128) >> 8
    planes = negated_weights.to(tl.int8), upper.to(tl.int8)
    if weights.dtype.element_ty == tl.int32:
        planes = planes + (((upper + 128) >> 8).to(tl.int8),)
    return planes


@triton.jit
def _accumulate_product(total, planes, levels):
    centred = (levels ^ 128).to(tl.int8)
    total = tl.dot(planes[0], centred, total, out_dtype=tl.int32)
    for index in tl.static_range(1, len(planes)):
        total += tl.dot(planes[index], centred, out_dtype=tl.int32) << (8 * index)
    return total


@triton.jit
def _round_to_levels(total, sums, background, channel: tl.constexpr):
    """Round and clamp the (output, other axis) accumulator `total`, and return it transposed as uint8."""
    background_weight, pixel_weight, bits = sums
    constant = background_weight * ((background >> 8 * channel) & 255) + pixel_weight * 128 + ((1 << bits) >> 1)
    return tl.trans(tl.minimum(tl.maximum((constant[:, None] - total) >> bits[:, None], 0), 255).to(tl.uint8))


@triton.jit
def _compute_target_offsets(record, index):
    tile_size, patch_size = _load_field(record, _TILE_SIZE), _load_field(record, _PATCH_SIZE)
    return (
        index // tile_size * _load_field(record, _TILE_STRIDE)
        + index % tile_size // patch_size * _load_field(record, _PATCH_STRIDE)
        + index % patch_size * _load_field(record, _PIXEL_STRIDE)
    )


@triton.jit(do_not_specialize=["plane_stride", "copy_count", "copy_stride", "group_length", "background"])
def _resize_kernel(
    table,
    rows,
    block_jobs,
    target,
    plane_stride,
    copy_count,
    copy_stride,
    group_length,
    scale,
    shift,
    background,
    BLOCK: tl.constexpr,
):
    record, block_offsets = table + tl.load(block_jobs + tl.program_id(0)) * _JOB_WORDS, tl.arange(0, BLOCK)
    first_pass, second_pass = record + _load_field(record, _FIRST_AXIS), record + (1 - _load_field(record, _FIRST_AXIS))
    column_count, line_count = _load_field(first_pass, _CANVAS_SIZE), _load_field(second_pass, _CANVAS_SIZE)
    block, strip_count = tl.program_id(0) - _load_field(record, _FIRST_BLOCK), tl.cdiv(column_count, BLOCK)
    frame_blocks = strip_count * tl.cdiv(line_count, BLOCK)
    zero_block = block - frame_blocks * _load_field(record, _FRAME_COUNT)
    target += tl.load(record + _TARGET_OFFSET)
    if zero_block >= 0:
        job_end = target + 3 * copy_count * column_count.to(tl.int64) * line_count
        for part in tl.static_range(3):
            elements = (3 * zero_block + part).to(tl.int64) * (BLOCK * BLOCK) + tl.arange(0, BLOCK * BLOCK)
            tl.store(job_end + elements, 0, elements < tl.load(record + _ZERO_COUNT))
        return

    frame, block = block // frame_blocks, block % frame_blocks
    position = frame % group_length
    target += (frame - position).to(tl.int64) * 3 * column_count * line_count + position * copy_stride
    line, column = block // strip_count * BLOCK + block_offsets, block % strip_count * BLOCK + block_offsets
    source, channel_stride = tl.load(record + _ADDRESS).to(tl.pointer_type(tl.uint8)), tl.load(record + _CHANNEL_STRIDE)
    source += tl.minimum(frame, _load_field(record, _LAST_SOURCE_FRAME)) * tl.load(record + _FRAME_STRIDE)
    x_stride, y_stride = tl.load(first_pass + _SOURCE_STRIDE), tl.load(second_pass + _SOURCE_STRIDE)
    x_weights, x_start, x_end, x_sums = _load_row_headers(first_pass, rows, column)
    y_weights, y_start, y_end, y_sums = _load_row_headers(second_pass, rows, line)
    left, right, y, bottom = tl.min(x_start), tl.max(x_end), tl.min(y_start), tl.max(y_end)
    zeros = tl.zeros((BLOCK, BLOCK), tl.int32)
    totals = zeros, zeros, zeros
    while y < bottom:
        lines, x = source + tl.minimum(y + block_offsets, bottom - 1) * y_stride, left
        red, green, blue = zeros, zeros, zeros
        while x < right:
            # With run-time strides, Triton runs a warp's lanes along the first axis, so columns go there.
            pixels = (tl.minimum(x + block_offsets, right - 1) * x_stride)[:, None] + lines[None, :]
            planes = _load_byte_planes(x_weights, x_start, x_end, x + block_offsets)
            red = _accumulate_product(red, planes, tl.load(pixels))
            green = _accumulate_product(green, planes, tl.load(pixels + channel_stride))
            blue = _accumulate_product(blue, planes, tl.load(pixels + 2 * channel_stride))
            x += BLOCK
        planes = _load_byte_planes(y_weights, y_start, y_end, y + block_offsets)
        totals = (
            _accumulate_product(totals[0], planes, _round_to_levels(red, x_sums, background, 0)),
            _accumulate_product(totals[1], planes, _round_to_levels(green, x_sums, background, 1)),
            _accumulate_product(totals[2], planes, _round_to_levels(blue, x_sums, background, 2)),
        )
        y += BLOCK
    offsets = _compute_target_offsets(first_pass, column)[:, None] + _compute_target_offsets(second_pass, line)[None, :]
    store_mask = (column < column_count)[:, None] & (line < line_count)[None, :]
    for channel in tl.static_range(3):
        levels, copy = _round_to_levels(totals[channel], y_sums, background, channel), 0
        while copy < copy_count:
            plane = target + channel * plane_stride.to(tl.int64) + copy * copy_stride
            store_normalized(plane + offsets, levels, scale[channel], shift[channel], store_mask)
            copy += 1
