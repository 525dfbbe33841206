"""The causal Conv3d."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.conv_gradients import prefers_autograd
from avkernels.dispatch.explain import register_explainable
from avkernels.kernels.memory_format import get_output_format
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.conv3d_options import SPACE_PADS, TIME_PADS, UPSAMPLES, ConvOptions
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import conv3d as reference
from avkernels.ops.conv3d_backward import compute_conv_grads
from avkernels.ops.operator import Backward, Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, apply_autocast, check_choice, check_tensor

ALGORITHMS = ("auto", "direct", "winograd")


class ConvArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cache: Tensor | None
    residual: Tensor | None
    time_pad: str
    space_pad: str
    causal: bool
    upsample: str | None
    algorithm: str
    normalized_input: bool


@register_explainable
def causal_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cache: Tensor | None = None,
    time_pad: str = "zeros",
    space_pad: str = "zeros",
    residual: Tensor | None = None,
    causal: bool = True,
    upsample: str | None = None,
    algorithm: str = "auto",
    normalized_input: bool = False,
) -> Tensor:
    """A stride-1 3x3x3 (or 1x3x3) convolution in which a frame sees only itself and the two before it.

    Args:
        x: (B, Cin, T, H, W). A `channels_last_3d` input gives such an output; any other gives a contiguous one.
        weight: (Cout, Cin, 3, 3, 3), or (Cout, Cin, 1, 3, 3) to treat each frame alone.
        bias: (Cout,).
        cache: the 1 or 2 input frames before `x`, as (B, Cin, 1 or 2, H, W).
        time_pad: the padding before the earliest frame, "zeros" or "replicate".
        space_pad: "zeros", "replicate" or "reflect".
        residual: added to the result, and of its shape.
        causal: False pads one frame on each side instead of two in front.
        upsample: nearest 2x upsampling of `x` first, never materialised: "space" for H and W, or "space_time" to
            double every frame but the first as well.
        algorithm: "auto", "direct" or "winograd". Only the Hopper backend has Winograd.
        normalized_input: `x` and `cache` come from a norm, so no frame is far smaller than its neighbours. Winograd
            then also serves filters with unbalanced time taps, which otherwise run at the direct rate.
    """
    settings = time_pad, space_pad, causal, upsample, algorithm, bool(normalized_input)
    return _operator((x, weight, bias, cache, residual), settings)


def validate_conv_arguments(
    arguments: ConvArguments, algorithms: tuple[str, ...] = ALGORITHMS, is_scaled: bool = False
) -> ConvArguments:
    """With `is_scaled`, `x` and `cache` are float16 and the other tensors float32."""
    x, weight, bias, cache, residual, time_pad, space_pad, causal, upsample, algorithm, _ = arguments
    check_tensor("x", x, ("B", "Cin", "T", "H", "W"), (torch.float16,) if is_scaled else FLOAT_DTYPES)
    device = x.device
    x, weight, bias, cache, residual = apply_autocast(device.type, x, weight, bias, cache, residual)
    batch, channels, _, height, width = shape = x.shape
    dtypes = (torch.float32 if is_scaled else x.dtype,)
    check_tensor("weight", weight, ("Cout", channels, "3 or 1", 3, 3), dtypes, device)
    out_channels, _, depth, _, _ = weight.shape
    if depth not in (1, 3):
        raise ArgumentError(f"weight must have shape (Cout, {channels}, 3 or 1, 3, 3); got {tuple(weight.shape)}")
    if channels == 0:
        raise ArgumentError(f"x must have at least one channel; got shape {tuple(shape)}")
    check_choice("time_pad", time_pad, TIME_PADS)
    check_choice("space_pad", space_pad, SPACE_PADS)
    check_choice("causal", causal, (True, False))
    check_choice("upsample", upsample, UPSAMPLES)
    check_choice("algorithm", algorithm, algorithms)
    if space_pad == "reflect" and not upsample and (height == 1 or width == 1):
        raise ArgumentError(f"space_pad='reflect' needs H and W of at least 2; x has shape {tuple(shape)}")
    if algorithm == "winograd" and depth == 1:
        raise ArgumentError("algorithm='winograd' transforms the time axis, so weight must have depth 3; got depth 1")
    if bias is not None:
        check_tensor("bias", bias, (out_channels,), dtypes, device)
    if cache is not None:
        check_tensor("cache", cache, (batch, channels, "1 or 2", height, width), (x.dtype,), device)
        if not 1 <= cache.shape[2] <= 2:
            raise ArgumentError(f"cache must hold 1 or 2 frames; got shape {tuple(cache.shape)}")
        if upsample == "space_time":
            raise ArgumentError(
                "cache must be None with upsample='space_time', which treats x as the start of the clip"
            )
    if residual is not None:
        output_shape = ConvOptions(upsample=upsample).get_output_shape(shape, out_channels)
        check_tensor("residual", residual, output_shape, dtypes, device)
    return arguments._replace(x=x, weight=weight, bias=bias, cache=cache, residual=residual, causal=bool(causal))


def _get_options(arguments: ConvArguments) -> ConvOptions:
    return ConvOptions(arguments.time_pad, arguments.space_pad, arguments.causal, arguments.upsample)


def make_conv_problem(arguments: ConvArguments) -> ConvProblem:
    x, weight = get_layout(arguments.x), get_layout(arguments.weight)
    bias, cache, residual = get_layout(arguments.bias), get_layout(arguments.cache), get_layout(arguments.residual)
    options, output_format = _get_options(arguments), get_output_format(arguments.x)
    settings = options, arguments.algorithm, output_format, arguments.normalized_input
    return ConvProblem(x, weight, bias, cache, residual, *settings)


def make_fake_output(arguments: ConvArguments) -> Tensor:
    x = arguments.x
    shape = _get_options(arguments).get_output_shape(x.shape, arguments.weight.shape[0])
    return torch.empty(shape, dtype=arguments.weight.dtype, device=x.device, memory_format=get_output_format(x))


def run_reference(arguments: ConvArguments) -> Tensor:
    x, weight, bias, cache, residual, *_ = arguments
    return reference.run_conv3d(x, weight, bias, cache, residual, _get_options(arguments))


def prefers_composite(arguments: Any) -> bool:
    """`arguments` has the `x`, `weight`, `cache` and `upsample` of a ConvArguments."""
    if arguments.cache is not None and arguments.weight.shape[2] == 1:  # autograd would not record the unread cache
        return False
    return prefers_autograd(arguments.x, arguments.weight, arguments.upsample is not None)


_operator = Operator(
    "causal_conv3d",
    ConvArguments,
    validate=validate_conv_arguments,
    plan=lambda arguments, gpu: plan_conv(make_conv_problem(arguments), gpu),
    fake=make_fake_output,
    reference=run_reference,
    backward=Backward(
        lambda arguments, saved, grads, names: compute_conv_grads(arguments, grads[0], names),
        prefers_composite=prefers_composite,
        run_composite=lambda arguments: run_reference(arguments).contiguous(
            memory_format=get_output_format(arguments.x)
        ),
    ),
)
