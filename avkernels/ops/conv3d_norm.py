"""The causal Conv3d together with the norm + SiLU that follows it."""

from typing import NamedTuple

from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.plan import Plan
from avkernels.kernels.norms import Norm, make_norm
from avkernels.ops import conv3d
from avkernels.ops.norm import get_norm_settings, make_norm_desc, norm_silu, run_reference_norm, validate_norm_fields
from avkernels.ops.norm_conv3d_backward import compute_output_norm_grads
from avkernels.ops.operator import Backward, Operator


class ConvNormArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cache: Tensor | None
    residual: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    time_pad: str
    space_pad: str
    causal: bool
    upsample: str | None
    algorithm: str
    normalized_input: bool
    groups: int
    eps: float
    min_norm: float
    silu: bool
    keep_raw: bool


@register_explainable
def causal_conv3d_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm,
    *,
    keep_raw: bool = False,
    cache: Tensor | None = None,
    time_pad: str = "zeros",
    space_pad: str = "zeros",
    residual: Tensor | None = None,
    causal: bool = True,
    upsample: str | None = None,
    algorithm: str = "auto",
    normalized_input: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`norm_silu(raw, norm)` for `raw = causal_conv3d(x, weight, bias, ...)`, and `raw` too if `keep_raw`.

    On Hopper, with a channels-last `x`, an RMS norm runs in the conv's epilogue where one tile holds every channel,
    and a GroupNorm takes its statistics from there.
    """
    options = time_pad, space_pad, causal, upsample, algorithm, bool(normalized_input)
    settings = *options, *get_norm_settings(norm), bool(keep_raw)
    activated, raw = _operator((x, weight, bias, cache, residual, norm.scale, norm.shift), settings)
    return activated, raw if keep_raw else None


def _get_conv_arguments(arguments: ConvNormArguments) -> conv3d.ConvArguments:
    return conv3d.ConvArguments(*[getattr(arguments, name) for name in conv3d.ConvArguments._fields])


def _validate_arguments(arguments: ConvNormArguments) -> ConvNormArguments:
    conv = conv3d.validate_conv_arguments(_get_conv_arguments(arguments))
    return validate_norm_fields(arguments._replace(**conv._asdict()), conv.weight.shape[0])


def _make_plan(arguments: ConvNormArguments, gpu: Gpu | None) -> Plan:
    problem = conv3d.make_conv_problem(_get_conv_arguments(arguments))
    return plan_conv(problem._replace(output_norm=make_norm_desc(arguments), keep_raw=arguments.keep_raw), gpu)


def _make_fake_outputs(arguments: ConvNormArguments) -> tuple[Tensor, Tensor | None]:
    conv = _get_conv_arguments(arguments)
    return conv3d.make_fake_output(conv), conv3d.make_fake_output(conv) if arguments.keep_raw else None


def _run_reference(arguments: ConvNormArguments) -> tuple[Tensor, Tensor | None]:
    raw = conv3d.run_reference(_get_conv_arguments(arguments))
    return run_reference_norm(raw, arguments), raw if arguments.keep_raw else None


def _run_separate_ops(arguments: ConvNormArguments) -> tuple[Tensor, Tensor]:
    raw = conv3d.causal_conv3d(**_get_conv_arguments(arguments)._asdict())
    return norm_silu(raw, make_norm(arguments.scale, arguments.shift, *arguments[-5:-1])), raw


_operator = Operator(
    "causal_conv3d_norm",
    ConvNormArguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=_make_fake_outputs,
    reference=_run_reference,
    backward=Backward(
        lambda arguments, *others: compute_output_norm_grads(arguments, _get_conv_arguments(arguments), *others),
        lambda arguments, outputs: outputs[1:] if arguments.keep_raw else (),
        prefers_composite=conv3d.prefers_composite,
        run_composite=_run_separate_ops,
    ),
    output_count=2,
)
