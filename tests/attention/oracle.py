"""Inputs, and the definition in float64, one query at a time."""

import torch


def make_inputs(batch, frame_count, head_count, head_size, dtype, device, position_count=None):
    generator = torch.Generator().manual_seed(frame_count)
    shape, head_shape = (batch, frame_count, head_count, head_size), (head_count, head_size)
    row_count = position_count or max(2 * frame_count - 1, 0)
    shapes = {"query": shape, "key": shape, "value": shape, "positions": (row_count, *head_shape)}
    inputs = {name: torch.randn(size, generator=generator) for name, size in shapes.items()}
    inputs |= {name: torch.randn(head_shape, generator=generator) / 2 for name in ("content_bias", "position_bias")}
    return {name: tensor.to(device, dtype) for name, tensor in inputs.items()}


def compute_expected(
    query,
    key,
    value,
    positions,
    content_bias=None,
    position_bias=None,
    lengths=None,
    key_mask=None,
    context=(None, None),
    chunk_size=1,
    center=None,
    scale=None,
):
    batch, frame_count, _, head_size = query.shape
    device, (query, key, value, positions) = query.device, (t.double().cpu() for t in (query, key, value, positions))
    content_bias, position_bias = (0 if t is None else t.double().cpu() for t in (content_bias, position_bias))
    center, scale = frame_count - 1 if center is None else center, scale or head_size**-0.5
    left, right = (frame_count if side is None else min(side, frame_count) for side in context)
    output = torch.zeros_like(query)
    for b, length in enumerate([frame_count] * batch if lengths is None else lengths.clamp(0, frame_count).tolist()):
        for i in range(length):
            chunk_distances = torch.arange(length) // chunk_size - i // chunk_size
            j = torch.arange(length)[(chunk_distances >= -left) & (chunk_distances <= right)]
            j = j if key_mask is None else j[key_mask.cpu()[b, j]]
            rows = positions[(center + j - i).clamp(0, len(positions) - 1)]
            scores = ((query[b, i] + content_bias) * key[b, j] + (query[b, i] + position_bias) * rows).sum(-1)
            output[b, i] = ((scores * scale).softmax(0)[..., None] * value[b, j]).sum(0)
    return output.to(device)
