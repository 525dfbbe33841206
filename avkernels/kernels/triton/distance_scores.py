"""A DistanceScoresCall. The queries at one index of their blocks share rows of the table, so a program takes those."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.distance_scores import DistanceScoresCall
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.triton.attention import add_products
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_TILE, _CHUNK = 64, 32


def make_launcher(call: DistanceScoresCall) -> Callable[..., Tensor]:
    block_count, head_count, block_size, _ = shape = call.get_output_shape()
    grid, head_size = (
        (ceil_div(block_size, _TILE) * block_size * ceil_div(block_count * head_count, _TILE),),
        call.table.shape[1],
    )
    has_adjacent_channels = call.query.stride(3) == 1
    strides = (
        call.query.stride() if has_adjacent_channels else call.query.new_empty(call.query.shape, device="meta").stride()
    )
    scalars = strides[:3], block_count * head_count, len(call.table), head_size**-0.5, torch.finfo(call.query.dtype).min
    values = *scalars, head_count, head_size, block_size, _TILE, _CHUNK

    @mark_direct_launcher
    def score_distances(query: Tensor, *tensors: Tensor | None) -> Tensor:
        scores, inputs = make_empty(query, shape), [None if each is None else each.contiguous() for each in tensors]
        launch_kernel(
            _score_kernel, grid, (scores, query if has_adjacent_channels else query.contiguous(), *inputs), values
        )
        return scores

    return score_distances


@triton.jit(do_not_specialize=["sequence_count"])
def _score_kernel(  # type: ignore[no-untyped-def]
    scores, query, table, rows, is_padding, strides, sequence_count, row_count, scale, masked_score,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A sequence is one head of one block. A row outside the table gives NaN."""
    key_tiles: tl.constexpr = (C + TILE - 1) // TILE
    key, index = (
        tl.program_id(0) % key_tiles * TILE + tl.arange(0, TILE),
        (tl.program_id(0) // key_tiles % C).to(tl.int64),
    )
    sequence = (tl.program_id(0) // (key_tiles * C)).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    block, is_sequence, row = (
        sequence // HEADS,
        sequence < sequence_count,
        tl.load(rows + index * C + key, key < C, 0).to(tl.int64),
    )
    queries = query + block * strides[0] + index * strides[1] + sequence % HEADS * strides[2], is_sequence
    is_row = (row >= 0) & (row < row_count)
    factors = table + row[:, None] * HEAD_SIZE, is_row[:, None]
    h = add_products(tl.zeros((TILE, TILE), tl.float32), None, queries, None, factors, HEAD_SIZE, CHUNK)
    h, in_bounds = tl.where(is_row[None, :], h * scale, float("nan")), is_sequence & (key < C)[None, :]
    if is_padding is not None:
        h = tl.where(tl.load(is_padding + block * C + key[None, :], in_bounds, 0) != 0, masked_score, h)
    tl.store(scores + (sequence * C + index) * C + key[None, :], h, in_bounds)
