"""The layers and the subsampling of Phi-4 multimodal's audio encoder."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.hosts.transformers import phi4_audio, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import (
    build_sample_modules,
    get_activation,
    make_class_path,
)
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech import single_layer, subsampling
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec
from avkernels.integrations.speech.encoder_call import list_layers
from avkernels.integrations.speech.masks import make_score_mask
from avkernels.integrations.speech.stages import (
    Stages,
    accepts_inference_call,
    get_product_dtype,
    get_taps,
    make_stages,
    may_need_gradients,
)
from avkernels.kernels.recording import call_step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor
from avkernels.ops.linear import apply_linear
from avkernels.ops.masked_attention import attend_with_mask
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.validation import ArgumentError

_PREFIX = make_class_path("phi4_multimodal", "Phi4MultimodalAudio")
_SAMPLE_SIZES = dict.fromkeys(
    ("hidden_size", "intermediate_size", "ext_pw_out_channel", "depthwise_separable_out_channel", "input_size"),
    SAMPLE_CHANNELS,
) | {"num_attention_heads": 2, "nemo_conv_channels": 4, "time_reduction": 4}


def _join_biases(bias: Tensor | None, value_bias: Tensor, gate_bias: Tensor) -> Tensor:
    joined = torch.cat([value_bias, gate_bias], 1).flatten()
    return joined if bias is None else joined.add_(bias)


def _add_conv_module(stages: Stages, module: Any, x: Tensor) -> Tensor:
    glu, expand, depthwise = (
        get_child(module, name) for name in ("glu", "glu.ext_pw_conv_1d", "dw_sep_conv_1d.dw_conv")
    )
    if phi4_audio.LAYOUT.get_total_padding(module)[1]:
        raise ArgumentError("the convolution is not causal")
    bias = call_step(_join_biases, get_tensor(expand, "bias"), get_tensor(glu, "b1"), get_tensor(glu, "b2"))
    weight = stages.cast_weight(get_tensor(expand, "weight").flatten(1))
    h = apply_linear(stages.run_norm(get_child(module, "layer_norm"), x), [weight], [stages.cast_weight(bias)])
    h = transform_rows(h, gate="silu", taps=get_taps(depthwise), bias=get_tensor(depthwise, "bias"))
    h = stages.run_linear([get_child(module, "dw_sep_conv_1d.pw_conv")], h, get_activation(module, "act"))
    return stages.run_linear([get_child(module, "ext_pw_conv_1d")], h, "none", x)


def _run_layer(context: Context, layer: Any, hidden_states: Tensor, attention_mask: Tensor) -> Any:
    feed_forward, attention = speech_feed_forward.PHI4_LAYOUT, get_child(layer, "self_attn")

    def run_stages(stages: Stages) -> Tensor:
        x = stages.cast_stream(hidden_states)
        x = feed_forward.run_module(stages, get_child(layer, "feed_forward_in"), x, x, 0.5)
        h = stages.run_norm(get_child(layer, "layer_norm_att"), x)
        h = stages.run_linear([get_child(attention, name) for name in common.PROJECTIONS], h)
        h = attend_with_mask(h, attention.head_dim, mask)
        x = stages.run_linear([get_child(attention, "o_proj")], h, "none", x)
        x = _add_conv_module(stages, get_child(layer, "conv"), x)
        x = feed_forward.run_module(stages, get_child(layer, "feed_forward_out"), x, x, 0.5)
        return stages.run_norm(get_child(layer, "layer_norm"), x, stages.stream_dtype)

    if not (isinstance(attention_mask, Tensor) and attention_mask.is_floating_point() and attention_mask.dim() == 4):
        return NotImplemented
    mask = make_score_mask(attention_mask, get_product_dtype(context, hidden_states))
    return single_layer.run_layer(context, layer, hidden_states, run_stages, (mask,))


def _run_subsampling(context: Context, module: Any, hidden_states: Tensor, mask: Any) -> Any:
    if may_need_gradients(context) or hidden_states.dim() != 3 or not (mask is None or isinstance(mask, Tensor)):
        return NotImplemented
    stages, layers = make_stages(context, hidden_states), list_layers(module, "conv")
    try:
        y, _ = subsampling.run_subsampling(stages, layers, get_child(module, "out"), hidden_states, None)
    except ArgumentError:
        return NotImplemented
    if mask is not None:
        mask = subsampling.make_prefix_mask(torch.ceil(mask.sum(1) / module.subsampling_factor), y.shape[1])[:, None]
    return y, mask


def _build_modules(activation_key: str | None, cls: Any) -> list[nn.Module]:
    return build_sample_modules(
        "phi4_multimodal_audio", activation_key, cls, attn_implementation="sdpa", **_SAMPLE_SIZES
    )


def _call_sample(method: Callable[..., Tensor]) -> Tensor:
    x, _ = common.make_sample_inputs()
    return method(x, make_random_input(2, 2, x.shape[1], x.shape[1]))


def _build_subsampling_samples(cls: Any) -> list[Sample]:
    (module,), (x, is_valid) = (
        build_random_module(lambda: nn.ModuleList(_build_modules(None, cls))),
        common.make_sample_inputs(),
    )
    return [Sample(module, lambda method: [method(x, None), method(x, is_valid)])]


# With a mask, the sdpa implementation ignores `is_causal`.
_ATTENTION = replace(
    common.make_attention_spec(_PREFIX, {}, "is_causal", "num_key_value_groups"), constants={"training": False}
)
_CHILDREN: dict[str, Choices] = {
    **dict.fromkeys(("layer_norm_att", "layer_norm"), (specs.AFFINE_LAYER_NORM,)),
    **dict.fromkeys(("feed_forward_in", "feed_forward_out"), (speech_feed_forward.PHI4_SPEC,)),
    "self_attn": (_ATTENTION,),
    "conv": (get_conv_spec(phi4_audio.PATCHES, f"{_PREFIX}ConvModule"),),
}
_LAYER = common.make_layer_spec(f"{_PREFIX}ConformerEncoderLayer", _CHILDREN)
_STACK = specs.make_sequential_spec(subsampling.CONV_SPEC, specs.RELU)
_SUBSAMPLING = LayerSpec(
    f"{_PREFIX}NemoConvSubsampling",
    variables=("subsampling_factor",),
    children={"conv": (_STACK,), "out": (specs.LINEAR,)},
    check=lambda module: subsampling.check_layers(list_layers(module, "conv")),
)
_SUBSAMPLING_METHOD = Method(_run_subsampling, _SUBSAMPLING, _build_subsampling_samples, accepts_inference_call)

PATCHES = (
    single_layer.make_encoder_patch(f"{_PREFIX}Model", "encoders"),
    single_layer.make_layer_patch(
        _LAYER, _run_layer, functools.partial(_build_modules, "conv_activation"), _call_sample
    ),
    Patch(_SUBSAMPLING.class_path, {"forward": _SUBSAMPLING_METHOD}, is_reported=False, takes_float8=True),
)
