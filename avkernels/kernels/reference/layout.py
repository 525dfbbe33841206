"""NCDHW to NDHWC and back, in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def to_ndhwc(x: Tensor) -> Tensor:
    voxels, padding = x.movedim(1, -1), -x.shape[1] % 8
    if padding:
        return F.pad(voxels, (0, padding)).contiguous()
    return voxels.clone(memory_format=torch.contiguous_format)


def to_ncdhw(g: Tensor, channels: int) -> Tensor:
    return g[..., :channels].movedim(-1, 1).clone(memory_format=torch.contiguous_format)


def conv3d_layout_transform(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return to_ndhwc(x), to_ncdhw(g, x.shape[1])
