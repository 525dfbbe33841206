"""A MaskedAttentionCall: a pass that rotates the queries and keys, and flash attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.masked_attention import MaskedAttentionCall
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.triton.attention import (
    add_products,
    add_values,
    list_channels,
    load_rows,
    locate_frames,
    make_accumulators,
    multiply_add,
    split_head,
)
from avkernels.kernels.triton.conformer_norm import load_vector
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_ROTATION_TILE_ELEMENTS = 1024  # of each half
_LOG2_E = tl.constexpr(math.log2(math.e))


def select_config(head_size: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Return the queries and keys of a step, the CHUNK of `add_products`, the warps and the stages. They fit 99 KB."""
    return 64, 32, 32 if dtype == torch.float32 and head_size > 64 else 0, 4, 2


def make_launcher(call: MaskedAttentionCall) -> Callable[..., Tensor]:
    batch, frame_count, width = shape = call.get_output_shape()
    head_size, head_count = call.head_size, width // call.head_size
    block_queries, block_keys, chunk, warps, stages = select_config(head_size, call.projected.dtype)
    mask_strides = (0,) * 4 if call.mask is None else call.mask.expand(call.get_score_shape()).stride()
    sizes = head_count, head_size, 3 * width if call.cosines is None else 2 * width
    values = (
        mask_strides,
        frame_count,
        head_size**-0.5,
        *sizes,
        *split_head(head_size),
        block_queries,
        block_keys,
        chunk,
    )
    grid, rotate_heads = (batch * head_count * ceil_div(frame_count, block_queries),), _make_rotation(call)

    @mark_direct_launcher
    def attend_with_mask(projected: Tensor, mask: Tensor | None, *factors: Any) -> Tensor:
        projected, output = projected.contiguous(), make_empty(projected, shape)
        rotated = projected if factors[0] is None else rotate_heads(projected, factors)
        launch_kernel(_attention_kernel, grid, (output, rotated, projected, mask), values, warps, stages)
        return output

    return attend_with_mask


