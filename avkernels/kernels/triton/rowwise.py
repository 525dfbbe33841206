"""The steps of a RowwiseCall in one pass."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.problems.rowwise import RowwiseCall
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.triton.conformer_norm import (
    apply_activation,
    arrange_taps,
    compute_row_offset,
    compute_sigmoid,
    load_taps,
    load_vector,
)
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_MIN_TILE_ELEMENTS, _MAX_ELEMENTWISE_BLOCK = 1024, 2048


def make_launcher(call: RowwiseCall) -> Callable[..., Tensor]:
    batch, frames, width = shape = call.get_output_shape()
    block, dtype = round_up_to_power_of_2(width), call.dtype
    block = min(block, _MAX_ELEMENTWISE_BLOCK) if call.weight is None else block
    tile_rows, tap_count = max(_MIN_TILE_ELEMENTS // block, 1), 0 if call.taps is None else len(call.taps)
    grid = (ceil_div(batch * frames, tile_rows) * ceil_div(width, block),)
    scalars = (
        batch * frames,
        frames,
        None if call.x.is_contiguous() else call.x.stride(),
        call.max_magnitude,
        call.eps,
        call.scale,
    )
    values = *scalars, call.gate, call.activation, call.is_centred, tap_count, width, tile_rows, block
    warps = min(tile_rows * block // 512, 16)

    @mark_direct_launcher
    def transform_rows(x: Tensor, weight: Any, bias: Any, residual: Any, taps: Any, *limits: Any) -> Tensor:
        y, taps = make_empty(x, shape, dtype), None if taps is None else arrange_taps(taps, x)
        inputs = [None if tensor is None else tensor.contiguous() for tensor in (weight, bias, residual)]
        tap_strides = None if taps is None else taps.stride()
        launch_kernel(_rowwise_kernel, grid, (y, x, *inputs, taps, *limits), (tap_strides, *values), warps)
        return y

    return transform_rows


@triton.jit
def apply_limits(h: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    if low is not None:
        h = tl.maximum(h, tl.load(low).to(tl.float32), tl.PropagateNan.ALL)
    if high is not None:
        h = tl.minimum(h, tl.load(high).to(tl.float32), tl.PropagateNan.ALL)
    return h


@triton.jit
def _limit_magnitude(h: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(h, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)


@triton.jit
def _load_gated(x, strides, frames, row, column, in_bounds, low, high, GATE: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    if strides is None:
        source, gate_offset = x + row * (WIDTH if GATE == "none" else 2 * WIDTH) + column, WIDTH
    else:
        source = x + compute_row_offset(row, frames, strides[0], strides[1]) + column.to(tl.int64) * strides[2]
        gate_offset = tl.full((), WIDTH, tl.int64) * strides[2]
    h = apply_limits(tl.load(source, in_bounds, 0).to(tl.float32), low, high)
    if GATE != "none":
        gate = apply_limits(tl.load(source + gate_offset, in_bounds, 0).to(tl.float32), low, high)
        if GATE == "sigmoid":
            h *= compute_sigmoid(gate, x.dtype.element_ty == tl.float32)
        else:
            h *= apply_activation(gate, GATE, x.dtype.element_ty == tl.float32)[0]
    return tl.where(in_bounds, h, 0)


@triton.jit(do_not_specialize=["rows", "frames"])
def _rowwise_kernel(  # type: ignore[no-untyped-def]
    y, x, weight, bias, residual, taps, input_min, input_max, output_min, output_max, magnitude_limit,
    tap_strides, rows, frames, strides, max_magnitude, eps, scale, GATE: tl.constexpr, ACTIVATION: tl.constexpr,
    IS_CENTRED: tl.constexpr, TAP_COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_bounds = (row < rows) & (column < WIDTH)
    h = _load_gated(x, strides, frames, row, column, in_bounds, input_min, input_max, GATE, WIDTH)
    if taps is not None:
        h *= load_taps(taps, tap_strides, TAP_COUNT - 1, column, WIDTH)
        for lag in tl.static_range(1, TAP_COUNT):
            earlier = _load_gated(
                x,
                strides,
                frames,
                row - lag,
                column,
                in_bounds & (row % frames >= lag),
                input_min,
                input_max,
                GATE,
                WIDTH,
            )
            h += earlier * load_taps(taps, tap_strides, TAP_COUNT - 1 - lag, column, WIDTH)
    if magnitude_limit is not None:
        h = _limit_magnitude(h, tl.load(magnitude_limit).to(tl.float32))
    h = tl.where(in_bounds, _limit_magnitude(h, max_magnitude), 0)
    if weight is not None:
        if IS_CENTRED:
            h = tl.where(in_bounds, h - tl.sum(h, 1, keep_dims=True) / WIDTH, 0)
        h *= tl.rsqrt(tl.sum(h * h, 1, keep_dims=True) / WIDTH + eps) * load_vector(weight, column, WIDTH, 1)
    h, _ = apply_activation(h + load_vector(bias, column, WIDTH, 0), ACTIVATION, y.dtype.element_ty == tl.float32)
    h = apply_limits(h, output_min, output_max) * scale
    if residual is not None:
        h += tl.load(residual + row * WIDTH + column, in_bounds, 0).to(tl.float32)
    tl.store(y + row * WIDTH + column, h, in_bounds)
