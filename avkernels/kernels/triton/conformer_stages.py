"""The forward and backward passes of the staged Conformer module: cuBLAS between fused Triton kernels.

The backward pass reads the GLU's input and the convolution's output, and recomputes the inputs of both GEMMs.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.conformer_stages import GRAD_NAMES, STAGED_TENSOR_COUNT, StagedCall, split_grad_call
from avkernels.kernels.triton.conformer_depthwise import compute_gated_grads, convolve_gated
from avkernels.kernels.triton.conformer_norm import Norm, apply_norm, compute_norm_grads
from avkernels.kernels.triton.launch import launch_kernel, make_empty
from avkernels.kernels.triton.partial_sums import reduce_partial_sums

_INPUT_NAMES = frozenset(("x", "ln_w", "ln_b"))
_EXPAND_NAMES = _INPUT_NAMES | {"w1", "b1"}
_DROPOUT_TILE = 64


def run_forward(call: StagedCall) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the output, the GLU's input, the convolution's output, and the batch statistics if there are any."""
    call = _make_dense(call)
    projected = _apply_linear(_compute_expand_input(call), call.w1, call.b1)
    convolved, statistics = convolve_gated(call, projected)
    hidden = apply_norm(_make_mid_norm(call, statistics), convolved, make_empty(convolved))
    y = _apply_linear(hidden, call.w2, call.b2)
    del hidden
    if call.keep_mask is not None:
        output = y if y.dtype == call.output_dtype else make_empty(y, dtype=call.output_dtype)
        y = _apply_dropout(call, y, call.x.contiguous() if call.residual else None, output)
    elif call.residual:
        y = y.add_(call.x) if y.dtype == call.output_dtype else (y + call.x).contiguous()
    return y, projected, convolved, statistics


def run_backward(grad_call: Any) -> tuple[Tensor | None, ...]:
    """Return the gradients in GRAD_NAMES of a StagedGradCall, with None for those that it does not name."""
    call, grad, projected, convolved, statistics, names = split_grad_call(grad_call)
    call, grad = _make_dense(call), grad.contiguous()
    grads: dict[str, Any] = dict.fromkeys(GRAD_NAMES)
    for name in names.difference(("x", "w1", "w2")):  # matrix products allocate those
        grads[name] = make_empty(getattr(call, name))
    if call.keep_mask is None:
        branch_grad = grad.to(call.w2.dtype)
    else:
        branch_grad = _apply_dropout(call, grad, None, make_empty(grad, dtype=call.w2.dtype))
    is_b2_fused = call.residual and call.keep_mask is None and not names.isdisjoint(_INPUT_NAMES)
    if "b2" in names and not is_b2_fused:
        _sum_frames(branch_grad, grads["b2"])
    if names != {"b2"}:
        norm = _make_mid_norm(call, None if statistics is None else statistics.contiguous())
        convolved_grad = _backpropagate_output_stages(call, norm, branch_grad, convolved.contiguous(), names, grads)
    del branch_grad
    if "dw" in names or names & _EXPAND_NAMES:
        (batch, frames, width), projected = projected.shape, projected.contiguous()
        projected_grad = make_empty(projected, (batch * frames, width)) if names & _EXPAND_NAMES - {"b1"} else None
        compute_gated_grads(call, projected, convolved_grad, projected_grad, grads["dw"], grads["b1"])
        del convolved_grad
        if projected_grad is not None:
            _backpropagate_input_stages(call, grad, projected_grad, names, grads, grads["b2"] if is_b2_fused else None)
    return tuple(grads.values())


def _backpropagate_output_stages(
    call: StagedCall, norm: Norm, grad: Tensor, convolved: Tensor, names: frozenset[str], grads: dict[str, Any]
) -> Any:
    """Compute the gradients of w2, the middle norm and dw_bias in `grads`, and return that of `convolved`."""
    grad, vector_grads = grad.flatten(0, 1), (grads["bn_w"], grads["bn_b"], grads["dw_bias"])
    hidden, hidden_grad = make_empty(convolved) if "w2" in names else None, None
    if hidden is not None and names <= {"w2", "b2"}:
        apply_norm(norm, convolved, hidden)
    elif call.mid_norm == "batch":
        hidden_grad = grad.mm(call.w2.flatten(1))
        partials = compute_norm_grads(norm, convolved, hidden_grad, None, hidden)
        reduce_partial_sums(partials, vector_grads, totals=(totals := make_empty(partials, partials.shape[1:])))
        compute_norm_grads(norm, convolved, hidden_grad, hidden_grad, None, batch_sums=totals, needs_sums=False)
    else:
        hidden_grad, needs_sums = grad.mm(call.w2.flatten(1)), not names.isdisjoint(("bn_w", "bn_b", "dw_bias"))
        partials = compute_norm_grads(norm, convolved, hidden_grad, hidden_grad, hidden, needs_sums=needs_sums)
        if needs_sums:
            reduce_partial_sums(partials, vector_grads)
    if hidden is not None:
        grads["w2"] = _compute_weight_grad(grad, hidden, call.w2)
    return hidden_grad


