"""NeMo's `dw_striding` subsampling, centred or causal. It masks its input as well as each layer's output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech import subsampling
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, SAMPLE_FRAMES
from avkernels.integrations.speech.stages import accepts_inference_call, make_stages, may_need_gradients
from avkernels.kernels.torch_compat import get_children
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import CALL_METHODS, LayerSpec, get_child
from avkernels.ops.validation import ArgumentError

_SUBMODULES = "nemo.collections.asr.parts.submodules"
_CAUSAL_PADDING = {"_left_padding": 2, "_right_padding": 1}


def _list_layers(module: Any) -> list[Any]:
    return list(get_children(get_child(module, "conv")).values())


def _is_causal(layer: Any) -> bool:
    return "_left_padding" in layer.__dict__


def _check_module(module: Any) -> str | None:
    layers = _list_layers(module)
    is_causal = bool(layers) and _is_causal(layers[0])
    if any(
        _is_causal(layer) != (is_causal and index in (0, *range(2, len(layers), 3)))
        for index, layer in enumerate(layers)
    ):
        return "mixes causal and centred convolutions"
    return subsampling.check_layers(layers, (0, 0) if is_causal else (1, 1))


def _is_split(module: Any, x: Tensor) -> bool:
    """The original then may split the channels, and leave out the masks."""
    factor = module.subsampling_conv_chunking_factor
    return factor != -1 and (factor != 1 or x.numel() > 2**31 / module._conv_channels * module._stride**2)


def _run_forward(context: Context, module: Any, x: Tensor, lengths: Any) -> Any:
    if x.dim() != 3 or not isinstance(lengths, Tensor) or may_need_gradients(context) or _is_split(module, x):
        return NotImplemented
    if lengths.shape != x.shape[:1] or lengths.device != x.device or lengths.is_floating_point():
        return NotImplemented
    layers, x = _list_layers(module), x.where(subsampling.make_prefix_mask(lengths, x.shape[1])[..., None], 0)
    stages, padding = make_stages(context, x), 1 + _is_causal(layers[0])
    try:
        return subsampling.run_subsampling(stages, layers, get_child(module, "out"), x, lengths.long(), padding=padding)
    except ArgumentError:
        return NotImplemented


def _call_forward(method: Callable[..., Any]) -> Any:
    return method(make_random_input(2, 2 * SAMPLE_FRAMES, SAMPLE_CHANNELS), torch.tensor([2 * SAMPLE_FRAMES, 5]))


class _LiteralsOnCpu(TorchFunctionMode):
    """The constructor reads a size back from `torch.tensor`, which therefore cannot be on the meta device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if function is torch.tensor else {}))


def _build_samples(cls: Any) -> list[Sample]:
    def build_modules() -> nn.ModuleList:
        with _LiteralsOnCpu():
            sizes = 8, SAMPLE_CHANNELS, SAMPLE_CHANNELS, 4
            return nn.ModuleList([cls("dw_striding", *sizes, is_causal=is_causal) for is_causal in (False, True)])

    return [Sample(module, _call_forward) for module in build_random_module(build_modules)]


_CAUSAL_CONV = replace(
    subsampling.CONV_SPEC,
    class_path=f"{_SUBMODULES}.causal_convs.CausalConv2D",
    constants={**subsampling.CONV_SPEC.constants, **_CAUSAL_PADDING},
)
_STACK = LayerSpec(
    f"{_SUBMODULES}.subsampling.MaskedConvSequential",
    items=(subsampling.CONV_SPEC, _CAUSAL_CONV, specs.RELU),
    methods=(*CALL_METHODS, "__iter__"),
)
_SPEC = LayerSpec(
    f"{_SUBMODULES}.subsampling.ConvSubsampling",
    {"conv2d_subsampling": True},
    None,
    children={"conv": (_STACK,), "out": (specs.LINEAR,)},
    check=_check_module,
)

PATCHES = (
    Patch(
        _SPEC.class_path,
        {"forward": Method(_run_forward, _SPEC, _build_samples, accepts_inference_call)},
        is_reported=False,
        takes_float8=True,
    ),
)
