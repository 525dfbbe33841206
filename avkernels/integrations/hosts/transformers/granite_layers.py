"""The layers of Granite Speech, Plus and 5: Conformer layers whose attention stays within blocks of frames."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avkernels.integrations.hosts.transformers import speech, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import build_sample_modules, make_class_path
from avkernels.integrations.registry import Context, Patch
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec, is_boolean_mask
from avkernels.integrations.speech.layer import add_conv_module
from avkernels.integrations.speech.stages import Stages
from avkernels.kernels.recording import call_step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor
from avkernels.ops.distance_scores import score_distances
from avkernels.ops.validation import ArgumentError

_NORM, _LINEAR = (specs.AFFINE_LAYER_NORM,), (specs.LINEAR_BLOCK,)
_SAMPLE_BLOCK_SIZE = 5


def _find_padding(x: Tensor, block_size: int, is_valid: Tensor | None) -> Tensor | None:
    """Return the `is_padding` of `score_distances`. The last block is filled with padding."""
    missing = -x.shape[1] % block_size
    if is_valid is None and not missing:
        return None
    is_padding = x.new_zeros(x.shape[:2], dtype=torch.bool) if is_valid is None else ~is_valid
    return F.pad(is_padding, (0, missing), value=True).reshape(-1, block_size)


def _attend_with_scores(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> Tensor:
    """PyTorch's own kernel, since the original's result for a block of padding depends on which one it selects."""
    return F.scaled_dot_product_attention(query, key, value, scores).transpose(1, 2).contiguous()


def _add_attention(
    stages: Stages, module: Any, norm: Any, x: Tensor, projections: Any, rows: Tensor, is_padding: Tensor | None
) -> Tensor:
    """`projections` names the groups of layers that give query, key and value, and then the output layer."""
    table, h = get_tensor(get_child(module, "rel_pos_emb"), "weight"), stages.run_norm(norm, x)
    if missing := -x.shape[1] % module.context_size:
        h = call_step(functools.partial(torch.constant_pad_nd, pad=(0, 0, 0, missing)), h)
    *groups, output = [[get_child(module, name) for name in names] for names in projections]
    projected = [stages.run_linear(layers, h) for layers in groups]
    width = sum(tensor.shape[2] for tensor in projected) // 3
    heads = [part for tensor in projected for part in tensor.split(width, 2)]
    if width != _count_heads(module) * table.shape[1] or [part.shape[2] for part in heads] != [width] * 3:
        raise ArgumentError(f"the projections do not give heads of {table.shape[1]} channels")
    heads = [part.view(-1, module.context_size, _count_heads(module), table.shape[1]) for part in heads]
    scores = score_distances((heads[0], stages.cast_weight(table), rows, is_padding))
    h = call_step(_attend_with_scores, *[part.transpose(1, 2) for part in heads], scores).view(len(x), -1, width)
    return stages.run_linear(output, h[:, : x.shape[1]], "none", x)


def _count_heads(module: Any) -> int:
    return module.num_heads if "num_heads" in module.__dict__ else module.config.num_attention_heads


def _check_attention(scale_name: str, module: Any) -> str | None:
    scale, table = getattr(module, scale_name), get_tensor(get_child(module, "rel_pos_emb"), "weight")
    if type(module.context_size) is not int or module.context_size < 1:
        return f"has context_size={module.context_size!r}"
    if table.dim() != 2 or scale != table.shape[1] ** -0.5:
        return f"has {scale_name}={scale}"
    return common.check_sdpa(module) if scale_name == "scaling" else None


def _run_layer(context: Context, layer: Any, hidden_states: Tensor, attention_dists: Tensor) -> Any:
    feed_forward, attention = speech_feed_forward.GRANITE_LAYOUT, get_child(layer, "attn")

    def run_stages(stages: Stages) -> Tensor:
        x = stages.cast_stream(hidden_states)
        x = feed_forward.run_module(stages, get_child(layer, "ff1"), x, x, 0.5)
        names, norm = (["to_q"], ["to_kv"], ["to_out"]), get_child(attention, "pre_norm")
        x = _add_attention(stages, attention, norm, x, names, attention_dists, is_padding)
        x = add_conv_module(stages, speech.GRANITE_LAYOUT, get_child(layer, "conv"), x)
        x = feed_forward.run_module(stages, get_child(layer, "ff2"), x, x, 0.5)
        return stages.run_norm(get_child(layer, "post_norm"), x, stages.stream_dtype)

    if hidden_states.dim() != 3 or not isinstance(attention_dists, Tensor):
        return NotImplemented
    is_padding = _find_padding(hidden_states, attention.context_size, None)
    return single_layer.run_layer(context, layer, hidden_states, run_stages, (attention_dists, is_padding))


def _add_pooled_frames(y: Tensor, x: Tensor) -> Tensor:
    """`y` has every frame, of which a convolution with stride 2 computes the even ones."""
    pooled = x.unfold(1, 2, 2).mean(-1)
    return pooled + y[:, : 2 * pooled.shape[1] : 2]


def _run_granite5_layer(
    is_subsampling: bool,
    context: Context,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Any:
    mask, attention, conv = attention_mask, get_child(layer, "self_attn"), get_child(layer, "conv")

    def add_feed_forward(stages: Stages, x: Tensor, index: int) -> Tensor:
        module, norm = (get_child(layer, f"{prefix}feed_forward{index}") for prefix in ("", "norm_"))
        return speech_feed_forward.PARAKEET_LAYOUT.run_module(stages, module, x, x, 0.5, norm)

    def run_stages(stages: Stages) -> Tensor:
        x = add_feed_forward(stages, stages.cast_stream(hidden_states), 1)
        names, norm = (common.PROJECTIONS, ["o_proj"]), get_child(layer, "norm_self_att")
        x, norm = _add_attention(stages, attention, norm, x, names, position_embeddings, is_padding), layer.norm_conv
        if is_subsampling:
            y = add_conv_module(stages, speech.GRANITE5_LAYOUT, conv, x, mask, norm, residual=False)
            x = call_step(_add_pooled_frames, y, x)
        else:
            x = add_conv_module(stages, speech.GRANITE5_LAYOUT, conv, x, mask, norm)
        return stages.run_norm(get_child(layer, "norm_out"), add_feed_forward(stages, x, 2), stages.stream_dtype)

    is_mask = mask is None or (is_boolean_mask(mask, 2) and mask.shape == hidden_states.shape[:2])
    if not (hidden_states.dim() == 3 and is_mask and isinstance(position_embeddings, Tensor)):
        return NotImplemented
    if not common.has_standard_keywords(kwargs):
        return NotImplemented
    is_padding = _find_padding(hidden_states, attention.context_size, mask)
    constants = position_embeddings, is_padding, mask, _count_heads(attention)
    return single_layer.run_layer(context, layer, hidden_states, run_stages, constants)


def _make_sample_distances() -> Tensor:
    frames = torch.arange(_SAMPLE_BLOCK_SIZE)
    return frames[:, None] - frames + _SAMPLE_BLOCK_SIZE


def _call_sample(method: Callable[..., Tensor]) -> list[Tensor]:
    x, _ = common.make_sample_inputs()
    return [method(x[:, :frame_count], _make_sample_distances()) for frame_count in (10, 13)]


def _call_granite5_sample(method: Callable[..., Tensor]) -> list[Tensor]:
    x, is_valid = common.make_sample_inputs()
    return [method(x, mask, _make_sample_distances()) for mask in (None, is_valid)]


def _make_patches(model: str, class_prefix: str) -> tuple[Patch, Patch]:
    prefix = make_class_path(model, class_prefix)
    children: dict[str, Choices] = {"pre_norm": _NORM, "rel_pos_emb": (specs.EMBEDDING,), "dropout": (specs.DROPOUT,)}
    attention = LayerSpec(
        f"{prefix}ConformerAttention",
        variables=("context_size", "num_heads", "scale"),
        children=children | dict.fromkeys(("to_q", "to_kv", "to_out"), _LINEAR),
        check=functools.partial(_check_attention, "scale"),
        has_inert_hooks=common.has_inert_hooks,
    )
    children = dict.fromkeys(("ff1", "ff2"), (speech_feed_forward.make_granite_spec(prefix),))
    conv = get_conv_spec(speech.PATCHES, f"{prefix}ConformerConvModule")
    spec = common.make_layer_spec(
        f"{prefix}ConformerBlock", children | {"attn": (attention,), "conv": (conv,), "post_norm": _NORM}
    )
    sizes = {"hidden_dim": SAMPLE_CHANNELS, "num_heads": 2, "dim_head": 8, "context_size": _SAMPLE_BLOCK_SIZE}
    build_layers = functools.partial(build_sample_modules, f"{model}_encoder", None, **sizes)
    return (
        single_layer.make_encoder_patch(f"{prefix}CTCEncoder"),
        single_layer.make_layer_patch(spec, _run_layer, build_layers, _call_sample),
    )


def _build_granite5_layers(cls: Any) -> list[nn.Module]:
    sizes = {"hidden_size": SAMPLE_CHANNELS, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
    sizes |= {"num_key_value_heads": 2, "context_size": _SAMPLE_BLOCK_SIZE}
    return build_sample_modules("granite_speech5_encoder", "hidden_act", cls, attn_implementation="sdpa", **sizes)


def _make_granite5_patches() -> list[Patch]:
    prefix = make_class_path("granite_speech5", "GraniteSpeech5Encoder")
    check = functools.partial(_check_attention, "scaling")
    attention = common.make_attention_spec(prefix, {"rel_pos_emb": (specs.EMBEDDING,)}, "context_size", check=check)
    children: dict[str, Choices] = dict.fromkeys(
        ("feed_forward1", "feed_forward2"), (speech_feed_forward.make_parakeet_spec(prefix),)
    )
    children |= dict.fromkeys(common.PARAKEET_NORMS, _NORM) | {"self_attn": (attention,)}
    conv: Any = get_conv_spec(speech.PATCHES, f"{prefix}ConvolutionModule")
    plain = common.make_layer_spec(f"{prefix}Block", children | {"conv": (conv,)})
    depthwise = replace(specs.DEPTHWISE_CONV1D, constants={**specs.DEPTHWISE_CONV1D.constants, "stride": (2,)})
    conv = replace(conv, children={**conv.children, "depthwise_conv": (depthwise,)})
    strided = common.make_layer_spec(f"{prefix}SubsamplingBlock", children | {"conv": (conv,)})
    return [
        single_layer.make_encoder_patch(prefix),
        *[
            single_layer.make_layer_patch(
                spec,
                functools.partial(_run_granite5_layer, spec is strided),
                _build_granite5_layers,
                _call_granite5_sample,
            )
            for spec in (plain, strided)
        ],
    ]


PATCHES = (
    *_make_patches("granite_speech", "GraniteSpeech"),
    *_make_patches("granite_speech_plus", "GraniteSpeechPlus"),
    *_make_granite5_patches(),
)
