"""LASR's layers: Parakeet's, with rotary positions, norms without biases, and weighted residuals."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.transformers import speech, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import COMMON_LAYOUT, build_sample_modules, make_class_path
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec
from avkernels.integrations.speech.layer import add_conv_module
from avkernels.integrations.speech.masks import make_score_mask
from avkernels.integrations.speech.stages import Stages, get_product_dtype
from avkernels.kernels.recording import call_step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, get_child, get_tensor
from avkernels.ops.linear import apply_layer_norm
from avkernels.ops.masked_attention import attend_with_mask

_PREFIX = make_class_path("lasr", "LasrEncoder")
_WEIGHT_NAMES = ("feed_forward_residual_weights", "conv_residual_weights")


def _check_layer(layer: Any) -> str | None:
    for name in _WEIGHT_NAMES:
        weights = layer.__dict__.get(name)
        is_pair = type(weights) in (list, tuple) and [type(each) in (int, float) for each in weights] == [True] * 2
        if not is_pair or not 1 <= weights[0] <= 4:
            return f"has {name}={weights!r}"
    return None


def _run_layer(
    context: Context,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Any:
    """The stream is kept divided by the residual weights so far, which changes only the epsilon of each norm."""
    x, mask, attention = hidden_states, attention_mask, get_child(layer, "self_attn")
    (stream_weight, branch_weight), conv_weights = layer.feed_forward_residual_weights, layer.conv_residual_weights

    def run_stages(stages: Stages) -> Tensor:
        def run_norm(name: str, h: Tensor, divisor: float, dtype: torch.dtype = stages.dtype) -> Tensor:
            norm = get_child(layer, f"norm_{name}")
            weight, bias = get_tensor(norm, "weight"), get_tensor(norm, "bias")
            return apply_layer_norm(h, weight, zeros if bias is None else bias, norm.eps / divisor**2, dtype)

        def add_feed_forward(name: str, h: Tensor, divisor: float) -> Tensor:
            module, scale = get_child(layer, name), branch_weight / (stream_weight * divisor)
            return speech_feed_forward.PARAKEET_LAYOUT.run_module(stages, module, run_norm(name, h, divisor), h, scale)

        h, divisor = add_feed_forward("feed_forward1", stages.cast_stream(x), 1), stream_weight
        layers = [get_child(attention, name) for name in common.PROJECTIONS]
        y = stages.run_linear(layers, run_norm("self_att", h, divisor))
        y = attend_with_mask(y, attention.head_dim, scores, position_embeddings)
        h = stages.run_linear([get_child(attention, "o_proj")], y, "none", h, 1 / divisor)
        y, divisor = run_norm("conv", h, divisor, stages.stream_dtype), divisor * conv_weights[0]
        y = add_conv_module(stages, COMMON_LAYOUT, get_child(layer, "conv"), y, conv_mask, residual=False)
        h = call_step(functools.partial(torch.add, alpha=conv_weights[1] / divisor), h, y)
        return run_norm(
            "out", add_feed_forward("feed_forward2", h, divisor), divisor * stream_weight, stages.stream_dtype
        )

    if not common.takes_rotary_call(x, mask, position_embeddings, attention.head_dim, kwargs):
        return NotImplemented
    scores = None if mask is None else make_score_mask(mask, get_product_dtype(context, x))
    zeros, conv_mask = torch.zeros_like(layer.norm_out.weight), None if mask is None else mask.any(dim=(1, 2))
    return single_layer.run_layer(context, layer, x, run_stages, (*position_embeddings, scores, zeros, conv_mask))


def _build_layers(cls: Any) -> list[nn.Module]:
    sizes = {"hidden_size": SAMPLE_CHANNELS, "intermediate_size": 8, "num_attention_heads": 2, "layer_norm_eps": 0.1}
    build_layer = functools.partial(cls, layer_idx=0)
    return build_sample_modules("lasr_encoder", "hidden_act", build_layer, attn_implementation="sdpa", **sizes)


def _call_sample(method: Callable[..., Tensor]) -> list[Tensor]:
    x, is_valid = common.make_sample_inputs()
    factors = make_random_input(2, 1, x.shape[1], SAMPLE_CHANNELS // 2).unbind()
    return [method(x, mask, factors) for mask in (None, is_valid[:, None, None].expand(-1, 1, x.shape[1], -1))]


_CHILDREN: dict[str, Choices] = {
    **dict.fromkeys(common.PARAKEET_NORMS, (specs.WEIGHTED_LAYER_NORM,)),
    **dict.fromkeys(("feed_forward1", "feed_forward2"), (speech_feed_forward.make_parakeet_spec(_PREFIX),)),
    "self_attn": (common.make_attention_spec(_PREFIX, {}),),
    "conv": (get_conv_spec(speech.PATCHES, f"{_PREFIX}ConvolutionModule"),),
}
_LAYER = common.make_layer_spec(f"{_PREFIX}Block", _CHILDREN, *_WEIGHT_NAMES, check=_check_layer)

PATCHES = (
    single_layer.make_encoder_patch(_PREFIX),
    single_layer.make_layer_patch(_LAYER, _run_layer, _build_layers, _call_sample),
)
