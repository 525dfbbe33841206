"""The conv's formula in fp64, as one matrix product per tap."""

import itertools

import torch


def _get_source_index(index, size, pad):
    """Return the index that a padded index reads, or None for zero padding."""
    if 0 <= index < size:
        return index
    below = index < 0
    return {"zeros": None, "replicate": 0 if below else size - 1, "reflect": 1 if below else size - 2}[pad]


def _select_with_zeros(tensor, axis, indices):
    kept = torch.tensor([position for position, index in enumerate(indices) if index is not None], dtype=torch.long)
    read = torch.tensor([index for index in indices if index is not None], dtype=torch.long)
    zeros = tensor.new_zeros(*tensor.shape[:axis], len(indices), *tensor.shape[axis + 1 :])
    return zeros.index_add(axis, kept.to(tensor.device), tensor.index_select(axis, read.to(tensor.device)))


def compute_expected_strided(x, weight, bias=None, *, time_stride=1, leading_padding=1, **options):
    first = 1 - leading_padding
    return compute_expected(x, weight, bias, **options)[:, :, ::time_stride, first::2, first::2]


def compute_expected(
    x, weight, bias=None, *, cache=None, residual=None, time_pad="zeros", space_pad="zeros", causal=True, upsample=None
):
    frames = x.shape[2] if upsample != "space_time" else 2 * x.shape[2] - 1
    clip = x.double()
    if upsample == "space_time":
        clip = _select_with_zeros(clip, 2, [0, *(frame for frame in range(1, x.shape[2]) for _ in range(2))])
    if cache is not None:
        clip = torch.cat([cache.double(), clip], 2)
    if upsample:
        for axis in (3, 4):
            clip = _select_with_zeros(clip, axis, [index // 2 for index in range(2 * clip.shape[axis])])

    depth, (length, height, width) = weight.shape[2], clip.shape[2:]
    start = length - frames - (0 if depth == 1 else 2 if causal else 1)
    clip = _select_with_zeros(
        clip, 2, [_get_source_index(start + step, length, time_pad) for step in range(frames + depth - 1)]
    )
    clip = _select_with_zeros(clip, 3, [_get_source_index(row, height, space_pad) for row in range(-1, height + 1)])
    clip = _select_with_zeros(clip, 4, [_get_source_index(column, width, space_pad) for column in range(-1, width + 1)])

    y = 0 if bias is None else bias.double()[:, None, None, None]
    for t, h, w in itertools.product(range(depth), range(3), range(3)):
        window = clip[:, :, t : t + frames, h : h + height, w : w + width]
        y = y + torch.einsum("bcthw,oc->bothw", window, weight[:, :, t, h, w].double())
    return y if residual is None else y + residual.double()
