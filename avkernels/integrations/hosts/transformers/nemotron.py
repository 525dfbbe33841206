"""The convolution module of Nemotron's streaming encoder, with its padding cache."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.hosts.tested_sources import TESTED_DIGESTS
from avkernels.integrations.hosts.transformers.speech_layers import (
    COMMON_CHILDREN,
    COMMON_LAYOUT,
    build_sample_modules,
    make_causal_conv_spec,
    make_class_path,
)
from avkernels.integrations.registry import Context
from avkernels.integrations.speech.conv_module import is_boolean_mask
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import get_class_info
from avkernels.nn.layer_check import LayerSpec, get_child

_PREFIX = make_class_path("nemotron_asr_streaming", "NemotronAsrStreamingEncoder")
_CACHE = LayerSpec(f"{_PREFIX}CausalConvPaddingCache", methods=("update",))
_CACHE_LAYER = LayerSpec(f"{_PREFIX}CausalConv1dCacheLayer", methods=("update",))
LAYOUT = replace(COMMON_LAYOUT, get_padding=lambda module: (get_child(module, "depthwise_conv").left_pad, 0))
_SPEC = LayerSpec(
    f"{_PREFIX}ConvolutionModule",
    children={
        **COMMON_CHILDREN,
        "depthwise_conv": (make_causal_conv_spec(f"{_PREFIX}CausalConv1d"),),
        "norm": (specs.LAYER_NORM,),
    },
    check=LAYOUT.check_module,
)


def _run_forward(
    context: Context, module: Any, hidden_states: Tensor, all_masked_rows: Any = None, padding_cache: Any = None
) -> Any:
    """`all_masked_rows` is (B, 1, T) and True on padding."""
    if all_masked_rows is not None and not (is_boolean_mask(all_masked_rows, 3) and all_masked_rows.shape[1] == 1):
        return NotImplemented
    mask = None if all_masked_rows is None else ~all_masked_rows[:, 0]
    if padding_cache is None:
        return LAYOUT.run_module(context, module, hidden_states, mask)
    return _run_streaming(context, module, hidden_states, mask, padding_cache)


def _run_streaming(context: Context, module: Any, x: Tensor, mask: Tensor | None, padding_cache: Any) -> Any:
    """Each layer of `padding_cache` holds (B, D, K - 1) frames, which are updated in place."""
    if x.dim() != 3 or not _is_tested_code(padding_cache, _CACHE):
        return NotImplemented
    depthwise = get_child(module, "depthwise_conv")
    layer = padding_cache.layers.get(depthwise.cache_key)
    if not _is_tested_code(layer, _CACHE_LAYER):
        return NotImplemented
    if layer is None:
        history = x.new_zeros(x.shape[0], depthwise.left_pad, depthwise.in_channels)
    elif layer.is_initialized and layer.left_pad == depthwise.left_pad and type(layer.cache) in PLAIN_TENSOR_TYPES:
        history = layer.cache.mT.clone(memory_format=torch.contiguous_format)  # the backward pass needs the old frames
    else:
        return NotImplemented
    result = LAYOUT.run_module(context, module, x, mask, history)
    if result is NotImplemented:
        return result
    y, frames = result
    if layer is None:  # the host allocates the layer, and stores the frames in it
        padding_cache.update(frames.mT, depthwise.cache_key, depthwise)
    else:
        layer.cache.copy_(frames.mT)
    return y


def _get_host_class(spec: LayerSpec) -> type:
    module_name, _, class_name = spec.class_path.rpartition(".")
    return getattr(sys.modules[module_name], class_name, object)


def _is_tested_code(instance: Any, spec: LayerSpec) -> bool:
    """Return whether the methods of `spec` are a tested release's own, on the class and on `instance` unless None."""
    cls = _get_host_class(spec)
    info = get_class_info(cls, spec.query)
    if info.reason or info.digest not in TESTED_DIGESTS:
        return False
    return instance is None or (type(instance) is cls and not any(name in vars(instance) for name in info.method_names))


def _call_streaming(module: Any, method: Callable[..., Any], x: Tensor) -> Any:
    if not (_is_tested_code(None, _CACHE) and _is_tested_code(None, _CACHE_LAYER)):
        return None  # calls with a cache run the original code
    cache = _get_host_class(_CACHE)()
    return [method(chunk, None, cache) for chunk in (x[:, :2], x, x[:, :1], x)]


_PATCH = LAYOUT.make_patch(
    _SPEC,
    _run_forward,
    functools.partial(build_sample_modules, "nemotron_asr_streaming_encoder", "hidden_act"),
    lambda is_valid: ~is_valid[:, None],
    _call_streaming,
)
PATCHES = (replace(_PATCH, argument_specs=(_CACHE, _CACHE_LAYER)),)
