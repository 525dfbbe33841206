"""The GLU and the depthwise convolution as one kernel, and their gradients as another.

A thread owns a channel and iterates along a chunk of frames, with the taps and a sliding window in registers. So each
element is loaded once, and a tap costs one FMA.
"""

# The kernels build tuples of registers by concatenation.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.conformer_stages import StagedCall
from avkernels.kernels.triton.conformer_norm import apply_limits, compute_sigmoid, load_vector
from avkernels.kernels.triton.launch import launch_kernel, make_empty
from avkernels.kernels.triton.partial_sums import reduce_partial_sums, sum_rows


class _Config(NamedTuple):
    step: int
    block: int
    lookahead: int


_FORWARD_CONFIG, _BACKWARD_CONFIG, _WARPS = _Config(8, 128, 16), _Config(8, 64, 16), 2
_STATISTICS_BLOCK = 16
# Chunks times channels: two waves of a large GPU. A constant, so that sums have the same order on every GPU.
_TARGET_THREADS = 100_000
_MIN_CHUNK_FRAMES = 32
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def convolve_gated(call: StagedCall, projected: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the (B, T, D) result and, for a "batch" norm, its statistics (see StagedCall)."""
    (batch, frames, _), inner, is_batch = projected.shape, call.dw.shape[0], call.mid_norm == "batch"
    grid, chunk_frames = _split_frames(batch, frames, inner, _FORWARD_CONFIG)
    convolved = make_empty(projected, (batch, frames, inner))
    moments = make_empty(projected, (grid[0], 2, inner), dtype=torch.float64) if is_batch else None
    tensors = projected, call.mask, call.limits, call.dw, None if is_batch else call.dw_bias, convolved, moments
    values = batch, frames, chunk_frames, call.left, inner, call.dw.shape[-1], call.gate, *_FORWARD_CONFIG
    launch_kernel(_forward_kernel, grid, tensors, values, _WARPS)
    if not is_batch:
        return convolved, None
    statistics = make_empty(projected, (4, inner), dtype=torch.float32)
    sizes = grid[0], batch * frames / max(batch * frames - 1, 1), inner, _STATISTICS_BLOCK
    launch_kernel(_statistics_kernel, (ceil_div(inner, _STATISTICS_BLOCK),), (moments, call.dw_bias, statistics), sizes)
    return convolved, statistics


def compute_gated_grads(
    call: StagedCall,
    projected: Tensor,
    grad: Tensor,
    projected_grad: Tensor | None,
    dw_grad: Tensor | None,
    b1_grad: Tensor | None,
) -> None:
    """Fill those of the three contiguous gradients that are given."""
    (batch, frames, _), inner, taps = projected.shape, call.dw.shape[0], call.dw.shape[-1]
    grid, chunk_frames = _split_frames(batch, frames, inner, _BACKWARD_CONFIG)
    needs_sums = dw_grad is not None or b1_grad is not None
    sums = make_empty(grad, (grid[0], taps + 2, inner), dtype=torch.float32) if needs_sums else None
    tensors = projected, call.mask, call.limits, call.dw, grad, projected_grad, sums
    values = frames, chunk_frames, call.left, inner, taps, call.gate, *_BACKWARD_CONFIG
    launch_kernel(_backward_kernel, grid, tensors, values, _WARPS)
    if sums is not None:
        reduce_partial_sums(sums, (dw_grad, b1_grad), (taps, 2))


def _split_frames(batch: int, frames: int, inner: int, config: _Config) -> tuple[tuple[int, int], int]:
    """Return the grid, (chunks, channel blocks), and the frames of a chunk."""
    chunks = ceil_div(_TARGET_THREADS, batch * inner)
    chunk_frames = max(ceil_div(frames, chunks * config.step) * config.step, _MIN_CHUNK_FRAMES)
    return (batch * ceil_div(frames, chunk_frames), ceil_div(inner, config.block)), chunk_frames


@triton.jit
def _locate_chunk(frames: tl.tensor, chunk_frames: tl.tensor, INNER: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Return the chunk's index, its utterance's first row, its first and end frame, its channels and their mask."""
    blocks: tl.constexpr = (INNER + BLOCK - 1) // BLOCK
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)  # consecutive programs share rows
    chunk, chunks = index // blocks, tl.cdiv(frames, chunk_frames)
    channel, start = index % blocks * BLOCK + tl.arange(0, BLOCK), chunk % chunks * chunk_frames
    stop, has_channel = tl.minimum(start + chunk_frames, frames), (channel < INNER) | (INNER % BLOCK == 0)
    return chunk.to(tl.int64), (chunk // chunks).to(tl.int64) * frames, start, stop, channel, has_channel


@triton.jit
def _load_frames(  # type: ignore[no-untyped-def]
    pointer, has_channel, first, frames, STRIDE: tl.constexpr, COUNT: tl.constexpr
):  # fmt: skip
    """Return a tuple of COUNT frames from `first`, with zeros outside [0, frames)."""
    pointer += first.to(tl.int64) * STRIDE
    values = ()
    for index in tl.static_range(COUNT):
        is_inside = (first + index).to(tl.uint32) < frames.to(tl.uint32)
        values = values + (tl.load(pointer + index * STRIDE, tl.where(is_inside, has_channel, False), 0),)
    return values


@triton.jit
def _prefetch_frames(  # type: ignore[no-untyped-def]
    pointer, channel, first, frames, STRIDE: tl.constexpr, INNER: tl.constexpr, COUNT: tl.constexpr
):  # fmt: skip
    """Bring COUNT frames into L2: the registers hold too few loads to cover the latency of DRAM.

    A 32-byte sector has 16 channels, and each of those prefetches another frame.
    """
    if _IS_COMPILED:
        frame = tl.maximum(tl.minimum(first + channel % COUNT, frames - 1), 0)
        address = pointer + frame.to(tl.int64) * STRIDE + tl.minimum(channel, INNER - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def _load_glu_inputs(  # type: ignore[no-untyped-def]
    projected, mask, row, channel, has_channel, first, frames, INNER: tl.constexpr, COUNT: tl.constexpr
):  # fmt: skip
    """Return tuples of values and of gates. Padding frames are not read."""
    pointer = projected + (row + first) * (2 * INNER) + channel
    values, gates, flags = (), (), ()
    for index in tl.static_range(COUNT):
        is_valid = (first + index).to(tl.uint32) < frames.to(tl.uint32)
        if mask is not None:
            is_valid &= tl.load(mask + row + first + index, is_valid, 0) != 0
        flags = flags + (is_valid,)
    for index in tl.static_range(COUNT):
        values = values + (tl.load(pointer + 2 * index * INNER, tl.where(flags[index], has_channel, False), 0),)
        gates = gates + (tl.load(pointer + (2 * index + 1) * INNER, tl.where(flags[index], has_channel, False), 0),)
    return values, gates, flags


@triton.jit
def _apply_glu(value, gate, is_valid, limits, GATE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the product, and its derivatives by the value and by the gate. Invalid frames hold zeros."""
    value, has_value_grad = apply_limits(value.to(tl.float32), limits, 1)
    gate, has_gate_grad = apply_limits(gate.to(tl.float32), limits, 1)
    factor = compute_sigmoid(gate)
    slope = factor - factor * factor
    if GATE == "silu":
        factor, slope = gate * factor, factor + gate * slope
    product, slope = value * factor, value * slope
    if limits is not None:
        product = tl.where(is_valid, product, 0)
        factor, slope = tl.where(has_value_grad, factor, 0), tl.where(has_gate_grad, slope, 0)
    return product, factor, slope


@triton.jit
def _append_products(window, inputs, limits, GATE: tl.constexpr):  # type: ignore[no-untyped-def]
    for index in tl.static_range(len(inputs[0])):
        window = window + (_apply_glu(inputs[0][index], inputs[1][index], inputs[2][index], limits, GATE)[0],)
    return window


@triton.jit
def _append_floats(window, values):  # type: ignore[no-untyped-def]
    for index in tl.static_range(len(values)):
        window = window + (values[index].to(tl.float32),)
    return window


@triton.jit
def _make_zeros(COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    zeros = ()
    for _ in tl.static_range(COUNT):
        zeros = zeros + (tl.zeros((BLOCK,), tl.float32),)
    return zeros


@triton.jit
def _load_taps(dw, channel, has_channel, TAPS: tl.constexpr):  # type: ignore[no-untyped-def]
    taps = ()
    for tap in tl.static_range(TAPS):
        taps = taps + (tl.load(dw + channel * TAPS + tap, has_channel, 0).to(tl.float32),)
    return taps


@triton.jit(do_not_specialize=["batch", "frames", "chunk_frames", "left"])
def _forward_kernel(  # type: ignore[no-untyped-def]
    projected, mask, limits, dw, dw_bias, convolved, moments, batch, frames, chunk_frames, left,
    INNER: tl.constexpr, TAPS: tl.constexpr, GATE: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
):  # fmt: skip
    chunk, row, start, stop, channel, has_channel = _locate_chunk(frames, chunk_frames, INNER, BLOCK)
    taps, bias = _load_taps(dw, channel, has_channel, TAPS), load_vector(dw_bias, channel, INNER, 0)
    window, lead = _make_zeros(TAPS, BLOCK), TAPS - 1 - left  # one frame to spare, so that one tap has a window too
    for offset in range(-((TAPS + STEP - 1) // STEP) * STEP, 0, STEP):
        inputs = _load_glu_inputs(
            projected, mask, row, channel, has_channel, start + lead + offset, frames, INNER, STEP
        )
        window = _append_products(window, inputs, limits, GATE)[STEP:]
    pivot, total, squares = _make_zeros(3, BLOCK)
    for offset in range(0, stop - start, STEP):
        first = start + offset
        inputs = _load_glu_inputs(projected, mask, row, channel, has_channel, first + lead, frames, INNER, STEP)
        for half in tl.static_range(2):
            source = projected + (2 * row + half) * INNER
            _prefetch_frames(source, channel, first + lead + LOOKAHEAD, frames, 2 * INNER, INNER, STEP)
        extended = _append_products(window, inputs, limits, GATE)
        target = convolved + (row + first) * INNER + channel
        for index in tl.static_range(STEP):
            h = bias
            for tap in tl.static_range(TAPS):
                h += taps[tap] * extended[index + tap + 1]
            h = h.to(convolved.dtype.element_ty)
            tl.store(target + index * INNER, h, tl.where(first + index < stop, has_channel, False))
            if moments is not None:  # sums of distances from the first output, so that a large mean costs no precision
                if index == 0:
                    pivot = tl.where(first == start, h.to(tl.float32), pivot)
                distance = tl.where(first + index < stop, h.to(tl.float32) - pivot, 0)
                total, squares = total + distance, squares + distance * distance
        window = extended[STEP:]
    if moments is not None:
        wide, share = pivot.to(tl.float64), 1 / (batch.to(tl.float64) * frames)
        plain_total = wide * (stop - start) + total
        tl.store(moments + 2 * chunk * INNER + channel, plain_total * share, has_channel)
        tl.store(
            moments + (2 * chunk + 1) * INNER + channel, ((plain_total + total) * wide + squares) * share, has_channel
        )


@triton.jit(do_not_specialize=["count"])
def _statistics_kernel(  # type: ignore[no-untyped-def]
    moments, dw_bias, statistics, count, correction, INNER: tl.constexpr, BLOCK: tl.constexpr
):
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mean = sum_rows(moments, count, channel, 2 * INNER, INNER, 64)
    variance = (sum_rows(moments + INNER, count, channel, 2 * INNER, INNER, 64) - mean * mean).to(tl.float32)
    variance = tl.maximum(variance, 0, tl.PropagateNan.ALL)
    rows = (
        mean.to(tl.float32),
        variance,
        mean.to(tl.float32) + load_vector(dw_bias, channel, INNER, 0),
        variance * correction,
    )
    for index in tl.static_range(4):
        tl.store(statistics + index * INNER + channel, rows[index], channel < INNER)


@triton.jit(do_not_specialize=["frames", "chunk_frames", "left"])
def _backward_kernel(  # type: ignore[no-untyped-def]
    projected, mask, limits, dw, grad, projected_grad, sums, frames, chunk_frames, left,
    INNER: tl.constexpr, TAPS: tl.constexpr, GATE: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
):  # fmt: skip
    """GLU frame s met tap k in output s + left - k, so one window of `grad` serves both gradients."""
    chunk, row, start, stop, channel, has_channel = _locate_chunk(frames, chunk_frames, INNER, BLOCK)
    taps, source = _load_taps(dw, channel, has_channel, TAPS), grad + row * INNER + channel
    window, totals = _make_zeros(TAPS, BLOCK), _make_zeros(TAPS + 2, BLOCK)
    for offset in range(-((TAPS + STEP - 1) // STEP) * STEP, 0, STEP):
        window = _append_floats(window, _load_frames(source, has_channel, start + left + offset, frames, INNER, STEP))[
            STEP:
        ]
    for offset in range(0, stop - start, STEP):
        first = start + offset
        grads = _load_frames(source, has_channel, first + left, frames, INNER, STEP)
        values, gates, flags = _load_glu_inputs(projected, mask, row, channel, has_channel, first, stop, INNER, STEP)
        _prefetch_frames(grad + row * INNER, channel, first + left + LOOKAHEAD, frames, INNER, INNER, STEP)
        for half in tl.static_range(2):
            _prefetch_frames(
                projected + (2 * row + half) * INNER, channel, first + LOOKAHEAD, stop, 2 * INNER, INNER, STEP
            )
        extended = _append_floats(window, grads)
        for index in tl.static_range(STEP):
            product, by_value, by_gate = _apply_glu(values[index], gates[index], flags[index], limits, GATE)
            product_grad, updated = tl.zeros((BLOCK,), tl.float32), ()
            for tap in tl.static_range(TAPS):
                product_grad += taps[tap] * extended[index + TAPS - tap]
                updated = updated + (totals[tap] + product * extended[index + TAPS - tap],)
            product_grad = tl.where(flags[index], product_grad, 0)
            value_grad, gate_grad = product_grad * by_value, product_grad * by_gate
            totals = updated + (totals[TAPS] + value_grad, totals[TAPS + 1] + gate_grad)
            if projected_grad is not None:
                target = projected_grad + (row + first) * (2 * INNER) + channel + 2 * index * INNER
                tl.store(target, value_grad, tl.where(first + index < stop, has_channel, False))
                tl.store(target + INNER, gate_grad, tl.where(first + index < stop, has_channel, False))
        window = extended[STEP:]
    if sums is not None:
        for index in tl.static_range(TAPS + 2):
            tl.store(sums + (chunk * (TAPS + 2) + index) * INNER + channel, totals[index], has_channel)
