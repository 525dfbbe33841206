"""A GroupNorm in two calls, for ranks that combine their statistics and for passes that apply them. It is not public.

Coefficients are (B, 3, C) means, factors and shifts, in float32 unless `x` is float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.norm import plan_norm
from avkernels.dispatch.plan import Plan
from avkernels.kernels.memory_format import get_output_format
from avkernels.kernels.norms import GroupNorm
from avkernels.kernels.problems.norm import NormDesc, NormProblem
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import norm as reference
from avkernels.ops.norm import NormArguments, validate_norm_arguments
from avkernels.ops.operator import Operator


class PartArguments(NamedTuple):
    x: Tensor
    scale: Tensor | None
    shift: Tensor | None
    coefficients: Tensor | None
    groups: int
    eps: float
    silu: bool


def compute_coefficients(x: Tensor, norm: GroupNorm) -> Tensor:
    """The factors and shifts include the norm's scale and shift."""
    return _operator((x, norm.scale, norm.shift, None), (norm.groups, norm.eps, norm.silu))


def apply_coefficients(x: Tensor, norm: GroupNorm, coefficients: Tensor) -> Tensor:
    """Return `(x - mean) * factor + shift`, with SiLU if `norm` has it."""
    return _operator((x, None, None, coefficients.contiguous()), (norm.groups, norm.eps, norm.silu))


def _make_plan(arguments: PartArguments, gpu: Gpu | None) -> Plan:
    x, scale, shift, coefficients, groups, eps, silu = arguments
    part = "coefficients" if coefficients is None else "apply"
    norm = NormDesc(get_layout(scale), get_layout(shift), groups, eps, 0.0, silu)._replace(part=part)
    return plan_norm(NormProblem(get_layout(x), norm, get_output_format(x)), gpu)


def _make_fake_output(arguments: PartArguments) -> Tensor:
    x = arguments.x
    if arguments.coefficients is None:
        return x.new_empty((x.shape[0], 3, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x, memory_format=get_output_format(x))


def _run_reference(arguments: PartArguments) -> Tensor:
    x, scale, shift, coefficients, groups, eps, silu = arguments
    if coefficients is None:
        return reference.compute_coefficients(x, GroupNorm(groups, scale, shift, eps))
    return reference.apply_coefficients(x, coefficients, silu)


def _validate_arguments(arguments: PartArguments) -> PartArguments:
    validate_norm_arguments(NormArguments(*arguments[:3], arguments.groups, arguments.eps, 0.0, arguments.silu))
    return arguments


_operator = Operator(
    "group_norm_part",
    PartArguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=_make_fake_output,
    reference=_run_reference,
)
