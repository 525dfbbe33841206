"""The causal Conv3d's first derivatives, composed of registered ops so that they trace. These are not public.

The input's gradient is the forward conv of `dy` with the filters transposed and flipped. That gives the gradient of
the input's own frames. Small convs of the ends of `dy` give those of the cache and of the padding in time.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.borders import load_border_passes
from avkernels.dispatch.conv.planner import plan_conv
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.weight_grad import get_frame_padding, plan_weight_grad
from avkernels.kernels.memory_format import get_output_format
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.problems.weight_grad import WeightGradProblem
from avkernels.kernels.reference import borders, gradients
from avkernels.kernels.reference.conv3d import run_conv3d
from avkernels.ops.operator import Operator

_FORMATS = (torch.contiguous_format, torch.channels_last_3d)


class InputGradArguments(NamedTuple):
    """A conv with zero padding, in which an output frame reads `history` earlier frames.

    It also covers a border that `space_pad` copies. Each pixel then gets the sum over its copies, `scale` squared of
    which come from upsampling.
    """

    dy: Tensor
    filters: Tensor
    history: int
    algorithm: str
    channels_last: bool
    space_pad: str
    scale: int


class WeightGradArguments(NamedTuple):
    dy: Tensor
    x: Tensor
    cache: Tensor | None
    depth: int
    time_pad: str
    space_pad: str
    causal: bool
    upsample: str | None
    channels_last: bool
    needs_bias: bool


def compute_conv_grads(arguments: Any, dy: Tensor, names: Collection[str]) -> dict[str, Tensor]:
    """Return the gradients in `names`, for a `ConvArguments`. Only the weight's reads the values of `x` and `cache`."""
    x, weight, cache = arguments.x, arguments.weight, arguments.cache
    if dy.numel() == 0:
        tensors = {name: getattr(arguments, name) for name in ("x", "weight", "bias", "cache", "residual")}
        return {name: torch.zeros_like(tensor) for name, tensor in tensors.items() if name in names}
    output_format = get_output_format(x)
    dy = dy if dy.stride(1) == 1 and output_format == _FORMATS[1] else dy.contiguous(memory_format=output_format)
    grads = {"residual": dy} if "residual" in names else {}
    if "x" in names or "cache" in names:
        grads |= _compute_input_grads(arguments, dy, names)
    if "weight" in names:
        options = arguments.time_pad, arguments.space_pad, arguments.causal, arguments.upsample
        settings = weight.shape[2], *options, get_output_format(weight) == _FORMATS[1], "bias" in names
        grads["weight"], bias_grad = _weight_grad((dy, x, cache), settings)
    if "bias" in names:
        grads["bias"] = bias_grad if "weight" in names else dy.sum((0, 2, 3, 4))
    return grads


def _compute_input_grads(arguments: Any, dy: Tensor, names: Collection[str]) -> dict[str, Tensor]:
    filters, cache = arguments.weight.transpose(0, 1).flip(2, 3, 4), arguments.cache
    depth, replicates = filters.shape[2], arguments.time_pad == "replicate"
    history = ConvOptions(causal=arguments.causal).count_history_frames(depth)
    cached = 0 if cache is None else min(cache.shape[2], history)
    # Winograd's error is twice that of eager's one rounding, and only next to a norm does eager round more often.
    algorithm = "direct" if arguments.algorithm == "auto" and not arguments.normalized_input else arguments.algorithm

    memory_format, spatial_options = (
        get_output_format(arguments.x),
        (arguments.space_pad, 2 if arguments.upsample else 1),
    )
    # One channel is read as NCDHW whatever its strides, and those tiles store only NCDHW.
    channels_last = memory_format == _FORMATS[1] and dy.shape[1] != 1

    def convolve_frames(frames: Tensor, frames_before: int) -> Tensor:
        grad = _input_grad((frames, filters), (frames_before, algorithm, channels_last, *spatial_options))
        return grad.contiguous(memory_format=memory_format)

    grads, pads_start = {}, replicates and cached < history
    if "x" in names:
        dx = convolve_frames(dy, depth - 1 - history)
        if pads_start and not cached:
            dx[:, :, 0].add_(convolve_frames(_get_first_frames(dy, history), 2).sum(2))
        if replicates and history < depth - 1:
            dx[:, :, -1:].add_(convolve_frames(dy[:, :, -1:], 0))
        grads["x"] = _sum_doubled_frames(dx) if arguments.upsample == "space_time" else dx
    if "cache" in names and cached:
        start = convolve_frames(_get_first_frames(dy, history), 2)  # of the `history` frames before x
        start = start.sum(2, keepdim=True) if pads_start else start[:, :, history - cached :]
        grads["cache"] = start if cached == cache.shape[2] else F.pad(start, (0, 0, 0, 0, 1, 0))
    return grads


