"""A LocalAttentionCall, with a program for each block of queries and head.

The scaled query is not rounded to 16 bits: 16-bit inputs are multiplied as TF32, and float32 as three TF32 products.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import round_up_to_power_of_2
from avkernels.kernels.problems.local_attention import LocalAttentionCall
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.triton.launch import launch_kernel, make_empty
from avkernels.kernels.triton.rowwise import apply_limits

_BLOCK_CHANNELS = 64


def make_launcher(call: LocalAttentionCall) -> Callable[..., Tensor]:
    shape, dtype = call.query.shape, call.query.dtype
    (batch, frames, head_count, head_size), sizes = shape, (call.block_size, call.context_size, len(call.positions))
    masks = [(0,) * 4 if mask is None else mask.stride() for mask in (call.is_visible, call.is_padding)]
    strides = *[tensor.stride() for tensor in call[:4]], *masks, call.channel_scales.stride(0)
    scalars = frames, float(call.query_scale), float(call.key_scale), call.masked_score
    tile = *[max(round_up_to_power_of_2(size), 16) for size in sizes], _BLOCK_CHANNELS
    values = (
        *strides,
        *scalars,
        head_count,
        head_size,
        call.left,
        *sizes,
        *tile,
        "tf32x3" if dtype.itemsize > 2 else "tf32",
    )
    grid = (batch * call.block_count * head_count,)

    @mark_direct_launcher
    def attend_locally(*tensors: Any) -> Tensor:
        output = make_empty(tensors[0])
        launch_kernel(_local_attention_kernel, grid, (output, *tensors), values, num_warps=2, num_stages=1)
        return output

    return attend_locally


@triton.jit
def _load_rows(base, strides, batch, frame, head, channel, in_bounds, low, high):  # type: ignore[no-untyped-def]
    pointer = base + batch * strides[0] + frame[:, None] * strides[1] + head * strides[2] + channel * strides[3]
    return tl.where(in_bounds, apply_limits(tl.load(pointer, in_bounds, 0).to(tl.float32), low, high), 0)


@triton.jit
def _compute_tanh(h: tl.tensor) -> tl.tensor:
    """Most scores are far below the cap, where the exponential form would cancel."""
    square = h * h
    series = h + h * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835 - square * 0.0079)))
    )
    return tl.where(square < 0.16, series, 1 - 2 / (tl.exp(2 * h) + 1))


@triton.jit(do_not_specialize=["frames"])
def _local_attention_kernel(  # type: ignore[no-untyped-def]
    output, query, key, value, positions, channel_scales, softcap, query_factor, is_visible, is_padding,
    query_min, query_max, key_min, key_max, value_min, value_max,
    query_strides, key_strides, value_strides, position_strides, visible_strides, padding_strides, scale_stride,
    frames, query_scale, key_scale, masked_score, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, LEFT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, POSITIONS: tl.constexpr, TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr, TILE_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    block_count, head = tl.cdiv(frames, QUERIES), (tl.program_id(0) % HEADS).to(tl.int64)
    batch, block = (
        (tl.program_id(0) // HEADS // block_count).to(tl.int64),
        (tl.program_id(0) // HEADS % block_count).to(tl.int64),
    )
    w, c, p = tl.arange(0, TILE_QUERIES), tl.arange(0, TILE_KEYS), tl.arange(0, TILE_POSITIONS)
    query_frame, key_frame = block * QUERIES + w, block * QUERIES - LEFT + c
    is_query, is_key = (w < QUERIES) & (query_frame < frames), (c < KEYS) & (key_frame >= 0) & (key_frame < frames)
    factor = query_scale
    if query_factor is not None:
        factor = factor * tl.load(query_factor).to(tl.float32)

    scores, by_distance = (
        tl.zeros((TILE_QUERIES, TILE_KEYS), tl.float32),
        tl.zeros((TILE_QUERIES, TILE_POSITIONS), tl.float32),
    )
    for start in range(0, HEAD_SIZE, BLOCK_CHANNELS):
        channel = start + tl.arange(0, BLOCK_CHANNELS)[None, :]
        is_channel = channel < HEAD_SIZE
        raw = tl.load(channel_scales + channel * scale_stride, is_channel, 0).to(tl.float32)
        softplus = tl.maximum(raw, 0, tl.PropagateNan.ALL) + tl.log(1 + tl.exp(-tl.abs(raw)))
        q = _load_rows(
            query,
            query_strides,
            batch,
            query_frame,
            head,
            channel,
            is_query[:, None] & is_channel,
            query_min,
            query_max,
        )
        k = _load_rows(
            key, key_strides, batch, key_frame, head, channel, is_key[:, None] & is_channel, key_min, key_max
        )
        table = (
            positions + p[:, None] * position_strides[0] + head * position_strides[1] + channel * position_strides[2]
        )
        q *= softplus * factor
        scores = tl.dot(q, tl.trans(k), scores, PRECISION)
        factors = tl.load(table, (p[:, None] < POSITIONS) & is_channel, 0).to(tl.float32)
        by_distance = tl.dot(q, tl.trans(factors), by_distance, PRECISION)
    distance = c[None, :] - w[:, None]
    has_position = (distance >= 0) & (distance < POSITIONS)
    scores = scores * key_scale + tl.where(
        has_position, tl.gather(by_distance, tl.where(has_position, distance, 0), 1), 0
    )
    cap = tl.load(softcap).to(tl.float32)
    scores = _compute_tanh(scores / cap) * cap
    if is_visible is not None:
        mask = is_visible + batch * visible_strides[0] + block * visible_strides[1]
        mask += w[:, None] * visible_strides[2] + c[None, :] * visible_strides[3]
        scores = tl.where(tl.load(mask, is_query[:, None] & (c < KEYS)[None, :], 0) != 0, scores, masked_score)
    if is_padding is not None:
        padding = tl.load(is_padding + batch * padding_strides[0] + key_frame * padding_strides[1], is_key, 1)
        scores = tl.where((padding == 0)[None, :], scores, masked_score)
    scores = tl.where((c < KEYS)[None, :], scores, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)

    for start in range(0, HEAD_SIZE, BLOCK_CHANNELS):
        channel = start + tl.arange(0, BLOCK_CHANNELS)[None, :]
        is_channel = channel < HEAD_SIZE
        v = _load_rows(
            value, value_strides, batch, key_frame, head, channel, is_key[:, None] & is_channel, value_min, value_max
        )
        target = output + ((batch * frames + query_frame[:, None]) * HEADS + head) * HEAD_SIZE + channel
        tl.store(target, tl.dot(weights, v, input_precision=PRECISION), is_query[:, None] & is_channel)
