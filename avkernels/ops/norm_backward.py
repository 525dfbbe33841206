"""The first derivatives of norm + SiLU, as a registered op so that they trace. It is not public."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.norm_backward import plan_norm_backward
from avkernels.dispatch.plan import Plan
from avkernels.kernels.memory_format import get_output_format
from avkernels.kernels.norms import make_norm
from avkernels.kernels.problems.norm import NormDesc, NormProblem
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import gradients as reference
from avkernels.ops.operator import Operator

_GRAD_NAMES = ("x", "scale", "shift")


class NormBackwardArguments(NamedTuple):
    dy: Tensor
    x: Tensor
    scale: Tensor | None
    shift: Tensor | None
    groups: int
    eps: float
    min_norm: float
    silu: bool
    needs_x: bool
    needs_scale: bool
    needs_shift: bool


def compute_norm_grads(arguments: Any, x: Tensor, dy: Tensor, names: Collection[str]) -> dict[str, Tensor]:
    """Return those of "x", "scale" and "shift" that are in `names`. `arguments` has the fields of a norm."""
    tensors, needs_grads = (x, arguments.scale, arguments.shift), [name in names for name in _GRAD_NAMES]
    if x.numel() == 0 or not any(needs_grads):
        return {name: torch.zeros_like(each) for name, each in zip(_GRAD_NAMES, tensors, strict=True) if name in names}
    grads = _operator(
        (dy, *tensors), (arguments.groups, arguments.eps, arguments.min_norm, arguments.silu, *needs_grads)
    )
    return {name: grad for name, grad in zip(_GRAD_NAMES, grads, strict=True) if name in names}


def _make_plan(arguments: NormBackwardArguments, gpu: Gpu | None) -> Plan:
    norm = NormDesc(get_layout(arguments.scale), get_layout(arguments.shift), *arguments[4:8])
    problem = NormProblem(get_layout(arguments.x), norm, get_output_format(arguments.x))
    return plan_norm_backward(problem, arguments[8:], gpu)


def _make_fake_outputs(arguments: Any) -> tuple[Tensor | None, ...]:
    x, scale, shift = arguments[1:4]
    return (
        torch.empty_like(x, memory_format=get_output_format(x)) if arguments.needs_x else None,
        scale.new_empty(scale.shape) if arguments.needs_scale else None,
        shift.new_empty(shift.shape) if arguments.needs_shift else None,
    )


def _run_reference(arguments: Any) -> tuple[Tensor | None, ...]:
    grads = reference.compute_norm_grads(arguments.dy, arguments.x, make_norm(*arguments[2:8]))
    triples = zip(grads, arguments[1:4], arguments[8:], strict=True)
    return tuple([grad.to(tensor.dtype) if needs_grad else None for grad, tensor, needs_grad in triples])


_operator = Operator(
    "norm_silu_backward",
    NormBackwardArguments,
    plan=_make_plan,
    fake=_make_fake_outputs,
    reference=_run_reference,
    output_count=3,
)
