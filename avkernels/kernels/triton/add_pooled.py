"""A strided convolution's pooled shortcut in one pass over contiguous (B, H, W, C) tensors."""

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.triton.launch import launch_kernel

_TILE_ELEMENTS, _MAX_BLOCK_CHANNELS = 1024, 128


def add_pooled(y: Tensor, x: Tensor, shortcut: Tensor) -> None:
    channels, pixels = shortcut.shape[3], y.numel() // y.shape[3]
    block_channels = min(round_up_to_power_of_2(channels), _MAX_BLOCK_CHANNELS)
    tile = _TILE_ELEMENTS // block_channels, block_channels
    grid = (ceil_div(pixels, tile[0]) * ceil_div(channels, tile[1]),)
    launch_kernel(_add_pooled_kernel, grid, (y, x, shortcut), (pixels, y.shape[2], channels, y.shape[3], *tile))


@triton.jit(do_not_specialize=["pixels", "width"])
def _add_pooled_kernel(  # type: ignore[no-untyped-def]
    y, x, shortcut, pixels, width, C: tl.constexpr, OUT_C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr
):
    GROUP: tl.constexpr = 4 * C // OUT_C
    tile, first_channel = tl.program_id(0) // tl.cdiv(C, BLOCK_C), tl.program_id(0) % tl.cdiv(C, BLOCK_C) * BLOCK_C
    pixel, channel = tile * BLOCK_P + tl.arange(0, BLOCK_P)[:, None], first_channel + tl.arange(0, BLOCK_C)[None, :]
    top = shortcut + ((pixel // width).to(tl.int64) * 4 * width + pixel % width * 2) * C + channel
    bottom, mask = top + width.to(tl.int64) * (2 * C), (pixel < pixels) & (channel < C)
    left = tl.join(tl.load(top, mask), tl.load(bottom, mask))
    right = tl.join(tl.load(top + C, mask), tl.load(bottom + C, mask))
    groups = tl.reshape(tl.join(left, right), (BLOCK_P, 4 * BLOCK_C // GROUP, GROUP)).to(tl.float32)
    out_channel = first_channel // BLOCK_C * (4 * BLOCK_C // GROUP) + tl.arange(0, 4 * BLOCK_C // GROUP)[None, :]
    offsets, is_stored = pixel.to(tl.int64) * OUT_C + out_channel, (pixel < pixels) & (out_channel < OUT_C)
    tl.store(y + offsets, tl.load(x + offsets, is_stored).to(tl.float32) + tl.sum(groups, 2) / GROUP, is_stored)
