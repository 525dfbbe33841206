"""The encoders of Wav2Vec2-Conformer and its descendants.

The caller's mask has any pattern and masks only keys, so it becomes the op's `key_mask`.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.hosts.transformers import speech, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import make_class_path
from avkernels.integrations.registry import Context, Patch
from avkernels.integrations.speech import encoder as encoders
from avkernels.integrations.speech.attention import AttentionLayout, Visibility
from avkernels.integrations.speech.conv_module import get_conv_spec, is_boolean_mask
from avkernels.integrations.speech.encoder_call import get_encoder_call, list_layers, run_original
from avkernels.integrations.speech.layer import LayerInputs, LayerLayout
from avkernels.integrations.speech.single_layer import run_conformer_layer
from avkernels.integrations.speech.stages import make_stages, may_need_gradients
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_SAMPLE_SIZES = {"left_max_position_embeddings": 6, "right_max_position_embeddings": 2, "conv_depthwise_kernel_size": 5}


def _is_clipped(module: Any) -> bool:
    return module.position_embeddings_type == "relative_key"


def _get_distance_table(module: Any) -> Tensor | None:
    return get_tensor(get_child(module, "distance_embedding"), "weight") if _is_clipped(module) else None


_ATTENTION = AttentionLayout(
    "head_size",
    get_distance_table=_get_distance_table,
    get_center=lambda module: module.left_max_position_embeddings if _is_clipped(module) else None,
)


def _check_attention(position_types: tuple[str, ...], module: Any) -> str | None:
    if module.position_embeddings_type not in position_types:
        return f"has position_embeddings_type={module.position_embeddings_type!r}"
    if _is_clipped(module):
        left, right, table = (
            module.left_max_position_embeddings,
            module.right_max_position_embeddings,
            _get_distance_table(module),
        )
        if left < 0 or right < 0 or table is None or table.shape != (left + right + 1, module.head_size):
            return "has no distance_embedding row for each clipped distance"
    elif get_child(module, "linear_pos") is None or any(get_tensor(module, name) is None for name in _ATTENTION.biases):
        return "has no position projection"
    return _ATTENTION.check_module(module) or common.check_attention(module, module.head_size)


def _make_layer_spec(layout: LayerLayout, prefix: str, position_types: tuple[str, ...]) -> LayerSpec:
    linears: dict[str, Choices] = dict.fromkeys((*_ATTENTION.projections, "linear_out"), (specs.LINEAR_BLOCK,))
    attention = LayerSpec(
        f"{prefix}SelfAttention",
        {"training": False, "is_causal": False},
        (
            *("config", "head_size", "num_heads", "scaling", "dropout", "position_embeddings_type"),
            *("left_max_position_embeddings", "right_max_position_embeddings"),
        ),
        optional_tensors=_ATTENTION.biases,
        children=linears | {"linear_pos": (specs.LINEAR_BLOCK, None), "distance_embedding": (specs.EMBEDDING, None)},
        check=functools.partial(_check_attention, position_types),
        has_inert_hooks=common.has_inert_hooks,
    )
    conv = get_conv_spec(speech.PATCHES, f"{prefix}ConvolutionModule")
    children = layout.list_children(speech_feed_forward.make_wav2vec2_spec(prefix), (attention,), conv)
    return common.make_layer_spec(f"{prefix}EncoderLayer", children | {"self_attn_dropout": (specs.DROPOUT,)})


def _get_chunked_visibility(encoder: Any, frame_count: int, key_mask: Tensor | None) -> Visibility | None:
    """SeamlessM4T v2. With several chunks a padded query may see no key, where the original attends to all keys."""
    chunk_size, left = encoder.config.speech_encoder_chunk_size, encoder.config.speech_encoder_left_chunk_num
    if chunk_size is None or frame_count <= chunk_size:
        return Visibility(key_mask=key_mask)
    if key_mask is not None or type(chunk_size) is not int or type(left) is not int or chunk_size < 1:
        return None
    return Visibility(left if left >= 0 else None, 0, chunk_size)


def _run_clipped_stack(
    layout: LayerLayout, context: Context, encoder: Any, x: Tensor, is_valid: Tensor | None
) -> Tensor:
    """The layers of Wav2Vec2-BERT without position embeddings, and of SeamlessM4T v2 in one chunk."""
    ends, inputs = None, LayerInputs(Visibility(key_mask=is_valid), None, is_valid)
    if is_valid is not None:
        x = x.where(is_valid[..., None], 0)
        ends = (is_valid * torch.arange(1, x.shape[1] + 1, device=x.device)).amax(1)
    return layout.run_stack(make_stages(context, x), list_layers(encoder), x, inputs, ends)


def _make_patches(
    model_type: str,
    class_prefix: str,
    position_types: tuple[str, ...],
    is_causal: bool = False,
    get_visibility: Callable[[Any, int, Tensor | None], Visibility | None] = lambda _, __, mask: Visibility(
        key_mask=mask
    ),
    extra_variants: tuple[dict[str, Any], ...] = (),
) -> tuple[Patch, Patch]:
    """`position_types` are the values of `position_embeddings_type` that both the family and the op implement."""
    layout = LayerLayout(
        ("ffn1_layer_norm", "self_attn_layer_norm", None, "ffn2_layer_norm", "final_layer_norm"),
        ("ffn1", "ffn2"),
        "conv_module",
        speech_feed_forward.WAV2VEC2_LAYOUT,
        _ATTENTION,
        speech.get_wav2vec2_layout(is_causal),
    )

    def run_forward(
        context: Context, encoder: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any
    ) -> Any:
        x, mask = hidden_states, attention_mask
        is_mask = isinstance(mask, Tensor) and mask.shape == x.shape[:2] and mask.device == x.device
        if x.dim() != 3 or not (mask is None or is_mask) or may_need_gradients(context):
            return NotImplemented
        key_mask = None if mask is None else mask.bool()
        visibility = (
            None if getattr(encoder.config, "is_causal", None) else get_visibility(encoder, x.shape[1], key_mask)
        )
        if visibility is None:
            return NotImplemented
        is_plain = get_child(encoder, "embed_positions") is None and common.has_standard_keywords(kwargs)
        if "relative_key" in position_types and is_plain and visibility.right is None:
            run = functools.partial(_run_clipped_stack, layout, context, encoder, x, key_mask)
            if (output := encoders.run_stack(context, encoder, run)) is not None:
                if model_type == "seamless_m4t_v2":
                    return encoder.layer_norm(output)
                return sys.modules["transformers.modeling_outputs"].BaseModelOutput(last_hidden_state=output)
        return run_original(encoder, "forward", visibility, "layers", x, mask, **kwargs)

    def run_layer(
        context: Context,
        layer: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        relative_position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Any:
        conv_keywords = {"attention_mask": kwargs.pop("conv_attention_mask")} if "conv_attention_mask" in kwargs else {}
        visibility = get_encoder_call().visibility
        if not common.has_standard_keywords(kwargs) or not (
            attention_mask is None or is_boolean_mask(attention_mask, 4)
        ):
            return NotImplemented
        inputs = LayerInputs(
            visibility._replace(key_mask=None)
            if attention_mask is None
            else visibility,  # a mask that is all True is dropped
            relative_position_embeddings,
            visibility.key_mask if conv_keywords else None,
            lambda conv, x: conv(x, **conv_keywords),
        )
        return run_conformer_layer(layout, context, layer, hidden_states, inputs)

    def call_sample(encoder: Any, method: Callable[..., Any]) -> list[Any]:
        x, is_valid = common.make_sample_inputs()
        masks = (None, is_valid, is_valid.roll(3, 1))
        return [method(x.clone(), mask) for mask in masks if get_visibility(encoder, x.shape[1], mask) is not None]

    prefix = make_class_path(model_type.replace("-", "_"), class_prefix)
    layer = _make_layer_spec(layout, prefix, position_types)
    dropout: dict[str, Choices] = {"dropout": (replace(specs.DROPOUT, is_block=True),)}
    spec = encoders.make_encoder_spec(f"{prefix}Encoder", layer, dropout, common.check_sdpa)
    sizes = _SAMPLE_SIZES | {"max_source_positions": 16}
    variants = [*[{"position_embeddings_type": name} | sizes for name in position_types], *extra_variants]
    build_encoders = functools.partial(common.build_sample_encoders, model_type, variants)
    return encoders.make_patches(spec, "forward", run_forward, layer, run_layer, build_encoders, call_sample)


PATCHES = (
    *_make_patches("wav2vec2-bert", "Wav2Vec2Bert", ("relative", "relative_key"), is_causal=True),
    *_make_patches("wav2vec2-conformer", "Wav2Vec2Conformer", ("relative",)),
    *_make_patches("seamless_m4t", "SeamlessM4TConformer", ("relative",)),
    *_make_patches(
        "seamless_m4t_v2",
        "SeamlessM4Tv2Conformer",
        ("relative_key",),
        True,
        _get_chunked_visibility,
        ({"speech_encoder_chunk_size": 3, "speech_encoder_left_chunk_num": 1},),
    ),
)
