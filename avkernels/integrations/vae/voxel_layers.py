"""Mochi's layers that are linear layers over voxels: attention along time, and convs whose windows do not overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.integrations.vae.layers import Weights, load_weights
from avkernels.integrations.vae.resampling import view_as_clip, view_as_rows
from avkernels.ops.linear import apply_linear
from avkernels.ops.vae_layers import temporal_attention
from avkernels.ops.vae_passes import pack_voxels


def project_rows(layers: Sequence[Weights], x: Tensor, residual: Tensor | None = None) -> Tensor:
    """Return the layers' outputs for (B, rows, C), concatenated along the channels, plus `residual`."""
    weights, biases = zip(*[load_weights(layer, x) for layer in layers], strict=True)
    weights = tuple([weight if weight.dim() == 2 else weight.flatten(1) for weight in weights])
    tensors = [each for each in (x, residual, *weights, *biases) if each is not None]
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):  # its derivatives are slow
        return apply_linear(x, weights, biases, residual=residual)
    outputs = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
    return y if residual is None else y + residual


def project_voxels(weights: Weights, x: Tensor) -> Tensor:
    """In float32 this is faster than `Pointwise`, whose product does not use the tensor cores."""
    return view_as_clip(project_rows([weights], view_as_rows(x)), x)


@dataclass
class TemporalAttention:
    """Causal attention over each pixel's frames. `projections` give the queries, keys and values."""

    projections: Sequence[Weights]
    output: Weights
    heads: int
    min_norm: float

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        rows = project_rows(self.projections[2:] if frames == 1 else self.projections, view_as_rows(x))
        if frames > 1:
            qkv = rows.view(batch, frames, height * width, -1)
            rows = temporal_attention(qkv, self.heads, self.min_norm).flatten(1, 2)
        return view_as_clip(project_rows([self.output], rows, view_as_rows(residual)), x)


def convolve_blocks(weights: Weights, x: Tensor, repeated_frames: int) -> Tensor:
    """A conv whose stride is its kernel size, on `x` after `repeated_frames` copies of its first frame."""
    (time, space), (frames, height, width) = weights[0].shape[2:4], x.shape[2:]
    extents = frames - (frames + repeated_frames) % time, height - height % space, width - width % space
    if extents != (frames, height, width):
        x = x[:, :, : extents[0], : extents[1], : extents[2]]
    blocks = pack_voxels(x.movedim(1, -1), None, time, space, repeated_frames)
    return project_voxels(weights, blocks.movedim(-1, 1))
