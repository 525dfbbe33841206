"""A LocalAttentionCall in differentiable PyTorch. 16-bit inputs are computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.local_attention import LocalAttentionCall
from avkernels.kernels.reference.rowwise import apply_limits


def attend_locally(call: LocalAttentionCall) -> Tensor:
    dtype, (_, frame_count, *_) = torch.promote_types(call.query.dtype, torch.float32), call.query.shape
    sizes = call.block_count, call.block_size, call.context_size
    blocks, queries, keys = (torch.arange(size, device=call.query.device) for size in sizes)

    def gather_blocks(frames: Tensor, offsets: Tensor) -> Tensor:
        padded = F.pad(frames, (0, 0) * (frames.dim() - 2) + (call.left, call.context_size))
        return padded[:, blocks[:, None] * call.block_size + offsets]

    query = apply_limits(call.query.to(dtype), call.query_min, call.query_max) * call.query_scale
    query = query * F.softplus(call.channel_scales.to(dtype)) * (1 if call.query_factor is None else call.query_factor)
    query = gather_blocks(query, queries + call.left)
    key = gather_blocks(apply_limits(call.key.to(dtype), call.key_min, call.key_max), keys) * call.key_scale
    value = gather_blocks(apply_limits(call.value.to(dtype), call.value_min, call.value_max), keys)
    positions = F.pad(call.positions.to(dtype), (0, 0, 0, 0, call.block_size, call.context_size))
    scores = torch.einsum("buwhd,buchd->bhuwc", query, key)
    scores = scores + torch.einsum("buwhd,wchd->bhuwc", query, positions[keys - queries[:, None] + call.block_size])
    scores = (scores / call.softcap).tanh() * call.softcap
    if call.is_visible is not None:
        scores = scores.where(call.is_visible[:, None], call.masked_score)
    if call.is_padding is not None:
        scores = scores.where(gather_blocks(~call.is_padding, keys)[:, None, :, None], call.masked_score)
    output = torch.einsum("bhuwc,buchd->buwhd", scores.softmax(-1), value)
    return output.flatten(1, 2)[:, :frame_count].to(call.query.dtype).contiguous()