def _get_first_frames(dy: Tensor, count: int) -> Tensor:
    return dy[:, :, :count] if dy.shape[2] >= count else torch.cat([dy, torch.zeros_like(dy)], 2)


def _sum_doubled_frames(grad: Tensor) -> Tensor:
    result = grad[:, :, ::2].clone(memory_format=get_output_format(grad))
    result[:, :, 1:] += grad[:, :, 1::2]
    return result


def _get_input_grad_options(arguments: InputGradArguments) -> ConvOptions:
    return ConvOptions(causal=arguments.history == 2, anticausal=arguments.history == 0)


def _get_border(arguments: InputGradArguments) -> str | None:
    return None if arguments.space_pad == "zeros" else arguments.space_pad


def _plan_input_grad(arguments: InputGradArguments, gpu: Gpu | None) -> Plan:
    source, border, scale = get_layout(arguments.dy), _get_border(arguments), arguments.scale
    memory_format = _FORMATS[arguments.channels_last]
    if border:
        source = source.make_dense(memory_format, (*source.shape[:3], source.shape[3] + 2, source.shape[4] + 2))
    settings = _get_input_grad_options(arguments), arguments.algorithm, memory_format, False
    plan = plan_conv(ConvProblem(source, get_layout(arguments.filters), None, None, None, *settings), gpu)

    def make_launcher() -> Launcher:
        convolve = plan.make_launcher()
        if not border and scale == 1:
            return lambda dy, filters: convolve(dy, filters, None, None, None)
        passes = load_border_passes(source, gpu)

        def launch_kernels(dy: Tensor, filters: Tensor) -> Tensor:
            dy = passes.pad_frames(dy, "zeros", 1, memory_format) if border else dy
            return passes.fold_frames(convolve(dy, filters, None, None, None), border, scale, memory_format)

        return launch_kernels

    return plan._replace(make_launcher=make_launcher)


def _make_fake_input_grad(arguments: InputGradArguments) -> Tensor:
    (batch, _, frames, height, width), dy, scale = arguments.dy.shape, arguments.dy, arguments.scale
    shape = batch, arguments.filters.shape[0], frames, height // scale, width // scale
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=_FORMATS[arguments.channels_last])


def _run_reference_input_grad(arguments: InputGradArguments) -> Tensor:
    border, memory_format = _get_border(arguments), _FORMATS[arguments.channels_last]
    dy = borders.pad_frames(arguments.dy, border and "zeros", 1, memory_format)
    grad = run_conv3d(dy, arguments.filters, None, None, None, _get_input_grad_options(arguments))
    return borders.fold_frames(grad, border, arguments.scale, memory_format)


def _get_options(arguments: WeightGradArguments) -> ConvOptions:
    return ConvOptions(arguments.time_pad, arguments.space_pad, arguments.causal, arguments.upsample)


def _get_weight_shape(arguments: WeightGradArguments) -> tuple[int, ...]:
    return arguments.dy.shape[1], arguments.x.shape[1], arguments.depth, 3, 3


def _plan_weight_grad(arguments: WeightGradArguments, gpu: Gpu | None) -> Plan:
    dy, x, cache = get_layout(arguments.dy), get_layout(arguments.x), get_layout(arguments.cache)
    result = x.make_dense(_FORMATS[arguments.channels_last], _get_weight_shape(arguments))
    return plan_weight_grad(WeightGradProblem(dy, x, cache, result, _get_options(arguments), arguments.needs_bias), gpu)


def _make_fake_weight_grad(arguments: WeightGradArguments) -> tuple[Tensor, Tensor | None]:
    x, memory_format = arguments.x, _FORMATS[arguments.channels_last]
    grad = torch.empty(_get_weight_shape(arguments), dtype=x.dtype, device=x.device, memory_format=memory_format)
    return grad, x.new_empty(grad.shape[0]) if arguments.needs_bias else None


def _run_reference_weight_grad(arguments: WeightGradArguments) -> tuple[Tensor, Tensor | None]:
    options = _get_options(arguments)
    x, cache = (
        None if each is None else borders.pad_frames(each, *get_frame_padding(options), _FORMATS[0])
        for each in arguments[1:3]
    )
    grad = gradients.compute_weight_grad(arguments.dy, x, cache, arguments.depth, options).to(arguments.x.dtype)
    return grad, arguments.dy.sum((0, 2, 3, 4)) if arguments.needs_bias else None


_input_grad = Operator(
    "conv3d_input_grad",
    InputGradArguments,
    plan=_plan_input_grad,
    fake=_make_fake_input_grad,
    reference=_run_reference_input_grad,
)
_weight_grad = Operator(
    "conv3d_weight_grad",
    WeightGradArguments,
    plan=_plan_weight_grad,
    fake=_make_fake_weight_grad,
    reference=_run_reference_weight_grad,
    output_count=2,
)
