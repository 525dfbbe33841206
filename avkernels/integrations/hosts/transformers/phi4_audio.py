"""The convolution module of Phi-4 multimodal: a SiLU gate, no middle norm, and two output projections."""

import functools
from typing import Any

from torch import Tensor

from avkernels.integrations.hosts.transformers.speech_layers import (
    ACTIVATIONS,
    SILU_ACTIVATIONS,
    build_sample_modules,
    get_activation,
    make_class_path,
)
from avkernels.integrations.registry import Context
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, ConvModuleLayout
from avkernels.integrations.speech.stages import get_16_bit_dtype
from avkernels.kernels.reference.conformer import apply_activation, apply_linear
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child, get_tensor

_PREFIX = make_class_path("phi4_multimodal", "Phi4MultimodalAudio")
_POINTWISE = (specs.POINTWISE_CONV1D,)
LAYOUT = ConvModuleLayout(
    "glu.ext_pw_conv_1d",
    "dw_sep_conv_1d.dw_conv",
    None,
    "dw_sep_conv_1d.pw_conv",
    pre_norm="layer_norm",
    count_dropped_frames=lambda module: module.kernel_size - 1,
    get_activation=lambda module: None,
    gate="silu",
    is_staged=lambda module: True,
)
_SAMPLE_SIZES = dict.fromkeys(("hidden_size", "ext_pw_out_channel", "depthwise_separable_out_channel"), SAMPLE_CHANNELS)


def _check_glu(glu: Any) -> str | None:
    inner = glu.output_dim
    has_halves = get_tensor(get_child(glu, "ext_pw_conv_1d"), "weight").shape[0] == 2 * inner
    has_biases = get_tensor(glu, "b1").shape == get_tensor(glu, "b2").shape == (1, inner, 1)
    return None if has_halves and has_biases else f"does not have output_dim={inner} values and as many gates"


def _check_module(module: Any) -> str | None:
    return LAYOUT.check_module(module) if module.kernel_size >= 1 else f"has kernel_size={module.kernel_size}"


def _run_forward(context: Context, module: Any, hidden_states: Tensor) -> Any:
    glu, last, dropout = (get_child(module, name) for name in ("glu", "ext_pw_conv_1d", "dropout"))
    h = LAYOUT.run_module(context, module, hidden_states, glu_biases=(get_tensor(glu, "b1"), get_tensor(glu, "b2")))
    if h is NotImplemented:
        return h
    activated = apply_activation(h, get_activation(module, "act")).to(get_16_bit_dtype(context.dtype, h) or h.dtype)
    y = apply_linear(activated, get_tensor(last, "weight"), get_tensor(last, "bias")).to(h.dtype)
    return dropout(y.mT.contiguous().mT) if dropout.training and dropout.p else y


_GLU = LayerSpec(
    f"{_PREFIX}GluPointWiseConv",
    variables=("output_dim",),
    tensors=("b1", "b2"),
    children={"ext_pw_conv_1d": _POINTWISE, "glu_act": SILU_ACTIVATIONS},
    check=_check_glu,
)
_SEPARABLE_CONV = LayerSpec(
    f"{_PREFIX}DepthWiseSeparableConv1d", children={"dw_conv": (specs.DEPTHWISE_CONV1D,), "pw_conv": _POINTWISE}
)
_SPEC = LayerSpec(
    f"{_PREFIX}ConvModule",
    variables=("kernel_size",),
    children={
        "layer_norm": (specs.LAYER_NORM,),
        "glu": (_GLU,),
        "dw_sep_conv_1d": (_SEPARABLE_CONV,),
        "act": ACTIVATIONS,
        "ext_pw_conv_1d": _POINTWISE,
        "dropout": (specs.TRAINABLE_DROPOUT,),
    },
    check=_check_module,
)
_build_modules = functools.partial(build_sample_modules, "phi4_multimodal_audio", "conv_activation", **_SAMPLE_SIZES)

PATCHES = (LAYOUT.make_patch(_SPEC, _run_forward, _build_modules),)