def _make_rotation(call: MaskedAttentionCall) -> Callable[..., Tensor]:
    (batch, frame_count, width), head_size = call.get_output_shape(), call.head_size
    half_block = round_up_to_power_of_2(ceil_div(head_size, 2))
    tile_rows, row_count = max(_ROTATION_TILE_ELEMENTS // half_block, 1), batch * frame_count * width // head_size
    factor_frames = frame_count * (1 if call.cosines is None else len(call.cosines))
    scalars, grid = (row_count, factor_frames, call.query_eps, call.key_eps), (ceil_div(row_count, tile_rows), 2)
    values = *scalars, width // head_size, head_size // 2, tile_rows, half_block

    def rotate_heads(projected: Tensor, factors: Any) -> Tensor:
        rotated = make_empty(projected, (batch, frame_count, 2 * width))
        inputs = [None if tensor is None else tensor.contiguous() for tensor in factors]
        launch_kernel(_rotation_kernel, grid, (rotated, projected, *inputs), values)
        return rotated

    return rotate_heads


@triton.jit(do_not_specialize=["row_count", "factor_frames"])
def _rotation_kernel(  # type: ignore[no-untyped-def]
    rotated, projected, cosines, sines, query_weight, key_weight, row_count, factor_frames, query_eps, key_eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row is one head of one frame. The grid's second axis selects the queries or the keys."""
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    frame, channel = (row // HEADS).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    column, in_bounds = (part * HEADS + row % HEADS) * (2 * HALF) + channel, (row < row_count) & (channel < HALF)
    source = projected + frame * (6 * HEADS * HALF) + column
    a, b = tl.load(source, in_bounds, 0).to(tl.float32), tl.load(source + HALF, in_bounds, 0).to(tl.float32)
    if query_weight is not None:
        weight, eps = tl.where(part == 0, query_weight, key_weight), tl.where(part == 0, query_eps, key_eps)
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        a, b = (
            a * scale * load_vector(weight, channel, HALF, 0),
            b * scale * load_vector(weight + HALF, channel, HALF, 0),
        )
    target, factor = (
        rotated + frame * (4 * HEADS * HALF) + column,
        (row // HEADS % factor_frames).to(tl.int64) * (2 * HALF) + channel,
    )
    tl.store(target, a * tl.load(cosines + factor, in_bounds) - b * tl.load(sines + factor, in_bounds), in_bounds)
    factor += HALF
    tl.store(
        target + HALF, b * tl.load(cosines + factor, in_bounds) + a * tl.load(sines + factor, in_bounds), in_bounds
    )


@triton.jit(do_not_specialize=["frame_count"])
def _attention_kernel(  # type: ignore[no-untyped-def]
    output, rotated, projected, mask, mask_strides, frame_count, scale,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, ROTATED_WIDTH: tl.constexpr, FIRST_CHANNELS: tl.constexpr,
    REST_CHANNELS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    tile_count = tl.cdiv(frame_count, QUERIES)
    query_indices, sequence = (
        tl.program_id(0) % tile_count * QUERIES + tl.arange(0, QUERIES),
        tl.program_id(0) // tile_count,
    )
    first_row, head = (sequence // HEADS).to(tl.int64) * frame_count, (sequence % HEADS).to(tl.int64)
    width: tl.constexpr = HEADS * HEAD_SIZE
    strides, value_strides = (ROTATED_WIDTH, ROTATED_WIDTH, HEAD_SIZE), (3 * width, 3 * width, HEAD_SIZE)
    query_rows = locate_frames(rotated, strides, first_row, head, query_indices, frame_count)
    accumulators, queries = make_accumulators(QUERIES, FIRST_CHANNELS, REST_CHANNELS), ()
    for index in tl.static_range(len(accumulators)):
        queries += (load_rows(query_rows, None, list_channels(accumulators, index), HEAD_SIZE),)  # type: ignore[assignment]
    if mask is not None:
        mask += (sequence // HEADS).to(tl.int64) * mask_strides[0] + head * mask_strides[1]
        mask += tl.minimum(query_indices, frame_count - 1).to(tl.int64)[:, None] * mask_strides[2]
    maxima, sums = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    whole_keys, exponent_scale = frame_count // KEYS * KEYS, scale * _LOG2_E if mask is None else _LOG2_E
    for is_tail in tl.static_range(2):  # whole steps load the mask as vectors
        for first_key in range(is_tail * whole_keys, frame_count if is_tail else whole_keys, KEYS):
            key_indices, scores = (
                tl.multiple_of(first_key, KEYS) + tl.arange(0, KEYS),
                tl.zeros((QUERIES, KEYS), tl.float32),
            )
            keys = locate_frames(rotated + width, strides, first_row, head, key_indices, frame_count)
            if CHUNK:
                scores = add_products(scores, None, query_rows, None, keys, HEAD_SIZE, CHUNK)
            else:
                for index in tl.static_range(len(queries)):
                    factors = load_rows(keys, None, list_channels(queries, index), HEAD_SIZE)
                    scores = multiply_add(queries[index], tl.trans(factors), scores)
            is_key = key_indices[None, :] < frame_count
            if mask is not None:
                pointers = mask + key_indices.to(tl.int64)[None, :] * mask_strides[3]
                terms = tl.load(pointers, is_key, 0) if is_tail else tl.load(pointers)
                scores = scores * scale + terms.to(tl.float32)
            if is_tail:
                scores = tl.where(is_key, scores, -float("inf"))
            values = locate_frames(projected + 2 * width, value_strides, first_row, head, key_indices, frame_count)
            accumulators, maxima, sums = add_values(
                accumulators, maxima, sums, scores, exponent_scale, values, HEAD_SIZE
            )
    targets = output + (first_row + query_indices[:, None]) * width + head * HEAD_SIZE
    for index in tl.static_range(len(accumulators)):
        result, columns = (
            accumulators[index] / tl.where(sums == 0, 1.0, sums)[:, None],
            list_channels(accumulators, index),
        )
        tl.store(targets + columns, result.to(output.dtype.element_ty), query_rows[1] & (columns < HEAD_SIZE))
