"""The conv with a stride of 2, with which encoders halve their frames. It serves `accelerate` and is not public."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.conv_gradients import prefers_autograd
from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.reference import conv3d as reference
from avkernels.ops import conv3d
from avkernels.ops.conv3d_backward import compute_conv_grads
from avkernels.ops.operator import Backward, Operator
from avkernels.ops.validation import check_choice


class StridedConvArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    time_pad: str
    space_pad: str
    causal: bool
    time_stride: int
    leading_padding: int


@register_explainable
def strided_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    time_pad: str = "zeros",
    space_pad: str = "zeros",
    causal: bool = True,
    time_stride: int = 1,
    leading_padding: int = 1,
) -> Tensor:
    """`causal_conv3d(...)[:, :, ::time_stride, ::2, ::2]`, channels-last.

    With `leading_padding=0` only the last row and column are padded, which keeps the odd rows and columns instead.
    """
    return _operator((x, weight, bias), (time_pad, space_pad, causal, time_stride, leading_padding))


def _get_conv_arguments(arguments: StridedConvArguments) -> conv3d.ConvArguments:
    return conv3d.ConvArguments._make((*arguments[:3], None, None, *arguments[3:6], None, "auto", False))


def _get_options(arguments: StridedConvArguments) -> ConvOptions:
    options = ConvOptions(arguments.time_pad, arguments.space_pad, arguments.causal, space_stride=2)
    return options._replace(time_stride=arguments.time_stride, leading_padding=arguments.leading_padding)


def _validate_arguments(arguments: StridedConvArguments) -> StridedConvArguments:
    conv = conv3d.validate_conv_arguments(_get_conv_arguments(arguments))
    check_choice("time_stride", arguments.time_stride, (1, 2))
    check_choice("leading_padding", arguments.leading_padding, (0, 1) if arguments.space_pad == "zeros" else (1,))
    return arguments._replace(x=conv.x, weight=conv.weight, bias=conv.bias)


def _make_plan(arguments: StridedConvArguments, gpu: Gpu | None) -> Plan:
    problem = conv3d.make_conv_problem(_get_conv_arguments(arguments))
    plan = plan_conv(problem._replace(options=_get_options(arguments), output_format=torch.channels_last_3d), gpu)

    def make_launcher() -> Launcher:
        launch = plan.make_launcher()
        return lambda x, weight, bias: launch(x, weight, bias, None, None)

    return plan._replace(make_launcher=make_launcher)


def _make_fake_output(arguments: StridedConvArguments) -> Tensor:
    shape = _get_options(arguments).get_output_shape(arguments.x.shape, arguments.weight.shape[0])
    return torch.empty(shape, dtype=arguments.x.dtype, device=arguments.x.device, memory_format=torch.channels_last_3d)


def _compute_grads(arguments: StridedConvArguments, saved: Any, grad_outputs: Any, names: Any) -> dict[str, Tensor]:
    """Those of the conv with a stride of 1, whose other outputs have zero gradients."""
    conv, start = _get_conv_arguments(arguments), 1 - arguments.leading_padding
    dy = conv3d.make_fake_output(conv).zero_()
    dy[:, :, :: arguments.time_stride, start::2, start::2] = grad_outputs[0]
    return compute_conv_grads(conv, dy, names)


def _run_reference(arguments: StridedConvArguments) -> Tensor:
    y = reference.run_conv3d(*arguments[:3], None, None, _get_options(arguments))
    return y.contiguous(memory_format=torch.channels_last_3d)


_operator = Operator(
    "strided_conv3d",
    StridedConvArguments,
    validate=_validate_arguments,
    plan=_make_plan,
    fake=_make_fake_output,
    reference=_run_reference,
    backward=Backward(
        _compute_grads,
        prefers_composite=lambda arguments: prefers_autograd(arguments.x, arguments.weight, is_strided=True),
        run_composite=_run_reference,
    ),
)
