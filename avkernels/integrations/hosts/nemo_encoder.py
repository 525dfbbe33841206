"""NeMo's ConformerEncoder, offline and cache-aware, with full or local attention. Padded queries give zeros."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts import nemo
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import encoder as encoders
from avkernels.integrations.speech.attention import AttentionCache, AttentionLayout, Visibility
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, SAMPLE_FRAMES, get_conv_spec
from avkernels.integrations.speech.encoder_call import derive_from_mask, get_encoder_call, list_layers, run_original
from avkernels.integrations.speech.feed_forward import FeedForwardLayout
from avkernels.integrations.speech.layer import LayerInputs, LayerLayout
from avkernels.integrations.speech.single_layer import run_conformer_layer
from avkernels.integrations.speech.stages import make_stages, may_need_gradients
from avkernels.kernels.torch_compat import has_hooks
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child
from avkernels.ops.validation import get_autocast_dtype

_ASR = "nemo.collections.asr"
_LAYER_MODULE, _ATTENTION_MODULE = (
    f"{_ASR}.parts.submodules.{name}" for name in ("conformer_modules", "multi_head_attention")
)
_MAX_LEFT_CHUNKS = 10000  # NeMo's limit for a left context of -1
_ACCESS_METHODS = ("is_access_enabled", "register_accessible_tensor", "access_cfg")


def _is_local(attention: Any) -> bool:
    return type(attention).__name__.endswith("Longformer")


_LAYOUT = LayerLayout(
    ("norm_feed_forward1", "norm_self_att", "norm_conv", "norm_feed_forward2", "norm_out"),
    ("feed_forward1", "feed_forward2"),
    "conv",
    FeedForwardLayout("linear1", "linear2"),
    AttentionLayout("d_k", get_center=lambda module: module.att_context_size[0] if _is_local(module) else None),
    nemo.LAYOUT,
    lambda layer: layer.fc_factor,
)


def _get_visibility(encoder: Any) -> Visibility | None:
    """Return the op's form of `att_context_style` and `att_context_size`, or None if it has none."""
    style, sizes = encoder.att_context_style, list(encoder.att_context_size)
    if not all(type(size) is int and size >= -1 for size in sizes):
        return None
    if style == "chunked_limited_with_rc" and len(sizes) == 3:
        left, chunk_size, right = sizes
        if left < 0 or right < 0 or chunk_size < 1 or left % chunk_size or right % chunk_size:
            return Visibility() if sizes == [-1, -1, -1] else None
        return Visibility(left // chunk_size, right // chunk_size, chunk_size)
    if style not in ("regular", "chunked_limited") or len(sizes) != 2:
        return None
    left, right = sizes
    if style == "regular" or right == -1:
        return Visibility(None if left < 0 else left, None if right < 0 else right)
    return Visibility(_MAX_LEFT_CHUNKS if left < 0 else left // (right + 1), 0, right + 1)


def _is_plain_call(encoder: Any, x: Tensor, length: Any) -> bool:
    """Return whether the forward only subsamples and runs all layers. Its first steps must be safe to repeat."""
    if x.dim() != 3 or not (isinstance(length, Tensor) and length.shape == x.shape[:1] and length.device == x.device):
        return False
    first_steps, layers = (encoder.pre_encode, encoder.pos_enc), list_layers(encoder)
    if isinstance(encoder.pre_encode, nn.Linear) or any(map(has_hooks, first_steps)) or not layers:
        return False
    if encoder.reduction_position is not None or encoder.is_access_enabled(encoder.__dict__.get("model_guid")):
        return False
    models = {getattr(module, "self_attention_model", None) for module in (encoder, *layers)}
    return len(encoder.layer_drop_probs) == len(layers) and models == {"rel_pos"}


def _run_plain_call(context: Context, encoder: Any, x: Tensor, length: Tensor, visibility: Visibility) -> Any:
    x, length = encoder.pre_encode(x=x.mT, lengths=length)
    (x, embeddings), length = encoder.pos_enc(x=x, cache_len=0), length.to(torch.int64)
    frames, lengths = torch.arange(x.shape[1], device=x.device), length.clamp(0, x.shape[1])
    # Not every subsampling masks its output, so the skipped frames are those that equal the last one.
    ends = ((x != x[:, -1:]).any(2) * (frames + 1)).amax(1).maximum(lengths) if len(x) > 1 else None
    inputs = LayerInputs(visibility._replace(lengths=lengths), embeddings, frames < lengths[:, None])
    x = _LAYOUT.run_stack(make_stages(context, x), list_layers(encoder), x, inputs, ends)
    return (x if encoder.out_proj is None else encoder.out_proj(x)).mT, length


def _run_forward_internal(
    context: Context,
    encoder: Any,
    audio_signal: Tensor,
    length: Any,
    cache_last_channel: Any = None,
    cache_last_time: Any = None,
    cache_last_channel_len: Any = None,
    bypass_pre_encode: bool = False,
) -> Any:
    if may_need_gradients(context) or (visibility := _get_visibility(encoder)) is None:
        return NotImplemented
    if torch.is_autocast_enabled("cuda") and get_autocast_dtype(audio_signal) == torch.float16:
        return NotImplemented  # the original attention switches to a dtype with more range
    has_cache = not (cache_last_channel is None and cache_last_time is None)
    if not has_cache and not bypass_pre_encode and _is_plain_call(encoder, audio_signal, length):
        run = functools.partial(_run_plain_call, context, encoder, audio_signal, length, visibility)
        if (output := encoders.run_stack(context, encoder, run)) is not None:
            return output
    arguments = (audio_signal, length, cache_last_channel, cache_last_time, cache_last_channel_len, bypass_pre_encode)
    return run_original(encoder, "forward_internal", visibility, "layers", *arguments)


def _run_layer(
    context: Context,
    layer: Any,
    x: Tensor,
    att_mask: Any = None,
    pos_emb: Any = None,
    pad_mask: Any = None,
    cache_last_channel: Any = None,
    cache_last_time: Any = None,
) -> Any:
    """Both masks are True on padding. With caches they have only the chunk's queries, and `att_mask` has all keys."""
    call, attention, is_stream = (
        get_encoder_call(),
        get_child(layer, "self_attn"),
        cache_last_channel is not None,
    )
    visibility, next_caches, cached_frames = call.visibility, [], cache_last_channel.shape[1] if is_stream else 0
    if (
        pos_emb is None
        or pad_mask is None
        or pad_mask.shape != x.shape[:2]
        or is_stream != (cache_last_time is not None)
    ):
        return NotImplemented
    if _is_local(attention):
        visibility = Visibility(*attention.att_context_size)
        if is_stream or pos_emb.shape[1] != sum(attention.att_context_size) + 1:
            return NotImplemented
    elif att_mask is None or att_mask.shape != (*x.shape[:2], cached_frames + x.shape[1]):
        return NotImplemented

    def derive_masks() -> tuple[Tensor, Tensor, Tensor | None]:
        return ~pad_mask, (~pad_mask).sum(1) + cached_frames, ~att_mask.all(1) if is_stream else None

    def join_inputs(chunk: Tensor) -> Tensor:
        keys, _, _, next_cache = attention.update_cache(chunk, chunk, chunk, cache_last_channel)
        next_caches.append(next_cache)
        return keys

    def call_conv(conv: Any, frames: Tensor) -> Tensor:
        result = conv(frames, pad_mask=pad_mask, cache=cache_last_time)
        next_caches.extend(result[1:] if is_stream else ())
        return result[0] if is_stream else result

    conv_mask, lengths, key_mask = derive_from_mask(pad_mask, derive_masks)
    visibility, cache = visibility._replace(lengths=lengths, key_mask=key_mask), AttentionCache(join_inputs)
    inputs = LayerInputs(visibility, pos_emb, conv_mask, call_conv, cache if is_stream else None)
    y = run_conformer_layer(_LAYOUT, context, layer, x, inputs)
    return (y, *next_caches) if is_stream and y is not NotImplemented else y


def _check_attention(module: Any) -> str | None:
    if module.s_d_k != math.sqrt(module.d_k) or module.h * module.d_k != get_child(module, "linear_out").in_features:
        return "has another scale or head count than its sizes give"
    sizes = list(module.att_context_size) if _is_local(module) else [1, 1]
    if len(sizes) != 2 or sizes[0] != sizes[1] or type(sizes[0]) is not int or sizes[0] < 1:
        return f"has the asymmetric att_context_size={sizes}"
    return _LAYOUT.attention.check_module(module)


def _check_layer(layer: Any) -> str | None:
    if layer.self_attention_model != ("rel_pos_local_attn" if _is_local(get_child(layer, "self_attn")) else "rel_pos"):
        return f"has self_attention_model={layer.self_attention_model!r}"
    if layer.is_adapter_available() or layer.is_access_enabled(layer.__dict__.get("model_guid")):
        return "has an adapter, or records its output"
    return None


def _build_encoders(cls: Any) -> list[nn.Module]:
    variants: list[dict[str, Any]] = [
        {"use_pytorch_sdpa": True},
        {"att_context_size": [2, 1]},
        {"att_context_size": [2, 2], "self_attention_model": "rel_pos_local_attn"},
        {"att_context_size": [4, 1], "att_context_style": "chunked_limited", "conv_context_size": "causal"},
    ]
    sizes = {"n_heads": 2, "subsampling_factor": 1, "pos_emb_max_len": 2 * SAMPLE_FRAMES, "conv_kernel_size": 5}
    samples = [cls(SAMPLE_CHANNELS, 2, SAMPLE_CHANNELS, **sizes, **variant) for variant in [*variants, {}]]
    samples[-1].att_context_style, samples[-1].att_context_size = "chunked_limited_with_rc", [2, 2, 2]
    return samples


def _call_sample(encoder: Any, method: Callable[..., Any]) -> Any:
    x, lengths = make_random_input(2, SAMPLE_CHANNELS, SAMPLE_FRAMES), torch.tensor([SAMPLE_FRAMES, 5])
    if encoder.att_context_style != "chunked_limited":
        return method(x, lengths)
    caches = make_random_input(2, 2, 4, SAMPLE_CHANNELS), make_random_input(2, 2, SAMPLE_CHANNELS, 4)
    return method(x, lengths), method(x, lengths, *caches, torch.tensor([4, 1]))


def _make_attention_spec(class_name: str, **constants: Any) -> LayerSpec:
    linears: dict[str, Choices] = dict.fromkeys((*_LAYOUT.attention.projections, "linear_pos"), (specs.LINEAR_BLOCK,))
    return LayerSpec(
        f"{_ATTENTION_MODULE}.{class_name}",
        {"training": False, **constants},
        None,
        tensors=_LAYOUT.attention.biases,
        children=linears | {"linear_out": (specs.LINEAR,), "dropout": (specs.DROPOUT,)},
        check=_check_attention,
    )


_FEED_FORWARD = LayerSpec(
    f"{_LAYER_MODULE}.ConformerFeedForward",
    children={
        "linear1": (specs.LINEAR_BLOCK,),
        "activation": nemo.ACTIVATIONS,
        "dropout": (specs.DROPOUT,),
        "linear2": (specs.LINEAR_BLOCK,),
    },
)
_ATTENTIONS = (
    _make_attention_spec("RelPositionMultiHeadAttention"),
    _make_attention_spec("RelPositionMultiHeadAttentionLongformer", global_tokens=0),
)
_CONV = get_conv_spec(nemo.PATCHES, f"{_LAYER_MODULE}.ConformerConvolution")
_LAYER = LayerSpec(
    f"{_LAYER_MODULE}.ConformerLayer",
    {"training": False},
    ("fc_factor", "self_attention_model"),
    children=_LAYOUT.list_children(_FEED_FORWARD, _ATTENTIONS, _CONV) | {"dropout": (specs.DROPOUT,)},
    check=_check_layer,
    delegated=(*_ACCESS_METHODS, "is_adapter_available", "forward_enabled_adapters"),
)
_ENCODER = encoders.make_encoder_spec(
    f"{_ASR}.modules.conformer_encoder.ConformerEncoder", _LAYER, delegated=_ACCESS_METHODS
)

PATCHES = encoders.make_patches(
    _ENCODER, "forward_internal", _run_forward_internal, _LAYER, _run_layer, _build_encoders, _call_sample
)
