"""Upsampling and padding of each frame of (B, C, T, H, W), and the adjoint, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_frames(x: Tensor, pad: str | None, scale: int, memory_format: torch.memory_format) -> Tensor:
    """Repeat each pixel `scale` times along H and W, and add a border of one pixel unless `pad` is None."""
    y = x if scale == 1 else x.repeat_interleave(scale, 3).repeat_interleave(scale, 4)
    y = y if pad is None else F.pad(y, (1, 1, 1, 1, 0, 0), "constant" if pad == "zeros" else pad)
    return y.contiguous(memory_format=memory_format)


def fold_frames(grad: Tensor, pad: str | None, scale: int, memory_format: torch.memory_format) -> Tensor:
    """Return the gradient of the input of `pad_frames`, for a `pad` that is not "zeros"."""
    result, inset = grad, int(pad == "reflect")
    for axis in (3, 4) if pad else ():
        padded, result = result, result.narrow(axis, 1, result.shape[axis] - 2).clone()
        result.select(axis, inset).add_(padded.select(axis, 0))
        result.select(axis, -1 - inset).add_(padded.select(axis, -1))
    if scale != 1:
        result = torch.sum(result.unflatten(4, (-1, scale)).unflatten(3, (-1, scale)), (4, 6))
    return result.contiguous(memory_format=memory_format)
