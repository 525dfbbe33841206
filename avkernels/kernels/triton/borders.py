"""Upsampling and padding of each frame, and the adjoint, for the gradients of a conv. See reference/borders.py.

A contiguous or channels-last tensor is a sequence of images, whose pixels have one value or all channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.triton.launch import launch_kernel

_TILE_ELEMENTS = 2048


def pad_frames(x: Tensor, pad: str | None, scale: int, memory_format: torch.memory_format) -> Tensor:
    return _map_frames(
        _pad_kernel, x, [size * scale + 2 * bool(pad) for size in x.shape[3:]], pad, scale, memory_format
    )


def fold_frames(grad: Tensor, pad: str | None, scale: int, memory_format: torch.memory_format) -> Tensor:
    return _map_frames(
        _fold_kernel, grad, [(size - 2 * bool(pad)) // scale for size in grad.shape[3:]], pad, scale, memory_format
    )


def _map_frames(
    kernel: Any, source: Tensor, frame_size: list[int], pad: str | None, scale: int, memory_format: torch.memory_format
) -> Tensor:
    batch, channels, frames, *_ = source.shape
    source = source.contiguous(memory_format=memory_format)
    shape = batch, channels, frames, *frame_size
    target = torch.empty(shape, dtype=source.dtype, device=source.device, memory_format=memory_format)
    pixel_size = 1 if memory_format == torch.contiguous_format else channels
    block_values = min(pixel_size & -pixel_size if pixel_size % 16 == 0 else round_up_to_power_of_2(pixel_size), 128)
    block_pixels = _TILE_ELEMENTS // max(block_values, 4)
    tiles = ceil_div(frame_size[0] * frame_size[1], block_pixels) * ceil_div(pixel_size, block_values)
    values = *frame_size, tiles, pixel_size, pad, scale, block_pixels, block_values
    launch_kernel(kernel, (batch * frames * channels // pixel_size * tiles,), (source, target), values)
    return target


@triton.jit
def _locate_tile(height, width, tiles, PIXEL_SIZE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_V: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the image, the rows and columns, the indices within a pixel, and their mask and offsets in the target."""
    image, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    pixel = (tile // tl.cdiv(PIXEL_SIZE, BLOCK_V) * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    index = (tile % tl.cdiv(PIXEL_SIZE, BLOCK_V) * BLOCK_V + tl.arange(0, BLOCK_V))[None, :]
    row, offset = pixel // width, (image * height * width + pixel) * PIXEL_SIZE + index
    return image, row, pixel % width, index, (row < height) & (index < PIXEL_SIZE), offset


@triton.jit
def _find_source(position, padded_size, PAD: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the position that a padded position copies."""
    if PAD is None:
        return position
    else:
        inset: tl.constexpr = 1 if PAD == "reflect" else 0
        return tl.where(position == 0, inset, tl.where(position == padded_size - 1, position - 2 - inset, position - 1))


@triton.jit(do_not_specialize=["height", "width", "tiles"])
def _pad_kernel(  # type: ignore[no-untyped-def]
    source, target, height, width, tiles, PIXEL_SIZE: tl.constexpr, PAD: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    image, row, column, index, in_bounds, offset = _locate_tile(height, width, tiles, PIXEL_SIZE, BLOCK_P, BLOCK_V)
    BORDERS: tl.constexpr = 0 if PAD is None else 2
    source_row = image * ((height - BORDERS) // SCALE) + _find_source(row, height, PAD) // SCALE
    pixel = source_row * ((width - BORDERS) // SCALE) + _find_source(column, width, PAD) // SCALE
    is_read = in_bounds
    if PAD == "zeros":
        is_read &= (row > 0) & (row < height - 1) & (column > 0) & (column < width - 1)
    tl.store(target + offset, tl.load(source + pixel * PIXEL_SIZE + index, is_read, 0), in_bounds)


@triton.jit
def _find_copy(position, padded_size, COPY: tl.constexpr, PAD: tl.constexpr, SCALE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return a padded position, and whether it is a copy of `position`. After the repeats come the two borders."""
    if COPY < SCALE:
        return position * SCALE + COPY + (0 if PAD is None else 1), position >= 0
    else:
        border = tl.zeros_like(position) + (COPY - SCALE) * (padded_size - 1)
        return border, _find_source(border, padded_size, PAD) // SCALE == position


@triton.jit(do_not_specialize=["height", "width", "tiles"])
def _fold_kernel(  # type: ignore[no-untyped-def]
    source, target, height, width, tiles, PIXEL_SIZE: tl.constexpr, PAD: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    image, row, column, index, in_bounds, offset = _locate_tile(height, width, tiles, PIXEL_SIZE, BLOCK_P, BLOCK_V)
    BORDERS: tl.constexpr = 0 if PAD is None else 2
    padded_height, padded_width = height * SCALE + BORDERS, width * SCALE + BORDERS
    total = tl.zeros((BLOCK_P, BLOCK_V), tl.float32)
    for ROW_COPY in tl.static_range(SCALE + BORDERS):
        source_row, has_row = _find_copy(row, padded_height, ROW_COPY, PAD, SCALE)
        for COLUMN_COPY in tl.static_range(SCALE + BORDERS):
            source_column, has_column = _find_copy(column, padded_width, COLUMN_COPY, PAD, SCALE)
            pixel = (image * padded_height + source_row) * padded_width + source_column
            total += tl.load(source + pixel * PIXEL_SIZE + index, in_bounds & has_row & has_column, 0).to(tl.float32)
    tl.store(target + offset, total, in_bounds)
