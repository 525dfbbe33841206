"""The VAEs' attention and spreading shortcut in plain, differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_MASKED_QUERIES = 8192


def frame_attention(query: Tensor, key: Tensor, value: Tensor, frame_size: int) -> Tensor:
    """Process the queries in blocks of whole frames, since a mask over a large clip would not fit in memory."""
    frame_count = key.shape[1] // frame_size
    frame_queries, frames = query.shape[1] // frame_count, torch.arange(frame_count, device=query.device)
    block_frames, outputs = max(1, MAX_MASKED_QUERIES // frame_size), []
    for start in range(0, frame_count, block_frames):
        end, mask = min(start + block_frames, frame_count), None
        if end - start > 1:
            query_frames = frames[start:end].repeat_interleave(frame_queries)
            mask = query_frames[:, None] >= frames[:end].repeat_interleave(frame_size)
        keys = slice(end * frame_size)
        parts = query[:, None, start * frame_queries : end * frame_queries], key[:, None, keys], value[:, None, keys]
        outputs.append(F.scaled_dot_product_attention(*parts, mask)[:, 0])
    return torch.cat(outputs, 1)


def temporal_attention(qkv: Tensor, heads: int, min_norm: float) -> Tensor:
    """A value that is not finite makes its key NaN, since the mask's zeros would carry it to earlier frames."""
    frames, head_dim = qkv.shape[1], qkv.shape[3] // (3 * heads)
    sequences = qkv.to(torch.promote_types(qkv.dtype, torch.float32)).unflatten(3, (3, heads, head_dim))
    query, key, value = sequences.movedim(1, 4).unbind(2)  # (B, pixels, heads, T, head_dim)
    is_finite = value.isfinite().all(-1, keepdim=True)
    query, key = (F.normalize(each, dim=-1, eps=min_norm) for each in (query, key.where(is_finite, torch.nan)))
    is_later = torch.ones(frames, frames, dtype=torch.bool, device=qkv.device).triu(1)
    weights = (query * head_dim**-0.5 @ key.mT).masked_fill(is_later, -torch.inf).softmax(-1)
    y = weights @ value.where(is_finite, 0)
    return y.movedim(3, 1).flatten(3).to(qkv.dtype).contiguous()


def spread_channels(x: Tensor, channels: int, frames: int) -> Tensor:
    copies = x.repeat_interleave(4 * frames * channels // x.shape[4], 4)
    blocks = copies.unflatten(4, (channels, frames, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return blocks.flatten(5, 6).flatten(3, 4).flatten(1, 2)
