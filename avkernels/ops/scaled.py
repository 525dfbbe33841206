"""A norm and a conv that pass float32 values as scaled activations, which kernels/scaling.py defines.

They give TF32's accuracy at the 16-bit rate. They serve `accelerate` and are not public.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels import scaling
from avkernels.kernels.norms import Norm, RMSNorm
from avkernels.ops import conv3d
from avkernels.ops import norm as norm_op
from avkernels.ops.operator import Operator


class ScaledConvArguments(NamedTuple):
    """`input_radius` is 0 if `x` is float32. The norm's fields serve only with `has_norm`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cache: Tensor | None
    residual: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    input_scale: Tensor | None
    input_shift: Tensor | None
    time_pad: str
    space_pad: str
    causal: bool
    upsample: str | None
    algorithm: str
    groups: int
    eps: float
    min_norm: float
    silu: bool
    input_radius: float
    has_norm: bool
    keep_raw: bool


def can_scale_norm(norm: Norm, channels: int, voxels: int) -> bool:
    """Return whether the norm's radius holds for clips of `voxels` voxels, and the kernels can read its vectors."""
    groups = norm_op.get_norm_settings(norm)[0]
    vectors = [vector for vector in (norm.scale, norm.shift) if vector is not None]
    value_count = channels // groups * voxels if groups else channels
    return value_count <= scaling.get_radius(groups) ** 2 and all(
        vector.dtype == torch.float32 and vector.is_contiguous() for vector in vectors
    )


def scaled_norm_silu(x: Tensor, norm: Norm) -> Tensor:
    """`norm_silu` of a float32 `x`, as scaled activations. `can_scale_norm` must hold."""
    return _norm((x, norm.scale, norm.shift), norm_op.get_norm_settings(norm))


def scaled_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_norm: Norm | None,
    output_norm: Norm | None,
    *,
    keep_raw: bool = False,
    cache: Tensor | None = None,
    residual: Tensor | None = None,
    time_pad: str = "zeros",
    space_pad: str = "zeros",
    causal: bool = True,
    upsample: str | None = None,
    algorithm: str = "auto",
) -> tuple[Tensor | None, Tensor | None]:
    """A float32 `causal_conv3d_norm` whose activated result is scaled. Without `output_norm` that result is None.

    With `input_norm`, `x` and `cache` are that norm's scaled activations. `can_scale_norm` must hold for both norms.
    """
    source, norm = input_norm or RMSNorm(), output_norm or RMSNorm()
    radius = 0.0 if input_norm is None else scaling.get_radius(norm_op.get_norm_settings(input_norm)[0])
    tensors = x, weight, bias, cache, residual, norm.scale, norm.shift, source.scale, source.shift
    options = time_pad, space_pad, causal, upsample, algorithm
    settings = *options, *norm_op.get_norm_settings(norm), radius, output_norm is not None, keep_raw
    result, raw = _conv(tensors, settings)
    return (None, result) if output_norm is None else (result, raw if keep_raw else None)


def _run_reference_norm(x: Tensor, arguments: norm_op.NormArguments | ScaledConvArguments) -> Tensor:
    activated = norm_op.run_reference_norm(x, arguments)
    return scaling.scale_activations(activated, scaling.get_radius(arguments.groups), arguments.scale, arguments.shift)


def _get_conv_arguments(arguments: ScaledConvArguments) -> conv3d.ConvArguments:
    return conv3d.ConvArguments._make((*arguments[:5], *arguments[9:14], arguments.input_radius > 0))


def _validate_conv_arguments(arguments: ScaledConvArguments) -> ScaledConvArguments:
    conv3d.validate_conv_arguments(_get_conv_arguments(arguments), is_scaled=arguments.input_radius > 0)
    return norm_op.validate_norm_fields(arguments, arguments.weight.shape[0])


def _plan_conv(arguments: ScaledConvArguments, gpu: Gpu | None) -> Plan:
    norm = norm_op.make_norm_desc(arguments)._replace(is_scaled=True) if arguments.has_norm else None
    problem = conv3d.make_conv_problem(_get_conv_arguments(arguments))
    problem = problem._replace(output_norm=norm, keep_raw=arguments.keep_raw, input_radius=arguments.input_radius)
    plan = plan_conv(problem, gpu)

    def make_launcher() -> Launcher:
        launch, end = plan.make_launcher(), 9 if problem.input_radius else 7
        if norm:
            return lambda *tensors: launch(*tensors[:end])
        return lambda *tensors: (launch(*tensors[:5], *tensors[7:end]), None)

    return plan._replace(make_launcher=make_launcher)


def _make_fake_outputs(arguments: ScaledConvArguments) -> tuple[Tensor, Tensor | None]:
    raw = conv3d.make_fake_output(_get_conv_arguments(arguments))
    return (raw.half(), raw if arguments.keep_raw else None) if arguments.has_norm else (raw, None)


def _run_reference_conv(arguments: ScaledConvArguments) -> tuple[Tensor, Tensor | None]:
    conv = _get_conv_arguments(arguments)
    if arguments.input_radius:
        source = arguments.input_radius, arguments.input_scale, arguments.input_shift
        cache = None if conv.cache is None else scaling.unscale_activations(conv.cache, *source)
        conv = conv._replace(x=scaling.unscale_activations(conv.x, *source), cache=cache)
    raw = conv3d.run_reference(conv)
    if not arguments.has_norm:
        return raw, None
    return _run_reference_norm(raw, arguments), raw if arguments.keep_raw else None


_norm = Operator(
    "scaled_norm_silu",
    norm_op.NormArguments,
    validate=lambda arguments: norm_op.validate_norm_arguments(arguments, (torch.float32,)),
    plan=lambda arguments, gpu: norm_op.make_norm_plan(arguments, gpu, is_scaled=True),
    fake=lambda arguments: norm_op.make_fake_output(arguments).half(),
    reference=lambda arguments: _run_reference_norm(arguments.x, arguments),
)
_conv = Operator(
    "scaled_conv3d",
    ScaledConvArguments,
    validate=_validate_conv_arguments,
    plan=_plan_conv,
    fake=_make_fake_outputs,
    reference=_run_reference_conv,
    output_count=2,
)
