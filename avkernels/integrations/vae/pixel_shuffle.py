"""Resampling that moves values between channels and voxels, on channels-last tensors.

In `pack_clip` and `unpack_clip` (LTX, Mochi) a block's voxels are adjacent channels. In the others (HunyuanVideo 1.5)
a voxel's channels are adjacent.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from avkernels.integrations.vae import layers
from avkernels.ops.vae_passes import pack_voxels, unpack_voxels


def unpack_clip(x: Tensor, shortcut: Tensor | None, time: int, space: int, dropped_frames: int = 0) -> Tensor:
    shortcut = None if shortcut is None else shortcut.movedim(1, -1)
    return unpack_voxels(x.movedim(1, -1), shortcut, time, space, dropped_frames).movedim(-1, 1)


def pack_clip(x: Tensor, shortcut: Tensor | None, time: int, space: int, repeated_frames: int = 0) -> Tensor:
    shortcut = None if shortcut is None else shortcut.movedim(1, -1)
    return pack_voxels(x.movedim(1, -1), shortcut, time, space, repeated_frames).movedim(-1, 1)


def move_to_voxels(x: Tensor, frames: int) -> Tensor:
    """Each voxel's channels as a block of `frames` x 2 x 2 voxels."""
    blocks = x.movedim(1, -1).unflatten(4, (frames, 2, 2, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
    return layers.make_contiguous(blocks).flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def move_to_channels(x: Tensor, frames: int) -> Tensor:
    """The inverse of `move_to_voxels`."""
    blocks = x.movedim(1, -1).unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).unflatten(1, (-1, frames))
    return layers.make_contiguous(blocks.permute(0, 1, 3, 5, 2, 4, 6, 7)).flatten(4).movedim(-1, 1)


def repeat_channels(channels: int, x: Tensor) -> Tensor:
    if (count := channels // x.shape[1]) == 1:
        return x
    return x.movedim(1, -1).unsqueeze(5).expand(-1, -1, -1, -1, -1, count).flatten(4).movedim(-1, 1)


def average_channels(channels: int, x: Tensor) -> Tensor:
    if channels == x.shape[1]:
        return x
    groups = x.movedim(1, -1).unflatten(4, (channels, -1))
    is_pair = groups.shape[5] == 2  # for which PyTorch's reduction is slow
    return (torch.lerp(groups[..., 0], groups[..., 1], 0.5) if is_pair else groups.mean(5)).movedim(-1, 1)


def _append_later_frames(first: Tensor, x: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Time is resampled from the second frame on."""
    clip = first if x.shape[2] == 1 else torch.cat([first, convert(x[:, :, 1:])], 2)
    return clip.contiguous(memory_format=layers.CHANNELS_LAST)


def upsample_clip(channels: int, x: Tensor) -> Tensor:
    return _append_later_frames(move_to_voxels(x[:, :, :1], 1)[:, :channels], x, lambda later: move_to_voxels(later, 2))


def upsample_shortcut(channels: int, x: Tensor) -> Tensor:
    first = repeat_channels(channels, move_to_voxels(x[:, :, :1], 1))
    return _append_later_frames(first, x, lambda later: repeat_channels(channels, move_to_voxels(later, 2)))


def downsample_clip(x: Tensor) -> Tensor:
    first = move_to_channels(x[:, :, :1], 1)
    return _append_later_frames(torch.cat([first, first], 1), x, lambda later: move_to_channels(later, 2))


def downsample_shortcut(channels: int, x: Tensor) -> Tensor:
    first = average_channels(channels, move_to_channels(x[:, :, :1], 1))
    return _append_later_frames(first, x, lambda later: average_channels(channels, move_to_channels(later, 2)))
