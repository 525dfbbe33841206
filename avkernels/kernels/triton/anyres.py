"""AnyRes tiles and thumbnail, reading four pixels (three words) at a time.

An image is split into horizontal bands. Each has gh programs that write its tile pixels and one that writes its
thumbnail pixels. Their program ids are consecutive, so the second read of the pixels hits L2.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.triton.normalize import store_normalized

_QUADS_PER_PROGRAM = 128  # a quad is four adjacent pixels


@triton.jit
def _load_scale_and_shift(mean, std, channel: tl.constexpr):  # type: ignore[no-untyped-def]
    """`mean` and `std` are (pointer or None, three floats)."""
    channel_mean = mean[1 + channel] if mean[0] is None else tl.load(mean[0] + channel)
    channel_std = std[1 + channel] if std[0] is None else tl.load(std[0] + channel)
    return 1.0 / (255.0 * channel_std), -channel_mean / channel_std


@triton.jit
def _funnel_shift_right(low, high, byte_offset):  # type: ignore[no-untyped-def]
    return ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> (8 * byte_offset).to(tl.uint64)).to(tl.uint32)


@triton.jit
def _load_bytes(words, start, count, ALIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the 12 bytes at offset `start` as three words. Only the first `count` bytes must be in bounds."""
    byte_offset = 0 if ALIGNED else start & 3
    words += start >> 2
    end = tl.where(count > 0, count + byte_offset, 0)
    a, b, c = tl.load(words, end > 0), tl.load(words + 1, end > 4), tl.load(words + 2, end > 8)
    if not ALIGNED:
        d = tl.load(words + 3, end > 12)
        a, b, c = (
            _funnel_shift_right(a, b, byte_offset),
            _funnel_shift_right(b, c, byte_offset),
            _funnel_shift_right(c, d, byte_offset),
        )
    return a, b, c


@triton.jit
def _extract_channel(pixel_words, channel: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return one channel's uint8 values for the four pixels in `pixel_words`."""
    return (
        pixel_words[0] >> 8 * channel & 255,
        pixel_words[(3 + channel) // 4] >> (3 + channel) % 4 * 8 & 255,
        pixel_words[(6 + channel) // 4] >> (6 + channel) % 4 * 8 & 255,
        pixel_words[2] >> (1 + channel) * 8 & 255,
    )


@triton.jit
def _sum_channel(pixel_words, channel: tl.constexpr, count):  # type: ignore[no-untyped-def]
    a, b, c, d = _extract_channel(pixel_words, channel)
    return a + b * (count > 1) + c * (count > 2) + d * (count > 3)


@triton.jit
def _store_tiles(words, byte_offset, tiles, quad, affine, gh, gw, tile_size, ALIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    """`quad` is an index within one column of tiles. The program stores the same quads of every column."""
    plane_size, quads_per_row = tile_size * tile_size, tl.cdiv(tile_size, 4)
    y, x = quad // quads_per_row, quad % quads_per_row * 4
    count = tl.where(y < gh * tile_size, 3 * (tile_size - x), 0)
    columns = x[:, None] + tl.arange(0, 4)[None, :]
    target = tiles + (y // tile_size * gw * 3 * plane_size + y % tile_size * tile_size)[:, None] + columns
    mask = (y < gh * tile_size)[:, None] & (columns < tile_size)
    for tile_column in range(gw):
        pixel_words = _load_bytes(words, byte_offset + ((y * gw + tile_column) * tile_size + x) * 3, count, ALIGNED)
        for channel in tl.static_range(3):
            a, b, c, d = _extract_channel(pixel_words, channel)
            levels = tl.join(tl.join(a, c), tl.join(b, d)).reshape(columns.shape)
            scale, shift = affine[channel]
            store_normalized(target + (3 * tile_column + channel) * plane_size, levels, scale, shift, mask)


@triton.jit
def _store_thumbnail(words, byte_offset, thumbnail, position, affine, gh, gw, tile_size):  # type: ignore[no-untyped-def]
    """`position` is a thumbnail pixel index, with each row padded to a multiple of four."""
    pitch = tl.cdiv(tile_size, 4) * 4
    y, x = position // pitch, position % pitch
    mask = (y < tile_size) & (x < tile_size)
    red = tl.zeros(position.shape, tl.uint32)
    green, blue = red, red
    for column in range(0, gw, 4):
        count = tl.where(mask, 3 * (gw - column), 0)
        for row in range(gh):
            pixel_words = _load_bytes(
                words, byte_offset + (((y * gh + row) * tile_size + x) * gw + column) * 3, count, False
            )
            red += _sum_channel(pixel_words, 0, gw - column)
            green += _sum_channel(pixel_words, 1, gw - column)
            blue += _sum_channel(pixel_words, 2, gw - column)
    sums = red, green, blue
    for channel in tl.static_range(3):
        scale, shift = affine[channel]
        store_normalized(
            thumbnail + (channel * tile_size + y) * tile_size + x, sums[channel], scale / (gh * gw), shift, mask
        )


@triton.jit(do_not_specialize=["byte_offset", "gh", "gw"], do_not_specialize_on_alignment=["pixels"])
def split_kernel(  # type: ignore[no-untyped-def]
    pixels, tiles, thumbnail, mean, std, byte_offset, gh, gw, tile_size, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
):
    band_count = tl.cdiv(tile_size * tl.cdiv(tile_size, 4), BLOCK)
    role_index, band = tl.program_id(0) % (gh + 1), tl.program_id(0) // (gh + 1) % band_count
    image = (tl.program_id(0) // (gh + 1) // band_count).to(tl.int64)
    start = image * gh * gw * 3 * tile_size * tile_size
    words = (pixels - byte_offset).to(tl.pointer_type(tl.uint32)) + (start + byte_offset) // 4
    byte_offset = ((start + byte_offset) % 4).to(tl.int32)
    affine = (
        _load_scale_and_shift(mean, std, 0),
        _load_scale_and_shift(mean, std, 1),
        _load_scale_and_shift(mean, std, 2),
    )
    if role_index < gh:
        quad = (band * gh + role_index) * BLOCK + tl.arange(0, BLOCK)
        _store_tiles(words, byte_offset, tiles + start, quad, affine, gh, gw, tile_size, ALIGNED)
    else:
        position = 4 * band * BLOCK + tl.arange(0, 4 * BLOCK)
        _store_thumbnail(
            words, byte_offset, thumbnail + image * 3 * tile_size * tile_size, position, affine, gh, gw, tile_size
        )


def split_images(
    pixels: Tensor, tiles: Tensor, thumbnail: Tensor, mean: Tensor | Sequence[float], std: Tensor | Sequence[float],
    gh: int, gw: int,
) -> None:  # fmt: skip
    batch, tile_size, byte_offset = tiles.shape[0], tiles.shape[4], pixels.data_ptr() % 4
    statistics = ((s, 0.0, 0.0, 0.0) if isinstance(s, Tensor) else (None, *s) for s in (mean, std))
    grid = (batch * triton.cdiv(tile_size * triton.cdiv(tile_size, 4), _QUADS_PER_PROGRAM) * (gh + 1),)
    is_aligned = byte_offset == 0 and tile_size % 4 == 0
    split_kernel[grid](
        pixels, tiles, thumbnail, *statistics, byte_offset, gh, gw, tile_size, is_aligned, _QUADS_PER_PROGRAM
    )
