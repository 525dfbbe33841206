"""Cohere ASR v2's layers and subsampling: RMS norms, gated feed-forward modules, and rotated heads of unit RMS."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.transformers import parakeet_encoder, speech, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import (
    COMMON_LAYOUT,
    SILU_ACTIVATIONS,
    apply_rms_norm,
    build_sample_modules,
    make_class_path,
)
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec, is_boolean_mask
from avkernels.integrations.speech.layer import add_conv_module
from avkernels.integrations.speech.masks import make_score_mask
from avkernels.integrations.speech.stages import Stages, get_product_dtype
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor
from avkernels.ops.masked_attention import attend_with_mask

_PREFIX = make_class_path("cohere_asr_v2", "CohereAsrV2Encoder")
_HEAD_NORMS = ("q_norm", "k_norm")


def _run_layer(
    context: Context,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    conv_mask: Any = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Any:
    x, attention = hidden_states, get_child(layer, "self_attn")

    def add_feed_forward(stages: Stages, name: str, h: Tensor) -> Tensor:
        normalized = apply_rms_norm(layer, f"norm_{name}", h, dtype=stages.dtype)
        return speech_feed_forward.COHERE_LAYOUT.run_module(stages, get_child(layer, name), normalized, h, 0.5)

    def run_stages(stages: Stages) -> Tensor:
        h, norms = add_feed_forward(stages, "feed_forward1", x), [get_child(attention, name) for name in _HEAD_NORMS]
        y = apply_rms_norm(layer, "norm_self_att", h, dtype=stages.dtype)
        y = stages.run_linear([get_child(attention, name) for name in common.PROJECTIONS], y)
        weights, epsilons = [get_tensor(norm, "weight") for norm in norms], [norm.variance_epsilon for norm in norms]
        y = attend_with_mask(y, attention.head_dim, mask, position_embeddings, weights, epsilons)
        h = stages.run_linear([get_child(attention, "o_proj")], y, "none", h)
        h = add_conv_module(stages, COMMON_LAYOUT, get_child(layer, "conv"), h, is_valid, get_child(layer, "norm_conv"))
        return add_feed_forward(stages, "feed_forward2", h)

    if not common.takes_rotary_call(x, attention_mask, position_embeddings, attention.head_dim, kwargs):
        return NotImplemented
    if conv_mask is not None and not (is_boolean_mask(conv_mask, 4) and conv_mask.shape == (len(x), 1, 1, x.shape[1])):
        return NotImplemented
    mask = None if attention_mask is None else make_score_mask(attention_mask, get_product_dtype(context, x))
    is_valid = None if conv_mask is None else conv_mask[:, 0, 0]
    return single_layer.run_layer(context, layer, x, run_stages, (mask, is_valid, *position_embeddings))


def _build_layers(cls: Any) -> list[nn.Module]:
    sizes = {"hidden_size": SAMPLE_CHANNELS, "intermediate_size": 8, "num_attention_heads": 2, "rms_norm_eps": 0.1}
    build_layer = functools.partial(cls, layer_idx=0)
    return build_sample_modules("cohere_asr_v2_encoder", "hidden_act", build_layer, attn_implementation="sdpa", **sizes)


def _call_sample(method: Callable[..., Tensor]) -> list[Tensor]:
    x, is_valid = common.make_sample_inputs()
    factors, keys = make_random_input(2, 1, x.shape[1], SAMPLE_CHANNELS // 2).unbind(), is_valid[:, None, None]
    return [method(x, None, None, factors), method(x, keys.expand(-1, 1, x.shape[1], -1), keys, factors)]


_NORM = LayerSpec(make_class_path("cohere_asr_v2", "CohereAsrV2RMSNorm"), {}, ("variance_epsilon",), ("weight",))
_CHILDREN: dict[str, Choices] = {
    **dict.fromkeys(common.PARAKEET_NORMS[:4], (_NORM,)),
    **dict.fromkeys(("feed_forward1", "feed_forward2"), (speech_feed_forward.COHERE_SPEC,)),
    "self_attn": (common.make_attention_spec(_PREFIX, dict.fromkeys(_HEAD_NORMS, (_NORM,))),),
    "conv": (get_conv_spec(speech.PATCHES, f"{_PREFIX}ConvolutionModule"),),
}

PATCHES = (
    single_layer.make_encoder_patch(_PREFIX),
    single_layer.make_layer_patch(
        common.make_layer_spec(f"{_PREFIX}Block", _CHILDREN), _run_layer, _build_layers, _call_sample
    ),
    parakeet_encoder.make_subsampling_patch(
        _PREFIX, "cohere_asr_v2_encoder", SILU_ACTIVATIONS, "silu", masks_input=True
    ),
)
