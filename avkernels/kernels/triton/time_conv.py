"""A convolution along T of contiguous (B, T, pixels, C) tensors, as one GEMM whose K extent spans the taps.

Consecutive programs take the same pixels of consecutive frames, so all taps but one read from L2.
"""

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.triton.conformer_norm import load_vector
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_TILE_M, _MAX_TILE_N, _TILE_K_BYTES, _STAGES = 128, 128, 128, 3
_WARPS = {2: 4, 4: 8}  # by element size; float32 operands pass through registers
_PACK_BLOCK = 1024


def time_conv(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, padding: int, stride: int
) -> None:
    (batch, frames, pixels, out_channels), (_, in_channels, depth) = y.shape, weight.shape
    packed, filter_count = make_empty(weight, (depth, out_channels, in_channels)), out_channels * in_channels
    grid = ceil_div(filter_count, _PACK_BLOCK), depth
    launch_kernel(_pack_kernel, grid, (packed, weight), (filter_count, depth, _PACK_BLOCK))
    tile_n = max(16, min(round_up_to_power_of_2(out_channels), _MAX_TILE_N))
    tile_k = max(16, min(round_up_to_power_of_2(in_channels), _TILE_K_BYTES // x.itemsize))
    program_count = batch * ceil_div(pixels, _TILE_M) * frames * ceil_div(out_channels, tile_n)
    values = x.shape[1], frames, pixels, padding, stride, in_channels, out_channels, depth, _TILE_M, tile_n, tile_k
    launch_kernel(
        _time_conv_kernel, (program_count,), (y, x, packed, bias, residual), values, _WARPS[x.itemsize], _STAGES
    )


@triton.jit
def _round_operand(x):  # type: ignore[no-untyped-def]
    """Round float32 to TF32, since the tensor cores would truncate it."""
    if x.dtype == tl.float32:
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x


@triton.jit
def _pack_kernel(packed, weight, COUNT: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index, tap = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    values = _round_operand(tl.load(weight + index * DEPTH + tap, index < COUNT))
    tl.store(packed + tap * COUNT + index, values, index < COUNT)


@triton.jit(do_not_specialize=["input_frames", "frames", "pixels", "padding", "stride"])
def _time_conv_kernel(  # type: ignore[no-untyped-def]
    y, x, weight, bias, residual, input_frames, frames, pixels, padding, stride, CIN: tl.constexpr, COUT: tl.constexpr,
    DEPTH: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    K_TILES: tl.constexpr = (CIN + TILE_K - 1) // TILE_K
    tile, first_channel = tl.program_id(0) // tl.cdiv(COUT, TILE_N), tl.program_id(0) % tl.cdiv(COUT, TILE_N) * TILE_N
    frame, pixel_tile, pixel_tiles = tile % frames, tile // frames, tl.cdiv(pixels, TILE_M)
    clip, first_pixel = (pixel_tile // pixel_tiles).to(tl.int64), pixel_tile % pixel_tiles * TILE_M
    row, channel = tl.arange(0, TILE_M)[:, None], first_channel + tl.arange(0, TILE_N)[None, :]
    has_pixel, sums = first_pixel + row < pixels, tl.zeros((TILE_M, TILE_N), tl.float32)
    for index in range(DEPTH * K_TILES):
        tap, k = index // K_TILES, index % K_TILES * TILE_K + tl.arange(0, TILE_K)
        source = (clip * input_frames + tl.maximum(frame * stride + tap - padding, 0)) * pixels + first_pixel
        values = tl.load(x + source * CIN + (row * CIN + k[None, :]), has_pixel & (k < CIN)[None, :], 0)
        filters = tl.load(
            weight + ((tap * COUT + channel) * CIN + k[:, None]), (channel < COUT) & (k < CIN)[:, None], 0
        )
        sums = tl.dot(_round_operand(values), filters, sums, input_precision="tf32")
    sums += load_vector(bias, channel, COUT, 0)
    start, mask = ((clip * frames + frame) * pixels + first_pixel) * COUT, has_pixel & (channel < COUT)
    if residual is not None:
        sums += tl.load(residual + start + (row * COUT + channel), mask).to(tl.float32)
    tl.store(y + start + (row * COUT + channel), sums, mask)
