"""A MaskedAttentionCall in differentiable PyTorch. 16-bit inputs are computed in float32."""

import torch
from torch import Tensor

from avkernels.kernels.problems.masked_attention import MaskedAttentionCall
from avkernels.kernels.reference.conformer import apply_norm


def attend_with_mask(call: MaskedAttentionCall) -> Tensor:
    def rotate_heads(h: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        if call.cosines is None or call.sines is None:
            return h
        h = apply_norm(h, "none" if weight is None else "rms", weight, None, eps)
        first, second = h.chunk(2, dim=3)
        return h * call.cosines[:, None] + torch.cat([-second, first], dim=3) * call.sines[:, None]

    projected = call.projected.to(torch.promote_types(call.projected.dtype, torch.float32))
    query, key, value = projected.unflatten(2, (3, -1, call.head_size)).permute(2, 0, 3, 1, 4).unbind()
    query, key = (
        rotate_heads(query, call.query_weight, call.query_eps),
        rotate_heads(key, call.key_weight, call.key_eps),
    )
    scores = query @ key.mT * call.head_size**-0.5
    scores = scores if call.mask is None else scores + call.mask.to(scores.dtype)
    has_no_key = scores.isneginf().all(3, keepdim=True)
    y = scores.masked_fill(has_no_key, 0).softmax(3).masked_fill(has_no_key, 0) @ value
    return y.transpose(1, 2).flatten(2).to(call.projected.dtype).contiguous()
