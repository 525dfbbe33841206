"""The Conformer convolution module in Triton: norm, GEMM with the GLU, depthwise, (norm,) GEMM with the residual."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.conformer_call import ConformerCall
from avkernels.kernels.triton.conformer_norm import (
    Norm,
    apply_activation,
    apply_norm,
    arrange_taps,
    compute_row_offset,
    load_taps,
    load_vector,
)
from avkernels.kernels.triton.launch import launch_kernel, make_empty

# Three stages of these tiles take 96 KiB, which every GPU from sm80 on has.
GEMM_TILE: dict[str, Any] = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
_DEPTHWISE_TILE_ELEMENTS, _GATE_CHANNELS = 4096, 1024


def conformer_conv_module(call: ConformerCall) -> Tensor | tuple[Tensor, Tensor]:
    x = call.x if call.x.stride(2) == 1 else call.x.contiguous()
    (batch, frames, width), inner, source = x.shape, call.dw.shape[0], _apply_pre_norm(call, x)
    w1, b1, w2, b2, lengths, mask = _make_contiguous(call.w1, call.b1, call.w2, call.b2, call.lengths, call.mask)
    rows, row_tiles = batch * frames, triton.cdiv(batch * frames, GEMM_TILE["BLOCK_M"])
    gated = x.new_empty((batch, frames, inner))
    _glu_kernel[(row_tiles * triton.cdiv(2 * inner, GEMM_TILE["BLOCK_N"]),)](
        source, w1, b1, lengths, mask, gated, rows, frames, *source.stride()[:2], width, inner, **GEMM_TILE
    )
    del source
    hidden, next_cache = _run_depthwise(call, gated)
    del gated
    y = x.new_empty(x.shape)
    _project_kernel[(row_tiles * triton.cdiv(width, GEMM_TILE["BLOCK_N"]),)](
        hidden, w2, b2, x if call.residual else None, y, rows, frames, *x.stride()[:2], width, inner, **GEMM_TILE
    )
    return y if next_cache is None else (y, next_cache)


def run_between_projections(call: ConformerCall, expand: Callable[..., Tensor], project: Callable[..., Tensor]) -> Any:
    """Run the module with other kernels for its GEMMs. `expand` and `project` take the tensors of a LinearCall."""
    (batch, frames, _), inner, absent = call.x.shape, call.dw.shape[0], (None, None)
    h = expand(_apply_pre_norm(call, call.x), call.w1, *absent, call.b1, *absent, None, *absent, call.row_count)
    gated = make_empty(h, (batch, frames, inner))
    tensors = h, *_make_contiguous(call.lengths, call.mask), call.row_count, gated
    grid = (batch * frames * ceil_div(inner, _GATE_CHANNELS),)
    launch_kernel(_gate_kernel, grid, tensors, (frames, inner, _GATE_CHANNELS))
    del h
    hidden, next_cache = _run_depthwise(call, gated)
    del gated
    y = project(hidden, call.w2, *absent, call.b2, *absent, call.x if call.residual else None, *absent, call.row_count)
    return y if next_cache is None else (y, next_cache)


def _make_contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _apply_pre_norm(call: ConformerCall, x: Tensor) -> Tensor:
    if call.pre_norm == "none":
        return x
    weight, bias = _make_contiguous(call.ln_w, call.ln_b)
    norm = Norm(weight, bias, None, None, None, call.eps, call.pre_norm, "none")
    return apply_norm(norm, x if x.stride(2) == 1 else x.contiguous(), make_empty(x))


def _run_depthwise(call: ConformerCall, gated: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the input of the last projection, and the next cache."""
    (batch, frames, inner), taps, has_row_norm = gated.shape, call.dw.shape[-1], call.mid_norm in ("layer", "rms")
    dw_bias, bn_w, bn_b, bn_mean, bn_var, lengths, cache = _make_contiguous(
        call.dw_bias, call.bn_w, call.bn_b, call.bn_mean, call.bn_var, call.lengths, call.cache
    )
    hidden, (tile_frames, tile_channels) = make_empty(gated), _select_depthwise_tile(inner)
    affine, activation = ((None, None), "none") if has_row_norm else ((bn_w, bn_b), call.activation)
    weights = arrange_taps(call.dw.flatten(1).T, gated)
    launch_kernel(
        _depthwise_kernel,
        (batch * ceil_div(frames, tile_frames) * ceil_div(inner, tile_channels),),
        (gated, cache, weights, dw_bias, *affine, bn_mean, bn_var, hidden),
        (weights.stride(), frames, call.left, float(call.mid_eps), inner, taps, activation, tile_frames, tile_channels),
    )
    if has_row_norm:
        apply_norm(Norm(bn_w, bn_b, None, None, None, call.mid_eps, call.mid_norm, call.activation), hidden, hidden)
    return hidden, None if cache is None else _compute_next_cache(gated, cache, lengths)


