"""The two convolutions in front of Gemma's audio layers, with (B, T, F, C) activations throughout."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module
from avkernels.integrations.hosts.transformers.speech_encoders import make_sample_inputs
from avkernels.integrations.hosts.transformers.speech_layers import build_sample_modules, make_class_path
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, is_boolean_mask
from avkernels.integrations.speech.stages import Stages, accepts_inference_call, make_stages, may_need_gradients
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child, get_tensor
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.validation import get_autocast_dtype

_GEMMA3N, _GEMMA4 = make_class_path("gemma3n", "Gemma3nAudio"), make_class_path("gemma4", "Gemma4Audio")
_CONV = replace(specs.make_conv_spec(specs.CONV2D, (3, 3), stride=..., padding=...), check=None)


def _convolve(stages: Stages, conv: Any, h: Tensor) -> Tensor:
    weight, bias = (stages.cast_weight(get_tensor(conv, name)) for name in ("weight", "bias"))
    return F.conv2d(h.permute(0, 3, 1, 2), weight, bias, conv.stride, conv.padding).permute(0, 2, 3, 1).contiguous()


def _project_frames(stages: Stages, module: Any, h: Tensor, x: Tensor) -> Tensor:
    return stages.run_linear([get_child(module, "input_proj_linear")], h.flatten(2)).to(get_autocast_dtype(x))


def _apply_cumulative_norm(norm: Any, h: Tensor) -> Tensor:
    """Each frame's deviations are measured from the mean of the frames up to it, and are then averaged likewise."""
    values = h.float()
    variance, mean = torch.var_mean(values, (2, 3), correction=0, keepdim=True)
    counts = torch.arange(1, h.shape[1] + 1, device=h.device).view(-1, 1, 1)
    running_mean = mean.cumsum(1) / counts
    scale = ((variance + (mean - running_mean).square()).cumsum(1) / counts + norm.eps).rsqrt()
    scale = scale * get_tensor(norm, "weight").float()
    return torch.addcmul(-running_mean * scale, values, scale, out=h)


def _run_gemma3n(context: Context, module: Any, audio_encodings: Tensor) -> Any:
    if audio_encodings.dim() != 3 or may_need_gradients(context):
        return NotImplemented
    stages = make_stages(context, audio_encodings)
    h = audio_encodings.to(stages.dtype)[..., None]
    for block in (get_child(module, "conv_0"), get_child(module, "conv_1")):
        h, norm = _convolve(stages, get_child(block, "conv"), F.pad(h, (0, 0, *block.manual_padding))), block.norm
        if h.shape[2:] != (*norm.feature_dims, norm.num_channels):
            return NotImplemented
        h = _apply_cumulative_norm(norm, h).relu_()
    return _project_frames(stages, module, h, audio_encodings)


def _run_gemma4(context: Context, module: Any, input_features: Tensor, input_features_mask: Any = None) -> Any:
    x, mask = input_features, input_features_mask
    is_mask = mask is None or (is_boolean_mask(mask, 2) and mask.shape == x.shape[:2] and mask.device == x.device)
    if x.dim() != 3 or not is_mask or may_need_gradients(context):
        return NotImplemented
    stages = make_stages(context, x)
    h = x.to(stages.dtype)[..., None].clone()
    for layer in (get_child(module, "layer0"), get_child(module, "layer1")):
        h, mask = (h, None) if mask is None else (h.mul_(mask[..., None, None]), mask[:, ::2])
        h, norm = _convolve(stages, get_child(layer, "conv"), h), get_child(layer, "norm")
        affine = {name: get_tensor(norm, name) for name in ("weight", "bias")}
        h = transform_rows(h.flatten(1, 2), is_centred=True, eps=norm.eps, activation="relu", **affine).view(h.shape)
    return _project_frames(stages, module, h, x), mask


def _make_patch(
    spec: LayerSpec, run: Callable[..., Any], build_modules: Callable[[Any], list[nn.Module]], masks: Callable[..., Any]
) -> Patch:
    def build_samples(cls: Any) -> list[Sample]:
        (module,), (x, is_valid) = build_random_module(lambda: nn.ModuleList(build_modules(cls))), make_sample_inputs()
        return [Sample(module, lambda method: [method(x, *arguments) for arguments in masks(is_valid)])]

    method = Method(run, spec, build_samples, _accepts_call)
    return Patch(spec.class_path, {"forward": method}, is_reported=False, takes_float8=True)


def _accepts_call(module: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> bool:
    """The original code casts its input to the dtype of its weights."""
    weight = get_tensor(get_child(module, "input_proj_linear"), "weight")
    is_uncast = isinstance(x, Tensor) and isinstance(weight, Tensor) and x.dtype == weight.dtype
    return is_uncast and accepts_inference_call(module, x, *args, **kwargs)


_CUMULATIVE_NORM = LayerSpec(
    f"{_GEMMA3N}CumulativeGroupNorm", {"reduction_axes": (2, 3)}, ("feature_dims", "num_channels", "eps"), ("weight",)
)
_GEMMA3N_BLOCK = LayerSpec(
    f"{_GEMMA3N}SSCPConvBlock",
    variables=("manual_padding",),
    children={"conv": (_CONV,), "norm": (_CUMULATIVE_NORM,), "activation": (specs.RELU,)},
    check=lambda block: None if len(block.manual_padding) == 4 else "does not pad two axes",
)
_GEMMA4_LAYER = LayerSpec(
    f"{_GEMMA4}SubSampleConvProjectionLayer",
    children={"conv": (_CONV,), "norm": (specs.WEIGHTED_LAYER_NORM,), "act": (specs.RELU,)},
)


def _make_spec(prefix: str, stage: LayerSpec, *names: str) -> LayerSpec:
    children = {**dict.fromkeys(names, (stage,)), "input_proj_linear": (specs.LINEAR,)}
    return LayerSpec(f"{prefix}SubSampleConvProjection", children=children)


PATCHES = (
    _make_patch(
        _make_spec(_GEMMA3N, _GEMMA3N_BLOCK, "conv_0", "conv_1"),
        _run_gemma3n,
        functools.partial(build_sample_modules, "gemma3n_audio", None, hidden_size=8, input_feat_size=SAMPLE_CHANNELS),
        lambda is_valid: [()],
    ),
    _make_patch(
        _make_spec(_GEMMA4, _GEMMA4_LAYER, "layer0", "layer1"),
        _run_gemma4,
        functools.partial(
            build_sample_modules, "gemma4_audio", None, hidden_size=8, subsampling_conv_channels=[SAMPLE_CHANNELS, 4]
        ),
        lambda is_valid: [(), (is_valid,)],
    ),
)
