"""The causal Conv3d as an implicit GEMM on channels-last frames.

A program computes consecutive pixels of one frame for a block of output channels. For each input frame, the
reduction runs over the nine taps and their channels as one flat K axis, so only its last K tile is partial.
Padding, upsampling and strides only change which pixel a tap reads.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.problems.transposition import Transposition
from avkernels.kernels.triton.launch import launch_kernel
from avkernels.kernels.triton.layout import run_transposition

_VECTOR_LENGTH = 8  # elements in a 16-byte load


class TileConfig(NamedTuple):
    pixels: int
    channels: int
    reduction: int
    warps: int
    stages: int


@triton.jit
def _map_padded_index(index, size, PAD: tl.constexpr):  # type: ignore[no-untyped-def]
    if PAD == "reflect":
        return tl.minimum(tl.maximum(index, -index), 2 * size - 2 - index)
    elif PAD == "replicate":
        return tl.minimum(tl.maximum(index, 0), size - 1)
    else:
        return index


@triton.jit
def _compute_tap_mask(row, column, height, width, PAD: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return a bit for each of a pixel's nine taps, clear where the tap reads zero padding."""
    taps = tl.full(row.shape, 0o777, tl.int32)
    if PAD == "zeros":
        taps &= tl.where(row == 0, 0o770, 0o777) & tl.where(row == height - 1, 0o077, 0o777)
        taps &= tl.where(column == 0, 0o666, 0o777) & tl.where(column == width - 1, 0o333, 0o777)
    return taps


