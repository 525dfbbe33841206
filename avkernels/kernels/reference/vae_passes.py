"""The VAEs' pixel shuffles and spatial modulation in plain, differentiable PyTorch, on (B, T, H, W, C) tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpack_voxels(x: Tensor, shortcut: Tensor | None, time: int, space: int, dropped_frames: int) -> Tensor:
    if shortcut is not None:
        x = x + shortcut.repeat(1, 1, 1, 1, x.shape[4] // shortcut.shape[4])
    blocks = x.unflatten(4, (-1, time, space, space)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return blocks.flatten(5, 6).flatten(3, 4).flatten(1, 2)[:, dropped_frames:]


def pack_voxels(x: Tensor, shortcut: Tensor | None, time: int, space: int, repeated_frames: int) -> Tensor:
    def move_to_channels(clip: Tensor) -> Tensor:
        clip = torch.cat([*[clip[:, :1]] * repeated_frames, clip], 1) if repeated_frames else clip
        blocks = clip.unflatten(3, (-1, space)).unflatten(2, (-1, space)).unflatten(1, (-1, time))
        return blocks.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)

    if shortcut is None:
        return move_to_channels(x)
    groups = move_to_channels(shortcut).unflatten(4, (-1, shortcut.shape[4] // x.shape[4]))
    return (move_to_channels(x) + groups.mean(5, dtype=torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def modulate_silu(x: Tensor, scale: Tensor, shift: Tensor, coefficients: Tensor | None) -> Tensor:
    normalized = x
    if coefficients is not None:
        mean, factor, offset = coefficients[:, :, None, None, None].unbind(1)
        normalized = (x - mean) * factor + offset
    blocks = normalized.unflatten(3, (scale.shape[3], -1)).unflatten(2, (scale.shape[2], -1))
    scale, shift = (t[:, :, :, None, :, None].to(torch.promote_types(x.dtype, torch.float32)) for t in (scale, shift))
    return F.silu(blocks * scale + shift).to(x.dtype).reshape(x.shape)


def make_patches(x: Tensor, patch_size: int, dtype: torch.dtype) -> Tensor:
    patches = x.unflatten(4, (-1, patch_size)).unflatten(3, (-1, patch_size)).permute(0, 2, 3, 5, 1, 6, 4)
    return patches.to(dtype, copy=True, memory_format=torch.contiguous_format).flatten(4)


def allocate_frames(x: Tensor, patch_size: int, dtype: torch.dtype) -> Tensor:
    batch, channels, frames, height, width = x.shape
    shape = batch, channels // patch_size**2, frames, height * patch_size, width * patch_size
    memory_format = torch.channels_last_3d if dtype == torch.uint8 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory_format)


def make_frames(x: Tensor, patch_size: int, clamps: bool, dtype: torch.dtype) -> Tensor:
    y = x.unflatten(1, (-1, patch_size, patch_size)).permute(0, 1, 4, 5, 3, 6, 2).flatten(5, 6).flatten(3, 4)
    y = y.clamp(-1, 1) if clamps else y
    if dtype == torch.uint8:
        return (y.float() * 127.5 + 128).nan_to_num().to(dtype, memory_format=torch.channels_last_3d)
    return y.to(dtype, copy=True, memory_format=torch.contiguous_format)
