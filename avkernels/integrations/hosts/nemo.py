"""NeMo's Conformer convolution module, offline and cache-aware."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.registry import Context
from avkernels.integrations.speech.conv_module import (
    SAMPLE_CHANNELS,
    ConvModuleLayout,
    is_boolean_mask,
    make_depthwise_spec,
)
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child

_PARTS = "nemo.collections.asr.parts"
_SAMPLE_KERNEL_SIZE = 5


def _get_padding(module: Any) -> tuple[int, int]:
    depthwise = get_child(module, "depthwise_conv")
    return depthwise._left_padding, depthwise._right_padding


def _check_module(module: Any) -> str | None:
    """`norm_type` selects the axis that the forward passes to the norm as channels."""
    if (module.norm_type == "layer_norm") != (type(get_child(module, "batch_norm")) is nn.LayerNorm):
        return f"norm_type={module.norm_type!r} does not match the class of batch_norm"
    return LAYOUT.check_module(module)


def _run_forward(context: Context, module: Any, x: Tensor, pad_mask: Any = None, cache: Any = None) -> Any:
    """`pad_mask` is (B, T) and True on padding. `cache` is (B, D, K - 1)."""
    if pad_mask is not None and not is_boolean_mask(pad_mask, 2):
        return NotImplemented
    mask = None if pad_mask is None else ~pad_mask
    if cache is None:
        return LAYOUT.run_module(context, module, x, mask)
    if not isinstance(cache, Tensor) or cache.dim() != 3 or cache.shape[2] == 0:
        return NotImplemented
    if _get_padding(module)[1] or get_child(module, "depthwise_conv").cache_drop_size != 0:  # lookahead frames
        return NotImplemented
    result = LAYOUT.run_module(context, module, x, mask, cache.mT)
    if result is NotImplemented:
        return result
    y, next_cache = result
    return y, next_cache.mT.to(torch.promote_types(cache.dtype, next_cache.dtype))


def _build_modules(cls: Any) -> list[nn.Module]:
    causal_padding = [_SAMPLE_KERNEL_SIZE - 1, 0]
    modules = [cls(SAMPLE_CHANNELS, _SAMPLE_KERNEL_SIZE, norm, causal_padding) for norm in ("batch_norm", "layer_norm")]
    modules.append(cls(SAMPLE_CHANNELS, _SAMPLE_KERNEL_SIZE))
    for module in modules:
        module.depthwise_conv.cache_drop_size = 0
    return modules


def _call_streaming(module: Any, method: Callable[..., Any], x: Tensor) -> Any:
    cache = x[:, : _SAMPLE_KERNEL_SIZE - 1].mT.cos()
    return None if _get_padding(module)[1] else [method(chunk, None, cache) for chunk in (x, x[:, :2])]


LAYOUT = ConvModuleLayout(
    "pointwise_conv1", "depthwise_conv", "batch_norm", "pointwise_conv2", get_padding=_get_padding
)
ACTIVATIONS = (LayerSpec(f"{_PARTS}.utils.activations.Swish", variables=("inplace",)), specs.SILU)
_DEPTHWISE = make_depthwise_spec(
    f"{_PARTS}.submodules.causal_convs.CausalConv1D", "_left_padding", "_right_padding", "cache_drop_size"
)
_SPEC = LayerSpec(
    f"{_PARTS}.submodules.conformer_modules.ConformerConvolution",
    {"pointwise_activation": "glu_"},
    variables=("norm_type",),
    children={
        "pointwise_conv1": (specs.POINTWISE_CONV1D,),
        "depthwise_conv": (_DEPTHWISE,),
        "batch_norm": (specs.TRAINABLE_BATCH_NORM, specs.LAYER_NORM),
        "activation": ACTIVATIONS,
        "pointwise_conv2": (specs.POINTWISE_CONV1D,),
    },
    check=_check_module,
)

PATCHES = (LAYOUT.make_patch(_SPEC, _run_forward, _build_modules, torch.logical_not, _call_streaming),)
