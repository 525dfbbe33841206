"""A conv with zero padding, and the ReLU or SiLU that follows its residual."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.explain import register_explainable
from avkernels.ops import conv3d
from avkernels.ops.conv3d_backward import compute_conv_grads
from avkernels.ops.operator import Backward, Operator


class ConvReluArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cache: Tensor | None
    residual: Tensor | None


@register_explainable
def conv3d_relu(x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """`causal_conv3d(x, weight, bias, residual=residual).relu()`."""
    return _relu((x, weight, bias, None, residual))


@register_explainable
def conv3d_silu(x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """The same with SiLU. Its gradients are those of the reference."""
    return _silu((x, weight, bias, None, residual))


def _get_conv_arguments(arguments: ConvReluArguments) -> conv3d.ConvArguments:
    return conv3d.ConvArguments(*arguments, "zeros", "zeros", True, None, "auto", False)


def _compute_grads(
    arguments: ConvReluArguments, saved: Sequence[Tensor], grads: Sequence[Tensor], names: Sequence[str]
) -> Mapping[str, Tensor]:
    return compute_conv_grads(_get_conv_arguments(arguments), torch.where(saved[0] <= 0, 0, grads[0]), names)


def _make_operator(activation: str, backward: Backward[ConvReluArguments] | None) -> Operator[ConvReluArguments]:
    activate = getattr(torch.nn.functional, activation)
    return Operator(
        f"conv3d_{activation}",
        ConvReluArguments,
        validate=lambda arguments: ConvReluArguments._make(
            conv3d.validate_conv_arguments(_get_conv_arguments(arguments))[:5]
        ),
        plan=lambda arguments, gpu: plan_conv(
            conv3d.make_conv_problem(_get_conv_arguments(arguments))._replace(activation=activation), gpu
        ),
        fake=lambda arguments: conv3d.make_fake_output(_get_conv_arguments(arguments)),
        reference=lambda arguments: activate(conv3d.run_reference(_get_conv_arguments(arguments))),
        backward=backward,
    )


_relu = _make_operator("relu", Backward(_compute_grads, lambda arguments, output: (output,)))
_silu = _make_operator("silu", None)