def _backpropagate_input_stages(
    call: StagedCall,
    grad: Tensor,
    projected_grad: Tensor,
    names: frozenset[str],
    grads: dict[str, Any],
    b2_grad: Tensor | None,
) -> None:
    """Compute the gradients of w1, the first norm and x in `grads`. `b2_grad` gets the sum of the residual's."""
    x, normalized, is_unchanged = call.x, None, _is_input_unchanged(call)
    if names & _INPUT_NAMES:
        normalized_grad = projected_grad.mm(call.w1.flatten(1)).view(x.shape)
        if "x" in names:
            grads["x"] = normalized_grad if x.dtype == normalized_grad.dtype else make_empty(x)
        if call.residual or not is_unchanged:
            normalized = make_empty(normalized_grad) if "w1" in names and not is_unchanged else None
            needs_sums = "ln_w" in names or "ln_b" in names or b2_grad is not None
            partials = compute_norm_grads(
                _make_pre_norm(call), x, normalized_grad, grads["x"], normalized,
                grad if call.residual else None, needs_sums=needs_sums,
            )  # fmt: skip
            if needs_sums:
                reduce_partial_sums(partials, (grads["ln_w"], grads["ln_b"], b2_grad))
    if "w1" in names:
        normalized = _compute_expand_input(call) if normalized is None else normalized
        grads["w1"] = _compute_weight_grad(projected_grad, normalized, call.w1)


def _make_dense(call: StagedCall) -> StagedCall:
    x = call.x if call.x.stride(2) == 1 else call.x.contiguous()
    tensors = [None if value is None else value.contiguous() for value in call[1:STAGED_TENSOR_COUNT]]  # type: ignore[union-attr]
    return StagedCall._make((x, *tensors, *call[STAGED_TENSOR_COUNT:]))


def _make_pre_norm(call: StagedCall) -> Norm:
    return Norm(call.ln_w, call.ln_b, None, None, call.limits, call.eps, call.pre_norm, "none")


def _make_mid_norm(call: StagedCall, statistics: Tensor | None) -> Norm:
    moments = (call.bn_mean, call.bn_var) if statistics is None else (statistics, statistics[1])
    limits = None if call.limits is None else call.limits[4:]
    return Norm(call.bn_w, call.bn_b, *moments, limits, call.mid_eps, call.mid_norm, call.activation)


def _is_input_unchanged(call: StagedCall) -> bool:
    return call.pre_norm == "none" and call.limits is None and call.x.dtype == call.w1.dtype


def _compute_expand_input(call: StagedCall) -> Tensor:
    if _is_input_unchanged(call):
        return call.x.contiguous()
    return apply_norm(_make_pre_norm(call), call.x, make_empty(call.w1, call.x.shape))


def _apply_linear(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(h, weight.flatten(1), None if bias is None else bias.to(h.dtype))


def _compute_weight_grad(grad: Tensor, h: Tensor, weight: Tensor) -> Tensor:
    return grad.t().mm(h.flatten(0, 1)).view(weight.shape)


def _sum_frames(grad: Tensor, result: Tensor) -> None:
    if result.dtype in (grad.dtype, torch.float32):
        torch.sum(grad, (0, 1), dtype=result.dtype, out=result)
    else:  # `dtype` would round or widen a copy of `grad`
        result.copy_(grad.sum((0, 1), dtype=torch.float32))


def _apply_dropout(call: StagedCall, source: Tensor, residual: Tensor | None, target: Tensor) -> Tensor:
    """The three tensors are contiguous, and `target` may be `source`."""
    batch, frames, width = source.shape
    grid = (batch * ceil_div(frames, _DROPOUT_TILE) * ceil_div(width, _DROPOUT_TILE),)
    values = frames, float(call.keep_scale), width, _DROPOUT_TILE
    launch_kernel(_dropout_kernel, grid, (source, call.keep_mask, residual, target), values)
    return target


@triton.jit(do_not_specialize=["frames"])
def _dropout_kernel(source, keep_mask, residual, target, frames, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile, frame_tiles = tl.program_id(0) // tl.cdiv(WIDTH, TILE), tl.cdiv(frames, TILE)
    channel = (tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE))[None, :]
    utterance, frame = (tile // frame_tiles).to(tl.int64), (tile % frame_tiles * TILE + tl.arange(0, TILE))[:, None]
    index, in_bounds = (utterance * frames + frame) * WIDTH + channel, (frame < frames) & (channel < WIDTH)
    is_kept = tl.load(keep_mask + (utterance * WIDTH + channel) * frames + frame, in_bounds, 0)
    h = tl.load(source + index, in_bounds).to(tl.float32) * tl.where(is_kept, scale, 0.0)
    if residual is not None:
        h += tl.load(residual + index, in_bounds).to(tl.float32)
    tl.store(target + index, h, in_bounds)
