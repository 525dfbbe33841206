"""Gemma 4's audio encoder, without the T x T mask that the original spends milliseconds of host time on."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.gemma_layers import has_boolean_mask, prepare_samples
from avkernels.integrations.hosts.transformers.speech_layers import build_sample_modules, make_class_path
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech.attention import Visibility
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, is_boolean_mask
from avkernels.integrations.speech.encoder_call import list_layers, run_original, run_with_call
from avkernels.integrations.speech.stages import accepts_inference_call
from avkernels.nn.layer_check import LayerSpec

_CLASS_PATH = make_class_path("gemma4", "Gemma4AudioModel")
_WINDOW_NAMES = ("attention_chunk_size", "attention_context_left", "attention_context_right")


def _make_block_mask(config: Any, x: Tensor, is_valid: Tensor | None) -> Tensor:
    """Return the (B, 1, blocks, queries, keys) mask, in the form that this release's layers take."""
    block_size, left, right = (
        config.attention_chunk_size,
        config.attention_context_left - 1,
        config.attention_context_right,
    )
    is_valid = x.new_ones(x.shape[:2], dtype=torch.bool) if is_valid is None else is_valid
    is_key = F.pad(is_valid, (left, right + block_size - 1)).unfold(1, left + block_size + right, block_size)
    is_near = is_key.new_ones(block_size, is_key.shape[2]).triu(1).tril(left + max(right - 1, 0))
    is_visible = is_key[:, None, :, None] & is_near
    return is_visible if has_boolean_mask() else x.new_zeros(()).where(is_visible, torch.finfo(x.dtype).min)


def _has_standard_mask(config: Any) -> bool:
    sizes, implementation = [getattr(config, name) for name in _WINDOW_NAMES], "sdpa" if has_boolean_mask() else "eager"
    if not all(type(size) is int and size >= minimum for size, minimum in zip(sizes, (1, 2, 0), strict=True)):
        return False
    make_mask = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS[implementation]
    return config._attn_implementation == implementation and common.is_library_function(make_mask)


def _run_forward(
    context: Context, encoder: Any, input_features: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Any:
    def run_plain_call() -> Any:
        x, is_valid = encoder.subsample_conv_projection(input_features, attention_mask)
        keywords = {
            "position_embeddings": encoder.rel_pos_enc(x),
            "attention_mask": _make_block_mask(encoder.config, x, is_valid),
        }
        for layer in list_layers(encoder)[: encoder.config.num_hidden_layers]:
            x = layer(x, **keywords, **kwargs)
        output_class = sys.modules[_CLASS_PATH.rpartition(".")[0]].Gemma4AudioModelOutput
        return output_class(last_hidden_state=encoder.output_proj(x), attention_mask=is_valid)

    if torch.compiler.is_compiling():
        return NotImplemented
    is_mask = attention_mask is None or is_boolean_mask(attention_mask, 2)
    if is_mask and common.is_plain_call(encoder, kwargs) and _has_standard_mask(encoder.config):
        return run_with_call(list_layers(encoder), Visibility(), run_plain_call)
    return run_original(encoder, "forward", Visibility(), "layers", input_features, attention_mask, **kwargs)


def _call_sample(method: Callable[..., Any]) -> list[Any]:
    x, is_valid = common.make_sample_inputs()
    return [method(x.float(), mask) for mask in (None, is_valid)]


def _build_samples(cls: Any) -> list[Sample]:
    sizes = {"hidden_size": SAMPLE_CHANNELS, "num_attention_heads": 2, "num_hidden_layers": 1, "output_proj_dims": 4}
    sizes |= {"subsampling_conv_channels": [SAMPLE_CHANNELS, 4], "use_clipped_linears": False}  # type: ignore[dict-item]
    windows = [dict(zip(_WINDOW_NAMES, window, strict=True)) for window in ((5, 6, 0), (5, 4, 2))]
    encoders = build_random_module(
        lambda: nn.ModuleList([build_sample_modules("gemma4_audio", None, cls, **sizes, **each)[0] for each in windows])
    )
    prepare_samples(encoders)
    return [Sample(encoder, _call_sample) for encoder in encoders]


_METHOD = Method(_run_forward, LayerSpec(_CLASS_PATH, variables=None), _build_samples, accepts_inference_call)
PATCHES = (Patch(_CLASS_PATH, {"forward": _METHOD}, is_reported=False, takes_float8=True),)
