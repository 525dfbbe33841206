"""The VAEs' pixel shuffles and spatial modulation, each in one pass over contiguous (B, T, H, W, C) tensors.

A shuffle's tile is BLOCK_V blocks of TIME x SPACE x SPACE voxels, by BLOCK_C channels of each voxel.
"""

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.triton.launch import launch_kernel

_TILE_ELEMENTS = 4096
_MAX_BLOCK_CHANNELS = 128
_BLOCK_PIXELS = 512


def _select_tile(channels: int, values_per_channel: int) -> tuple[int, int]:
    """Return BLOCK_V and BLOCK_C."""
    block_channels = min(round_up_to_power_of_2(channels), _MAX_BLOCK_CHANNELS)
    return max(1, _TILE_ELEMENTS // (block_channels * values_per_channel)), block_channels


def unpack_voxels(x: Tensor, shortcut: Tensor | None, y: Tensor, time: int, space: int) -> None:
    (_, frames, height, width, _), channels = x.shape, y.shape[4]
    block_phases = round_up_to_power_of_2(time * space * space)
    blocks, tile = x.numel() // x.shape[4], _select_tile(channels, block_phases)
    shortcut_channels = 0 if shortcut is None else shortcut.shape[4]
    sizes = blocks, frames, height, width, time * frames - y.shape[1]
    grid = (ceil_div(blocks, tile[0]) * ceil_div(channels, tile[1]),)
    constants = channels, shortcut_channels, time, space, *tile, block_phases
    launch_kernel(_unpack_kernel, grid, (x, shortcut, y), (*sizes, *constants))


def pack_voxels(x: Tensor, shortcut: Tensor | None, y: Tensor, time: int, space: int) -> None:
    channels, block_phases = x.shape[4], round_up_to_power_of_2(time * space * space)
    group_size = 1 if shortcut is None else shortcut.shape[4] // channels
    blocks, tile = y.numel() // y.shape[4], _select_tile(channels, block_phases)
    sizes = blocks, *y.shape[1:4], time * y.shape[1] - x.shape[1]
    grid = (ceil_div(blocks, tile[0]) * ceil_div(channels, tile[1]),)
    launch_kernel(
        _pack_kernel, grid, (x, shortcut, y), (*sizes, channels, group_size, time, space, *tile, block_phases)
    )


def modulate_silu(x: Tensor, scale: Tensor, shift: Tensor, coefficients: Tensor | None, y: Tensor) -> None:
    (batch, frames, height, width, channels), (rows, columns) = x.shape, scale.shape[2:4]
    block_voxels, block_channels = _select_tile(channels, 2)
    grid = (batch * frames * height * ceil_div(width, block_voxels) * ceil_div(channels, block_channels),)
    values = frames * height, width, height // rows, width // columns, channels, block_voxels, block_channels
    launch_kernel(_modulate_kernel, grid, (x, scale, shift, coefficients, y), values)


def store_frames(x: Tensor, y: Tensor, clamps: bool) -> Tensor:
    """Both are (B, C, T, H, W). `x` has any strides, and `y` is dense."""
    batch, channels, frames, height, width = y.shape
    grid = (batch * frames * height * triton.cdiv(width, _BLOCK_PIXELS),)
    patch_size = width // x.shape[4]
    _frames_kernel[grid](x, y, *x.stride(), frames, height, width, channels, patch_size, clamps, _BLOCK_PIXELS)
    return y


def store_patches(x: Tensor, y: Tensor) -> Tensor:
    """`x` is (B, C, T, H, W) with any strides, and `y` is dense (B, T, H / patch, W / patch, C * patch**2)."""
    (batch, frames, rows, columns, _), channels = y.shape, x.shape[1]
    patch_size, block_channels = x.shape[4] // columns, round_up_to_power_of_2(channels)
    block_voxels = max(1, _TILE_ELEMENTS // (block_channels * patch_size**2))
    values = *x.stride(), frames, rows, x.shape[4], channels, patch_size, block_voxels, block_channels
    launch_kernel(_patches_kernel, (batch * frames * rows * ceil_div(columns, block_voxels),), (x, y), values)
    return y


@triton.jit(do_not_specialize=["frames", "rows"])
def _patches_kernel(  # type: ignore[no-untyped-def]
    x, y, batch_stride, channel_stride, frame_stride, row_stride, column_stride, frames, rows, width,
    C: tl.constexpr, PATCH: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """A tile is BLOCK_V patches of one row."""
    columns = width // PATCH
    line, first = tl.program_id(0) // tl.cdiv(columns, BLOCK_V), tl.program_id(0) % tl.cdiv(columns, BLOCK_V) * BLOCK_V
    x += (line // rows // frames).to(tl.int64) * batch_stride + (line // rows % frames).to(tl.int64) * frame_stride
    source_line, column = tl.arange(0, BLOCK_C * PATCH)[:, None].to(tl.int64), tl.arange(0, BLOCK_V * PATCH)[None, :]
    x += source_line // PATCH * channel_stride + (line % rows * PATCH + source_line % PATCH) * row_stride
    column += first * PATCH
    values = tl.load(x + column.to(tl.int64) * column_stride, (source_line < C * PATCH) & (column < width))
    values = tl.permute(tl.reshape(values.to(y.dtype.element_ty), (BLOCK_C, PATCH, BLOCK_V, PATCH)), (2, 0, 3, 1))
    voxel, channel = first + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_C * PATCH * PATCH)[None, :]
    target = y + (line.to(tl.int64) * columns + voxel) * (C * PATCH * PATCH) + channel
    mask = (voxel < columns) & (channel < C * PATCH * PATCH)
    tl.store(target, tl.reshape(values, (BLOCK_V, BLOCK_C * PATCH * PATCH)), mask)


@triton.jit(do_not_specialize=["batch_stride", "frame_stride", "row_stride", "frames", "height", "width"])
def _frames_kernel(  # type: ignore[no-untyped-def]
    x, y, batch_stride, channel_stride, frame_stride, row_stride, column_stride, frames, height, width,
    C: tl.constexpr, PATCH: tl.constexpr, CLAMPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(0) // tl.cdiv(width, BLOCK)
    column = (tl.program_id(0) % tl.cdiv(width, BLOCK) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    clip, frame, row = (line // height // frames).to(tl.int64), (line // height % frames).to(tl.int64), line % height
    x += clip * batch_stride + frame * frame_stride + (row // PATCH).to(tl.int64) * row_stride
    x += column // PATCH * column_stride
    for channel in tl.static_range(C):
        source_channel = (channel * PATCH + column % PATCH) * PATCH + row % PATCH
        value = tl.load(x + source_channel * channel_stride, column < width).to(tl.float32)
        if CLAMPS:
            value = tl.where(value < -1.0, -1.0, tl.where(value > 1.0, 1.0, value))
        if y.dtype.element_ty == tl.uint8:
            value = tl.where(value == value, value * 127.5 + 128.0, 0.0)
            offset = (line.to(tl.int64) * width + column) * C + channel
        else:
            offset = (((clip * C + channel) * frames + frame) * height + row) * width + column
        tl.store(y + offset, value.to(y.dtype.element_ty), column < width)


@triton.jit
def _locate_voxels(  # type: ignore[no-untyped-def]
    block, voxel, frames, height, width, dropped_frames, TIME: tl.constexpr, SPACE: tl.constexpr
):
    """Return the (block, voxel) indices into the unpacked clips, and the mask of those whose frame is kept.

    A dropped frame gets the indices of the first kept one.
    """
    voxel, block = voxel[None, :], block[:, None]
    row, column = block // width % height, block % width
    clip, frame = block // (height * width) // frames, block // (height * width) % frames
    frame = frame * TIME + voxel // (SPACE * SPACE) - dropped_frames
    row = (clip.to(tl.int64) * (frames * TIME - dropped_frames) + tl.maximum(frame, 0)) * height * SPACE + row * SPACE
    is_kept = (frame >= 0) & (voxel < TIME * SPACE * SPACE)
    return (row + voxel // SPACE % SPACE) * width * SPACE + column * SPACE + voxel % SPACE, is_kept


@triton.jit
def _list_packed_channels(first_channel, VOXELS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.arange(0, BLOCK_C * BLOCK_P)[None, :]
    if BLOCK_P > VOXELS:
        index = index // BLOCK_P * VOXELS + index % BLOCK_P
    return first_channel * VOXELS + index


@triton.jit(do_not_specialize=["blocks", "frames", "height", "width", "dropped_frames"])
def _unpack_kernel(  # type: ignore[no-untyped-def]
    x, shortcut, y, blocks, frames, height, width, dropped_frames,
    C: tl.constexpr, SHORTCUT_C: tl.constexpr, TIME: tl.constexpr, SPACE: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """BLOCK_P is a block's voxel count, rounded up to a power of two. The extra values are loaded and not stored."""
    VOXELS: tl.constexpr = TIME * SPACE * SPACE
    tile, first_channel = tl.program_id(0) // tl.cdiv(C, BLOCK_C), tl.program_id(0) % tl.cdiv(C, BLOCK_C) * BLOCK_C
    block = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    packed_channel = _list_packed_channels(first_channel, VOXELS, BLOCK_C, BLOCK_P)
    source, mask = block.to(tl.int64)[:, None], (block < blocks)[:, None] & (packed_channel < C * VOXELS)
    values = tl.load(x + source * (C * VOXELS) + packed_channel, mask)
    if shortcut is not None:
        addend = tl.load(shortcut + source * SHORTCUT_C + packed_channel % SHORTCUT_C, mask)
        values = (values.to(tl.float32) + addend.to(tl.float32)).to(y.dtype.element_ty)
    values = tl.permute(tl.reshape(values, (BLOCK_V, BLOCK_C, BLOCK_P)), (0, 2, 1))
    voxel, is_kept = _locate_voxels(block, tl.arange(0, BLOCK_P), frames, height, width, dropped_frames, TIME, SPACE)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, None, :]
    is_stored = (is_kept & (block < blocks)[:, None])[:, :, None] & (channel < C)
    tl.store(y + voxel[:, :, None] * C + channel, values, is_stored)


@triton.jit
def _load_voxels(x, voxel, mask, first_channel, C: tl.constexpr, BLOCK_C: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return (block, voxel, channel) values."""
    channel = first_channel + tl.arange(0, BLOCK_C)[None, None, :]
    return tl.load(x + voxel[:, :, None] * C + channel, mask[:, :, None] & (channel < C))


@triton.jit(do_not_specialize=["blocks", "frames", "height", "width", "repeated_frames"])
def _pack_kernel(  # type: ignore[no-untyped-def]
    x, shortcut, y, blocks, frames, height, width, repeated_frames,
    C: tl.constexpr, GROUP: tl.constexpr, TIME: tl.constexpr, SPACE: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """With a shortcut, BLOCK_P must equal a block's voxel count, and GROUP must divide that.

    A run of the shortcut's packed channels is then one channel of GROUP adjacent voxels of a block.
    """
    VOXELS: tl.constexpr = TIME * SPACE * SPACE
    tile, first_channel = tl.program_id(0) // tl.cdiv(C, BLOCK_C), tl.program_id(0) % tl.cdiv(C, BLOCK_C) * BLOCK_C
    block = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    voxel, _ = _locate_voxels(block, tl.arange(0, BLOCK_P), frames, height, width, repeated_frames, TIME, SPACE)
    exists = (block < blocks)[:, None] & (tl.arange(0, BLOCK_P) < VOXELS)[None, :]
    values = _load_voxels(x, voxel, exists, first_channel, C, BLOCK_C)
    values = tl.reshape(tl.permute(values, (0, 2, 1)), (BLOCK_V, BLOCK_C * BLOCK_P))
    if shortcut is not None:
        sums = tl.zeros((BLOCK_V, VOXELS // GROUP, BLOCK_C * GROUP), tl.float32)
        for index in tl.static_range(GROUP):
            members = tl.arange(0, VOXELS // GROUP) * GROUP + index
            source, _ = _locate_voxels(block, members, frames, height, width, repeated_frames, TIME, SPACE)
            sums += _load_voxels(
                shortcut, source, (block < blocks)[:, None], first_channel * GROUP, C * GROUP, BLOCK_C * GROUP
            )
        values += tl.reshape(tl.permute(sums, (0, 2, 1)), (BLOCK_V, BLOCK_C * VOXELS)) * (1 / GROUP)
    packed_channel = _list_packed_channels(first_channel, VOXELS, BLOCK_C, BLOCK_P)
    mask = (block < blocks)[:, None] & (packed_channel < C * VOXELS)
    if BLOCK_P > VOXELS:
        mask &= tl.arange(0, BLOCK_C * BLOCK_P)[None, :] % BLOCK_P < VOXELS
    tl.store(y + block.to(tl.int64)[:, None] * (C * VOXELS) + packed_channel, values.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["clip_rows", "width", "row_factor", "column_factor"])
def _modulate_kernel(  # type: ignore[no-untyped-def]
    x, scale, shift, coefficients, y, clip_rows, width, row_factor, column_factor,
    C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """A tile lies in one row. Rows are counted across frames, whose height is a multiple of `row_factor`."""
    tile, first_channel = tl.program_id(0) // tl.cdiv(C, BLOCK_C), tl.program_id(0) % tl.cdiv(C, BLOCK_C) * BLOCK_C
    row, first_column = tile // tl.cdiv(width, BLOCK_V), tile % tl.cdiv(width, BLOCK_V) * BLOCK_V
    column, channel = first_column + tl.arange(0, BLOCK_V)[:, None], first_channel + tl.arange(0, BLOCK_C)[None, :]
    mask = (column < width) & (channel < C)
    offsets = row.to(tl.int64) * width * C + (column.to(tl.int64) * C + channel)
    source = ((row // row_factor).to(tl.int64) * (width // column_factor) + column // column_factor) * C + channel
    values = tl.load(x + offsets, mask).to(tl.float32)
    if coefficients is not None:
        first = coefficients + (row // clip_rows).to(tl.int64) * (3 * C) + channel
        values = (values - tl.load(first, channel < C)) * tl.load(first + C, channel < C)
        values += tl.load(first + 2 * C, channel < C)
    values = values * tl.load(scale + source, mask).to(tl.float32) + tl.load(shift + source, mask).to(tl.float32)
    tl.store(y + offsets, (values * tl.sigmoid(values)).to(y.dtype.element_ty), mask)
