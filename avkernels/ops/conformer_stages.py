"""The Conformer convolution module as separate stages: for gradients, batch statistics, and clamped or SiLU gates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.conformer_stages import has_staged_kernels, plan_stages
from avkernels.dispatch.untraced import call_untraced
from avkernels.kernels.problems.conformer_call import ConformerCall
from avkernels.kernels.problems.conformer_stages import (
    GRAD_NAMES,
    MAX_STAGED_TAPS,
    STAGED_TENSOR_COUNT,
    StagedCall,
    StagedGradCall,
)
from avkernels.kernels.reference import conformer_stages as reference
from avkernels.ops.operator import Backward, Operator


class StageOptions(NamedTuple):
    """What only the staged module computes. A `bn_momentum` selects batch statistics. See StagedCall for the rest."""

    bn_momentum: float | None = None
    dropout_p: float = 0.0
    limits: Tensor | None = None
    gate: str = "sigmoid"
    has_activation: bool = True
    batch_count: Tensor | None = None  # BatchNorm's num_batches_tracked

    def requires_stages(self) -> bool:
        is_training = self.bn_momentum is not None or self.dropout_p != 0
        return is_training or self.limits is not None or self.gate != "sigmoid" or not self.has_activation


def has_fused_backward(x: Tensor, dtype: torch.dtype, taps: int) -> bool:
    """Return whether kernels compute the gradients of a module whose matrices have `dtype`."""
    return call_untraced(has_staged_kernels, x.device, dtype) if taps <= MAX_STAGED_TAPS else False


def run_stages(call: ConformerCall, options: StageOptions) -> Tensor:
    """Run a validated call without a cache. Its `x` may be wider than its matrices."""
    staged = _make_staged_call(call, options)
    statistics: Any
    if call.x.is_cuda and not has_fused_backward(call.x, call.w1.dtype, call.dw.shape[-1]):
        y, _, _, statistics = reference.run_forward(staged)  # autograd then repeats nothing
    else:
        y, _, _, statistics = forward_operator.dispatch_call(staged)
    if staged.mid_norm == "batch" and call.bn_mean is not None and call.bn_var is not None:
        _update_averages((call.bn_mean, call.bn_var), statistics.unbind()[2:], options.bn_momentum)
    if options.batch_count is not None:
        options.batch_count.add_(1)
    if staged.mid_norm == "batch" and not torch.compiler.is_compiling():
        # A checkpoint's recomputation stops at the last saved tensor. This one lets it repeat the update, as in eager.
        torch.empty(0, device="cpu", requires_grad=True).exp()
    return y


def _update_averages(averages: Sequence[Tensor], values: Sequence[Tensor], momentum: Any) -> None:
    for average, value in zip(averages, values, strict=True):
        average = average.detach() if average.requires_grad else average
        if average.dtype == value.dtype:
            average.lerp_(value, momentum)
        else:
            average.add_(value - average, alpha=momentum)


def _make_staged_call(call: ConformerCall, options: StageOptions) -> StagedCall:
    (batch, frames, width), mask, keep_mask = call.x.shape, call.mask_unused_rows().mask, None
    if call.lengths is not None:
        mask = torch.arange(frames, device=call.x.device) < call.lengths[:, None]
    if options.dropout_p:  # in the order of a Conv1d's output, so that a seed drops the same elements as in eager
        template = call.x.new_empty((batch, width, frames), dtype=call.w2.dtype)
        keep_mask = torch.native_dropout(template, options.dropout_p, True)[1]
    is_batch = options.bn_momentum is not None and batch * frames != 0
    return StagedCall(
        call.x, call.ln_w, call.ln_b, call.w1, call.b1, call.dw, call.dw_bias, call.bn_w, call.bn_b, call.w2, call.b2,
        None if is_batch else call.bn_mean, None if is_batch else call.bn_var, mask, options.limits, keep_mask,
        call.eps, call.mid_eps, call.left, call.pre_norm, "batch" if is_batch else call.mid_norm,
        call.activation if options.has_activation else "none", options.gate, call.residual,
        1 / (1 - options.dropout_p) if options.dropout_p < 1 else 0.0,
    )  # fmt: skip


def _compute_grads(
    call: StagedCall, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor], names: Sequence[str]
) -> dict[str, Tensor]:
    if not (names := [name for name in names if name in GRAD_NAMES]):
        return {}
    tensors = grad_outputs[0], *saved[:2], saved[2] if call.mid_norm == "batch" else None, *call[:STAGED_TENSOR_COUNT]
    grads = _backward_operator(tensors, (*call[STAGED_TENSOR_COUNT:], ",".join(names)))  # type: ignore[arg-type]
    return {name: grad for name, grad in zip(GRAD_NAMES, grads, strict=True) if name in names}


def _recompute_grads(
    call: ConformerCall, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor], names: Sequence[str]
) -> dict[str, Tensor]:
    if not has_fused_backward(call.x, call.w1.dtype, call.dw.shape[-1]):
        return {}
    staged = _make_staged_call(call, StageOptions())
    return _compute_grads(staged, forward_operator.dispatch_call(staged)[1:], grad_outputs, names)


# For the single-pass op, which saves only its arguments, as in an exported graph.
RECOMPUTING_BACKWARD = Backward(_recompute_grads)


def _make_fake_outputs(call: StagedCall) -> tuple[Tensor | None, ...]:
    (batch, frames, _), inner, new_empty = call.x.shape, call.dw.shape[0], call.w1.new_empty
    statistics = new_empty((4, inner), dtype=torch.promote_types(call.x.dtype, torch.float32))
    intermediates = new_empty((batch, frames, 2 * inner)), new_empty((batch, frames, inner))
    y = new_empty(call.x.shape, dtype=call.output_dtype)
    return y, *intermediates, statistics if call.mid_norm == "batch" else None


def _make_fake_grads(call: Any) -> tuple[Tensor | None, ...]:
    tensors = [getattr(call, name) if name in call.names.split(",") else None for name in GRAD_NAMES]
    return tuple([None if tensor is None else tensor.new_empty(tensor.shape) for tensor in tensors])


forward_operator = Operator(
    "conformer_stages",
    StagedCall,
    plan=plan_stages,
    fake=_make_fake_outputs,
    reference=reference.run_forward,
    backward=Backward(_compute_grads, lambda call, outputs: outputs[1:], auxiliary_output_count=3),
    output_count=4,
)
_backward_operator = Operator(
    "conformer_stages_backward",
    StagedGradCall,
    plan=plan_stages,
    fake=_make_fake_grads,
    reference=reference.run_backward,
    output_count=len(GRAD_NAMES),
)
