"""The feed-forward modules of the Conformers of transformers."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.hosts.transformers.speech_layers import (
    ACTIVATIONS,
    build_sample_modules,
    get_activation,
    make_class_path,
)
from avkernels.integrations.registry import Patch
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS
from avkernels.integrations.speech.feed_forward import MIN_UNFUSED_ROWS, FeedForwardLayout, make_feed_forward_patch
from avkernels.integrations.speech.stages import Stages
from avkernels.kernels.recording import call_step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path, get_tensor
from avkernels.ops.rowwise import transform_rows
from avkernels.ops.validation import get_autocast_dtype

_MAX_UNFOLDED_ELEMENTS = 2**23  # up to here, a copy takes the GPU less time than a call of cuDNN takes the host
PARAKEET_LAYOUT = FeedForwardLayout("linear1", "linear2", get_activation)
WAV2VEC2_LAYOUT = FeedForwardLayout(
    "intermediate_dense", "output_dense", lambda module: get_activation(module, "intermediate_act_fn")
)
GRANITE_LAYOUT = FeedForwardLayout("up_proj", "down_proj", pre_norm="pre_norm")
_get_gate_activation = functools.partial(get_activation, name="act_fn")
_LINEAR, _DROPOUT = (specs.LINEAR_BLOCK,), (specs.DROPOUT,)
PHI4_LAYOUT = FeedForwardLayout("gate_up_proj", "down_proj", _get_gate_activation, "layer_norm", is_gated=True)
PHI4_SPEC = LayerSpec(
    make_class_path("phi4_multimodal", "Phi4MultimodalAudioMLP"),
    children={
        "layer_norm": (specs.AFFINE_LAYER_NORM,),
        "act_fn": ACTIVATIONS,
        "dropout": _DROPOUT,
        "gate_up_proj": _LINEAR,
        "down_proj": _LINEAR,
    },
)
COHERE_LAYOUT = FeedForwardLayout(("up_proj", "gate_proj"), "down_proj", _get_gate_activation, is_gated=True)
COHERE_SPEC = LayerSpec(
    make_class_path("cohere_asr_v2", "CohereAsrV2EncoderFeedForward"),
    children={"up_proj": _LINEAR, "gate_proj": _LINEAR, "act_fn": ACTIVATIONS, "down_proj": _LINEAR},
)
_DENSE_CONV = replace(
    specs.make_conv_spec(get_class_path(nn.Conv1d), (1,), padding=...),
    check=lambda layer: None if type(layer.padding) is tuple else f"has padding={layer.padding!r}",
)
FASTSPEECH2_SPEC = LayerSpec(
    make_class_path("fastspeech2_conformer", "FastSpeech2ConformerMultiLayeredConv1d"),
    children={"conv1": (_DENSE_CONV,), "dropout": _DROPOUT, "conv2": (_DENSE_CONV,)},
)


def make_parakeet_spec(prefix: str) -> LayerSpec:
    children = {"linear1": _LINEAR, "activation": ACTIVATIONS, "linear2": _LINEAR}
    return LayerSpec(f"{prefix}FeedForward", {"training": False}, ("activation_dropout",), children=children)


def make_wav2vec2_spec(prefix: str) -> LayerSpec:
    children: dict[str, Choices] = {
        "intermediate_dense": _LINEAR,
        "intermediate_act_fn": ACTIVATIONS,
        "output_dense": _LINEAR,
    }
    return LayerSpec(
        f"{prefix}FeedForward", children=children | {"intermediate_dropout": _DROPOUT, "output_dropout": _DROPOUT}
    )


def _make_parakeet_patch(model: str, prefix: str) -> Patch:
    build_modules = functools.partial(build_sample_modules, f"{model}_encoder", "hidden_act")
    return PARAKEET_LAYOUT.make_patch(make_parakeet_spec(make_class_path(model, f"{prefix}Encoder")), build_modules)


def _make_wav2vec2_patch(model_type: str, prefix: str) -> Patch:
    activation_key = "speech_encoder_hidden_act" if model_type.startswith("seamless") else "hidden_act"
    spec = make_wav2vec2_spec(make_class_path(model_type.replace("-", "_"), prefix))
    return WAV2VEC2_LAYOUT.make_patch(spec, functools.partial(build_sample_modules, model_type, activation_key))


def make_granite_spec(prefix: str) -> LayerSpec:
    children: dict[str, Any] = {"pre_norm": (specs.AFFINE_LAYER_NORM,), "silu": (specs.SILU,), "dropout": _DROPOUT}
    return LayerSpec(f"{prefix}ConformerFeedForward", children=children | {"up_proj": _LINEAR, "down_proj": _LINEAR})


def _make_granite_patch(model: str, prefix: str) -> Patch:
    build_modules = functools.partial(build_sample_modules, f"{model}_encoder", None, hidden_dim=SAMPLE_CHANNELS)
    return GRANITE_LAYOUT.make_patch(make_granite_spec(make_class_path(model, prefix)), build_modules)


def _convolve_frames(padding: int, x: Tensor, weight: Tensor) -> Tensor:
    """cuDNN runs it channels-last, which spares it two transpositions."""
    y = torch.conv2d(x.contiguous()[:, None].permute(0, 3, 1, 2), weight[:, :, None], None, 1, (0, padding))
    return y[:, :, 0].mT.contiguous()


def _unfold_frames(kernel_size: int, padding: int, x: Tensor) -> Tensor:
    """Return each output frame's inputs, in the order of a filter's elements."""
    return torch.constant_pad_nd(x, (0, 0, padding, padding)).unfold(1, kernel_size, 1).flatten(2).contiguous()


def run_fastspeech2_module(
    stages: Stages, module: Any, x: Tensor, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Two dense convolutions along time."""

    def run_conv(name: str, h: Tensor, activation: str, residual: Tensor | None, scale: float) -> Tensor:
        conv = get_child(module, name)
        weight, (padding,) = get_tensor(conv, "weight"), conv.padding
        if h.numel() * weight.shape[2] <= _MAX_UNFOLDED_ELEMENTS:
            h = call_step(functools.partial(_unfold_frames, weight.shape[2], padding), h)
            return stages.run_linear([conv], h, activation, residual, scale)
        h = call_step(functools.partial(_convolve_frames, padding), h, stages.cast_weight(weight))
        steps = {"bias": get_tensor(conv, "bias"), "activation": activation, "scale": scale, "residual": residual}
        return transform_rows(h, dtype=None if residual is None else residual.dtype, **steps)

    y = run_conv("conv2", run_conv("conv1", x.to(stages.dtype), "relu", None, 1.0), "none", residual, scale)
    return y.to(get_autocast_dtype(x)) if residual is None else y


