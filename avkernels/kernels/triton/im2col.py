"""A conv as im2col and cuBLAS. Its matrix has a row for each element of a filter, so the weights are read in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.triton.conformer_norm import load_vector
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_BLOCK_VOXELS, _BLOCK_CHANNELS, _BLOCK_OUTPUTS = 64, 64, 1024
_ALIGNED_VOXELS = 8  # cuBLAS has only slow kernels for a transposed matrix with another number of rows


def run_conv3d(
    x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, y: Tensor, options: ConvOptions, slab_voxels: int
) -> None:
    """`y` and `residual` are dense and channels-last, and `weight` and `bias` contiguous. No stride or upsampling."""
    out_channels, channels, depth = weight.shape[:3]
    voxel_count, filters = y.numel() // out_channels, weight.view(out_channels, -1).T
    slab_voxels = round_up(slab_voxels, _ALIGNED_VOXELS)
    voxel_blocks = ceil_div(slab_voxels, _BLOCK_VOXELS)
    columns = make_empty(x, (len(filters), voxel_blocks * _BLOCK_VOXELS))
    sums = make_empty(x, (round_up(voxel_count, _ALIGNED_VOXELS), out_channels), torch.float32)
    cache_strides, cached = (None, 0) if cache is None else (cache.stride(), cache.shape[2])
    geometry = x.stride(), cache_strides, cached, *x.shape[2:], options.count_history_frames(depth), voxel_count
    constants = channels, options.time_pad, options.space_pad, _BLOCK_VOXELS, _BLOCK_CHANNELS
    for start in range(0, voxel_count, slab_voxels):
        slab_grid = voxel_blocks, 9 * depth, ceil_div(channels, _BLOCK_CHANNELS)
        launch_kernel(_im2col_kernel, slab_grid, (columns, x, cache), (start, *geometry, *constants))
        slab_sums = sums[start : start + slab_voxels]
        _multiply_matrices(columns[:, : len(slab_sums)].T, filters, slab_sums)
    grid = (voxel_count * ceil_div(out_channels, _BLOCK_OUTPUTS),)
    launch_kernel(_output_kernel, grid, (y, sums, bias, residual), (out_channels, _BLOCK_OUTPUTS))


def _multiply_matrices(a: Tensor, b: Tensor, output: Tensor) -> None:
    """With a float32 output, cuBLAS also adds the parts of a split K in float32. PyTorch has that only on a GPU."""
    if a.is_cuda:
        torch.mm(a, b, out_dtype=torch.float32, out=output)
    else:
        torch.mm(a.float(), b.float(), out=output)


@triton.jit
def _pad_index(index: tl.tensor, low: tl.tensor, end: tl.tensor, MODE: tl.constexpr) -> tuple:
    """Return the index that padding reads, and whether it reads one."""
    if MODE == "reflect":
        index = tl.abs(index)
        index = tl.minimum(index, 2 * (end - 1) - index)
    elif MODE == "replicate":
        index = tl.minimum(tl.maximum(index, low), end - 1)
    return index.to(tl.int64), (index >= low) & (index < end)


@triton.jit(do_not_specialize=["first_voxel", "cached", "frames", "height", "width", "history", "voxel_count"])
def _im2col_kernel(  # type: ignore[no-untyped-def]
    columns, x, cache, first_voxel, x_strides, cache_strides, cached, frames, height, width, history, voxel_count,
    CHANNELS: tl.constexpr, TIME_PAD: tl.constexpr, SPACE_PAD: tl.constexpr, VOXELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program transposes one tap of VOXELS voxels and BLOCK channels."""
    slab_voxel, tap = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[None, :], tl.program_id(1)
    voxel, channel = first_voxel + slab_voxel, tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column, has_column = _pad_index(voxel % width + tap % 3 - 1, 0, width, SPACE_PAD)
    row, has_row = _pad_index(voxel // width % height + tap // 3 % 3 - 1, 0, height, SPACE_PAD)
    frame, has_frame = _pad_index(voxel // (width * height) % frames + tap // 9 - history, -cached, frames, TIME_PAD)
    clip = (voxel // (width * height * frames)).to(tl.int64)
    is_read = has_column & has_row & has_frame & (voxel < voxel_count) & (channel < CHANNELS)
    source = x + clip * x_strides[0] + frame * x_strides[2] + row * x_strides[3] + column * x_strides[4]
    values = tl.load(source + channel, is_read & (frame >= 0), 0)
    if cache is not None:
        source = cache + clip * cache_strides[0] + (cached + frame) * cache_strides[2]
        source += row * cache_strides[3] + column * cache_strides[4]
        values = tl.where(frame < 0, tl.load(source + channel, is_read & (frame < 0), 0), values)
    matrix_row = channel.to(tl.int64) * tl.num_programs(1) + tap
    tl.store(columns + matrix_row * (tl.num_programs(0) * VOXELS) + slab_voxel, values, channel < CHANNELS)


@triton.jit
def _output_kernel(y, sums, bias, residual, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    offset = (tl.program_id(0) // blocks).to(tl.int64) * CHANNELS + channel
    values = tl.load(sums + offset, channel < CHANNELS) + load_vector(bias, channel, CHANNELS, 0)
    if residual is not None:
        values += tl.load(residual + offset, channel < CHANNELS).to(tl.float32)
    tl.store(y + offset, values, channel < CHANNELS)
