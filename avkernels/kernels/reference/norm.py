"""Norm + SiLU in plain, differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.norms import GroupNorm, Norm


def norm_silu(x: Tensor, norm: Norm) -> Tensor:
    """Computed in at least fp32 and rounded once. The result has no particular memory layout."""
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if not isinstance(norm, GroupNorm):
        mean_square = y.square().mean(1, keepdim=True) + norm.eps
        y = y * mean_square.clamp_min(norm.get_min_mean_square(x.shape[1])).rsqrt()
    elif x.numel():
        grouped = y.unflatten(1, (norm.groups, -1))
        variance, mean = torch.var_mean(grouped, (2, 3, 4, 5), correction=0, keepdim=True)
        y = ((grouped - mean) * (variance + norm.eps).rsqrt()).flatten(1, 2)
    if norm.scale is not None:
        y = y * norm.scale.to(y.dtype)[:, None, None, None]
    if norm.shift is not None:
        y = y + norm.shift.to(y.dtype)[:, None, None, None]
    return (F.silu(y) if norm.silu else y).to(x.dtype)


def compute_coefficients(x: Tensor, norm: GroupNorm) -> Tensor:
    """Return (B, 3, C), in at least float32: each channel's mean, factor and shift."""
    grouped = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (norm.groups, -1))
    moments = torch.var_mean(grouped, (2, 3, 4, 5), correction=0)
    variance, mean = (moment.repeat_interleave(grouped.shape[2], 1) for moment in moments)
    factor = (variance + norm.eps).rsqrt() * (1 if norm.scale is None else norm.scale)
    shift = torch.zeros_like(mean) + (0 if norm.shift is None else norm.shift)
    return torch.stack([mean, factor.to(mean.dtype), shift.to(mean.dtype)], 1)


def apply_coefficients(x: Tensor, coefficients: Tensor, silu: bool) -> Tensor:
    mean, factor, shift = coefficients[..., None, None, None].unbind(1)
    y = (x - mean) * factor + shift
    return (F.silu(y) if silu else y).to(x.dtype)
