"""The gradients of the conv's weight, of norm + SiLU and of the VAEs' attention, in plain PyTorch."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv3d_weight

from avkernels.kernels.norms import GroupNorm, Norm
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.reference.conv3d import MAX_ELEMENTS, pad_clip

_MAX_SCORES = 2**26


def compute_weight_grad(dy: Tensor, x: Any, cache: Tensor | None, depth: int, options: ConvOptions) -> Tensor:
    """`x` and `cache` are upsampled in space, and have any border that is not zero.

    The result has no particular memory layout, and may have a wider dtype.
    """
    if options.upsample == "space_time":
        x = x.movedim(1, -1).repeat_interleave(2, 1)[:, 1:].movedim(-1, 1)
    clip = pad_clip(x, cache, depth, options._replace(upsample=None))
    padding = (0, 1, 1) if options.space_pad == "zeros" else (0, 0, 0)
    shape, frames = (dy.shape[1], x.shape[1], depth, 3, 3), dy.shape[2]
    chunk_frames = max(1, MAX_ELEMENTS // max(clip.numel() // clip.shape[2], dy.numel() // frames) - 2)
    grads = []
    for start in range(0, frames, chunk_frames):
        chunk, grad = clip[:, :, start : start + chunk_frames + depth - 1], dy[:, :, start : start + chunk_frames]
        grads.append(conv3d_weight(chunk, shape, grad.to(clip.dtype), padding=padding))
    return grads[0] if len(grads) == 1 else torch.stack(grads).sum(0)


def compute_norm_grads(dy: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """Return the gradients of `x`, the scale and the shift, in at least float32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    axes: tuple[int, ...]
    is_unclamped: Tensor | int
    if isinstance(norm, GroupNorm):
        groups, axes = norm.groups, (2, 3, 4, 5)
        grouped = x.unflatten(1, (groups, -1))
        variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
        factor, is_unclamped = (variance + norm.eps).rsqrt(), 1
        normalized = (grouped - mean) * factor
    else:
        groups, axes, floor = 1, (2,), norm.get_min_mean_square(x.shape[1])
        mean_square = x[:, None].square().mean(axes, keepdim=True) + norm.eps
        factor, is_unclamped = mean_square.clamp_min(floor).rsqrt(), mean_square >= floor
        normalized = x[:, None] * factor
    scale, shift = (
        default if vector is None else vector.to(x.dtype).view(groups, -1, 1, 1, 1)
        for vector, default in ((norm.scale, 1), (norm.shift, 0))
    )
    grad = dy.to(x.dtype).unflatten(1, (groups, -1))
    if norm.silu:
        gate = torch.sigmoid(affine := normalized * scale + shift)
        grad = grad * gate * (1 + affine * (1 - gate))
    vector_grads = [each.sum((0, 3, 4, 5)).flatten() for each in (grad * normalized, grad)]
    grad = grad * scale
    dx = grad - normalized * ((grad * normalized).mean(axes, keepdim=True) * is_unclamped)
    if isinstance(norm, GroupNorm):
        dx = dx - grad.mean(axes, keepdim=True)
    return (dx * factor).flatten(1, 2), *vector_grads


def compute_attention_grads(
    dy: Tensor, query: Tensor, key: Tensor, value: Tensor, frame_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Matrix products on blocks of one frame's queries, for several clips at once if they are small.

    PyTorch's own kernel for wide heads adds in no fixed order.
    """
    dtype, scale = torch.promote_types(query.dtype, torch.float32), query.shape[2] ** -0.5

    def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b, out_dtype=dtype) if a.is_cuda and a.itemsize == 2 else a.to(dtype) @ b.to(dtype)

    query_grad, key_grad, value_grad = (each.new_zeros(each.shape, dtype=dtype) for each in (query, key, value))
    frame_count = key.shape[1] // frame_size
    frame_queries = query.shape[1] // frame_count
    clip_count = max(1, _MAX_SCORES // (frame_queries * key.shape[1]))
    for first_clip, frame in itertools.product(range(0, query.shape[0], clip_count), range(frame_count)):
        clips, end = slice(first_clip, first_clip + clip_count), (frame + 1) * frame_queries
        keys = clips, slice((frame + 1) * frame_size)
        row_count = max(1, _MAX_SCORES // keys[1].stop)
        for start in range(frame * frame_queries, end, row_count):
            rows = clips, slice(start, min(start + row_count, end))
            queries, grads, visible_keys = query[rows], dy[rows], key[keys]
            weights = multiply_matrices(queries, visible_keys.mT).mul_(scale).softmax(2)
            value_grad[keys].add_(multiply_matrices(weights.to(dy.dtype).mT, grads))
            products = multiply_matrices(grads, value[keys].mT) * weights
            score_grad = products.addcmul(weights, products.sum(2, keepdim=True), value=-1).to(dy.dtype)
            query_grad[rows] = multiply_matrices(score_grad, visible_keys)
            key_grad[keys].add_(multiply_matrices(score_grad.mT, queries))
    return (query_grad * scale).to(query.dtype), (key_grad * scale).to(key.dtype), value_grad.to(value.dtype)