def _build_fastspeech2_modules(cls: Any) -> list[nn.Module]:
    settings = {"linear_units": 2 * SAMPLE_CHANNELS, "dropout_rate": 0.0}
    return build_sample_modules("fastspeech2_conformer", None, lambda config: cls(config, settings))


PATCHES = (
    PHI4_LAYOUT.make_patch(PHI4_SPEC, functools.partial(build_sample_modules, "phi4_multimodal_audio", "activation")),
    COHERE_LAYOUT.make_patch(
        COHERE_SPEC, functools.partial(build_sample_modules, "cohere_asr_v2_encoder", "hidden_act")
    ),
    make_feed_forward_patch(
        FASTSPEECH2_SPEC, run_fastspeech2_module, _build_fastspeech2_modules, min_rows=MIN_UNFUSED_ROWS
    ),
    _make_parakeet_patch("parakeet", "Parakeet"),
    _make_parakeet_patch("nemotron_asr_streaming", "NemotronAsrStreaming"),
    _make_parakeet_patch("lasr", "Lasr"),
    _make_parakeet_patch("granite_speech5", "GraniteSpeech5"),
    _make_wav2vec2_patch("wav2vec2-conformer", "Wav2Vec2Conformer"),
    _make_wav2vec2_patch("wav2vec2-bert", "Wav2Vec2Bert"),
    _make_wav2vec2_patch("seamless_m4t", "SeamlessM4TConformer"),
    _make_wav2vec2_patch("seamless_m4t_v2", "SeamlessM4Tv2Conformer"),
    _make_granite_patch("granite_speech", "GraniteSpeech"),
    _make_granite_patch("granite_speech_plus", "GraniteSpeechPlus"),
)
