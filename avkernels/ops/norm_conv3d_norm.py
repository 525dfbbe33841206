"""A VAE's conv between two norms, where a GroupNorm is split between its producer and its consumer.

The producer of a tensor takes the statistics and returns coefficients: (B, 3, C) means, factors and shifts. The
consumer applies them, which under nested Winograd is part of the input transform.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.norms import Norm, RMSNorm, make_norm
from avkernels.kernels.reference import norm as reference
from avkernels.ops import conv3d
from avkernels.ops import norm as norm_op
from avkernels.ops.norm_conv3d import ALGORITHMS
from avkernels.ops.operator import Operator
from avkernels.ops.validation import check_choice, check_tensor

_ABSENT_NORM = RMSNorm()


class NormConvNormArguments(NamedTuple):
    """A part is empty if its norm is absent."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cache: Tensor | None
    residual: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    coefficients: Tensor | None
    output_scale: Tensor | None
    output_shift: Tensor | None
    time_pad: str
    space_pad: str
    causal: bool
    upsample: str | None
    algorithm: str
    normalized_input: bool
    input_part: str
    groups: int
    eps: float
    min_norm: float
    silu: bool
    output_groups: int
    output_eps: float
    output_min_norm: float
    output_silu: bool
    output_part: str
    keep_raw: bool
    max_workspace_bytes: int


@register_explainable
def norm_conv3d_norm(
    x: Tensor,
    input_norm: Norm | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    coefficients: Tensor | None = None,
    is_activated: bool = False,
    output_norm: Norm | None = None,
    output_part: str = "coefficients",
    keep_raw: bool = True,
    cache: Tensor | None = None,
    residual: Tensor | None = None,
    time_pad: str = "zeros",
    space_pad: str = "zeros",
    causal: bool = True,
    upsample: str | None = None,
    algorithm: str = "auto",
    normalized_input: bool = False,
    max_workspace_bytes: int = 0,
) -> tuple[Tensor | None, Tensor | None]:
    """Return `y = causal_conv3d(norm_silu(x, input_norm), ...)`, and `output_norm`'s coefficients for `y`.

    With `output_part="all"` the second result is `norm_silu(y, output_norm)`, and the first None unless `keep_raw`.
    The range of the float16 operands follows from `input_norm`. So `coefficients` must be that norm's for `x`, and with
    `is_activated`, `x` and `cache` must be its results. A GroupNorm may have been applied to each frame by itself.
    Nested Winograd runs only within `max_workspace_bytes`, unless that is 0.
    """
    source, target = input_norm or _ABSENT_NORM, output_norm or _ABSENT_NORM
    tensors = x, weight, bias, cache, residual, source.scale, source.shift, coefficients, target.scale, target.shift
    input_part = "none" if is_activated else "all" if coefficients is None else "apply"
    options = time_pad, space_pad, causal, upsample, algorithm, normalized_input, input_part if input_norm else ""
    keep_raw = keep_raw or output_norm is None or output_part != "all"
    output_settings = *norm_op.get_norm_settings(target), output_part if output_norm else "", keep_raw
    first, second = _operator(
        tensors, (*options, *norm_op.get_norm_settings(source), *output_settings, max_workspace_bytes)
    )
    return (first, second if output_norm else None) if keep_raw else (None, first)


def _get_conv_arguments(arguments: NormConvNormArguments) -> conv3d.ConvArguments:
    return conv3d.ConvArguments(*[getattr(arguments, name) for name in conv3d.ConvArguments._fields])


def _get_output_norm_arguments(arguments: NormConvNormArguments) -> norm_op.NormArguments:
    tensors = arguments.x, arguments.output_scale, arguments.output_shift
    settings = arguments.output_groups, arguments.output_eps, arguments.output_min_norm, arguments.output_silu
    return norm_op.NormArguments._make((*tensors, *settings))


