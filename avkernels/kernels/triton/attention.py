"""Flash attention with relative positions. A step spans two blocks of distances, and shares one with the next step.

With a clipped table, only a band of steps around the queries does so. The others add one score for each query.
float32 is multiplied as three products of TF32 parts, as PyTorch's own attention kernel does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.attention import AttentionCall
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_PROLOGUE_CHUNK = tl.constexpr(32)  # with the loop's own queries, Triton would keep them in registers and spill


def select_config(head_size: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Return the frames of a block, the warps, the stages and the CHUNK of `add_products`. They fit 99 KB."""
    if dtype == torch.float32:
        return 64, 4, 1, 64 if head_size > 64 else 32
    if head_size > 128:
        return 64, 4, 3, 32
    return (64, 4, 2, 0) if head_size <= 64 else (32, 2, 2, 0)


def split_head(head_size: int, max_block: int = 128) -> tuple[int, int]:
    """Return the channels of the first block, and those that remain for further blocks of at most that size.

    No block has 16 channels: on sm90, Triton 3.6 gives wrong results for one that is not full.
    """
    first = min(max(32, round_up_to_power_of_2(head_size)), max_block)
    return first, max(32, round_up_to_power_of_2(head_size - first)) if head_size > first else 0


def _is_aligned(rows: Tensor) -> bool:
    """Return whether Triton loads the rows as vectors. Wide heads spill far more registers otherwise."""
    return math.gcd(rows.data_ptr(), *rows.stride()[:-1]) % 16 == 0


def make_launcher(call: AttentionCall) -> Callable[..., Tensor]:
    """Return a function of the tensors, which must have the same layouts as those of `call`."""
    (batch, frame_count), (head_count, head_size) = (call.batch, call.frame_count), call.query.shape[2:]
    block, warps, stages, chunk = select_config(head_size, call.query.dtype)
    grid = (ceil_div(frame_count, block) * head_count * batch,)
    scalars = (
        frame_count,
        head_count,
        len(call.positions),
        call.center,
        *call.get_window(),
        call.scale * math.log2(math.e),
    )
    constants = (
        head_size,
        call.is_clipped,
        chunk,
        block,
        max(32, round_up_to_power_of_2(head_size)),
        *split_head(head_size, 64 if call.query.dtype == torch.float32 else 128),  # the parts of float32 would spill
    )
    batch_axis = 0 if call.offsets is None else 1
    needs_copy = [t.stride(-1) != 1 or (head_size > 128 and not _is_aligned(t)) for t in call[:4]]

    @mark_direct_launcher
    def run_attention(*tensors: Any) -> Tensor:
        output = make_empty(tensors[0])
        pairs = zip(tensors, needs_copy, strict=False)
        rows = [t.clone(memory_format=torch.contiguous_format) if is_copied else t for t, is_copied in pairs]
        strides = [(t.stride(batch_axis), *t.stride()[1:3]) for t in rows[:3]]
        others = [None if tensor is None else tensor.contiguous() for tensor in tensors[4:]]
        values = *strides, rows[3].stride()[:-1], *scalars, *constants
        launch_kernel(_attention_kernel, grid, (*rows, *others, output), values, warps, stages)
        return output

    return run_attention


@triton.jit
def locate_frames(base, strides, batch, head, frames, length):  # type: ignore[no-untyped-def]
    """Return the rows, as a column of pointers and one of flags. Padded frames, which may hold NaN, read as zeros."""
    return base + batch * strides[0] + head * strides[2] + frames.to(tl.int64)[:, None] * strides[1], (frames < length)[
        :, None
    ]


@triton.jit
def _locate_positions(table, stride, rows, position_count):  # type: ignore[no-untyped-def]
    rows = tl.minimum(tl.maximum(rows, 0), position_count - 1).to(tl.int64)[:, None]
    return table + rows * stride, rows >= 0


