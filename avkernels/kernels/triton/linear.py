"""A tiled GEMM with the epilogue of `LinearCall`, and a LayerNorm with one program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.problems.linear import LayerNormCall, LinearCall

_MIN_LARGE_TILE_ROWS = 1024


def run_linear(call: LinearCall) -> Tensor:
    if call.norm_weight is not None and call.norm_bias is not None:
        norm_call = LayerNormCall(call.x, call.norm_weight, call.norm_bias, call.row_count, call.eps, call.x.dtype)
        call = call._replace(x=run_layer_norm(norm_call))
    x, y, (out_channels, in_channels) = (
        call.x.contiguous(),
        call.x.new_empty(call.get_output_shape()),
        call.weight0.shape,
    )
    rows, residual = x.shape[0] * x.shape[1], None if call.residual is None else call.residual.contiguous()
    block_rows, block_channels = (128, 128) if rows >= _MIN_LARGE_TILE_ROWS else (32, 64)
    for index, (weight, bias) in enumerate(call.list_layers()):
        _linear_kernel[(triton.cdiv(rows, block_rows) * triton.cdiv(out_channels, block_channels),)](
            x,
            weight.contiguous(),
            None if bias is None else bias.contiguous(),
            residual,
            call.row_count,
            y,
            index * out_channels,
            rows,
            y.shape[2],
            call.scale,
            IN_CHANNELS=in_channels,
            OUT_CHANNELS=out_channels,
            ACTIVATION=call.activation,
            BLOCK_ROWS=block_rows,
            BLOCK_CHANNELS=block_channels,
            BLOCK_K=64,
            num_warps=4,
            num_stages=3,
        )
    return y


def run_layer_norm(call: LayerNormCall) -> Tensor:
    x, width = call.x.contiguous(), call.x.shape[2]
    y = torch.empty_like(x, dtype=call.dtype, memory_format=torch.contiguous_format)
    block = triton.next_power_of_2(width)
    _layer_norm_kernel[(x.shape[0] * x.shape[1],)](
        x, call.weight.contiguous(), call.bias.contiguous(), call.row_count, y, call.eps, width, block, num_warps=2
    )
    return y


@triton.jit
def apply_activation(y, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    if ACTIVATION == "silu":
        y = y * tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "relu":
        y = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return y


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(  # type: ignore[no-untyped-def]
    x,
    weight,
    bias,
    residual,
    row_count,
    y,
    first_channel,
    rows,
    output_stride,
    scale,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    channel_tiles = tl.cdiv(OUT_CHANNELS, BLOCK_CHANNELS)
    first_row = (tl.program_id(0) // channel_tiles).to(tl.int64) * BLOCK_ROWS
    if first_row >= (rows if row_count is None else tl.load(row_count)):
        return
    row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.program_id(0) % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    k = tl.arange(0, BLOCK_K)
    inputs = x + tl.minimum(row, rows - 1) * IN_CHANNELS + k[None, :]
    weights = weight + tl.minimum(channel, OUT_CHANNELS - 1).to(tl.int64) * IN_CHANNELS + k[:, None]
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, IN_CHANNELS, BLOCK_K):
        is_inside = (k < IN_CHANNELS - start) | (IN_CHANNELS % BLOCK_K == 0)
        a, b = tl.load(inputs + start, is_inside[None, :], 0.0), tl.load(weights + start, is_inside[:, None], 0.0)
        total = tl.dot(a, b, total)
    if bias is not None:
        total += tl.load(bias + channel, channel < OUT_CHANNELS, 0.0).to(tl.float32)
    total, is_stored = apply_activation(total, ACTIVATION) * scale, (row < rows) & (channel < OUT_CHANNELS)
    offsets = row * output_stride + first_channel + channel
    if residual is not None:
        total += tl.load(residual + offsets, is_stored, 0.0).to(tl.float32)
    tl.store(y + offsets, total.to(y.dtype.element_ty), is_stored)


@triton.jit
def _layer_norm_kernel(x, weight, bias, row_count, y, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row >= (tl.num_programs(0) if row_count is None else tl.load(row_count)):
        return
    is_inside = channel < WIDTH
    values = tl.load(x + row * WIDTH + channel, is_inside, 0.0).to(tl.float32)
    centred = tl.where(is_inside, values - tl.sum(values) / WIDTH, 0.0)
    normalized = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    gain, shift = tl.load(weight + channel, is_inside).to(tl.float32), tl.load(bias + channel, is_inside).to(tl.float32)
    tl.store(y + row * WIDTH + channel, (normalized * gain + shift).to(y.dtype.element_ty), is_inside)
