"""Repack video activations between NCDHW and channel-padded NDHWC."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.layout import get_ncdhw_shape, get_ndhwc_shape, plan_layout, plan_layout_pair
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import layout as reference
from avkernels.ops.operator import Backward, Operator
from avkernels.ops.validation import FLOAT_DTYPES, check_tensor


class ToNdhwcArguments(NamedTuple):
    x: Tensor


class ToNcdhwArguments(NamedTuple):
    g: Tensor
    channels: int


class TransformArguments(NamedTuple):
    x: Tensor
    g: Tensor


@register_explainable
def to_ndhwc(x: Tensor) -> Tensor:
    """A (B, C, T, H, W) tensor as a new contiguous (B, T, H, W, Cp), with zeros up to Cp, the next multiple of 8."""
    return _to_ndhwc((x,))


@register_explainable
def to_ncdhw(g: Tensor, channels: int) -> Tensor:
    """The first `channels` channels of a (B, T, H, W, Cp) tensor as a new contiguous (B, channels, T, H, W)."""
    return _to_ncdhw((g,), (channels,))


@register_explainable
def conv3d_layout_transform(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """(to_ndhwc(x), to_ncdhw(g, C)), for `x` of shape (B, C, T, H, W) and `g` of the shape of to_ndhwc(x)."""
    return _transform((x, g))


def _validate_to_ndhwc(arguments: ToNdhwcArguments) -> ToNdhwcArguments:
    check_tensor("x", arguments.x, ("B", "C", "T", "H", "W"), FLOAT_DTYPES)
    return arguments


def _validate_to_ncdhw(arguments: ToNcdhwArguments) -> ToNcdhwArguments:
    g, channels = arguments
    check_tensor("g", g, ("B", "T", "H", "W", "Cp"), FLOAT_DTYPES)
    if isinstance(channels, bool) or not isinstance(channels, int | torch.SymInt):
        raise TypeError(f"channels must be an int; got {type(channels).__name__}")
    if not 0 <= channels <= g.shape[4]:
        raise ValueError(f"channels must be from 0 to {g.shape[4]}, the last size of g; got {channels}")
    return arguments


def _validate_transform(arguments: TransformArguments) -> TransformArguments:
    x, g = arguments
    _validate_to_ndhwc(ToNdhwcArguments(x))
    check_tensor("g", g, get_ndhwc_shape(x.shape), (x.dtype,), x.device)
    return arguments


def _compute_ndhwc_grad(arguments: ToNcdhwArguments, saved: Any, grads: Any, names: Any) -> dict[str, Tensor]:
    """The reference serves a `g` that has more than the padding to spare."""
    return {"g": to_ndhwc(grads[0])} if get_ndhwc_shape(grads[0].shape) == tuple(arguments.g.shape) else {}


_to_ndhwc = Operator(
    "to_ndhwc",
    ToNdhwcArguments,
    validate=_validate_to_ndhwc,
    plan=lambda arguments, gpu: plan_layout(get_layout(arguments.x), None, gpu),
    fake=lambda arguments: arguments.x.new_empty(get_ndhwc_shape(arguments.x.shape)),
    reference=lambda arguments: reference.to_ndhwc(*arguments),
    backward=Backward(lambda arguments, saved, grads, names: {"x": to_ncdhw(grads[0], arguments.x.shape[1])}),
)
_to_ncdhw = Operator(
    "to_ncdhw",
    ToNcdhwArguments,
    validate=_validate_to_ncdhw,
    plan=lambda arguments, gpu: plan_layout(get_layout(arguments.g), arguments.channels, gpu),
    fake=lambda arguments: arguments.g.new_empty(get_ncdhw_shape(arguments.g.shape, arguments.channels)),
    reference=lambda arguments: reference.to_ncdhw(*arguments),
    backward=Backward(_compute_ndhwc_grad),
    typed=True,
)
_transform = Operator(
    "conv3d_layout_transform",
    TransformArguments,
    validate=_validate_transform,
    plan=lambda arguments, gpu: plan_layout_pair(get_layout(arguments.x), get_layout(arguments.g), gpu),
    fake=lambda arguments: (arguments.x.new_empty(arguments.g.shape), arguments.g.new_empty(arguments.x.shape)),
    reference=lambda arguments: reference.conv3d_layout_transform(*arguments),
    output_count=2,
)
