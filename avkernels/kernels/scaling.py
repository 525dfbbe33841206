"""Scaled activations: a norm's float32 result in float16, which has TF32's precision, times a power of two per channel.

No normalised value exceeds the norm's radius, so `radius * |scale| + |shift|` bounds a channel whatever the input
holds. The channel's multiplier takes that bound into [2**14, 2**15). It does not depend on the activations.
"""

import torch
from torch import Tensor

# Bit patterns of float32.
EXPONENT_MASK = 255 << 23
UNIT_BITS, TARGET_BITS, MIN_BOUND_BITS = ((127 + exponent) << 23 for exponent in (0, 14, -100))


def get_radius(groups: int) -> float:
    """Return the bound on a normalised value, for up to radius**2 values in one statistic. An RMS norm has 0 groups."""
    return 2.0**14 if groups else 2.0**6


def compute_multipliers(x: Tensor, radius: float, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """Return float32 multipliers that broadcast against (B, C, T, H, W)."""
    bound = x.new_full((1,), radius, dtype=torch.float32)
    if scale is not None:
        bound = bound * scale.detach().abs()
    if shift is not None:
        bound = bound + shift.detach().abs()
    exponent_bits = (bound.view(torch.int32) & EXPONENT_MASK).clamp_min(MIN_BOUND_BITS)
    return (TARGET_BITS - exponent_bits + UNIT_BITS).view(torch.float32)[:, None, None, None]


def scale_activations(x: Tensor, radius: float, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    return (x * compute_multipliers(x, radius, scale, shift)).half()


def unscale_activations(x: Tensor, radius: float, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    return x.float() / compute_multipliers(x, radius, scale, shift)
