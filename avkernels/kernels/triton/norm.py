"""Norm + SiLU in Triton, for contiguous and channels-last tensors. A tile is BLOCK_V voxels by BLOCK_C channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.norms import GroupNorm, Norm
from avkernels.kernels.triton.launch import launch_kernel

_TILE_ELEMENTS = 4096
_MAX_SHORT_RUN_VOXELS = 4096  # up to here, 64-voxel tiles would leave SMs idle
_MAX_PARTIALS = 512


def norm_silu(x: Tensor, y: Tensor, norm: Norm, threads_per_group: int = 0) -> None:
    """`x` and `y` are dense and share a layout. A non-zero `threads_per_group` runs a GroupNorm in one launch."""
    batch, channels = x.shape[:2]
    voxels = x.numel() // (batch * channels)
    is_ncdhw = x.is_contiguous()
    scale, shift = (None if vector is None else vector.contiguous() for vector in (norm.scale, norm.shift))
    if threads_per_group and isinstance(norm, GroupNorm):
        values = voxels, float(norm.eps), channels, channels // norm.groups, norm.silu, is_ncdhw, 4 * threads_per_group
        tensors, warps = (x, y, scale, shift), threads_per_group // 32
        return launch_kernel(_single_launch_group_norm_kernel, (batch * norm.groups,), tensors, values, warps)
    is_rms = not isinstance(norm, GroupNorm)
    tiles, channel_blocks, tiling, warps = _select_tiling(x, voxels, is_rms)
    statistics, eps, min_mean_square = None, float(norm.eps), 0.0
    if isinstance(norm, GroupNorm):
        statistics, group_channels = compute_group_statistics(x, norm.groups, eps), channels // norm.groups
    else:
        group_channels, min_mean_square = 0, float(norm.get_min_mean_square(channels))
    grid = batch * tiles, 1 if is_rms else channel_blocks
    settings = voxels, tiles, eps, min_mean_square, channels, group_channels, norm.silu, *tiling
    launch_kernel(_normalize_kernel, grid, (x, y, scale, shift, statistics), settings, warps)


def compute_group_statistics(x: Tensor, groups: int, eps: float) -> Tensor:
    """Return each group's mean and inverse deviation, as float32 (B, groups, 2)."""
    batch, channels = x.shape[:2]
    voxels = x.numel() // (batch * channels)
    tiles, channel_blocks, tiling, warps = _select_tiling(x, voxels, is_rms=False)
    count = min(tiles, ceil_div(_MAX_PARTIALS, channel_blocks))
    partials = x.new_empty((batch, 2, channels, count), dtype=torch.float64)
    statistics = x.new_empty((batch, groups, 2), dtype=torch.float32)
    grid = batch * count, channel_blocks
    launch_kernel(_channel_sums_kernel, grid, (x, partials), (voxels, count, channels, *tiling), warps)
    values = voxels, count, float(eps), channels, channels // groups
    launch_kernel(_group_statistics_kernel, (batch * groups,), (partials, statistics), values)
    return statistics


def _select_tiling(x: Tensor, voxels: int, is_rms: bool) -> tuple[int, int, tuple[bool, int, int], int]:
    """Return the tile counts along a clip's voxels and channels, (NCDHW, BLOCK_V, BLOCK_C) and the warps."""
    (batch, channels), is_ncdhw = x.shape[:2], x.is_contiguous()
    # A channels-last RMS tile has all channels. A channels-first tile has fewer, for long contiguous accesses.
    min_block_voxels = 1 if not is_ncdhw else 64 if batch * voxels > _MAX_SHORT_RUN_VOXELS else 8
    max_block_channels = (
        (2 * _TILE_ELEMENTS // min_block_voxels if is_ncdhw else channels) if is_rms else (8 if is_ncdhw else 128)
    )
    block_channels = round_up_to_power_of_2(min(channels, max_block_channels))
    block_voxels = max(_TILE_ELEMENTS // block_channels, min_block_voxels)
    tiles, channel_blocks = ceil_div(voxels, block_voxels), ceil_div(channels, block_channels)
    return tiles, channel_blocks, (is_ncdhw, block_voxels, block_channels), block_voxels * block_channels // 1024


@triton.jit
def compute_offsets(clip, voxel, channel, voxels, C: tl.constexpr, NCDHW: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the tile's element offsets and their in-bounds mask."""
    voxel, channel = voxel[:, None], channel[None, :]
    offsets = (clip * C + channel) * voxels + voxel if NCDHW else (clip * voxels + voxel) * C + channel
    return offsets, (voxel < voxels) & (channel < C)


@triton.jit(do_not_specialize=["count"])
def _channel_sums_kernel(  # type: ignore[no-untyped-def]
    x, partials, voxels, count, C: tl.constexpr, NCDHW: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr
):
    """Store fp64 sums and sums of squares. Accumulating deltas from the first tile's values avoids cancellation."""
    clip, partial_index = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    voxel = partial_index.to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)
    offsets, mask = compute_offsets(clip, voxel, channel, voxels, C, NCDHW)
    pivots = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    sums, squares = tl.zeros_like(pivots), tl.zeros_like(pivots)
    voxel_counts = (voxel < voxels).to(tl.int32)
    tile = partial_index + count
    while tile.to(tl.int64) * BLOCK_V < voxels:
        voxel = tile.to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)
        offsets, mask = compute_offsets(clip, voxel, channel, voxels, C, NCDHW)
        deltas = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - pivots, 0.0)
        sums += deltas
        squares += deltas * deltas
        voxel_counts += (voxel < voxels).to(tl.int32)
        tile += count
    pivots_fp64, sums_fp64 = pivots.to(tl.float64), sums.to(tl.float64)
    totals = voxel_counts[:, None].to(tl.float64) * pivots_fp64 + sums_fp64
    address = partials + (clip * 2 * C + channel) * count + partial_index
    tl.store(address, tl.sum(totals, 0), channel < C)
    tl.store(address + C * count, tl.sum((totals + sums_fp64) * pivots_fp64 + squares.to(tl.float64), 0), channel < C)


