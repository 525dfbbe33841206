"""Relative-position attention in differentiable PyTorch, a block of queries at a time."""

import torch
from torch import Tensor

from avkernels.kernels.problems.attention import AttentionCall

_BLOCK_QUERIES = 512


def relative_position_attention(call: AttentionCall) -> Tensor:
    if call.offsets is None:
        return _add_padding_outputs(call, _attend_dense(call))
    rows, is_inside = _list_packed_rows(call)
    query, key, value = (tensor[0][rows] for tensor in call[:3])
    key_mask = None if call.key_mask is None else call.key_mask[0][rows]
    lengths = is_inside.sum(1) if call.lengths is None else call.lengths
    dense = _attend_dense(call._replace(query=query, key=key, value=value, key_mask=key_mask, lengths=lengths))
    return _add_padding_outputs(call, dense[_locate_rows(call)][None])


def _add_padding_outputs(call: AttentionCall, output: Tensor) -> Tensor:
    """Apply `call.padding_weights` to an `output` whose padded queries hold zeros."""
    if call.padding_weights is None or call.lengths is None:
        return output
    weights, value = call.padding_weights, call.value
    if call.offsets is None:
        utterances, frames = (torch.arange(size, device=value.device) for size in value.shape[:2])
        utterances = utterances[:, None]
    else:
        (rows, is_inside), (utterances, frames) = _list_packed_rows(call), _locate_rows(call)
        weights, value = weights[0][rows] * is_inside, value[0][rows]
    weights = weights[..., None, None]
    sums = (value.where(weights != 0, 0) * weights).sum(1).to(output.dtype)
    return torch.where((frames >= call.lengths[utterances])[..., None, None], sums[utterances], output).contiguous()


def _list_packed_rows(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Return the (B, T) row of each frame, and whether that belongs to the frame's utterance."""
    assert call.offsets is not None
    rows = call.offsets[:-1, None] + torch.arange(call.frame_count, device=call.offsets.device)
    return rows.clamp_max(call.query.shape[1] - 1), rows < call.offsets[1:, None]


def _locate_rows(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Return each packed row's utterance and frame."""
    assert call.offsets is not None
    rows = torch.arange(call.query.shape[1], device=call.offsets.device)
    utterances = (rows[:, None] >= call.offsets[1:-1]).sum(1)
    return utterances, (rows - call.offsets[utterances]).clamp(0, call.frame_count - 1)


def _attend_dense(call: AttentionCall) -> Tensor:
    batch, frame_count = call.query.shape[:2]
    dtype = torch.promote_types(call.query.dtype, torch.float32)
    frames = torch.arange(frame_count, device=call.query.device)
    is_valid = frames < (frames.new_full((batch,), frame_count) if call.lengths is None else call.lengths)[:, None]
    # Padding may hold NaN, which a zero probability would not remove.
    query, key, value = (t.to(dtype).where(is_valid[..., None, None], 0).transpose(1, 2) for t in call[:3])
    content_query, position_query = (
        (query if bias is None else query + bias[:, None]) * call.scale
        for bias in (call.content_bias, call.position_bias)
    )
    window, is_key = call.get_window(), is_valid if call.key_mask is None else is_valid & call.key_mask

    def attend_block(start: int, stop: int) -> Tensor:
        first, end = max(window.get_key_range(start)[0], 0), min(window.get_key_range(stop - 1)[1], frame_count)
        query_indices, key_indices = frames[start:stop, None], frames[first:end]
        distances = torch.arange(first - stop + 1, end - start, device=frames.device)
        positions = call.positions[(distances + call.center).clamp(0, call.positions.shape[0] - 1)].to(dtype)
        by_distance = torch.einsum("bhid,rhd->bhir", position_query[:, :, start:stop], positions)
        scores = content_query[:, :, start:stop] @ key[:, :, first:end].mT
        scores = scores + by_distance.gather(3, (key_indices - query_indices - (first - stop + 1)).expand_as(scores))
        low, high = window.get_key_range(query_indices)
        is_visible = (key_indices >= low) & (key_indices < high) & is_key[:, None, None, first:end]
        # A query with no visible key sees all of them, so that its softmax and its derivative stay finite.
        has_key = is_visible.any(-1, keepdim=True)
        probabilities = scores.where(is_visible | ~has_key, -torch.inf).softmax(-1)
        return (probabilities @ value[:, :, first:end]).where(has_key, 0).transpose(1, 2)

    if frame_count == 0:
        return query.transpose(1, 2).to(call.query.dtype).contiguous()
    block_count = (frame_count + _BLOCK_QUERIES - 1) // _BLOCK_QUERIES
    starts = [index * _BLOCK_QUERIES for index in range(block_count)]
    output = torch.cat([attend_block(*bounds) for bounds in zip(starts, [*starts[1:], frame_count], strict=True)], 1)
    return output.where(is_valid[..., None, None], 0).to(call.query.dtype).contiguous()
