"""The last step of every AnyRes op: uint8 pixel values become normalised values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def compute_scale_and_shift(mean: Any, std: Any) -> tuple[Any, Any]:
    """Return the pair for which level * scale + shift = (level / 255 - mean) / std, from numbers or tensors."""
    return 1 / (255 * std), -mean / std


def make_channel_vector(values: Tensor | Sequence[float], device: torch.device) -> Tensor:
    """Return an fp32 vector. Numbers are filled in on the device, since a copy from the host would synchronize."""
    if isinstance(values, Tensor):
        return values.float()
    return torch.stack([torch.full((), value, dtype=torch.float32, device=device) for value in values])


def normalize_pixels(
    levels: Tensor, scale: Tensor | Sequence[float], shift: Tensor | Sequence[float], dtype: torch.dtype
) -> Tensor:
    """level * scale + shift for (..., 3, H, W) levels, in fp32, rounded once to a contiguous tensor of `dtype`."""
    scales, shifts = (make_channel_vector(values, levels.device)[:, None, None] for values in (scale, shift))
    return (levels.contiguous().float() * scales + shifts).to(dtype)
