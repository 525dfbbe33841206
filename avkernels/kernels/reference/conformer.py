"""The Conformer convolution module in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.conformer_call import SWOOSH_OFFSET, SWOOSH_SLOPE, ConformerCall


def conformer_conv_module(call: ConformerCall) -> Tensor | tuple[Tensor, Tensor]:
    """Return the output, and the next cache if the call has one. 16-bit inputs are computed in float32."""
    call = call.mask_unused_rows()
    x, taps = call.x, call.dw.shape[-1]
    compute_dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        h = apply_norm(x.to(compute_dtype), call.pre_norm, call.ln_w, call.ln_b, call.eps)
        h = mask_padding_frames(F.glu(apply_linear(h, call.w1, call.b1)), call.lengths, call.mask)
        if call.cache is None:
            h, cache = F.pad(h, (0, 0, call.left, taps - 1 - call.left)), None
        else:
            h = torch.cat([call.cache.to(compute_dtype), h], dim=1)
            cache = get_last_frames(h, taps - 1, call.lengths).to(x.dtype).contiguous()
        h = add_bias(apply_depthwise_conv(h, call.dw.flatten(1).to(compute_dtype)), call.dw_bias)
        if call.bn_mean is not None and call.bn_var is not None:
            h = (h - call.bn_mean.to(compute_dtype)) * torch.rsqrt(call.bn_var.to(compute_dtype) + call.mid_eps)
        h = apply_norm(h, call.mid_norm, call.bn_w, call.bn_b, call.mid_eps)
        h = apply_linear(apply_activation(h, call.activation), call.w2, call.b2)
        y = (h + x if call.residual else h).to(x.dtype).contiguous()
    return y if cache is None else (y, cache)


def apply_norm(h: Tensor, norm_kind: str, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if norm_kind == "layer":
        h = F.layer_norm(h, h.shape[-1:], eps=eps)
    elif norm_kind == "rms":
        h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return add_bias(h if weight is None else h * weight.to(h.dtype), bias)


def add_bias(h: Tensor, bias: Tensor | None) -> Tensor:
    return h if bias is None else h + bias.to(h.dtype)


def apply_linear(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(h, weight.flatten(1).to(h.dtype), None if bias is None else bias.to(h.dtype))


def mask_padding_frames(h: Tensor, lengths: Tensor | None, mask: Tensor | None) -> Tensor:
    if lengths is not None:
        mask = torch.arange(h.shape[1], device=h.device) < lengths[:, None]
    return h if mask is None else torch.where(mask[..., None], h, 0)


def get_last_frames(h: Tensor, count: int, lengths: Tensor | None) -> Tensor:
    """Return the last `count` valid frames of `h`, which is `count` cached frames and a chunk of `lengths` frames."""
    chunk_frames = h.shape[1] - count
    if lengths is None:
        return h[:, chunk_frames:]
    frames = lengths.clamp(0, chunk_frames)[:, None] + torch.arange(count, device=h.device)
    return h.gather(1, frames[..., None].expand(-1, -1, h.shape[2]))


def apply_depthwise_conv(padded: Tensor, dw: Tensor) -> Tensor:
    if padded.shape[1] < dw.shape[1]:
        return padded[:, :0] * dw[:, 0]  # conv1d rejects an empty output
    return F.conv1d(padded.mT, dw[:, None], groups=dw.shape[0]).mT


def apply_activation(h: Tensor, activation: str) -> Tensor:
    if activation == "swoosh_r":
        return F.softplus(h - 1) - SWOOSH_SLOPE * h - SWOOSH_OFFSET
    return h if activation == "none" else getattr(F, activation)(h)
