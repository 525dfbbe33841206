"""Resampling with shortcuts, convolutions along time and row-wise norms, on channels-last clips."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.integrations.vae import layers
from avkernels.integrations.vae.frame_cache import KeyedFrameCache, copy_last_frames
from avkernels.integrations.vae.steps import Layer, Step
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.vae_blocks import add_pooled, time_conv
from avkernels.ops.vae_layers import spread_channels


@dataclass
class HostFrameCache(KeyedFrameCache):
    """It reads `entries[key]` only when its conv runs, so that each old entry is freed as it is replaced.

    The host stores `copy_frames(frames)`, which may pad or upsample them. `index` selects their own rows and columns.
    """

    copy_frames: Layer
    index: slice

    def update_frames(self, x: Tensor) -> Tensor | None:
        stored = self.entries[self.key]
        previous = None if stored is None else stored[..., self.index, self.index].to(x.dtype)
        last_frames = x[:, :, -2:] if x.shape[2] > 1 else copy_last_frames(previous, x)
        self.entries[self.key] = self.copy_frames(last_frames).to(self.dtype)
        return previous


def pad_frames(mode: str, leading_padding: int, x: Tensor) -> Tensor:
    """Add a last row and column, and `leading_padding` first ones. `F.pad` would move one element at a time."""
    frames = layers.view_as_vectors(x.movedim(1, -1))
    if mode == "zeros":
        return F.pad(frames, (0, 0, *(leading_padding, 1) * 2)).contiguous().view(x.dtype).movedim(-1, 1)
    for axis in (2, 3):
        frames = torch.cat([frames.narrow(axis, 0, leading_padding), frames, frames.narrow(axis, -1, 1)], axis)
    return frames.contiguous().view(x.dtype).movedim(-1, 1)


def view_as_rows(x: Tensor) -> Tensor:
    """Return (B, T * H * W, C)."""
    return x.flatten(2).mT


def view_as_clip(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(like.shape[0], *like.shape[2:], -1).movedim(-1, 1)


def normalize_voxels(options: dict[str, Any], x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`options` are those of `transform_rows`."""
    residual = None if residual is None else view_as_rows(residual)
    return view_as_clip(transform_rows(view_as_rows(x), residual=residual, **options), x)


def convolve_frames(
    weights: layers.Weights, x: Tensor, residual: Tensor | None = None, padding: int | None = None, stride: int = 1
) -> Tensor:
    """A Kx1x1 convolution after `padding` copies of the first frame, by default K - 1."""
    weight, bias = layers.load_weights(weights, x)
    residual = None if residual is None else residual.flatten(3).movedim(1, -1)
    padding = weight.flatten(2).shape[2] - 1 if padding is None else padding
    y = time_conv(x.flatten(3).movedim(1, -1), weight.flatten(2), bias, residual, padding, stride)
    return y.unflatten(2, x.shape[3:]).movedim(-1, 1)


def double_frames(x: Tensor, single_count: int = 0) -> Tensor:
    """Repeat each frame, except for the first `single_count`."""
    frames = layers.view_as_vectors(x.movedim(1, -1))
    copies = [frame for index, frame in enumerate(frames.split(1, 1)) for _ in range(1 if index < single_count else 2)]
    return torch.cat(copies, 1).view(x.dtype).movedim(-1, 1)


def interpolate_frames(*segments: Tensor) -> Tensor:
    """Double the frame count of each segment by linear interpolation, and concatenate them."""
    outputs = []
    for frames in [segment.movedim(1, -1) for segment in segments]:
        blends = [torch.lerp(frames[:, :-1], frames[:, 1:], weight).unbind(1) for weight in (0.25, 0.75)]
        outputs += [frames[:, 0], *[frame for pair in zip(*blends, strict=True) for frame in pair], frames[:, -1]]
    return torch.stack(outputs, 1).movedim(-1, 1)


def average_frame_pairs(x: Tensor, single_count: int) -> Tensor:
    """The first `single_count` frames stay as they are, and a last one without a partner is dropped."""
    first, rest = x.movedim(1, -1).tensor_split([single_count], 1)
    means = torch.lerp(rest[:, :-1:2], rest[:, 1::2], 0.5)
    return (torch.cat([first, means], 1) if single_count else means).movedim(-1, 1)


def spread_voxels(channels: int, x: Tensor) -> Tensor:
    """The pixel shuffle of `x` with repeated channels. If `x` has `channels` channels, that is nearest upsampling."""
    return spread_channels(x.movedim(1, -1), channels, 1).movedim(-1, 1)


def _add_pooled_frames(x: Tensor, shortcut: Tensor) -> Tensor:
    y = add_pooled(x.movedim(1, -1).flatten(0, 1), shortcut.movedim(1, -1).flatten(0, 1))
    return y.unflatten(0, (x.shape[0], -1)).movedim(-1, 1)


def make_pooled_downsampler(weights: layers.Weights, **options: Any) -> list[Step]:
    """A conv of stride 2, plus its input's pixel unshuffle averaged over runs of channels."""
    return [Step(lambda x: _add_pooled_frames(layers.halve_frame_size(weights, x, **options), x))]


def make_spread_upsampler(weights: layers.Weights, space_pad: str = "zeros") -> list[Step]:
    """Nearest upsampling and a conv, plus `spread_voxels` of the input."""
    conv = layers.Conv(weights, upsample="space", space_pad=space_pad)
    return [Step(conv, save_count=1, skip=partial(spread_voxels, weights[0].shape[0]))]
