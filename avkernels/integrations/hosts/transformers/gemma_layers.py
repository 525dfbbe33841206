"""The layers of Gemma 3n's and Gemma 4's audio encoders. Every norm, clamp and gate is part of a row-wise pass."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.transformers import gemma_audio as modules
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.gemma_audio import get_limits
from avkernels.integrations.hosts.transformers.speech_layers import (
    apply_rms_norm,
    build_sample_modules,
    get_activation,
    make_class_path,
)
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec, is_boolean_mask
from avkernels.integrations.speech.stages import Stages, get_taps
from avkernels.kernels.recording import call_step
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor
from avkernels.ops.local_attention import attend_locally
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.validation import get_autocast_dtype

_GEMMA3N, _GEMMA4 = make_class_path("gemma3n", "Gemma3nAudio"), make_class_path("gemma4", "Gemma4Audio")
_WINDOW_NAMES = ("chunk_size", "context_size", "max_past_horizon", "max_future_horizon", "num_heads", "head_dim")


def _check_window(module: Any) -> str | None:
    sizes = [module.__dict__.get(name) for name in _WINDOW_NAMES]
    is_valid = all(type(size) is int and size >= 0 for size in sizes) and sizes[1] == sizes[0] + sizes[2] + sizes[3]
    return None if is_valid else "has a context_size that is not the sum of its chunk and its horizons"


def _split_heads(module: Any, projected: Tensor, count: int = 1) -> Any:
    """The op rejects a projection of another width."""
    return [part.view(*part.shape[:2], -1, module.head_dim) for part in projected.chunk(count, 2)]


def _get_window(module: Any) -> tuple[int, int, int]:
    return module.chunk_size, module.context_size, module.max_past_horizon


def _compute_timing_signal(dtype: torch.dtype, distances: Tensor, frequencies: Tensor) -> Tensor:
    angles = distances * frequencies.float()
    return torch.cat([angles.sin(), angles.cos()], dim=-1).to(dtype)


def _list_masks(layer: Any) -> list[Tensor]:
    return [get_tensor(get_child(layer, "attention.attn"), "local_causal_valid_mask")]


def _add_gemma3n_attention(
    stages: Stages, outer: Any, x: Tensor, distances: Tensor, is_padding: Tensor, is_visible: Tensor
) -> Tensor:
    module, limit = get_child(outer, "attn"), get_tensor(outer, "gradient_clipping")
    embedding = get_child(module, "relative_position_embedding")
    h = apply_rms_norm(outer, "pre_attn_norm", x, max_magnitude=limit, dtype=stages.dtype)
    heads = _split_heads(module, stages.run_linear([get_child(module, name) for name in common.PROJECTIONS], h), 3)
    compute_signal = functools.partial(_compute_timing_signal, h.dtype)
    signal = call_step(compute_signal, distances, get_tensor(embedding, "inv_timescales"))
    positions = _split_heads(module, stages.run_linear([get_child(embedding, "pos_proj")], signal))[0][0]
    factors = [get_tensor(module, name) for name in ("per_dim_scale", "softcap", "q_scale")]
    masks = is_visible.expand(len(x), -(-x.shape[1] // module.chunk_size), -1, -1), is_padding
    settings = *_get_window(module), 1.0, 1.0, torch.finfo(x.dtype).min
    h = attend_locally((*heads, positions, *factors, *masks, *[None] * 6), settings)
    h = stages.run_linear([get_child(outer, "post")], h.flatten(2))
    return apply_rms_norm(outer, "post_norm", h, max_magnitude=limit, residual=x, dtype=x.dtype)


def _run_gemma3n_layer(context: Context, layer: Any, audio_encodings: Tensor, audio_mel_mask: Tensor) -> Any:
    conv, is_padding = get_child(layer, "lconv1d"), audio_mel_mask

    def run_stages(stages: Stages) -> Tensor:
        x = modules.run_gemma3n_feed_forward(stages, get_child(layer, "ffw_layer_start"), audio_encodings)
        x = _add_gemma3n_attention(stages, get_child(layer, "attention"), x, distances, is_padding, *_list_masks(layer))
        x = call_step(torch.mul, x, validity)
        h = stages.run_linear(
            [get_child(conv, "linear_start")], apply_rms_norm(conv, "pre_layer_norm", x, dtype=stages.dtype)
        )
        taps, limit = get_taps(get_child(conv, "depthwise_conv1d")), get_tensor(conv, "gradient_clipping")
        h = apply_rms_norm(conv, "conv_norm", h, gate="sigmoid", taps=taps, max_magnitude=limit, activation="silu")
        x = stages.run_linear([get_child(conv, "linear_end")], h, "none", x)
        x = modules.run_gemma3n_feed_forward(stages, get_child(layer, "ffw_layer_end"), x)
        return apply_rms_norm(layer, "norm", x, max_magnitude=get_tensor(layer, "gradient_clipping"))

    if not is_boolean_mask(is_padding, 2) or get_autocast_dtype(audio_encodings) != audio_encodings.dtype:
        return NotImplemented
    validity = (~is_padding)[..., None].to(audio_encodings.dtype)
    attention = get_child(layer, "attention.attn")
    extent = attention.max_past_horizon, -attention.max_future_horizon - 1, -1
    distances = torch.arange(*extent, dtype=torch.float32, device=audio_encodings.device)[:, None]
    constants = is_padding, validity, distances
    return single_layer.run_layer(context, layer, audio_encodings, run_stages, constants, _list_masks)


def _check_gemma3n_attention(module: Any) -> str | None:
    mask, embedding = get_tensor(module, "local_causal_valid_mask"), get_child(module, "relative_position_embedding")
    if not is_boolean_mask(mask, 2) or mask.shape != (module.chunk_size, module.context_size):
        return "has no boolean local_causal_valid_mask of its window's shape"
    sizes = [getattr(embedding, name) for name in ("max_backward", "max_forward", "num_heads", "head_dim")]
    if sizes != [getattr(module, name) for name in _WINDOW_NAMES[2:]] or embedding.inv_timescales.shape[:-1] != (1, 1):
        return "has positions of other sizes than its own"
    return _check_window(module)


def _make_conv_spec(class_path: str, padding_path: str, *variables: str) -> LayerSpec:
    """The row-wise pass applies the module's clamp, so its own check does not apply."""
    spec, (name, attribute) = get_conv_spec(modules.PATCHES, class_path), padding_path.rpartition(".")[::2]
    assert spec is not None and (depthwise := spec.children["depthwise_conv1d"][0]) is not None

    def check_module(module: Any) -> str | None:
        layer = get_child(module, "depthwise_conv1d")
        padding = getattr(get_child(module, name) if name else module, attribute)
        is_causal = layer.padding == (0,) and padding == get_tensor(layer, "weight").shape[2] - 1
        return None if is_causal and get_tensor(layer, "bias") is None else "has no causal convolution without a bias"

    depthwise = replace(depthwise, variables=(*(depthwise.variables or ()), *variables))
    return replace(spec, children={**spec.children, "depthwise_conv1d": (depthwise,)}, check=check_module)


