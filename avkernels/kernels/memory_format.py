"""The layout that a video op's output takes from its input."""

import torch
from torch import Tensor


def get_output_format(x: Tensor) -> torch.memory_format:
    """Return channels_last_3d only if `x` is not also contiguous, as axes of size 1 can make it."""
    if not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last_3d):
        return torch.channels_last_3d
    return torch.contiguous_format


def has_adjacent_columns(x: Tensor) -> bool:
    """Return whether PyTorch's convs and norms give a contiguous result for `x`, which may be a view of any rank."""
    return x.is_contiguous() or (x.stride(-1) == 1 and x.shape[-1] > 1 and x.stride(1) > 1)
