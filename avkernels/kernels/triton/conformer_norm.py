"""Either norm of the Conformer convolution module, with its activation and clamp, and their gradients."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.conformer_call import SWOOSH_OFFSET, SWOOSH_SLOPE
from avkernels.kernels.recording import call_step
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_FORWARD_TILE_ELEMENTS, _BACKWARD_TILE_ELEMENTS = 4096, 2048
# A constant, so that sums have the same order on every GPU.
_BACKWARD_PROGRAMS = 512
_MAX_STRIDED_TAP_ELEMENTS = 2**21

_SWOOSH_SLOPE, _SWOOSH_OFFSET = tl.constexpr(SWOOSH_SLOPE), tl.constexpr(SWOOSH_OFFSET)


class Norm(NamedTuple):
    """A `kind` of "layer" or "rms" reduces over a row. Others use the per-channel `mean` and `variance`, if given.

    `limits` starts with the minimum and maximum of the result.
    """

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    limits: Tensor | None
    eps: float
    kind: str
    activation: str


def arrange_taps(taps: Tensor, x: Tensor) -> Tensor:
    """Return (K, C) `taps` as the kernels should read them: in place for a small `x`, where a copy costs more."""
    skips_copy = taps.is_contiguous() or (x.numel() <= _MAX_STRIDED_TAP_ELEMENTS and taps.T.is_contiguous())
    return taps if skips_copy else call_step(Tensor.contiguous, taps)


def apply_norm(norm: Norm, source: Tensor, target: Tensor) -> Tensor:
    """`source` is (B, T, C) with adjacent channels. `target` is contiguous, and may be `source`."""
    geometry, (tile_rows, block, warps) = _get_geometry(source), _select_tile(source, _FORWARD_TILE_ELEMENTS)
    grid, values = (ceil_div(geometry[0], tile_rows),), (float(norm.eps), *norm[6:], *geometry, tile_rows, block)
    launch_kernel(_forward_kernel, grid, (source, target, *norm[:5]), values, warps)
    return target


def compute_norm_grads(
    norm: Norm,
    source: Tensor,
    grad: Tensor,
    source_grad: Tensor | None,
    output: Tensor | None,
    residual_grad: Tensor | None = None,
    batch_sums: Tensor | None = None,
    needs_sums: bool = True,
) -> Any:
    """Write `source_grad`, which includes `residual_grad`, and recompute `output`. All but `source` are contiguous.

    Return float32 (N, 3, C) partial sums over the rows: the gradients of the weight and of the bias, and the sum of
    `residual_grad` or else of `source_grad`. With batch statistics, `source_grad` needs their totals as `batch_sums`.
    """
    geometry, (tile_rows, block, warps) = _get_geometry(source), _select_tile(source, _BACKWARD_TILE_ELEMENTS)
    program_rows = max(ceil_div(geometry[0], _BACKWARD_PROGRAMS * tile_rows), 4) * tile_rows
    programs = ceil_div(geometry[0], program_rows)
    sums = make_empty(grad, (programs, 3, geometry[4]), dtype=torch.float32) if needs_sums else None
    tensors = source, grad, residual_grad, batch_sums, source_grad, output, sums, *norm[:5]
    values = float(norm.eps), *norm[6:], *geometry, tile_rows, block, program_rows
    launch_kernel(_backward_kernel, (programs,), tensors, values, warps)
    return sums


def _get_geometry(source: Tensor) -> tuple[int, ...]:
    batch, frames, width = source.shape
    return batch * frames, frames, *source.stride()[:2], width, source.is_contiguous()


def _select_tile(source: Tensor, elements: int) -> tuple[int, int, int]:
    """Return the rows, the columns and the warps."""
    block = round_up_to_power_of_2(source.shape[2])
    return min(max(elements // block, 1), 32), block, min(max(block // 512, 4), 16)


@triton.jit
def load_vector(pointer: tl.tensor, index: tl.tensor, size: tl.tensor, default: tl.constexpr) -> tl.tensor:
    if pointer is None:
        return tl.full(index.shape, default, tl.float32)
    else:
        return tl.load(pointer + index, index < size, default).to(tl.float32)


@triton.jit
def load_taps(taps: tl.tensor, strides: tl.tensor, tap: tl.tensor, channel: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(taps + tap * strides[0] + channel * strides[1], channel < size, 0).to(tl.float32)


@triton.jit
def compute_sigmoid(h: tl.tensor, IS_FLOAT32: tl.constexpr = False) -> tl.tensor:
    """A squared `rsqrt` takes half the instructions of a division. Its doubled error shows only in a float32 result."""
    divisor = 1 + tl.exp2(h * -1.4426950408889634)
    if IS_FLOAT32:
        return tl.div_rn(1.0, divisor)
    else:
        root = tl.rsqrt(divisor)
        return root * root


@triton.jit
def apply_activation(h: tl.tensor, ACTIVATION: tl.constexpr, IS_FLOAT32: tl.constexpr = False) -> tuple:
    """Return the activation and its derivative."""
    slope = 1.0
    if ACTIVATION == "silu":
        factor = compute_sigmoid(h, IS_FLOAT32)
        h *= factor
        slope = factor + h * (1 - factor)
    elif ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(h * 0.7071067811865476)
        slope = factor + h * tl.exp(-0.5 * h * h) * 0.3989422804014327
        h *= factor
    elif ACTIVATION == "relu":
        slope = (h > 0).to(tl.float32)
        h = tl.maximum(h, 0, tl.PropagateNan.ALL)
    elif ACTIVATION == "swoosh_r":
        slope = compute_sigmoid(h - 1) - _SWOOSH_SLOPE
        h = tl.maximum(h - 1, 0) + tl.log(1 + tl.exp(-tl.abs(h - 1))) - _SWOOSH_SLOPE * h - _SWOOSH_OFFSET
    return h, slope


@triton.jit
def apply_limits(h: tl.tensor, limits: tl.tensor, PAIR: tl.constexpr) -> tuple:
    """Clamp to the (minimum, maximum) at index PAIR, like torch.clamp. Also return where `h` was within them."""
    if limits is None:
        return h, True
    else:
        low, high = tl.load(limits + 2 * PAIR).to(tl.float32), tl.load(limits + 2 * PAIR + 1).to(tl.float32)
        clamped = tl.minimum(tl.maximum(h, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)
        return clamped, (h >= low) & (h <= high)


@triton.jit
def compute_row_offset(
    row: tl.tensor, frames: tl.tensor, batch_stride: tl.tensor, frame_stride: tl.tensor
) -> tl.tensor:
    return (row // frames).to(tl.int64) * batch_stride + (row % frames).to(tl.int64) * frame_stride


@triton.jit
def _load_normalized(  # type: ignore[no-untyped-def]
    source, row, column, in_bounds, shift, scale, eps, rows, frames, batch_stride, frame_stride,
    WIDTH: tl.constexpr, IS_CONTIGUOUS: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    """Return the rows before the affine, and the factor that was applied to them."""
    if IS_CONTIGUOUS:
        start = source + row * WIDTH
    else:
        start = source + compute_row_offset(row, frames, batch_stride, frame_stride)
    h = tl.load(start + column, in_bounds, 0).to(tl.float32)
    if KIND == "layer":
        h = tl.where(in_bounds, h - tl.load(start, row < rows, 0).to(tl.float32), 0)  # zeroes a constant row exactly
        h = tl.where(in_bounds, h - tl.sum(h, 1, keep_dims=True) / WIDTH, 0)
    if KIND == "layer" or KIND == "rms":
        row_scale = tl.rsqrt(tl.sum(h * h, 1, keep_dims=True) / WIDTH + eps)
        return h * row_scale, row_scale
    else:
        return (h - shift) * scale, scale


@triton.jit
def _load_terms(weight, bias, mean, variance, eps, column, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    scale = load_vector(variance, column, WIDTH, 1)
    if variance is not None:
        scale = tl.rsqrt(scale + eps)
    shift = load_vector(mean, column, WIDTH, 0)
    return load_vector(weight, column, WIDTH, 1), load_vector(bias, column, WIDTH, 0), shift, scale


@triton.jit(do_not_specialize=["rows", "frames"])
def _forward_kernel(  # type: ignore[no-untyped-def]
    source, target, weight, bias, mean, variance, limits, eps, KIND: tl.constexpr, ACTIVATION: tl.constexpr,
    rows, frames, batch_stride, frame_stride, WIDTH: tl.constexpr, IS_CONTIGUOUS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    in_bounds = (row < rows) & (column < WIDTH)
    gain, offset, shift, scale = _load_terms(weight, bias, mean, variance, eps, column, WIDTH)
    h, _ = _load_normalized(
        source, row, column, in_bounds, shift, scale, eps, rows, frames, batch_stride, frame_stride,
        WIDTH, IS_CONTIGUOUS, KIND,
    )  # fmt: skip
    h, _ = apply_activation(h * gain + offset, ACTIVATION, target.dtype.element_ty == tl.float32)
    tl.store(target + row * WIDTH + column, apply_limits(h, limits, 0)[0], in_bounds)


@triton.jit(do_not_specialize=["program_rows", "rows", "frames"])
def _backward_kernel(  # type: ignore[no-untyped-def]
    source, grad, residual_grad, batch_sums, source_grad, output, sums,
    weight, bias, mean, variance, limits, eps, KIND: tl.constexpr, ACTIVATION: tl.constexpr,
    rows, frames, batch_stride, frame_stride, WIDTH: tl.constexpr, IS_CONTIGUOUS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, program_rows,
):  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gain, offset, shift, scale = _load_terms(weight, bias, mean, variance, eps, column, WIDTH)
    if batch_sums is not None:
        batch_slope = load_vector(batch_sums, column, WIDTH, 0) / rows
        batch_mean = load_vector(batch_sums + WIDTH, column, WIDTH, 0) / rows
    weight_sum, bias_sum, other_sum = tl.zeros_like(gain), tl.zeros_like(gain), tl.zeros_like(gain)
    for first in range(0, program_rows, ROWS):
        row = (program * program_rows + first + tl.arange(0, ROWS))[:, None]
        index, in_bounds = row * WIDTH + column, (row < rows) & (column < WIDTH)
        g = tl.load(grad + index, in_bounds, 0).to(tl.float32)
        if residual_grad is not None:
            summed = tl.load(residual_grad + index, in_bounds, 0).to(tl.float32)
        h, factor = _load_normalized(
            source, row, column, in_bounds, shift, scale, eps, rows, frames, batch_stride, frame_stride,
            WIDTH, IS_CONTIGUOUS, KIND,
        )  # fmt: skip
        h = tl.where(in_bounds, h, 0)  # an eps of 0 gives NaN in the rows past the end
        activated, slope = apply_activation(h * gain + offset, ACTIVATION)
        activated, is_unclamped = apply_limits(activated, limits, 0)
        g = tl.where(is_unclamped, g * slope, 0)
        weight_sum += tl.sum(g * h, 0, keep_dims=True)
        bias_sum += tl.sum(g, 0, keep_dims=True)
        if batch_sums is not None:
            g -= batch_mean + h * batch_slope
        g *= gain
        if KIND == "layer":
            g -= (tl.sum(g, 1, keep_dims=True) + h * tl.sum(g * h, 1, keep_dims=True)) * (1 / WIDTH)
        elif KIND == "rms":
            g -= h * (tl.sum(g * h, 1, keep_dims=True) / WIDTH)
        g *= factor
        if residual_grad is not None:
            g += summed
        else:
            summed = tl.where(in_bounds, g, 0)
        if KIND != "batch":  # where the sum of `source_grad` is exactly zero
            other_sum += tl.sum(summed, 0, keep_dims=True)
        if source_grad is not None:
            tl.store(source_grad + index, g, in_bounds)
        if output is not None:
            tl.store(output + index, activated, in_bounds)
    if sums is not None:
        target = sums + program * (3 * WIDTH) + column
        tl.store(target, weight_sum, column < WIDTH)
        tl.store(target + WIDTH, bias_sum, column < WIDTH)
        tl.store(target + 2 * WIDTH, other_sum, column < WIDTH)