def _run_clipped_linear(stages: Stages, layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """The caller applies the layer's limits."""
    return stages.run_linear([get_child(layer, "linear")], x, "none", residual)


def _add_gemma4_attention(stages: Stages, layer: Any, x: Tensor, embeddings: Tensor, is_visible: Any) -> Tensor:
    module, magnitude = get_child(layer, "self_attn"), modules.get_max_magnitude(layer, layer.norm_pre_attn.weight)
    heads, limits, h = [], [], None
    for projection in [get_child(module, name) for name in common.PROJECTIONS]:
        own = get_limits(projection)
        if h is None or own[0] is not None or limits[-1] is not None:
            h = apply_rms_norm(
                layer, "norm_pre_attn", x, max_magnitude=magnitude, output_limits=own[:2], dtype=stages.dtype
            )
        heads += _split_heads(module, _run_clipped_linear(stages, projection, h))
        limits += own[2:]
    positions = _split_heads(module, stages.run_linear([get_child(module, "relative_k_proj")], embeddings))[0][0]
    tensors = *heads, positions, get_tensor(module, "per_dim_scale"), get_tensor(module, "softcap"), None, is_visible
    settings = *_get_window(module), module.q_scale, module.k_scale, float(module.config.attention_invalid_logits_value)
    h, post = attend_locally((*tensors, None, *limits), settings).flatten(2), get_child(module, "post")
    limits = get_limits(post)
    h = _run_clipped_linear(stages, post, h if limits[0] is None else transform_rows(h, output_limits=limits[:2]))
    return apply_rms_norm(
        layer, "norm_post_attn", h, input_limits=limits[2:], max_magnitude=magnitude, residual=x, dtype=x.dtype
    )


def _add_gemma4_conv_module(stages: Stages, module: Any, x: Tensor) -> Tensor:
    first, last = get_child(module, "linear_start"), get_child(module, "linear_end")
    limits, taps = get_limits(first) + get_limits(last), get_taps(get_child(module, "depthwise_conv1d"))
    h = apply_rms_norm(module, "pre_layer_norm", x, output_limits=limits[:2], dtype=stages.dtype)
    h = apply_rms_norm(
        module, "conv_norm", _run_clipped_linear(stages, first, h), input_limits=limits[2:4], gate="sigmoid", taps=taps,
        max_magnitude=modules.get_max_magnitude(module, x), activation=get_activation(module, "act_fn"),
        output_limits=limits[4:6],
    )  # fmt: skip
    if limits[6] is None:
        return _run_clipped_linear(stages, last, h, x)
    return transform_rows(_run_clipped_linear(stages, last, h), input_limits=limits[6:], residual=x, dtype=x.dtype)


def has_boolean_mask() -> bool:
    """Return whether the attention keeps the keys whose mask is True, and not those whose mask is 0 as later."""
    attention = sys.modules[_GEMMA4.rpartition(".")[0]].Gemma4AudioAttention
    return "logical_not" in inspect.unwrap(attention.forward).__code__.co_names


def _run_gemma4_layer(
    context: Context, layer: Any, hidden_states: Tensor, attention_mask: Any, position_embeddings: Tensor, **kwargs: Any
) -> Any:
    def run_stages(stages: Stages) -> Tensor:
        x = modules.run_gemma4_feed_forward(stages, get_child(layer, "feed_forward1"), hidden_states)
        x = _add_gemma4_attention(stages, layer, x, position_embeddings, is_visible)
        x = _add_gemma4_conv_module(stages, get_child(layer, "lconv1d"), x)
        x = modules.run_gemma4_feed_forward(stages, get_child(layer, "feed_forward2"), x)
        return apply_rms_norm(
            layer, "norm_out", x, max_magnitude=modules.get_max_magnitude(layer, layer.norm_pre_attn.weight)
        )

    mask, is_visible, module = attention_mask, None, get_child(layer, "self_attn")
    if get_autocast_dtype(hidden_states) != hidden_states.dtype or not isinstance(position_embeddings, Tensor):
        return NotImplemented
    if position_embeddings.dim() != 3 or len(position_embeddings) != 1:
        return NotImplemented
    if position_embeddings.shape[1] > module.context_size - module.chunk_size + 2:  # the shift would mix the queries
        return NotImplemented
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 5 or mask.shape[1] != 1:
            return NotImplemented
        is_visible = mask[:, 0].bool() if call_untraced(has_boolean_mask) else mask[:, 0] == 0
    constants = position_embeddings, is_visible, module.config.attention_invalid_logits_value
    return single_layer.run_layer(context, layer, hidden_states, run_stages, constants)


def prepare_samples(layers: nn.Module) -> None:
    """Every clamp and the cap must act. The original code computes in float32, and overflows on float64's limits."""
    layers.float()
    modules.set_sample_limits(layers)
    for module in layers.modules():
        for name, value in (("softcap", 3.0), ("q_scale", 0.5), ("gradient_clipping", 2.0)):
            if isinstance(own := getattr(module, name, None), Tensor):
                own.fill_(value)
            elif own is not None:
                setattr(module, name, value)
        if hasattr(module, "local_causal_valid_mask"):
            module.local_causal_valid_mask = module.create_local_causal_valid_mask()  # type: ignore[operator]


def _build_gemma4_layers(cls: Any) -> list[nn.Module]:
    sizes = {"hidden_size": SAMPLE_CHANNELS, "num_attention_heads": 2}
    build = functools.partial(
        build_sample_modules, "gemma4_audio", "hidden_act", lambda config: cls(config, 0), **sizes
    )
    return build(use_clipped_linears=False) + build(use_clipped_linears=True)


def _call_gemma3n_sample(method: Callable[..., Tensor]) -> Tensor:
    x, is_valid = common.make_sample_inputs()
    return method(x[:, 1:].float(), ~is_valid[:, 1:])


def _call_gemma4_sample(method: Callable[..., Tensor]) -> list[Tensor]:
    x, embeddings = common.make_sample_inputs()[0][:, 1:], make_random_input(1, 13, SAMPLE_CHANNELS)
    return [method(x.float(), mask, embeddings.float()) for mask in (None, make_random_input(2, 1, 4, 12, 24) > 0)]


def _make_gemma3n_spec() -> LayerSpec:
    linear, norm, limit = (specs.LINEAR,), modules.RMS_NORM_3N, ("gradient_clipping",)
    embedding = LayerSpec(
        f"{_GEMMA3N}RelativePositionEmbedding",
        variables=("max_backward", "max_forward", "num_heads", "head_dim"),
        tensors=("inv_timescales",),
        children={"pos_proj": linear},
    )
    attention = LayerSpec(
        f"{_GEMMA3N}Attention",
        variables=(*_WINDOW_NAMES, "local_causal_valid_mask"),
        tensors=("per_dim_scale", "q_scale", "softcap"),
        children={**dict.fromkeys(common.PROJECTIONS, linear), "relative_position_embedding": (embedding,)},
        check=_check_gemma3n_attention,
    )
    children: dict[str, Choices] = {"pre_attn_norm": norm, "attn": (attention,), "post": linear, "post_norm": norm}
    children = {
        "attention": (LayerSpec(f"{_GEMMA3N}ConformerAttention", tensors=limit, children=children),),
        "lconv1d": (_make_conv_spec(f"{_GEMMA3N}ConformerLightConv1d", "causal_padding"),),
        "norm": norm,
    } | dict.fromkeys(("ffw_layer_start", "ffw_layer_end"), (modules.GEMMA3N_FEED_FORWARD,))
    return replace(common.make_layer_spec(f"{_GEMMA3N}ConformerBlock", children), tensors=limit)


def _make_gemma4_spec() -> LayerSpec:
    attention = LayerSpec(
        f"{_GEMMA4}Attention",
        variables=(*_WINDOW_NAMES, "config", "q_scale", "k_scale"),
        tensors=("per_dim_scale", "softcap"),
        children={
            **dict.fromkeys((*common.PROJECTIONS, "post"), (modules.CLIPPABLE_LINEAR,)),
            "relative_k_proj": (specs.LINEAR,),
        },
        check=_check_window,
        has_inert_hooks=common.has_inert_hooks,
    )
    children: dict[str, Choices] = {
        **dict.fromkeys(("feed_forward1", "feed_forward2"), (modules.GEMMA4_FEED_FORWARD,)),
        **dict.fromkeys(("norm_pre_attn", "norm_post_attn", "norm_out"), modules.RMS_NORM_4),
        "self_attn": (attention,),
        "lconv1d": (_make_conv_spec(f"{_GEMMA4}LightConv1d", "depthwise_conv1d.left_pad", "left_pad"),),
    }
    return common.make_layer_spec(f"{_GEMMA4}Layer", children, "gradient_clipping")


_build_gemma3n_layers = functools.partial(
    build_sample_modules, "gemma3n_audio", None, hidden_size=SAMPLE_CHANNELS, conf_num_attention_heads=2
)
PATCHES = (
    single_layer.make_encoder_patch(f"{_GEMMA3N}Encoder", "conformer"),
    single_layer.make_layer_patch(
        _make_gemma3n_spec(), _run_gemma3n_layer, _build_gemma3n_layers, _call_gemma3n_sample, prepare_samples
    ),
    single_layer.make_layer_patch(
        _make_gemma4_spec(), _run_gemma4_layer, _build_gemma4_layers, _call_gemma4_sample, prepare_samples
    ),
)
