"""Wan 2.2's upsampling shortcut in one pass: each voxel is read once and written to its whole block."""

import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 2048


def spread_channels(x: Tensor, channels: int, frames: int) -> Tensor:
    """`x` is contiguous (B, T, H, W, C), where C is `channels` or 2 * `channels`."""
    batch, source_frames, height, width, source_channels = x.shape
    y = x.new_empty((batch, frames * source_frames, 2 * height, 2 * width, channels))
    block_channels = min(triton.next_power_of_2(channels), 256)
    block_voxels, voxels = _TILE_ELEMENTS // block_channels, x.numel() // source_channels
    grid = triton.cdiv(voxels, block_voxels) * triton.cdiv(channels, block_channels)
    _spread_channels_kernel[(grid,)](
        x, y, voxels, height, width, channels, frames, source_channels > channels, block_voxels, block_channels
    )
    return y


@triton.jit(do_not_specialize=["voxels", "height", "width"])
def _spread_channels_kernel(  # type: ignore[no-untyped-def]
    x, y, voxels, height, width,
    C: tl.constexpr, FRAMES: tl.constexpr, HALVES_CHANNELS: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    tile, first_channel = tl.program_id(0) // tl.cdiv(C, BLOCK_C), tl.program_id(0) % tl.cdiv(C, BLOCK_C) * BLOCK_C
    voxel = (tile * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    mask = (voxel < voxels) & (channel < C)
    if HALVES_CHANNELS:  # even channels fill the first half of the block, and odd ones the second
        source_channel = 2 * first_channel + tl.arange(0, 2 * BLOCK_C)[None, :]
        values = tl.load(x + voxel.to(tl.int64) * (2 * C) + source_channel, (voxel < voxels) & (source_channel < 2 * C))
        even_values, odd_values = tl.split(tl.reshape(values, (BLOCK_V, BLOCK_C, 2)))
    else:
        even_values = tl.load(x + voxel.to(tl.int64) * C + channel, mask)
        odd_values = even_values
    frame, row, column = (voxel // (height * width)).to(tl.int64), voxel // width % height, voxel % width
    for copy_index in tl.static_range(4 * FRAMES):
        output_row = (frame * FRAMES + copy_index // 4) * (2 * height) + 2 * row + copy_index // 2 % 2
        output_voxel = output_row * (2 * width) + 2 * column + copy_index % 2
        tl.store(y + output_voxel * C + channel, even_values if copy_index < 2 * FRAMES else odd_values, mask)
