"""The Conformer convolution modules of transformers."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.hosts.transformers import gemma_audio, phi4_audio
from avkernels.integrations.hosts.transformers.speech_layers import (
    COMMON_CHILDREN,
    COMMON_LAYOUT,
    build_sample_modules,
    make_class_path,
)
from avkernels.integrations.registry import Context, Patch
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, ConvModuleLayout, is_boolean_mask
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_POINTWISE, _DEPTHWISE = (specs.POINTWISE_CONV1D,), (specs.DEPTHWISE_CONV1D,)
GRANITE_LAYOUT = ConvModuleLayout(
    "up_conv",
    "depth_conv.conv",
    "batch_norm",
    "down_conv",
    pre_norm="norm",
    dropout="dropout",
    get_padding=lambda module: get_child(module, "depth_conv").padding,
)
GRANITE5_LAYOUT = ConvModuleLayout("pointwise_lin1", "depthwise_conv", "norm", "pointwise_lin2")


def _make_unmasked_forward(layout: ConvModuleLayout) -> Callable[..., Any]:
    def run_forward(context: Context, module: Any, hidden_states: Tensor) -> Any:
        return layout.run_module(context, module, hidden_states)

    return run_forward


def _make_parakeet_patch(model: str, prefix: str, model_type: str, **config: Any) -> Patch:
    """Parakeet and its copies. The first norm and the residual are outside, and the mask applies after the GLU."""

    def run_forward(context: Context, module: Any, hidden_states: Tensor, attention_mask: Any = None) -> Any:
        if attention_mask is None:
            return COMMON_LAYOUT.run_module(context, module, hidden_states)
        if not isinstance(attention_mask, Tensor) or attention_mask.dim() != 4 or attention_mask.shape[1] != 1:
            return NotImplemented
        # The mask is (B, 1, queries, keys), boolean or additive. A frame is valid if any query attends to it.
        is_attended = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
        return COMMON_LAYOUT.run_module(context, module, hidden_states, is_attended.any(dim=(1, 2)))

    spec = LayerSpec(
        make_class_path(model, f"{prefix}ConvolutionModule"),
        children={**COMMON_CHILDREN, "norm": (specs.TRAINABLE_BATCH_NORM,)},
        check=COMMON_LAYOUT.check_module,
    )
    build_modules = functools.partial(build_sample_modules, model_type, "hidden_act", **config)
    return COMMON_LAYOUT.make_patch(
        spec, run_forward, build_modules, lambda is_valid: (is_valid[:, None] & is_valid[:, :, None])[:, None]
    )


def get_wav2vec2_layout(is_causal: bool) -> ConvModuleLayout:
    """Wav2Vec2-Conformer and its descendants. The causal ones have a LayerNorm in the middle."""
    layout = replace(COMMON_LAYOUT, pre_norm="layer_norm", mid_norm="batch_norm", dropout="dropout")
    if is_causal:
        layout = replace(
            layout,
            mid_norm="depthwise_layer_norm",
            get_padding=lambda module: (get_child(module, "depthwise_conv").kernel_size[0] - 1, 0),
        )
    return layout


def _make_wav2vec2_patch(model_type: str, prefix: str, *, is_masked: bool = True, is_causal: bool = False) -> Patch:
    layout = get_wav2vec2_layout(is_causal)

    def run_masked_forward(context: Context, module: Any, hidden_states: Tensor, attention_mask: Any = None) -> Any:
        if attention_mask is not None and not isinstance(attention_mask, Tensor):
            return NotImplemented
        mask = None if attention_mask is None else attention_mask.bool()
        return layout.run_module(context, module, hidden_states, mask)

    def check_module(module: Any) -> str | None:
        # These models mask before the first projection, which equals masking after the GLU only without a bias.
        if is_masked and get_tensor(get_child(module, "pointwise_conv1"), "bias") is not None:
            return "pointwise_conv1 has a bias"
        return layout.check_module(module)

    children: dict[str, Choices] = {
        **COMMON_CHILDREN,
        "layer_norm": (specs.LAYER_NORM,),
        "glu": (specs.GLU,),
        str(layout.mid_norm): (specs.LAYER_NORM if is_causal else specs.TRAINABLE_BATCH_NORM,),
        "dropout": (specs.TRAINABLE_DROPOUT,),
    }
    class_path = make_class_path(model_type.replace("-", "_"), f"{prefix}ConvolutionModule")
    activation_key = "speech_encoder_hidden_act" if model_type.startswith("seamless") else "hidden_act"
    return layout.make_patch(
        LayerSpec(class_path, children=children, check=check_module),
        run_masked_forward if is_masked else _make_unmasked_forward(layout),
        functools.partial(build_sample_modules, model_type, activation_key),
        Tensor.long if is_masked else None,
    )


def _make_granite_patch(model: str, prefix: str) -> Patch:
    """An inner width of its own, any kernel size and no mask."""
    layout = GRANITE_LAYOUT
    padded_conv = LayerSpec(
        make_class_path(model, f"{prefix}ConformerDepthWiseConv1d"),
        variables=("padding",),
        children={"conv": _DEPTHWISE},
    )
    spec = LayerSpec(
        make_class_path(model, f"{prefix}ConformerConvModule"),
        children={
            "norm": (specs.LAYER_NORM,),
            "up_conv": _POINTWISE,
            "glu": (specs.GLU,),
            "depth_conv": (padded_conv,),
            "batch_norm": (specs.TRAINABLE_BATCH_NORM,),
            "silu": (specs.SILU,),
            "down_conv": _POINTWISE,
            "dropout": (specs.TRAINABLE_DROPOUT,),
        },
        check=layout.check_module,
    )
    build_modules = functools.partial(build_sample_modules, f"{model}_encoder", None, hidden_dim=SAMPLE_CHANNELS)
    return layout.make_patch(spec, _make_unmasked_forward(layout), build_modules)


def _make_granite5_patch() -> Patch:
    """Parakeet's stages with Linear projections and a (B, T) mask. The subsampling layers have a stride."""
    layout = GRANITE5_LAYOUT

    def run_forward(context: Context, module: Any, hidden_states: Tensor, attention_mask: Any = None) -> Any:
        if attention_mask is not None and not is_boolean_mask(attention_mask, 2):
            return NotImplemented
        return layout.run_module(context, module, hidden_states, attention_mask)

    spec = LayerSpec(
        make_class_path("granite_speech5", "GraniteSpeech5EncoderConvolutionModule"),
        children={
            "pointwise_lin1": (specs.LINEAR,),
            "depthwise_conv": _DEPTHWISE,
            "norm": (specs.TRAINABLE_BATCH_NORM,),
            "pointwise_lin2": (specs.LINEAR,),
        },
        check=layout.check_module,
    )
    build_modules = functools.partial(build_sample_modules, "granite_speech5_encoder", None)
    return layout.make_patch(spec, run_forward, build_modules, Tensor.bool)


