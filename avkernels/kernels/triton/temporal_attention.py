"""Causal attention along time, with queries and keys of unit length, on contiguous (B, T, pixels, 3 * C) tensors.

One head of one pixel is a sequence. A program takes BLOCK rows: several short sequences, or part of a long one. No
score exceeds 1 in magnitude, so the softmax subtracts no maximum.
"""

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_BLOCK_ROWS = 64
_MIN_DOT_EXTENT = 16


def temporal_attention(qkv: Tensor, heads: int, min_norm: float) -> Tensor:
    batch, frames, pixels, channels = *qkv.shape[:3], qkv.shape[3] // 3
    y, head_dim = make_empty(qkv, (batch, frames, pixels, channels)), channels // heads
    group_size = max(1, _BLOCK_ROWS // frames)
    grid = (batch * ceil_div(pixels * heads, group_size) * ceil_div(frames, _BLOCK_ROWS),)
    constants = heads, head_dim, max(round_up_to_power_of_2(head_dim), _MIN_DOT_EXTENT), _BLOCK_ROWS
    values = frames, pixels, group_size, float(min_norm), *constants
    launch_kernel(_temporal_attention_kernel, grid, (qkv, y), values, num_stages=1)
    return y


@triton.jit
def _locate_rows(row, frames, pixels, first_sequence, group_size, HEADS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the voxel and the head of each of a group's rows, and whether it exists."""
    sequence = first_sequence + row // frames
    voxel = (row % frames).to(tl.int64) * pixels + sequence // HEADS
    return voxel, sequence % HEADS, (row < group_size * frames) & (sequence < pixels * HEADS)


@triton.jit
def _normalize_rows(rows, min_norm):  # type: ignore[no-untyped-def]
    values = rows.to(tl.float32)
    length = tl.maximum(tl.sqrt(tl.sum(values * values, 1)), min_norm, propagate_nan=tl.PropagateNan.ALL)
    return (values * (1.0 / length)[:, None]).to(rows.dtype)


@triton.jit(do_not_specialize=["frames", "pixels", "group_size"])
def _temporal_attention_kernel(  # type: ignore[no-untyped-def]
    qkv, y, frames, pixels, group_size, min_norm,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    C: tl.constexpr = HEADS * D
    SCALE: tl.constexpr = 1.4426950408889634 / D**0.5
    tile_count, group_count = tl.cdiv(frames, BLOCK), tl.cdiv(pixels * HEADS, group_size)
    group, first_row = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count * BLOCK
    first_voxel, first_sequence = (
        (group // group_count).to(tl.int64) * frames * pixels,
        group % group_count * group_size,
    )
    qkv += first_voxel * (3 * C)
    row, channel = first_row + tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)[None, :]
    voxel, head, exists = _locate_rows(row, frames, pixels, first_sequence, group_size, HEADS)
    mask = exists[:, None] & (channel < D)
    query = _normalize_rows(tl.load(qkv + (voxel * (3 * C) + head * D)[:, None] + channel, mask, 0.0), min_norm)
    sequence_start = row - row % frames
    total, weight_sum = tl.zeros((BLOCK, BLOCK_D), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first_key in range(0, first_row + 1, BLOCK):
        key_row = first_key + tl.arange(0, BLOCK)
        key_voxel, key_head, has_key = _locate_rows(key_row, frames, pixels, first_sequence, group_size, HEADS)
        source, key_mask = (
            qkv + (key_voxel * (3 * C) + key_head * D)[:, None] + channel,
            has_key[:, None] & (channel < D),
        )
        key, value = tl.load(source + C, key_mask, 0.0), tl.load(source + 2 * C, key_mask, 0.0)
        # 0 * NaN would pass the mask, so a value that is not finite becomes 0, and its key becomes NaN.
        is_finite = tl.sum(value.to(tl.float32) * 0.0, 1)[:, None] == 0.0
        key = tl.where(is_finite, _normalize_rows(key, min_norm), float("nan")).to(key.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="tf32x3")
        is_visible = (key_row[None, :] <= row[:, None]) & (key_row[None, :] >= sequence_start[:, None])
        weights = tl.where(is_visible, tl.exp2(scores * SCALE), 0.0).to(value.dtype)
        weight_sum += tl.sum(weights.to(tl.float32), 1)
        total = tl.dot(weights, tl.where(is_finite, value, 0.0).to(value.dtype), total, input_precision="tf32x3")
    target = y + ((first_voxel + voxel) * C + head * D)[:, None] + channel
    tl.store(target, (total * (1.0 / weight_sum)[:, None]).to(y.dtype.element_ty), mask)
