"""The ops of `ops/vae_blocks.py` in plain, differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None, input_bias: Tensor | None, is_gated: bool) -> Tensor:
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    h = h if input_bias is None else h + input_bias
    weights = weight.to(h.dtype), None if bias is None else bias.to(h.dtype)
    h = F.conv2d((F.silu(h) if is_gated else h).movedim(3, 1), *weights, padding="same", groups=len(weight))
    if is_gated:
        value, gate = h.chunk(2, 1)
        h = value * F.silu(gate)
    return h.movedim(1, 3).to(x.dtype).contiguous()


def linear_attention(x: Tensor, projection: Tensor | None, head_size: int, eps: float) -> Tensor:
    dtype, groups = torch.promote_types(x.dtype, torch.float32), x.unflatten(2, (-1, 3, head_size))
    if projection is not None:
        groups = torch.einsum("bnhpi,hpoi->bnhpo", groups, projection.reshape(-1, 3, head_size, head_size))
    query, key, value = groups.to(dtype).transpose(1, 2).unbind(3)
    query, key = query.relu(), key.relu()
    y = query @ (key.mT @ value) / (query @ key.sum(2).unsqueeze(3) + eps)
    return y.transpose(1, 2).flatten(2).to(x.dtype).contiguous()


def time_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, padding: int, stride: int
) -> Tensor:
    padded = torch.cat([*[x[:, :1]] * padding, x], 1)
    y = F.conv2d(padded.movedim(3, 1), weight.unsqueeze(3), bias, (stride, 1)).movedim(1, 3)
    return (y if residual is None else y + residual).contiguous()


def add_pooled(x: Tensor, shortcut: Tensor) -> Tensor:
    packed = F.pixel_unshuffle(shortcut.movedim(3, 1), 2).movedim(1, 3)
    means = packed.unflatten(3, (x.shape[3], -1)).mean(4, dtype=torch.promote_types(x.dtype, torch.float32))
    return (x + means).to(x.dtype).contiguous()
