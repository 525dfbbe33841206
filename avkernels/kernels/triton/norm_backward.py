"""The gradients of norm + SiLU, for contiguous and channels-last tensors. Nothing but `x` is saved for them.

With n the normalised input, g the gradient before SiLU and r the inverse deviation,
dx = r * (g * scale - mean(g * scale) - n * mean(g * scale * n)), where an RMS norm lacks the first mean.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.norms import GroupNorm, Norm
from avkernels.kernels.triton.launch import launch_kernel
from avkernels.kernels.triton.norm import compute_group_statistics, compute_offsets
from avkernels.kernels.triton.partial_sums import reduce_partial_sums, sum_rows

_TILE_ELEMENTS = 2048
_MAX_PARTIALS = 2048


def compute_norm_grads(
    dy: Tensor, x: Tensor, norm: Norm, dx: Tensor | None, scale_grad: Tensor | None, shift_grad: Tensor | None
) -> None:
    """Fill those of the three gradients that are given. `dy`, `x` and `dx` share a layout."""
    (batch, channels, *_), is_ncdhw = x.shape, x.is_contiguous()
    voxels, groups = x.numel() // (batch * channels), norm.groups if isinstance(norm, GroupNorm) else 0
    block_channels = round_up_to_power_of_2(min(channels, 8 if is_ncdhw else 128) if groups else channels)
    block_voxels = max(_TILE_ELEMENTS // block_channels, min(16, 8 * _TILE_ELEMENTS // block_channels) * is_ncdhw, 1)
    tiles, channel_blocks = ceil_div(voxels, block_voxels), ceil_div(channels, block_channels)
    vectors = [None if vector is None else vector.contiguous() for vector in (norm.scale, norm.shift)]
    statistics = compute_group_statistics(x, groups, norm.eps) if groups else None
    min_mean_square = 0.0 if isinstance(norm, GroupNorm) else float(norm.get_min_mean_square(channels))
    constants = channels, channels // groups if groups else 0, norm.silu, is_ncdhw, block_voxels, block_channels

    def launch_pass(count: int, dx: Tensor | None, partials: Tensor | None, means: Tensor | None = None) -> None:
        tensors = dy, x, *vectors, statistics, means, dx, partials
        values, warps = (
            (voxels, count, float(norm.eps), min_mean_square, *constants),
            block_voxels * block_channels // 512,
        )
        launch_kernel(_norm_backward_kernel, (batch * count, channel_blocks), tensors, values, min(warps, 16))

    needs_vectors = scale_grad is not None or shift_grad is not None
    if not groups and not needs_vectors:
        return launch_pass(tiles, dx, None)
    count = min(tiles, ceil_div(_MAX_PARTIALS, batch * channel_blocks))
    partials = x.new_empty((batch * count, 2, channels), dtype=torch.float32)
    launch_pass(count, None if groups else dx, partials)
    if groups and dx is not None:
        means, group_channels = partials.new_empty((batch, 2, groups)), channels // groups
        sizes = count, channels, group_channels, min(round_up_to_power_of_2(group_channels), 16)
        launch_kernel(_group_means_kernel, (batch * 2 * groups,), (partials, vectors[0], means), sizes)
        launch_pass(tiles, dx, None, means)
    if needs_vectors:
        reduce_partial_sums(partials, (scale_grad, shift_grad))


@triton.jit(do_not_specialize=["count"])
def _group_means_kernel(partials, scale, means, count, C: tl.constexpr, GROUP_C: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Reduce a clip's `count` partial sums, times the scale, to their mean over a group's channels."""
    start = tl.program_id(0).to(tl.int64) * GROUP_C
    source = partials + start // (2 * C) * count * (2 * C) + start % (2 * C)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, GROUP_C, BLOCK):
        column = first + tl.arange(0, BLOCK)
        sums = sum_rows(source, count, column, 2 * C, GROUP_C, 256)
        if scale is not None:
            sums *= tl.load(scale + start % C + column, column < GROUP_C, 0).to(tl.float32)
        total += sums
    tl.store(means + tl.program_id(0), tl.sum(total) / GROUP_C)


@triton.jit(do_not_specialize=["count"])
def _norm_backward_kernel(  # type: ignore[no-untyped-def]
    dy, x, scale, shift, statistics, means, dx, partials, voxels, count, eps, min_mean_square,
    C: tl.constexpr, GROUP_C: tl.constexpr, SILU: tl.constexpr,
    NCDHW: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """`count` programs take a clip's tiles in turn. `means` holds a GroupNorm's two means, times `voxels`."""
    clip, tile = (tl.program_id(0) // count).to(tl.int64), (tl.program_id(0) % count).to(tl.int64)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    is_channel, scales, shifts = channel < C, 1.0, 0.0
    if scale is not None:
        scales = tl.load(scale + channel, is_channel, 0.0).to(tl.float32)[None, :]
    if shift is not None:
        shifts = tl.load(shift + channel, is_channel, 0.0).to(tl.float32)[None, :]
    if statistics is not None:
        address = statistics + 2 * ((clip * C + channel) // GROUP_C)
        mean, factor = tl.load(address, is_channel, 0.0)[None, :], tl.load(address + 1, is_channel, 0.0)[None, :]
    if means is not None:
        address = means + (2 * clip * C + channel) // GROUP_C
        projection = (tl.load(address, is_channel, 0.0).to(tl.float32) / voxels)[None, :]
        mean_grad = (tl.load(address + C // GROUP_C, is_channel, 0.0).to(tl.float32) / voxels)[None, :]
    scale_sums, shift_sums = tl.zeros((BLOCK_V, BLOCK_C), tl.float32), tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    while tile * BLOCK_V < voxels:
        voxel = tile * BLOCK_V + tl.arange(0, BLOCK_V)
        offsets, mask = compute_offsets(clip, voxel, channel, voxels, C, NCDHW)
        values, grads = tl.load(x + offsets, mask, 0.0).to(tl.float32), tl.load(dy + offsets, mask, 0.0).to(tl.float32)
        if statistics is None:
            mean_square = tl.where(voxel < voxels, tl.sum(values * values, 1) / C + eps, 1.0)[:, None]
            is_clamped = mean_square < min_mean_square
            factor = tl.rsqrt(tl.where(is_clamped, min_mean_square, mean_square))
            values *= factor
        else:
            values = (values - mean) * factor
        if SILU:
            affine = values * scales + shifts
            gate = tl.sigmoid(affine)
            grads *= gate * (1 + affine * (1 - gate))
        if partials is not None:
            scale_sums += grads * values
            shift_sums += grads
        if dx is not None:
            grads *= scales
            if statistics is None:
                grads -= values * tl.where(is_clamped, 0.0, tl.sum(grads * values, 1)[:, None] / C)
            else:
                grads -= mean_grad + values * projection
            tl.store(dx + offsets, (grads * factor).to(dx.dtype.element_ty), mask)
        tile += count
    if partials is not None:
        target = partials + tl.program_id(0).to(tl.int64) * 2 * C + channel
        tl.store(target, tl.sum(scale_sums, 0), is_channel)
        tl.store(target + C, tl.sum(shift_sums, 0), is_channel)
