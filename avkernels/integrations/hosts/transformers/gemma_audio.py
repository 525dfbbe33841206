"""The convolution and feed-forward modules of Gemma 3n and Gemma 4: RMS norms, clamps, and the residual inside."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.hosts.transformers.speech_layers import (
    ACTIVATIONS,
    apply_rms_norm,
    build_sample_modules,
    get_activation,
    make_causal_conv_spec,
    make_class_path,
)
from avkernels.integrations.registry import Context, Patch
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, ConvModuleLayout
from avkernels.integrations.speech.feed_forward import make_feed_forward_patch
from avkernels.integrations.speech.stages import Stages
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.validation import get_autocast_dtype

# The conv modules clamp a projection of unit-RMS frames at 1e10. This bound allows for that value in bfloat16.
_MIN_UNREACHABLE_CLAMP = 9.9e9
_LIMIT_NAMES = ("input_min", "input_max", "output_min", "output_max")


def _check_epsilon(norm: Any) -> str | None:
    """The name depends on the release, so both must agree where both exist."""
    state = norm.__dict__
    return "has two epsilons" if "eps" in state and state.get("variance_epsilon", norm.eps) != norm.eps else None


def _make_rms_norm_choices(model: str, class_name: str) -> Choices:
    class_path, variables = make_class_path(model, class_name), ("eps", "variance_epsilon")
    return (LayerSpec(class_path, {"with_scale": True}, variables, tensors=("weight",), check=_check_epsilon),)


def get_limits(linear: Any) -> list[Any]:
    return [get_tensor(linear, name) if linear.use_clipped_linears else None for name in _LIMIT_NAMES]


def _check_limits(linear: Any) -> str | None:
    device = get_tensor(get_child(linear, "linear"), "weight").device
    for limit in get_limits(linear) if linear.use_clipped_linears else ():
        if limit is None or limit.dim() or limit.device != device:
            return f"has a limit that is not a scalar on {device}"
    return None


RMS_NORM_3N, RMS_NORM_4 = (_make_rms_norm_choices(f"gemma{name}", f"Gemma{name}RMSNorm") for name in ("3n", "4"))
CLIPPABLE_LINEAR = LayerSpec(
    make_class_path("gemma4", "Gemma4ClippableLinear"),
    variables=("use_clipped_linears",),
    optional_tensors=_LIMIT_NAMES,
    children={"linear": (specs.LINEAR,)},
    check=_check_limits,
)
_build_gemma3n_modules = functools.partial(build_sample_modules, "gemma3n_audio", None)


def _build_gemma4_modules(cls: Any) -> list[nn.Module]:
    build = functools.partial(build_sample_modules, "gemma4_audio", "hidden_act", cls, hidden_size=SAMPLE_CHANNELS)
    return build(use_clipped_linears=False) + build(use_clipped_linears=True)


def set_sample_limits(modules: nn.Module) -> None:
    for name, limit in modules.named_buffers():
        if name.endswith(_LIMIT_NAMES):
            limit.fill_((-0.2, 1.0, -0.75, 1.25)[_LIMIT_NAMES.index(name.rpartition(".")[2])])


def _make_gemma3n_conv_patch() -> Patch:
    layout = ConvModuleLayout(
        "linear_start",
        "depthwise_conv1d",
        "conv_norm",
        "linear_end",
        pre_norm="pre_layer_norm",
        residual=True,
        get_padding=lambda module: (module.causal_padding, 0),
    )

    def check_module(module: Any) -> str | None:
        limit = get_tensor(module, "gradient_clipping")
        # Reading a GPU buffer synchronizes with the device, which no graph can contain.
        if torch.compiler.is_compiling() or (limit.is_cuda and torch.cuda.is_current_stream_capturing()):
            return "gradient_clipping cannot be read inside a graph"
        if reason := layout.check_module(module):
            return reason
        if limit.dim() or limit.requires_grad or not (limit.is_meta or limit.item() >= _MIN_UNREACHABLE_CLAMP):
            return "gradient_clipping is low enough to clamp activations, or is not a constant scalar"
        return None

    def run_forward(context: Context, module: Any, audio_encodings: Tensor) -> Any:
        return layout.run_module(context, module, audio_encodings)

    spec = LayerSpec(
        make_class_path("gemma3n", "Gemma3nAudioConformerLightConv1d"),
        variables=("causal_padding",),
        tensors=("gradient_clipping",),
        children={
            "pre_layer_norm": RMS_NORM_3N,
            "linear_start": (specs.LINEAR,),
            "depthwise_conv1d": (specs.DEPTHWISE_CONV1D,),
            "conv_norm": RMS_NORM_3N,
            "linear_end": (specs.LINEAR,),
        },
        check=check_module,
    )
    return layout.make_patch(spec, run_forward, _build_gemma3n_modules)


def _make_gemma4_conv_patch() -> Patch:
    layout = ConvModuleLayout(
        "linear_start.linear",
        "depthwise_conv1d",
        "conv_norm",
        "linear_end.linear",
        pre_norm="pre_layer_norm",
        get_padding=lambda module: (get_child(module, "depthwise_conv1d").left_pad, 0),
        get_activation=lambda module: get_activation(module, "act_fn"),
        is_staged=lambda module: getattr(get_child(module, "linear_start"), "use_clipped_linears", False),
    )

    def check_module(module: Any) -> str | None:
        is_float16 = get_tensor(get_child(module, "depthwise_conv1d"), "weight").dtype == torch.float16
        if is_float16 or not module.gradient_clipping >= _MIN_UNREACHABLE_CLAMP:
            return "gradient_clipping, or the float16 maximum, is low enough to clamp activations"
        if get_child(module, "linear_start").use_clipped_linears != get_child(module, "linear_end").use_clipped_linears:
            return "only one of linear_start and linear_end clips"
        return layout.check_module(module)

    def run_forward(context: Context, module: Any, hidden_states: Tensor) -> Any:
        x, dtype = hidden_states, get_autocast_dtype(hidden_states)
        if dtype == torch.float16:  # under autocast, the clamp is at the maximum of its dtype
            return NotImplemented
        limits = get_limits(get_child(module, "linear_start")) + get_limits(get_child(module, "linear_end"))
        if limits[0] is None:
            y = layout.run_module(context, module, x, residual=True)
            return y if y is NotImplemented else y.to(dtype)
        y = layout.run_module(context, module, x, limits=limits[:6])
        return y if y is NotImplemented else (y.clamp(*limits[6:]) + x).to(dtype)

    spec = LayerSpec(
        make_class_path("gemma4", "Gemma4AudioLightConv1d"),
        variables=("gradient_clipping",),
        children={
            "pre_layer_norm": RMS_NORM_4,
            "linear_start": (CLIPPABLE_LINEAR,),
            "depthwise_conv1d": (make_causal_conv_spec(make_class_path("gemma4", "Gemma4AudioCausalConv1d")),),
            "conv_norm": RMS_NORM_4,
            "act_fn": ACTIVATIONS,
            "linear_end": (CLIPPABLE_LINEAR,),
        },
        check=check_module,
    )
    return layout.make_patch(spec, run_forward, _build_gemma4_modules, prepare_samples=set_sample_limits)


def run_gemma3n_feed_forward(stages: Stages, module: Any, x: Tensor) -> Tensor:
    limit, scale = module.gradient_clipping, module.post_layer_scale
    h = apply_rms_norm(module, "pre_layer_norm", x, max_magnitude=limit, dtype=stages.dtype)
    h = stages.run_expansion([get_child(module, "ffw_layer_1")], None, h, "silu")
    h = stages.run_linear([get_child(module, "ffw_layer_2")], h)
    dtype = torch.promote_types(x.dtype, get_autocast_dtype(x))
    return apply_rms_norm(module, "post_layer_norm", h, max_magnitude=limit, scale=scale, residual=x, dtype=dtype)


def get_max_magnitude(module: Any, x: Tensor) -> float:
    """Gemma 4's clamp."""
    return min(module.gradient_clipping, torch.finfo(x.dtype).max)


