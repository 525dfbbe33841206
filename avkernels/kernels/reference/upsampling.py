"""The upsampling conv of kernels/upsampling.py in plain, differentiable PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.reference.vae_layers import spread_channels


def run_upsampling_conv(
    x: Tensor,
    matrix: Tensor,
    input_scales: Tensor | None,
    output_scales: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shortcut: Tensor | None,
    time_factor: int,
) -> Tensor:
    weight = (matrix.unflatten(0, (9, -1)).permute(1, 2, 0) if weight is None else weight).unflatten(2, (3, 3))
    frames = x.flatten(0, 1).repeat_interleave(2, 1).repeat_interleave(2, 2).movedim(-1, 1)
    y = F.conv2d(frames, weight, bias, padding=1).movedim(1, -1).unflatten(0, x.shape[:2])
    if shortcut is not None:
        y = y + spread_channels(shortcut, y.shape[4], time_factor)[:, time_factor * shortcut.shape[1] - x.shape[1] :]
    return y.contiguous()