@triton.jit(do_not_specialize=["voxels", "count"])
def _group_statistics_kernel(partials, statistics, voxels, count, eps, C: tl.constexpr, GROUP_C: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0).to(tl.int64)
    clip, group = block // (C // GROUP_C), block % (C // GROUP_C)
    first = partials + (clip * 2 * C + group * GROUP_C) * count
    sums, squares = tl.zeros((1024,), tl.float64), tl.zeros((1024,), tl.float64)
    start = 0
    while start < GROUP_C * count:
        index = start + tl.arange(0, 1024)
        sums += tl.load(first + index, index < GROUP_C * count, 0.0)
        squares += tl.load(first + C * count + index, index < GROUP_C * count, 0.0)
        start += 1024
    element_count = voxels.to(tl.float64) * GROUP_C
    mean = tl.sum(sums) / element_count
    variance = (tl.sum(squares) / element_count - mean * mean).to(tl.float32)
    tl.store(statistics + 2 * block, mean.to(tl.float32))
    tl.store(statistics + 2 * block + 1, tl.rsqrt(tl.maximum(variance, 0.0) + eps))


@triton.jit(do_not_specialize=["tiles"])
def _normalize_kernel(  # type: ignore[no-untyped-def]
    x, y, scale, shift, statistics, voxels, tiles, eps, min_mean_square,
    C: tl.constexpr, GROUP_C: tl.constexpr, SILU: tl.constexpr,
    NCDHW: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    clip, tile = (tl.program_id(0) // tiles).to(tl.int64), (tl.program_id(0) % tiles).to(tl.int64)
    voxel = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    # An RMS norm that spans several channel blocks reads them twice, the second time from L2.
    SPAN: tl.constexpr = C if GROUP_C == 0 else BLOCK_C
    if SPAN > BLOCK_C:
        squares = tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
        for first in range(0, SPAN, BLOCK_C):
            offsets, mask = compute_offsets(clip, voxel, first + tl.arange(0, BLOCK_C), voxels, C, NCDHW)
            values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
            squares += values * values
        total = tl.sum(squares, 1)
    for first in range(0, SPAN, BLOCK_C):
        channel = first + tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
        offsets, mask = compute_offsets(clip, voxel, channel, voxels, C, NCDHW)
        values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        if statistics is None:
            mean_square = (total if SPAN > BLOCK_C else tl.sum(values * values, 1)) / C + eps
            values *= tl.rsqrt(tl.where(mean_square < min_mean_square, min_mean_square, mean_square))[:, None]
        else:
            address = statistics + 2 * ((clip * C + channel) // GROUP_C)
            values -= tl.load(address, channel < C, 0.0)[None, :]
            values *= tl.load(address + 1, channel < C, 0.0)[None, :]
        values = _apply_affine_and_silu(values, scale, shift, channel[None, :], channel[None, :] < C, SILU)
        tl.store(y + offsets, values.to(y.dtype.element_ty), mask)


@triton.jit
def _apply_affine_and_silu(values, scale, shift, channel, channel_mask, SILU: tl.constexpr):  # type: ignore[no-untyped-def]
    if scale is not None:
        values *= tl.load(scale + channel, channel_mask, 0.0).to(tl.float32)
    if shift is not None:
        values += tl.load(shift + channel, channel_mask, 0.0).to(tl.float32)
    if SILU:
        values *= tl.sigmoid(values)
    return values


@triton.jit(do_not_specialize=["voxels"])
def _single_launch_group_norm_kernel(  # type: ignore[no-untyped-def]
    x, y, scale, shift, voxels, eps,
    C: tl.constexpr, GROUP_C: tl.constexpr, SILU: tl.constexpr, NCDHW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Make three passes over one group: the mean (shifted by the first value), the variance, and the output."""
    clip, first_channel = (
        (tl.program_id(0) // (C // GROUP_C)).to(tl.int64),
        tl.program_id(0) % (C // GROUP_C) * GROUP_C,
    )
    start, count = (clip * C * voxels + (first_channel * voxels if NCDHW else first_channel), GROUP_C * voxels)
    mean, inverse_std = tl.load(x + start).to(tl.float32), 0.0
    for PASS in tl.static_range(3):
        total = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            offsets, mask = (start + (index if NCDHW else index // GROUP_C * C + index % GROUP_C), index < count)
            deltas = tl.where(mask, tl.load(x + offsets, mask).to(tl.float32) - mean, 0.0)
            if PASS < 2:
                total += deltas * deltas if PASS else deltas
            else:
                channel = first_channel + (index // voxels if NCDHW else index % GROUP_C)
                values = _apply_affine_and_silu(deltas * inverse_std, scale, shift, channel, mask, SILU)
                tl.store(y + offsets, values.to(y.dtype.element_ty), mask)
        if PASS == 0:
            mean += tl.sum(total) / count
        elif PASS == 1:
            inverse_std = tl.rsqrt(tl.sum(total) / count + eps)
