"""Nemotron's streaming encoder: Parakeet's layers with chunked attention, and with the host's caches."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.hosts.transformers import nemotron, parakeet_encoder
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import make_class_path
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import encoder as encoders
from avkernels.integrations.speech.attention import AttentionCache, Visibility
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, is_boolean_mask
from avkernels.integrations.speech.encoder_call import derive_from_mask, get_encoder_call, list_layers, run_original
from avkernels.integrations.speech.layer import LayerInputs
from avkernels.integrations.speech.single_layer import run_conformer_layer
from avkernels.integrations.speech.stages import make_stages, may_need_gradients
from avkernels.nn.layer_check import get_child
from avkernels.ops.validation import get_autocast_dtype

_PREFIX = make_class_path("nemotron_asr_streaming", "NemotronAsrStreamingEncoder")
_LAYOUT = replace(parakeet_encoder.LAYOUT, conv=nemotron.LAYOUT)
_CACHE_NAMES = ("cache", "past_key_values")  # which of them depends on the release
_MAX_LEFT_CHUNKS = 10000  # the host's limit for a negative left context


def _run_forward(
    context: Context, encoder: Any, input_features: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Any:
    lookahead, window = kwargs.get("num_lookahead_tokens"), encoder.config.sliding_window
    lookahead = encoder.config.default_num_lookahead_tokens if lookahead is None else lookahead
    if may_need_gradients(context) or type(lookahead) is not int or type(window) is not int or lookahead < 0:
        return NotImplemented
    chunk_size = lookahead + 1
    visibility = Visibility((window - 1) // chunk_size if window > 0 else _MAX_LEFT_CHUNKS, 0, chunk_size)
    own = {name: kwargs[name] for name in ("num_lookahead_tokens", "output_attention_mask") if name in kwargs}
    others = {name: value for name, value in kwargs.items() if name not in own and value is not None}
    is_offline = not others.get("use_cache", getattr(encoder.config, "use_cache", False))
    if (
        is_offline
        and common.is_plain_call(encoder, others)
        and parakeet_encoder.takes_features(input_features, attention_mask)
    ):
        run = functools.partial(_run_offline, context, encoder, input_features, attention_mask, visibility, own)
        if _are_layers_eligible(context, encoder) and (output := encoders.run_stack(context, encoder, run)) is not None:
            return output
    return run_original(encoder, "forward", visibility, "layers", input_features, attention_mask, **kwargs)


def _are_layers_eligible(context: Context, encoder: Any) -> bool:
    """Tested first, since the subsampling module may have hooks and must run only once."""
    return torch.compiler.is_compiling() or all(map(context.inspect_item, list_layers(encoder)))


def _run_offline(context: Context, encoder: Any, features: Tensor, mask: Any, window: Any, options: Any) -> Any:
    """A call without caches. The original builds its T x T mask under `vmap`, which takes the host milliseconds."""
    x, is_valid, conv_mask = encoder.subsampling(features, mask, padding_cache=None) * encoder.input_scale, None, None
    if mask is not None:
        is_valid = encoder._get_output_attention_mask(mask, target_length=x.shape[1])
        chunks = torch.arange(x.shape[1], device=x.device) // window.chunk_size
        conv_mask = is_valid[:, (chunks - window.left).clamp_min(0) * window.chunk_size]  # whether a query sees any key
    inputs = LayerInputs(
        window._replace(key_mask=is_valid), encoder.encode_positions(x[:1], cached_frames=0), conv_mask
    )
    x = _LAYOUT.run_stack(make_stages(context, x), list_layers(encoder), x, inputs, None)
    output_mask = is_valid.int() if is_valid is not None and options.get("output_attention_mask", True) else None
    output_class = sys.modules[_PREFIX.rpartition(".")[0]].NemotronAsrStreamingEncoderModelOutput
    return output_class(last_hidden_state=x, attention_mask=output_mask)


def _run_layer(
    context: Context,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    all_masked_rows: Any = None,
    position_embeddings: Any = None,
    padding_cache: Any = None,
    **kwargs: Any,
) -> Any:
    caches = [cache for name in _CACHE_NAMES if (cache := kwargs.pop(name, None)) is not None]
    if (
        position_embeddings is None
        or not is_boolean_mask(attention_mask, 4)
        or not common.has_standard_keywords(kwargs)
    ):
        return NotImplemented
    call, attention, attention_cache = get_encoder_call(), get_child(layer, "self_attn"), None
    if caches:
        if not _starts_on_a_chunk(caches[0], attention.layer_idx, hidden_states.shape[1], call.visibility.chunk_size):
            return NotImplemented
        attention_cache = AttentionCache(
            None, _bind_cache(caches[0], attention.layer_idx, get_autocast_dtype(hidden_states))
        )
    elif padding_cache is not None:
        attention_cache = AttentionCache()

    def derive_masks() -> tuple[Tensor, Tensor | None]:
        key_mask = attention_mask[:, 0].any(1).expand(hidden_states.shape[0], -1).contiguous()
        return key_mask, None if all_masked_rows is None else ~all_masked_rows[:, 0]

    def call_conv(conv: Any, x: Tensor) -> Tensor:
        return conv(x, all_masked_rows=all_masked_rows, padding_cache=padding_cache)

    key_mask, conv_mask = derive_from_mask(attention_mask, derive_masks)
    visibility = call.visibility._replace(key_mask=key_mask)
    inputs = LayerInputs(visibility, position_embeddings[:1], conv_mask, call_conv, attention_cache)
    return run_conformer_layer(_LAYOUT, context, layer, hidden_states, inputs)


def _starts_on_a_chunk(cache: Any, layer_index: int, frame_count: int, chunk_size: int) -> bool:
    """The op counts chunks from the first key, and the original from the start of the stream."""
    if type(cache).__name__ != "DynamicCache" or not common.is_library_function(type(cache).update):
        return False
    return cache.get_mask_sizes(frame_count, layer_index)[1] % chunk_size == 0


def _bind_cache(cache: Any, layer_index: int, dtype: Any) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    def join_keys_and_values(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        joined = cache.update(key.transpose(1, 2).to(dtype), value.transpose(1, 2).to(dtype), layer_index)
        return joined[0].transpose(1, 2).to(key.dtype), joined[1].transpose(1, 2).to(key.dtype)

    return join_keys_and_values


def _call_sample(encoder: Any, method: Callable[..., Any]) -> list[Tensor]:
    x, is_valid = common.make_sample_inputs()
    outputs = [method(x, is_valid, num_lookahead_tokens=lookahead)[0] for lookahead in (0, 2)]
    outputs.append(method(x, is_valid, num_lookahead_tokens=2, return_dict=False)[0])
    state: dict[str, Any] = {}
    for chunk in x[:, :15].split([3, 4, 4, 4], 1):
        output = method(chunk, num_lookahead_tokens=1, use_cache=True, **state)
        state = {name: output[name] for name in ("cache" if "cache" in output else "past_key_values", "padding_cache")}
        outputs.append(output[0])
    return outputs


_LAYER = parakeet_encoder.make_layer_spec(_PREFIX, nemotron.PATCHES)
_ENCODER = encoders.make_encoder_spec(
    _PREFIX, _LAYER, {"encode_positions": (parakeet_encoder.make_positions_spec(_PREFIX),)}, common.check_sdpa
)
_SIZES = {"num_mel_bins": SAMPLE_CHANNELS, "subsampling_factor": 2, "subsampling_conv_channels": 4, "sliding_window": 5}
_build_encoders = functools.partial(common.build_sample_encoders, "nemotron_asr_streaming_encoder", [_SIZES])

PATCHES = encoders.make_patches(_ENCODER, "forward", _run_forward, _LAYER, _run_layer, _build_encoders, _call_sample)
