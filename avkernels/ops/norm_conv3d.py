"""RMS norm + SiLU together with the causal Conv3d that follows it."""

from typing import NamedTuple

from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.conv_gradients import prefers_autograd
from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.plan import Plan
from avkernels.kernels.norms import RMSNorm, make_norm
from avkernels.ops import conv3d
from avkernels.ops.norm import get_norm_settings, make_norm_desc, norm_silu, run_reference_norm, validate_norm_fields
from avkernels.ops.norm_conv3d_backward import compute_input_norm_grads
from avkernels.ops.operator import Backward, Operator

ALGORITHMS = (*conv3d.ALGORITHMS, "nested")


class NormConvArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cache: Tensor | None
    residual: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    time_pad: str
    space_pad: str
    algorithm: str
    groups: int
    eps: float
    min_norm: float
    silu: bool


@register_explainable
def norm_causal_conv3d(
    x: Tensor,
    norm: RMSNorm,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cache: Tensor | None = None,
    residual: Tensor | None = None,
    time_pad: str = "zeros",
    space_pad: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """`causal_conv3d(norm_silu(x, norm), weight, bias, cache=norm_silu(cache, norm), ...)`, faster on wide layers.

    `x` and `cache` are both taken before the norm, and padding applies after the activation. On Hopper, a bfloat16
    channels-last layer may run as nested Winograd. `algorithm="nested"` takes that wherever it can run, and "direct"
    or "winograd" rules it out.
    """
    if not isinstance(norm, RMSNorm):
        raise TypeError(f"norm must be an avkernels.RMSNorm, which normalises each frame separately; got {type(norm)}")
    settings = time_pad, space_pad, algorithm, *get_norm_settings(norm)
    return _operator((x, weight, bias, cache, residual, norm.scale, norm.shift), settings)


def _get_conv_arguments(arguments: NormConvArguments) -> conv3d.ConvArguments:
    x, weight, bias, cache, residual, _, _, time_pad, space_pad, algorithm, *_ = arguments
    return conv3d.ConvArguments(x, weight, bias, cache, residual, time_pad, space_pad, True, None, algorithm, False)


def _validate_arguments(arguments: NormConvArguments) -> NormConvArguments:
    x, weight, bias, cache, residual, *_ = conv3d.validate_conv_arguments(_get_conv_arguments(arguments), ALGORITHMS)
    arguments = arguments._replace(x=x, weight=weight, bias=bias, cache=cache, residual=residual)
    return validate_norm_fields(arguments, x.shape[1])


def _make_plan(arguments: NormConvArguments, gpu: Gpu | None) -> Plan:
    problem = conv3d.make_conv_problem(_get_conv_arguments(arguments))
    return plan_conv(problem._replace(input_norm=make_norm_desc(arguments)), gpu)


def _run_reference(arguments: NormConvArguments) -> Tensor:
    x = run_reference_norm(arguments.x, arguments)
    cache = None if arguments.cache is None else run_reference_norm(arguments.cache, arguments)
    return conv3d.run_reference(_get_conv_arguments(arguments)._replace(x=x, cache=cache))


def _run_separate_ops(arguments: NormConvArguments) -> Tensor:
    conv, norm = _get_conv_arguments(arguments), make_norm(arguments.scale, arguments.shift, *arguments[-4:])
    cache = None if conv.cache is None else norm_silu(conv.cache, norm)
    return conv3d.causal_conv3d(**conv._replace(x=norm_silu(conv.x, norm), cache=cache, algorithm="auto")._asdict())


_operator = Operator(
    "norm_causal_conv3d",
    NormConvArguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=lambda arguments: conv3d.make_fake_output(_get_conv_arguments(arguments)),
    reference=_run_reference,
    backward=Backward(
        lambda arguments, saved, grads, names: compute_input_norm_grads(
            arguments, _get_conv_arguments(arguments), grads[0], names
        ),
        prefers_composite=lambda arguments: prefers_autograd(arguments.x, arguments.weight),
        run_composite=_run_separate_ops,
    ),
)