def _select_depthwise_tile(inner: int) -> tuple[int, int]:
    """Return (frames, channels) of the widest tile that minimises the channel padding."""
    channels = min((256, 128, 64), key=lambda width: -inner % width)
    return _DEPTHWISE_TILE_ELEMENTS // channels, channels


def _compute_next_cache(gated: Tensor, cache: Tensor, lengths: Tensor | None) -> Tensor:
    (batch, history, inner), next_cache = cache.shape, make_empty(cache)
    if history:
        values = gated.shape[1], inner, history, round_up_to_power_of_2(inner)
        launch_kernel(_next_cache_kernel, (batch * history,), (gated, cache, lengths, next_cache), values)
    return next_cache


@triton.jit
def _get_tile_coordinates(N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple:
    """Return this program's rows and first column. Consecutive programs share rows, for reuse in L2."""
    tile, column_tiles = tl.program_id(0), (N + BLOCK_N - 1) // BLOCK_N
    return (tile // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tile % column_tiles * BLOCK_N


@triton.jit
def _compute_gemm_tile(rows: tl.tensor, columns: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """`rows` and `columns` point to vectors of K elements."""
    accumulator = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(rows[:, None] + k[None, :], k[None, :] < K, 0)
        accumulator = tl.dot(a, tl.load(columns[None, :] + k[:, None], k[:, None] < K, 0), accumulator)
    return accumulator


@triton.jit(do_not_specialize=["rows", "frames"])
def _glu_kernel(  # type: ignore[no-untyped-def]
    x, w1, b1, lengths, mask, gated, rows, frames, batch_stride, frame_stride,
    WIDTH: tl.constexpr, INNER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, first_column = _get_tile_coordinates(2 * INNER, BLOCK_M, BLOCK_N)
    column, source_row = first_column + tl.arange(0, BLOCK_N), tl.minimum(row, rows - 1)
    weight_row = tl.minimum(column // 2, INNER - 1) + column % 2 * INNER  # interleaves values and gates
    h = _compute_gemm_tile(
        x + compute_row_offset(source_row, frames, batch_stride, frame_stride), w1 + weight_row * WIDTH, WIDTH, BLOCK_K
    )
    value, gate = tl.split(
        tl.reshape(h + load_vector(b1, weight_row, 2 * INNER, 0)[None, :], (BLOCK_M, BLOCK_N // 2, 2))
    )
    h = value * tl.sigmoid(gate)
    if lengths is not None:
        h = tl.where((source_row % frames < tl.load(lengths + source_row // frames))[:, None], h, 0)
    if mask is not None:
        h = tl.where(tl.load(mask + source_row)[:, None], h, 0)
    channel = tl.multiple_of(first_column // 2, BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    tl.store(gated + row[:, None] * INNER + channel[None, :], h, (row < rows)[:, None] & (channel < INNER)[None, :])


@triton.jit(do_not_specialize=["frames"])
def _gate_kernel(h, lengths, mask, row_count, gated, frames, INNER: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    blocks: tl.constexpr = (INNER + BLOCK - 1) // BLOCK
    row, channel = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    is_valid = channel < INNER
    if lengths is not None:
        is_valid &= row % frames < tl.load(lengths + row // frames)
    if mask is not None:
        is_valid &= tl.load(mask + row) != 0
    if row_count is not None:
        is_valid &= row < tl.load(row_count)
    values = h + row * (2 * INNER) + channel
    value, gate = tl.load(values, is_valid, 0), tl.load(values + INNER, is_valid, 0)
    tl.store(gated + row * INNER + channel, value * tl.sigmoid(gate), channel < INNER)


@triton.jit(do_not_specialize=["frames", "left"])
def _depthwise_kernel(  # type: ignore[no-untyped-def]
    gated, cache, taps, bias, scale, shift, mean, variance, hidden, tap_strides, frames, left, eps,
    INNER: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_FRAMES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    channel_tiles, frame_tiles = (INNER + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS, tl.cdiv(frames, BLOCK_FRAMES)
    tile = tl.program_id(0) // channel_tiles
    channel = (tl.program_id(0) % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    utterance, frame = (
        (tile // frame_tiles).to(tl.int64),
        (tile % frame_tiles * BLOCK_FRAMES + tl.arange(0, BLOCK_FRAMES))[:, None],
    )
    offset = (utterance * frames + frame) * INNER + channel
    h = tl.zeros((BLOCK_FRAMES, BLOCK_CHANNELS), tl.float32) + load_vector(bias, channel, INNER, 0)
    for tap in range(TAPS):
        source_row = frame + tap - left
        value = tl.load(
            gated + offset + (tap - left) * INNER, (source_row >= 0) & (source_row < frames) & (channel < INNER), 0
        )
        if cache is not None:
            cache_pointer = cache + (utterance * (TAPS - 1) + frame + tap) * INNER + channel
            value = tl.where(source_row < 0, tl.load(cache_pointer, (source_row < 0) & (channel < INNER), 0), value)
        h += value.to(tl.float32) * load_taps(taps, tap_strides, tap, channel, INNER)
    if mean is not None:
        h = (h - load_vector(mean, channel, INNER, 0)) * tl.rsqrt(load_vector(variance, channel, INNER, 1) + eps)
    h = h * load_vector(scale, channel, INNER, 1) + load_vector(shift, channel, INNER, 0)
    tl.store(
        hidden + offset,
        apply_activation(h, ACTIVATION, hidden.dtype.element_ty == tl.float32)[0],
        (frame < frames) & (channel < INNER),
    )


@triton.jit(do_not_specialize=["rows", "frames"])
def _project_kernel(  # type: ignore[no-untyped-def]
    hidden, w2, b2, x, y, rows, frames, batch_stride, frame_stride,
    WIDTH: tl.constexpr, INNER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row, first_column = _get_tile_coordinates(WIDTH, BLOCK_M, BLOCK_N)
    column = first_column + tl.arange(0, BLOCK_N)
    h = _compute_gemm_tile(
        hidden + tl.minimum(row, rows - 1) * INNER, w2 + tl.minimum(column, WIDTH - 1) * INNER, INNER, BLOCK_K
    )
    h += load_vector(b2, column, WIDTH, 0)[None, :]
    in_bounds = (row < rows)[:, None] & (column < WIDTH)[None, :]
    if x is not None:
        h += tl.load(
            x + compute_row_offset(row, frames, batch_stride, frame_stride)[:, None] + column[None, :], in_bounds, 0
        )
    tl.store(y + row[:, None] * WIDTH + column[None, :], h, in_bounds)


@triton.jit(do_not_specialize=["frames"])
def _next_cache_kernel(  # type: ignore[no-untyped-def]
    gated, cache, lengths, next_cache, frames,
    INNER: tl.constexpr, HISTORY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    utterance, length = row // HISTORY, frames
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + utterance), 0), frames)
    frame, in_bounds = tl.broadcast_to(length + row % HISTORY - HISTORY, (BLOCK,)), channel < INNER
    chunk_value = tl.load(gated + (utterance * frames + frame) * INNER + channel, in_bounds & (frame >= 0), 0)
    cached_value = tl.load(cache + (row + length) * INNER + channel, in_bounds & (frame < 0), 0)
    tl.store(next_cache + row * INNER + channel, tl.where(frame < 0, cached_value, chunk_value), in_bounds)