PATCHES = (
    _make_parakeet_patch("parakeet", "ParakeetEncoder", "parakeet_encoder"),
    _make_parakeet_patch("lasr", "LasrEncoder", "lasr_encoder"),
    _make_parakeet_patch("cohere_asr_v2", "CohereAsrV2Encoder", "cohere_asr_v2_encoder"),
    _make_parakeet_patch(
        "fastspeech2_conformer",
        "FastSpeech2Conformer",
        "fastspeech2_conformer",
        hidden_size=SAMPLE_CHANNELS,
        conv_kernel_size=7,
    ),
    _make_wav2vec2_patch("wav2vec2-conformer", "Wav2Vec2Conformer", is_masked=False),
    _make_wav2vec2_patch("wav2vec2-bert", "Wav2Vec2Bert", is_causal=True),
    _make_wav2vec2_patch("seamless_m4t", "SeamlessM4TConformer"),
    _make_wav2vec2_patch("seamless_m4t_v2", "SeamlessM4Tv2Conformer", is_causal=True),
    _make_granite_patch("granite_speech", "GraniteSpeech"),
    _make_granite_patch("granite_speech_plus", "GraniteSpeechPlus"),
    _make_granite5_patch(),
    *gemma_audio.PATCHES,
    *phi4_audio.PATCHES,
)