def _validate_arguments(arguments: NormConvNormArguments) -> NormConvNormArguments:
    conv = conv3d.validate_conv_arguments(_get_conv_arguments(arguments), ALGORITHMS)
    batch, channels = conv.x.shape[:2]
    if arguments.output_part:
        output_parts = ("coefficients", "all") if arguments.output_groups else ("all",)
        check_choice("output_part", arguments.output_part, output_parts)
        norm_op.validate_norm_fields(_get_output_norm_arguments(arguments), conv.weight.shape[0])
    if arguments.groups and conv.cache is not None:
        raise ValueError("cache must be None with a GroupNorm as input_norm, whose statistics span all frames")
    if arguments.coefficients is not None:
        if not arguments.groups:
            raise ValueError("coefficients must be None unless input_norm is a GroupNorm")
        dtypes = (torch.promote_types(conv.x.dtype, torch.float32),)
        check_tensor("coefficients", arguments.coefficients, (batch, 3, channels), dtypes, conv.x.device)
        if not arguments.coefficients.is_contiguous():
            raise ValueError(f"coefficients must be contiguous; got strides {arguments.coefficients.stride()}")
    return norm_op.validate_norm_fields(arguments._replace(**conv._asdict()), channels)


def _make_plan(arguments: NormConvNormArguments, gpu: Gpu | None) -> Plan:
    problem = conv3d.make_conv_problem(_get_conv_arguments(arguments))
    if arguments.input_part:
        norm = norm_op.make_norm_desc(arguments)._replace(part=arguments.input_part)
        problem = problem._replace(input_norm=norm, max_workspace_bytes=arguments.max_workspace_bytes)
    elif problem.algorithm == "nested":
        problem = problem._replace(algorithm="auto")
    if arguments.output_part:
        norm = norm_op.make_norm_desc(_get_output_norm_arguments(arguments))._replace(part=arguments.output_part)
        problem = problem._replace(output_norm=norm, keep_raw=arguments.keep_raw)
    plan = plan_conv(problem, gpu)

    def make_launcher() -> Launcher:
        launch, input_end = plan.make_launcher(), 8 if problem.input_norm else 5
        if problem.output_norm:
            order = -1 if problem.keep_raw else 1
            return lambda *tensors: launch(*tensors[:input_end], *tensors[8:])[::order]
        return lambda *tensors: (launch(*tensors[:input_end]), None)

    return plan._replace(make_launcher=make_launcher)


def _make_fake_outputs(arguments: NormConvNormArguments) -> tuple[Tensor, Tensor | None]:
    y = conv3d.make_fake_output(_get_conv_arguments(arguments))
    if not (arguments.output_part and arguments.keep_raw):
        return y, None
    if arguments.output_part == "all":
        return y, torch.empty_like(y)
    return y, y.new_empty((y.shape[0], 3, y.shape[1]), dtype=torch.promote_types(y.dtype, torch.float32))


def _run_reference(arguments: NormConvNormArguments) -> tuple[Tensor, Tensor | None]:
    conv = _get_conv_arguments(arguments)
    if arguments.coefficients is not None:
        conv = conv._replace(x=reference.apply_coefficients(conv.x, arguments.coefficients, arguments.silu))
    elif arguments.input_part == "all":
        cache = None if conv.cache is None else norm_op.run_reference_norm(conv.cache, arguments)
        conv = conv._replace(x=norm_op.run_reference_norm(conv.x, arguments), cache=cache)
    y, output = conv3d.run_reference(conv), _get_output_norm_arguments(arguments)
    if not arguments.output_part:
        return y, None
    run_norm: Any = reference.norm_silu if arguments.output_part == "all" else reference.compute_coefficients
    normalized = run_norm(y, make_norm(*output[1:]))
    return (y, normalized) if arguments.keep_raw else (normalized, None)


_operator = Operator(
    "norm_conv3d_norm",
    NormConvNormArguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=_make_fake_outputs,
    reference=_run_reference,
    output_count=2,
)