@triton.jit
def load_rows(rows, bias, channels, HEAD_SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    values = tl.load(rows[0] + channels, rows[1] & (channels < HEAD_SIZE), 0.0)
    if bias is not None:
        vector = tl.load(bias + channels, channels < HEAD_SIZE, 0.0)
        values = (values.to(tl.float32) + vector.to(tl.float32)).to(values.dtype)
    return values


@triton.jit
def _split_float32(values: tl.tensor) -> tuple:
    """Return the nearest TF32 value, and the rest."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The tensor cores truncate their sums, so a float32 product starts from zero, with its small terms."""
    if a.dtype == tl.float32:
        a_high, a_low = _split_float32(a)
        b_high, b_low = _split_float32(b)
        sums += tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
    else:
        sums = tl.dot(a, b, sums)
    return sums


@triton.jit
def add_products(  # type: ignore[no-untyped-def]
    sums, queries, query_rows, bias, rows, HEAD_SIZE: tl.constexpr, CHUNK: tl.constexpr
):
    """With a CHUNK, read the queries again, that many channels at a time. The parts of float32 would spill."""
    if CHUNK == 0:
        others = load_rows(rows, None, tl.arange(0, queries.shape[1])[None, :], HEAD_SIZE)
        sums = multiply_add(queries, tl.trans(others), sums)
    else:
        for start in range(0, HEAD_SIZE, CHUNK):
            channels = start + tl.arange(0, CHUNK)[None, :]
            others = tl.trans(load_rows(rows, None, channels, HEAD_SIZE))
            sums = multiply_add(load_rows(query_rows, bias, channels, HEAD_SIZE), others, sums)
    return sums


@triton.jit
def make_accumulators(ROWS: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr) -> tuple:
    """One for each block of `split_head`."""
    accumulators = (tl.zeros((ROWS, FIRST), tl.float32),)
    for _ in tl.static_range((REST + FIRST - 1) // FIRST):
        accumulators += (tl.zeros((ROWS, FIRST if REST > FIRST else REST), tl.float32),)  # type: ignore[assignment]
    return accumulators


@triton.jit
def list_channels(blocks, INDEX: tl.constexpr):  # type: ignore[no-untyped-def]
    return INDEX * blocks[0].shape[1] + tl.arange(0, blocks[INDEX].shape[1])[None, :]


@triton.jit
def add_values(accumulators, maxima, sums, scores, scale, rows, HEAD_SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    """One step of the online softmax of `scale * scores`, in base 2. Return the first three arguments after it."""
    new_maxima = tl.maximum(maxima, tl.max(scores, 1))
    shifts = tl.where(new_maxima == -float("inf"), 0.0, new_maxima)  # no key has been visible yet
    corrections, probabilities = tl.exp2((maxima - shifts) * scale), tl.exp2((scores - shifts[:, None]) * scale)
    updated = ()
    for index in tl.static_range(len(accumulators)):
        values = load_rows(rows, None, list_channels(accumulators, index), HEAD_SIZE)
        updated += (multiply_add(probabilities.to(values.dtype), values, accumulators[index] * corrections[:, None]),)  # type: ignore[assignment]
    return updated, new_maxima, sums * corrections + tl.sum(probabilities, 1)


@triton.jit(do_not_specialize=["frame_count", "head_count", "position_count", "center", "left", "right", "chunk_size"])
def _attention_kernel(  # type: ignore[no-untyped-def]
    query,
    key,
    value,
    positions,
    content_bias,
    position_bias,
    lengths,
    key_mask,
    offsets,
    padding_weights,
    output,
    query_strides,
    key_strides,
    value_strides,
    position_strides,
    frame_count,
    head_count,
    position_count,
    center,
    left,
    right,
    chunk_size,
    scale,
    HEAD_SIZE: tl.constexpr,
    IS_CLIPPED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    FIRST_CHANNELS: tl.constexpr,
    REST_CHANNELS: tl.constexpr,
):
    tile_count = tl.cdiv(frame_count, BLOCK)
    first_query, sequence = tl.program_id(0) % tile_count * BLOCK, tl.program_id(0) // tile_count
    batch, head = (sequence // head_count).to(tl.int64), (sequence % head_count).to(tl.int64)
    first_row, row_count = batch * frame_count, frame_count
    if offsets is not None:
        first_row = tl.load(offsets + batch).to(tl.int64)
        row_count = tl.minimum(tl.load(offsets + batch + 1) - first_row, frame_count).to(tl.int32)
    length = row_count
    if lengths is not None:
        length = tl.maximum(tl.minimum(tl.load(lengths + batch), row_count), 0).to(tl.int32)
    if offsets is not None:
        batch = first_row
    lanes, channels = tl.arange(0, BLOCK), tl.arange(0, BLOCK_CHANNELS)[None, :]
    query_indices = first_query + lanes
    query_rows = locate_frames(query, query_strides, batch, head, query_indices, length)
    if content_bias is not None:
        content_bias += head * HEAD_SIZE
    if position_bias is not None:
        position_bias += head * HEAD_SIZE
    content_queries = load_rows(query_rows, content_bias, channels, HEAD_SIZE)
    position_queries = load_rows(query_rows, position_bias, channels, HEAD_SIZE)
    starts = tl.maximum((query_indices // chunk_size - left) * chunk_size, 0)
    ends = tl.minimum((query_indices // chunk_size + right + 1) * chunk_size, length)

    maxima, sums = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    accumulators, zeros = make_accumulators(BLOCK, FIRST_CHANNELS, REST_CHANNELS), tl.zeros((BLOCK, BLOCK), tl.float32)
    start, end = tl.min(starts), tl.where(first_query < length, tl.max(ends), 0)
    table = positions + head * position_strides[1]
    for section in tl.static_range(0 if IS_CLIPPED else 1, 3 if IS_CLIPPED else 2):  # before the band, in it, after it
        stop = end
        if IS_CLIPPED and section < 2:
            bound = (
                first_query - center - BLOCK + 2 if section == 0 else first_query + BLOCK + position_count - center - 2
            )
            stop = tl.minimum(bound, end)
        if section != 1:
            row = tl.load(
                table + section // 2 * (position_count - 1).to(tl.int64) * position_strides[0] + channels,
                channels < HEAD_SIZE,
                0.0,
            )
            end_scores = tl.sum(position_queries.to(tl.float32) * row.to(tl.float32), 1)
        else:
            rows = center - (first_query + BLOCK - 1) + lanes
            factors = _locate_positions(table, position_strides[0], rows + start, position_count)
            nearer = add_products(
                zeros, position_queries, query_rows, position_bias, factors, HEAD_SIZE, _PROLOGUE_CHUNK
            )
        for first_key in range(start, stop, BLOCK):
            if section == 1:
                factors = _locate_positions(table, position_strides[0], rows + first_key + BLOCK, position_count)
                farther = add_products(zeros, position_queries, query_rows, position_bias, factors, HEAD_SIZE, CHUNK)
                by_distance, nearer = tl.where(lanes[None, :] + lanes[:, None] >= BLOCK - 1, nearer, farther), farther
                scores = tl.gather(by_distance, (lanes[None, :] - lanes[:, None] + BLOCK - 1) & (BLOCK - 1), 1)
            else:
                scores = zeros + end_scores[:, None]
            key_indices = first_key + lanes
            keys = locate_frames(key, key_strides, batch, head, key_indices, length)
            # As the product's accumulator, the scores keep its layout, in which the softmax needs few shuffles.
            scores = add_products(scores, content_queries, query_rows, content_bias, keys, HEAD_SIZE, CHUNK)
            is_visible = (key_indices[None, :] >= starts[:, None]) & (key_indices[None, :] < ends[:, None])
            if key_mask is not None:
                is_visible &= tl.load(key_mask + first_row + key_indices, key_indices < length, 0)[None, :] != 0
            scores = tl.where(is_visible, scores, -float("inf"))
            values = locate_frames(value, value_strides, batch, head, key_indices, length)
            accumulators, maxima, sums = add_values(accumulators, maxima, sums, scores, scale, values, HEAD_SIZE)
        start += tl.cdiv(tl.maximum(stop - start, 0), BLOCK) * BLOCK

    is_valid = ((query_indices < length) & (sums != 0))[:, None]
    padded_frames = tl.where((first_query + BLOCK > length) & (first_query < row_count), row_count, 0)
    targets = output + ((first_row + query_indices[:, None]) * head_count + head) * HEAD_SIZE
    for index in tl.static_range(len(accumulators)):
        result = tl.where(is_valid, accumulators[index] / tl.where(is_valid, sums[:, None], 1.0), 0.0)
        columns = list_channels(accumulators, index)
        if padding_weights is not None and lengths is not None:
            total = tl.zeros(columns.shape, tl.float32)
            for first_frame in range(0, padded_frames, BLOCK):
                frames = first_frame + lanes
                weights = tl.load(padding_weights + first_row + frames, frames < row_count, 0.0)[:, None]
                sources = locate_frames(value, value_strides, batch, head, frames, row_count)[0], weights != 0
                total += tl.sum(
                    load_rows(sources, None, columns, HEAD_SIZE).to(tl.float32) * weights, 0, keep_dims=True
                )
            result = tl.where((query_indices >= length)[:, None], total, result)
        is_inside = (query_indices < row_count)[:, None] & (columns < HEAD_SIZE)
        tl.store(targets + columns, result.to(output.dtype.element_ty), is_inside)
