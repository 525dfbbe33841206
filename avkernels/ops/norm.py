"""RMS norm or GroupNorm, and SiLU."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.norm import plan_norm
from avkernels.dispatch.plan import Plan
from avkernels.kernels.memory_format import get_output_format
from avkernels.kernels.norms import GroupNorm, Norm, RMSNorm, make_norm
from avkernels.kernels.problems.norm import NormDesc, NormProblem
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import norm as reference
from avkernels.ops.norm_backward import compute_norm_grads
from avkernels.ops.operator import Backward, Operator
from avkernels.ops.validation import FLOAT_DTYPES, check_tensor


class NormArguments(NamedTuple):
    """`groups` is 0 for an RMS norm."""

    x: Tensor
    scale: Tensor | None
    shift: Tensor | None
    groups: int
    eps: float
    min_norm: float
    silu: bool


@register_explainable
def norm_silu(x: Tensor, norm: Norm) -> Tensor:
    """Normalise, scale and shift, and apply SiLU, in fp32 with one rounding.

    Args:
        x: (B, C, T, H, W). A `channels_last_3d` input gives such an output; any other gives a contiguous one.
        norm: an `RMSNorm` or a `GroupNorm`. Its `scale` and `shift` are (C,), in any float dtype.
    """
    settings = get_norm_settings(norm)
    return _operator((x, norm.scale, norm.shift), settings)


def get_norm_settings(norm: Norm) -> tuple[int, float, float, bool]:
    """Return (groups, eps, min_norm, silu), as the registered ops take them."""
    if isinstance(norm, RMSNorm):
        return 0, norm.eps, norm.min_norm, norm.silu
    if not isinstance(norm, GroupNorm):
        raise TypeError(f"norm must be an avkernels.RMSNorm or avkernels.GroupNorm; got {type(norm)}")
    if isinstance(norm.groups, bool) or not isinstance(norm.groups, int):
        raise TypeError(f"norm.groups must be an int; got {type(norm.groups).__name__}")
    if norm.groups < 1:
        raise ValueError(f"norm.groups must be a positive divisor of the channel count; got {norm.groups}")
    return norm.groups, norm.eps, 0.0, norm.silu


def validate_norm_fields(arguments: Any, channels: int) -> Any:
    """Validate a norm over `channels` channels. Here and below, `arguments` has the fields of NormArguments."""
    if arguments.groups and channels % arguments.groups:
        raise ValueError(f"norm.groups must be a positive divisor of the {channels} channels; got {arguments.groups}")
    if channels == 0:
        raise ValueError("norm needs at least one channel; got 0")
    for name, vector in (("norm.scale", arguments.scale), ("norm.shift", arguments.shift)):
        if vector is not None:
            check_tensor(name, vector, (channels,), FLOAT_DTYPES, arguments.x.device)
    for name, value in (("norm.eps", arguments.eps), ("norm.min_norm", arguments.min_norm)):
        if not isinstance(value, float | numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number, not below 0; got {value!r}")
    return arguments._replace(eps=float(arguments.eps), min_norm=float(arguments.min_norm), silu=bool(arguments.silu))


def make_norm_desc(arguments: Any) -> NormDesc:
    scale, shift = get_layout(arguments.scale), get_layout(arguments.shift)
    return NormDesc(scale, shift, arguments.groups, arguments.eps, arguments.min_norm, arguments.silu)


def run_reference_norm(x: Tensor, arguments: Any) -> Tensor:
    settings = arguments.groups, arguments.eps, arguments.min_norm, arguments.silu
    return reference.norm_silu(x, make_norm(arguments.scale, arguments.shift, *settings))


def validate_norm_arguments(arguments: NormArguments, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> NormArguments:
    check_tensor("x", arguments.x, ("B", "C", "T", "H", "W"), dtypes)
    return validate_norm_fields(arguments, arguments.x.shape[1])


def make_norm_plan(arguments: NormArguments, gpu: Gpu | None, is_scaled: bool = False) -> Plan:
    x, norm = arguments.x, make_norm_desc(arguments)._replace(is_scaled=is_scaled)
    return plan_norm(NormProblem(get_layout(x), norm, get_output_format(x)), gpu)


def make_fake_output(arguments: NormArguments) -> Tensor:
    return torch.empty_like(arguments.x, memory_format=get_output_format(arguments.x))


_operator = Operator(
    "norm_silu",
    NormArguments,
    validate=validate_norm_arguments,
    plan=make_norm_plan,
    fake=make_fake_output,
    reference=lambda arguments: run_reference_norm(arguments.x, arguments),
    backward=Backward(
        lambda arguments, saved, grads, names: compute_norm_grads(arguments, arguments.x, grads[0], names)
    ),
)