@triton.jit(
    do_not_specialize=[
        "frames", "height", "width", "pixel_groups", "cached_frames", "history_frames",
        "x_clip_stride", "x_frame_stride", "cache_clip_stride", "cache_frame_stride",
    ],
    do_not_specialize_on_alignment=["bias"],
)  # fmt: skip
def conv3d_kernel(  # type: ignore[no-untyped-def]
    x, cache, weight, bias, residual, y,
    frames, height, width, pixel_groups, cached_frames, history_frames,
    x_clip_stride, x_frame_stride, cache_clip_stride, cache_frame_stride,
    CIN: tl.constexpr, COUT: tl.constexpr, DEPTH: tl.constexpr,
    TIME_PAD: tl.constexpr, SPACE_PAD: tl.constexpr, UPSAMPLE: tl.constexpr,
    TIME_STRIDE: tl.constexpr, SPACE_STRIDE: tl.constexpr, FIRST_CENTER: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, PIXEL_GROUP: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Sizes are the upsampled input's. Strides count vectors and the output's pixels count groups, so the compiler knows
    # their alignment.
    STEPS: tl.constexpr = (9 * CIN + BLOCK_K - 1) // BLOCK_K
    pixels = pixel_groups.to(INDEX) * PIXEL_GROUP
    # Consecutive programs compute the same pixels of successive frames, for input reuse in L2.
    program, channel_blocks, pixel_blocks = tl.program_id(0), tl.cdiv(COUT, BLOCK_N), tl.cdiv(pixels, BLOCK_M)
    channel = program % channel_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    out_frames, out_width = tl.cdiv(frames, TIME_STRIDE), tl.cdiv(width - FIRST_CENTER, SPACE_STRIDE)
    out_frame = program // channel_blocks % out_frames
    frame, program = out_frame * TIME_STRIDE, program // channel_blocks // out_frames
    pixel = program % pixel_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    clip = (program // pixel_blocks).to(tl.int64)

    row = tl.minimum(pixel // out_width * SPACE_STRIDE + FIRST_CENTER, height - 1)
    column = pixel % out_width * SPACE_STRIDE + FIRST_CENTER
    tap_mask = _compute_tap_mask(row, column, height, width, SPACE_PAD)
    weight += channel.to(tl.int64) * (DEPTH * 9 * CIN)
    first_time_tap, end_time_tap = 0, DEPTH
    if TIME_PAD == "zeros":
        first_time_tap, end_time_tap = (
            tl.maximum(history_frames - cached_frames - frame, 0),
            tl.minimum(frames + history_frames - frame, DEPTH),
        )

    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first_time_tap * STEPS, end_time_tap * STEPS):
        time_tap, k = step // STEPS, step % STEPS * BLOCK_K + tl.arange(0, BLOCK_K)
        time = tl.minimum(tl.maximum(frame - history_frames + time_tap, -cached_frames), frames - 1).to(tl.int64)
        if UPSAMPLE == "space_time":
            time = (time + 1) // 2
        image = tl.where(
            time < 0,
            cache + (clip * cache_clip_stride + (time + cached_frames) * cache_frame_stride) * 8,
            x + (clip * x_clip_stride + time * x_frame_stride) * 8,
        )
        tap = (k // CIN)[None, :]
        row_delta, column_delta = tap // 3 - 1, tap % 3 - 1
        if SPACE_PAD == "zeros" and UPSAMPLE is None:
            source = (row * width + column) * CIN + ((row_delta * width + column_delta) * CIN + (k % CIN)[None, :])
        else:
            h, w = (
                _map_padded_index(row + row_delta, height, SPACE_PAD),
                _map_padded_index(column + column_delta, width, SPACE_PAD),
            )
            source = (h * width + w if UPSAMPLE is None else (h >> 1) * (width >> 1) + (w >> 1)) * CIN
            source += (k % CIN)[None, :]
        inputs = tl.load(image + source, (tap_mask & (1 << tap)) != 0, other=0.0)
        weight_mask = (k[:, None] < 9 * CIN) & (channel < COUT)
        taps = tl.load(weight + (time_tap * (9 * CIN) + k)[:, None], weight_mask, other=0.0)
        accumulator = tl.dot(inputs, taps, accumulator)

    if CHANNELS_LAST:
        offset = ((clip * out_frames + out_frame) * pixels + pixel) * COUT + channel
    else:
        offset = ((clip * COUT + channel) * out_frames + out_frame) * pixels + pixel
    output_mask = (pixel < pixels) & (channel < COUT)
    if bias is not None:
        accumulator += tl.load(bias + channel, channel < COUT).to(tl.float32)
    if residual is not None:
        accumulator += tl.load(residual + offset, output_mask).to(tl.float32)
    tl.store(y + offset, accumulator.to(y.dtype.element_ty), output_mask)


def select_tile_config(capability: int, multiprocessors: int, voxels: int, out_channels: int) -> TileConfig:
    """`capability` is the major number: 9 and 10 have over 200 KiB of shared memory, the others as little as 99."""
    if out_channels <= 64:
        return TileConfig(128, max(16, round_up_to_power_of_2(out_channels)), 64, 4, 3)
    if voxels * out_channels < multiprocessors * 128 * 128:
        return TileConfig(64, 64, 64, 4, 4)
    # Unaligned channel counts use scalar stores, which need more registers than the larger tiles leave free.
    if out_channels % _VECTOR_LENGTH:
        return TileConfig(128, 128, 64, 8, 3)
    return TileConfig(256, 128, 64, 8, 4) if capability in (9, 10) else TileConfig(128, 128, 64, 4, 3)


def run_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    options: ConvOptions,
) -> None:
    """Fill `y`, which is contiguous or `channels_last_3d`."""
    batch, out_channels, frames, height, width = y.shape
    tile = select_tile_config(*_get_capability_and_sm_count(x.device), batch * frames * height * width, out_channels)
    if residual is not None and (residual.stride() != y.stride() or residual.data_ptr() % 16):
        residual = y.copy_(residual)
    cache = None if cache is None or weight.shape[2] == 1 else _pack_channels_last(cache)
    bias = None if bias is None else bias.contiguous()
    arguments = _make_kernel_arguments(
        _pack_channels_last(x), _pack_channels_last(weight).contiguous(), bias, cache, residual, y, options, tile
    )
    program_count = batch * frames * ceil_div(height * width, tile.pixels) * ceil_div(out_channels, tile.channels)
    launch_kernel(conv3d_kernel, (program_count,), arguments[:6], arguments[6:], tile.warps, tile.stages)


def _make_kernel_arguments(
    x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, y: Tensor, options: ConvOptions, tile: TileConfig
) -> tuple[Any, ...]:
    """`x`, `weight` and `cache` are results of `_pack_channels_last`."""
    _, out_channels, _, out_height, out_width = y.shape
    frames, height, width = y.shape[2:] if options.upsample else x.shape[1:4]
    _, depth, _, _, channels = weight.shape
    cached_frames, cache = (0, x) if cache is None else (cache.shape[1], cache)
    channels_last = not y.is_contiguous()
    pixel_group = _VECTOR_LENGTH if not channels_last and out_height * out_width % _VECTOR_LENGTH == 0 else 1
    index = tl.int32 if (height + 3) * width * channels < 2**31 else tl.int64
    return (
        x, cache, weight, bias, residual, y,
        frames, height, width, out_height * out_width // pixel_group,
        cached_frames, options.count_history_frames(depth),
        *(stride // _VECTOR_LENGTH for stride in (*x.stride()[:2], *cache.stride()[:2])),
        channels, out_channels, depth, options.time_pad, options.space_pad, options.upsample,
        options.time_stride, options.space_stride, 1 - options.leading_padding,
        channels_last, pixel_group, index, tile.pixels, tile.channels, tile.reduction,
    )  # fmt: skip


def _round_up_channels(channels: int) -> int:
    """Round up to 16 bytes, or above 128 channels to 32-byte sectors, since split sectors cost more than a copy."""
    multiple = 2 * _VECTOR_LENGTH if channels > 128 else _VECTOR_LENGTH
    return ceil_div(channels, multiple) * multiple


def _pack_channels_last(tensor: Tensor) -> Tensor:
    """Convert (B, C, T, H, W) to (B, T, H, W, padded C) with dense, aligned frames. Return a view if possible."""
    batch, channels, frames, height, width = tensor.shape
    view, padded = tensor.movedim(1, -1), _round_up_channels(channels)
    is_misaligned = tensor.data_ptr() % 16 or view.stride(0) % _VECTOR_LENGTH or view.stride(1) % _VECTOR_LENGTH
    if channels == padded and not is_misaligned and _is_dense(view, 2):
        return view
    packed = tensor.new_empty(batch, frames, height, width, padded)
    if _is_dense(tensor, 2):
        voxels, clip_stride, channel_stride = frames * height * width, tensor.stride(0), tensor.stride(1)
        run_transposition(
            tensor, packed, Transposition(batch, channels, voxels, padded, clip_stride, channel_stride, True)
        )
    else:
        packed[..., channels:] = 0
        packed[..., :channels] = view
    return packed


def _is_dense(tensor: Tensor, first_axis: int) -> bool:
    """Return whether the axes from `first_axis` are contiguous."""
    expected = 1
    for size, stride in zip(tensor.shape[: first_axis - 1 : -1], tensor.stride()[::-1], strict=False):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


@functools.cache
def _get_capability_and_sm_count(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":  # Triton's interpreter
        return 8, 1
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.multi_processor_count
