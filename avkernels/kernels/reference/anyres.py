"""AnyRes tiles and thumbnail, in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avkernels.kernels.reference.normalize import compute_scale_and_shift, make_channel_vector, normalize_pixels


def split_images(
    pixels: Tensor, mean: Tensor | Sequence[float], std: Tensor | Sequence[float], gh: int, gw: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    batch, tile_size = pixels.shape[0], pixels.shape[1] // gh
    scale, shift = compute_scale_and_shift(
        make_channel_vector(mean, pixels.device), make_channel_vector(std, pixels.device)
    )
    tiles = pixels.reshape(batch, gh, tile_size, gw, tile_size, 3).permute(0, 1, 3, 5, 2, 4).flatten(1, 2)
    sums = pixels.reshape(batch, tile_size, gh, tile_size, gw, 3).sum((2, 4), dtype=torch.float32).movedim(-1, 1)
    return normalize_pixels(tiles, scale, shift, dtype), normalize_pixels(sums, scale / (gh * gw), shift, dtype)
