"""torchaudio's Conformer: attention without positions, no mask in the convolution module, and (T, B, C) frames."""

from collections.abc import Callable
from dataclasses import replace
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.attention import check_head_size
from avkernels.integrations.speech.conv_module import (
    SAMPLE_CHANNELS,
    SAMPLE_FRAMES,
    ConvModuleLayout,
    get_conv_spec,
    is_boolean_mask,
)
from avkernels.integrations.speech.feed_forward import FeedForwardLayout
from avkernels.integrations.speech.layer import add_conv_module
from avkernels.integrations.speech.masks import make_score_mask
from avkernels.integrations.speech.stages import Stages, get_product_dtype
from avkernels.kernels.problems.masked_attention import WIDE_HEAD_SIZES
from avkernels.kernels.recording import call_step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path, get_tensor
from avkernels.ops.linear import apply_linear
from avkernels.ops.masked_attention import attend_with_mask
from avkernels.ops.rowwise import transform_rows

_LAYOUT = ConvModuleLayout(
    "sequential.0", "sequential.2", "sequential.3", "sequential.5", pre_norm="layer_norm", dropout="sequential.6"
)
_SEQUENTIAL = specs.make_sequence_spec(
    nn.Sequential,
    (specs.POINTWISE_CONV1D,),
    (specs.GLU,),
    (specs.DEPTHWISE_CONV1D,),
    (specs.TRAINABLE_BATCH_NORM,),
    (specs.SILU,),
    (specs.POINTWISE_CONV1D,),
    (specs.TRAINABLE_DROPOUT,),
)
_SPEC = LayerSpec(
    "torchaudio.models.conformer._ConvolutionModule",
    children={"layer_norm": (specs.LAYER_NORM,), "sequential": (_SEQUENTIAL,)},
    check=_LAYOUT.check_module,
)


def _run_forward(context: Context, module: Any, input: Tensor) -> Any:
    return _LAYOUT.run_module(context, module, input)


_FEED_FORWARD = FeedForwardLayout("sequential.1", "sequential.4", pre_norm="sequential.0")
_FEED_FORWARD_ITEMS = specs.AFFINE_LAYER_NORM, specs.LINEAR, specs.SILU, specs.DROPOUT, specs.LINEAR, specs.DROPOUT
_FEED_FORWARD_SPEC = LayerSpec(
    "torchaudio.models.conformer._FeedForwardModule",
    children={"sequential": (specs.make_sequence_spec(nn.Sequential, *[(item,) for item in _FEED_FORWARD_ITEMS]),)},
)


def _run_layer(context: Context, layer: Any, input: Tensor, key_padding_mask: Any) -> Any:
    """The layer takes and returns (T, B, C). Its stages run on (B, T, C), and the last norm transposes."""
    attention, is_padding = get_child(layer, "self_attn"), key_padding_mask

    def add_attention(stages: Stages, x: Tensor) -> Tensor:
        weight, bias = (stages.cast_weight(get_tensor(attention, f"in_proj_{name}")) for name in ("weight", "bias"))
        h = apply_linear(stages.run_norm(get_child(layer, "self_attn_layer_norm"), x), [weight], [bias])
        return stages.run_linear(
            [get_child(attention, "out_proj")], attend_with_mask(h, attention.head_dim, mask), "none", x
        )

    def run_stages(stages: Stages) -> Tensor:
        x, conv, norm = input, get_child(layer, "conv_module"), get_child(layer, "final_layer_norm")
        x = stages.cast_stream(call_step(lambda frames: frames.transpose(0, 1).contiguous(), x))
        x = _FEED_FORWARD.run_module(stages, get_child(layer, "ffn1"), x, x, 0.5)
        if layer.convolution_first:
            x = add_attention(stages, add_conv_module(stages, _LAYOUT, conv, x))
        else:
            x = add_conv_module(stages, _LAYOUT, conv, add_attention(stages, x))
        x = _FEED_FORWARD.run_module(stages, get_child(layer, "ffn2"), x, x, 0.5)
        affine = {name: get_tensor(norm, name) for name in ("weight", "bias")}
        return transform_rows(x.transpose(0, 1), is_centred=True, eps=norm.eps, **affine)

    if input.dim() != 3 or not (is_padding is None or is_boolean_mask(is_padding, 2)):
        return NotImplemented
    if is_padding is not None and is_padding.shape != (input.shape[1], input.shape[0]):
        return NotImplemented
    mask = (
        None if is_padding is None else make_score_mask(~is_padding[:, None, None], get_product_dtype(context, input))
    )
    return single_layer.run_layer(context, layer, input, run_stages, (mask,))


def _check_attention(module: Any) -> str | None:
    width = module.num_heads * module.head_dim
    if module.embed_dim != width or get_tensor(module, "in_proj_weight").shape != (3 * width, width):
        return f"has no queries, keys and values of {module.num_heads} heads of {module.head_dim} channels"
    is_builtin = isinstance(nn.functional.scaled_dot_product_attention, BuiltinFunctionType)
    return (
        check_head_size(module.head_dim, WIDE_HEAD_SIZES)
        if is_builtin
        else "calls a replaced scaled_dot_product_attention"
    )


def _call_layer_sample(method: Callable[..., Tensor]) -> list[Tensor]:
    is_padding = torch.arange(SAMPLE_FRAMES) >= torch.tensor([[SAMPLE_FRAMES], [5]])
    return [method(make_random_input(SAMPLE_FRAMES, 2, SAMPLE_CHANNELS), mask) for mask in (None, is_padding)]


def _build_layers(cls: Any) -> list[nn.Module]:
    return [cls(SAMPLE_CHANNELS, 8, 2, 5, convolution_first=is_first) for is_first in (False, True)]


_CONV_PATCH = _LAYOUT.make_patch(_SPEC, _run_forward, lambda cls: [cls(SAMPLE_CHANNELS, SAMPLE_CHANNELS, 5, bias=True)])
_OUTPUT_PROJECTION = replace(specs.LINEAR, class_path=get_class_path(NonDynamicallyQuantizableLinear))
_ATTENTION = LayerSpec(
    get_class_path(nn.MultiheadAttention),
    {"training": False, "batch_first": False, "add_zero_attn": False, "bias_k": None, "bias_v": None}
    | {"_qkv_same_embed_dim": True},
    ("embed_dim", "num_heads", "head_dim", "dropout", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
    tensors=("in_proj_weight",),
    optional_tensors=("in_proj_bias",),
    children={"out_proj": (_OUTPUT_PROJECTION,)},
    check=_check_attention,
)
_CHILDREN: dict[str, Choices] = {
    **dict.fromkeys(("self_attn_layer_norm", "final_layer_norm"), (specs.AFFINE_LAYER_NORM,)),
    **dict.fromkeys(("ffn1", "ffn2"), (_FEED_FORWARD_SPEC,)),
    "self_attn": (_ATTENTION,),
    "self_attn_dropout": (specs.DROPOUT,),
    "conv_module": (get_conv_spec((_CONV_PATCH,), _SPEC.class_path),),
}
_LAYER = LayerSpec("torchaudio.models.conformer.ConformerLayer", variables=("convolution_first",), children=_CHILDREN)

PATCHES = (
    single_layer.make_encoder_patch("torchaudio.models.conformer.Conformer", "conformer_layers"),
    single_layer.make_layer_patch(_LAYER, _run_layer, _build_layers, _call_layer_sample),
    _CONV_PATCH,
    _FEED_FORWARD.make_patch(_FEED_FORWARD_SPEC, lambda cls: [cls(SAMPLE_CHANNELS, SAMPLE_CHANNELS)]),
)