def run_gemma4_feed_forward(stages: Stages, module: Any, x: Tensor) -> Tensor:
    layers = get_child(module, "ffw_layer_1"), get_child(module, "ffw_layer_2")
    (first, second), (expand, project) = map(get_limits, layers), [[get_child(layer, "linear")] for layer in layers]
    magnitude, activation = get_max_magnitude(module, x), get_activation(module, "act_fn")
    h = apply_rms_norm(
        module, "pre_layer_norm", x, max_magnitude=magnitude, output_limits=first[:2], dtype=stages.dtype
    )
    if first[0] is None and second[0] is None:
        h = stages.run_expansion(expand, None, h, activation)
    else:
        h = stages.run_expansion(expand, None, h)
        h = transform_rows(
            h, input_limits=(first[2], first[3]), activation=activation, output_limits=(second[0], second[1])
        )
    return apply_rms_norm(
        module, "post_layer_norm", stages.run_linear(project, h), input_limits=second[2:], max_magnitude=magnitude,
        scale=module.post_layer_scale, residual=x, dtype=get_autocast_dtype(x),
    )  # fmt: skip


def _make_feed_forward_spec(class_path: str, norm: Choices, linear: LayerSpec, **fields: Any) -> LayerSpec:
    def check_numbers(module: Any) -> str | None:
        numbers = [module.__dict__.get(name) for name in fields["variables"]]
        return None if all(type(number) in (int, float) for number in numbers) else "has a setting that is no number"

    children = {"pre_layer_norm": norm, "ffw_layer_1": (linear,), "ffw_layer_2": (linear,), "post_layer_norm": norm}
    return LayerSpec(class_path, children=children | fields.pop("children", {}), check=check_numbers, **fields)


GEMMA3N_FEED_FORWARD = _make_feed_forward_spec(
    make_class_path("gemma3n", "Gemma3nAudioConformerFeedForward"),
    RMS_NORM_3N,
    specs.LINEAR,
    variables=("post_layer_scale",),
    tensors=("gradient_clipping",),
)
GEMMA4_FEED_FORWARD = _make_feed_forward_spec(
    make_class_path("gemma4", "Gemma4AudioFeedForward"),
    RMS_NORM_4,
    CLIPPABLE_LINEAR,
    variables=("post_layer_scale", "gradient_clipping"),
    children={"act_fn": ACTIVATIONS},
)

PATCHES = (
    _make_gemma3n_conv_patch(),
    _make_gemma4_conv_patch(),
    make_feed_forward_patch(GEMMA3N_FEED_FORWARD, run_gemma3n_feed_forward, _build_gemma3n_modules),
    make_feed_forward_patch(GEMMA4_FEED_FORWARD, run_gemma4_feed_forward, _build_gemma4_modules, set_sample_limits),
)
