"""Tiny instances of each library's real classes, with every weight, norm affine and BatchNorm statistic random."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.integrations.subject import is_installed

WIDTH, FRAMES, LENGTHS = 64, 21, (21, 9, 1)
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def randomize_weights(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or "inv_freq" in name:
            continue
        if name.endswith(("put_min", "put_max")):  # Gemma 4's clamps
            tensor.uniform_(0.75, 1.5, generator=generator).mul_(-1 if name.endswith("min") else 1)
        elif tensor.dim() > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.normal_(0, 0.5, generator=generator)
    return model.eval()


def valid_frames(device="cpu", frames=FRAMES):
    return torch.arange(frames, device=device) < torch.tensor(LENGTHS, device=device)[:, None] * frames // FRAMES


def make_pairwise_mask(valid):
    return (valid[:, None] & valid[:, :, None])[:, None]


def hugging_face(family, class_name, config_name, **config):
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    configs = importlib.import_module(f"transformers.models.{family}.configuration_{family}")
    return randomize_weights(getattr(code, class_name)(getattr(configs, config_name)(**config)))


def build_parakeet(class_name="ParakeetEncoderConvolutionModule", **config):
    return hugging_face("parakeet", class_name, "ParakeetEncoderConfig", subsampling_conv_channels=8, **SIZES | config)


def build_parakeet_variant(family, prefix, suffix="ConvolutionModule", **config):
    sizes = SIZES | {"subsampling_conv_channels": 4, "num_mel_bins": WIDTH}
    return hugging_face(family, f"{prefix}Encoder{suffix}", f"{prefix}EncoderConfig", **sizes | config)


def build_nemotron(suffix="ConvolutionModule", **config):
    return build_parakeet_variant("nemotron_asr_streaming", "NemotronAsrStreaming", suffix, **config)


def make_nemotron_cache():
    code = importlib.import_module("transformers.models.nemotron_asr_streaming.modeling_nemotron_asr_streaming")
    return code.NemotronAsrStreamingEncoderCausalConvPaddingCache()


def build_fastspeech2(class_name="FastSpeech2ConformerConvolutionModule", **config):
    return hugging_face("fastspeech2_conformer", class_name, "FastSpeech2ConformerConfig", hidden_size=WIDTH, **config)


def build_fastspeech2_decoder(layer_count=2, **config):
    code = pytest.importorskip("transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer")
    config = code.FastSpeech2ConformerConfig(
        hidden_size=WIDTH, decoder_layers=layer_count, decoder_linear_units=40, **config
    )
    return randomize_weights(code.FastSpeech2ConformerEncoder(config, config.decoder_config))


def build_fastspeech2_feed_forward():
    code = pytest.importorskip("transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer")
    config, settings = code.FastSpeech2ConformerConfig(hidden_size=WIDTH), {"linear_units": 40, "dropout_rate": 0.1}
    return randomize_weights(code.FastSpeech2ConformerMultiLayeredConv1d(config, settings))


def build_wav2vec2(family, prefix, class_name="ConvolutionModule", **config):
    return hugging_face(family, prefix + class_name, f"{prefix}Config", **SIZES | config)


def build_seamless(family, prefix, class_name="ConformerConvolutionModule", **config):
    sizes = {"speech_encoder_layers": 2, "speech_encoder_attention_heads": 2, "speech_encoder_intermediate_size": 32}
    return hugging_face(family, prefix + class_name, f"{prefix}Config", hidden_size=WIDTH, **sizes | config)


def build_granite(suffix="ConformerConvModule", family="granite_speech", prefix="GraniteSpeech", **config):
    sizes = {"hidden_dim": WIDTH, "input_dim": WIDTH, "num_layers": 2, "num_heads": 2, "dim_head": 32}
    return hugging_face(family, prefix + suffix, f"{prefix}EncoderConfig", context_size=8, **sizes | config)


def build_granite5(class_name="GraniteSpeech5EncoderConvolutionModule", **config):
    sizes = SIZES | {"vocab_size": 8, "context_size": 8, "num_mel_bins": WIDTH // 4, "subsample_layers": []}
    return hugging_face("granite_speech5", class_name, "GraniteSpeech5EncoderConfig", **sizes | config)


def build_gemma4(class_name="Gemma4AudioLightConv1d", **config):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "use_clipped_linears": False}
    return hugging_face("gemma4", class_name, "Gemma4AudioConfig", **sizes | config)


def build_phi4(suffix="ConvModule", **config):
    widths = ("hidden_size", "ext_pw_out_channel", "depthwise_separable_out_channel", "input_size")
    sizes = {"intermediate_size": 40, "num_blocks": 2, "num_attention_heads": 2, "nemo_conv_channels": 4}
    sizes |= dict.fromkeys(widths, WIDTH) | {"time_reduction": 2}
    return hugging_face(
        "phi4_multimodal", f"Phi4MultimodalAudio{suffix}", "Phi4MultimodalAudioConfig", **sizes | config
    )


def build_gemma3n(class_name="Gemma3nAudioConformerLightConv1d", **config):
    sizes = {"hidden_size": WIDTH, "conf_num_hidden_layers": 2, "conf_num_attention_heads": 2, "input_feat_size": WIDTH}
    return hugging_face("gemma3n", class_name, "Gemma3nAudioConfig", sscp_conv_channel_size=(4, 4), **sizes | config)


def torchaudio_conformer(layer_count=2, **options):
    return randomize_weights(
        pytest.importorskip("torchaudio").models.Conformer(WIDTH, 2, 32, layer_count, 31, **options)
    )


def build_nemo(kernel_size=9, cache_drop_size=0, **options):
    code = pytest.importorskip("nemo.collections.asr.parts.submodules.conformer_modules")
    module = code.ConformerConvolution(WIDTH, kernel_size, **options)
    module.depthwise_conv.cache_drop_size = cache_drop_size  # the encoder sets it
    return randomize_weights(module)


def build_nemo_encoder(layer_count=2, **options):
    code = pytest.importorskip("nemo.collections.asr.modules")
    sizes = {"n_heads": 2, "subsampling_factor": 2, "subsampling_conv_channels": 4, "ff_expansion_factor": 1}
    model = randomize_weights(
        code.ConformerEncoder(WIDTH, layer_count, WIDTH, pos_emb_max_len=64, dropout_att=0.1, **sizes | options)
    )
    if model.att_context_style == "chunked_limited_with_rc":  # the constructor ignores its sizes
        model.att_context_size = options["att_context_size"]
    return model


class Family(NamedTuple):
    """`call(model, x, valid)` passes (B, T, WIDTH) features and their (B, T) validity as that model takes them."""

    build: Callable[[], nn.Module]
    call: Callable[..., torch.Tensor] = lambda model, x, valid: model(x)


def _call_with_mask(model, x, valid):
    return model(x, attention_mask=valid.long())


def _call_with_pairwise_mask(model, x, valid):
    return model(x, attention_mask=make_pairwise_mask(valid))


def call_nemo_encoder(model, x, valid):
    return model(audio_signal=x.mT, length=valid.sum(1))[0].mT


def _select_first_output(call):
    return lambda *args: call(*args)[0]


CONV_MODULES = {
    "parakeet": Family(build_parakeet, _call_with_pairwise_mask),
    "wav2vec2-bert": Family(
        lambda: build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", layer_norm_eps=0.1), _call_with_mask
    ),
    "wav2vec2-conformer": Family(lambda: build_wav2vec2("wav2vec2_conformer", "Wav2Vec2Conformer")),
    "seamless": Family(lambda: build_seamless("seamless_m4t", "SeamlessM4T"), _call_with_mask),
    "seamless-v2": Family(lambda: build_seamless("seamless_m4t_v2", "SeamlessM4Tv2"), _call_with_mask),
    "granite": Family(build_granite),
    "granite-plus": Family(lambda: build_granite(family="granite_speech_plus", prefix="GraniteSpeechPlus")),
    "granite5": Family(build_granite5, lambda model, x, valid: model(x, valid)),
    "gemma3n": Family(lambda: build_gemma3n(rms_norm_eps=0.1)),
    "gemma4": Family(lambda: build_gemma4(rms_norm_eps=0.1)),
    "gemma4-clipped": Family(lambda: build_gemma4(use_clipped_linears=True)),
    "phi4": Family(build_phi4),
    "lasr": Family(lambda: build_parakeet_variant("lasr", "Lasr"), _call_with_pairwise_mask),
    "fastspeech2": Family(lambda: build_fastspeech2(conv_kernel_size=7), _call_with_pairwise_mask),
    "nemotron": Family(build_nemotron, lambda model, x, valid: model(x, ~valid[:, None])),
    "torchaudio": Family(
        lambda: torchaudio_conformer().conformer_layers[0].conv_module,
        lambda model, x, valid: model(x.transpose(0, 1).contiguous().transpose(0, 1)),
    ),
}

ENCODERS = {
    "parakeet": Family(
        lambda: build_parakeet("ParakeetEncoder", num_mel_bins=WIDTH, subsampling_factor=2),
        _select_first_output(_call_with_mask),
    ),
    "wav2vec2-bert": Family(
        lambda: build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", "Encoder"), _select_first_output(_call_with_mask)
    ),
    "wav2vec2-conformer": Family(
        lambda: build_wav2vec2("wav2vec2_conformer", "Wav2Vec2Conformer", "Encoder"),
        _select_first_output(_call_with_mask),
    ),
    "seamless": Family(
        lambda: build_seamless("seamless_m4t", "SeamlessM4T", "ConformerEncoder"), _select_first_output(_call_with_mask)
    ),
    "seamless-v2": Family(
        lambda: build_seamless("seamless_m4t_v2", "SeamlessM4Tv2", "ConformerEncoder"),
        _select_first_output(_call_with_mask),
    ),
    "granite": Family(lambda: build_granite("CTCEncoder"), lambda model, x, valid: model(x)[0]),
    "gemma3n": Family(lambda: build_gemma3n("Gemma3nAudioEncoder"), lambda model, x, valid: model(x, ~valid)[0]),
    "torchaudio": Family(torchaudio_conformer, lambda model, x, valid: model(x, valid.sum(1))[0]),
    "granite-plus": Family(
        lambda: build_granite("CTCEncoder", "granite_speech_plus", "GraniteSpeechPlus"),
        lambda model, x, valid: model(x)[0],
    ),
    "granite5": Family(lambda: build_granite5("GraniteSpeech5Encoder"), _select_first_output(_call_with_mask)),
    "gemma4": Family(
        lambda: build_gemma4("Gemma4AudioModel", subsampling_conv_channels=[WIDTH, 4], use_clipped_linears=True),
        lambda model, x, valid: model(x, valid)[0],
    ),
    "lasr": Family(
        lambda: build_parakeet_variant("lasr", "Lasr", "", subsampling_conv_kernel_size=1),
        _select_first_output(_call_with_mask),
    ),
    "fastspeech2": Family(build_fastspeech2_decoder, lambda model, x, valid: model(x, valid[:, None])[0]),
    "phi4": Family(lambda: build_phi4("Model"), lambda model, x, valid: model(x, valid)),
    "nemotron": Family(lambda: build_nemotron("", subsampling_factor=2), _select_first_output(_call_with_mask)),
}

# Some tests iterate over all families, so one whose library is absent is omitted instead of skipped.
HAS_NEMO = is_installed("nemo")
if HAS_NEMO:
    CONV_MODULES["nemo"] = Family(build_nemo, lambda model, x, valid: model(x, ~valid))
    ENCODERS["nemo"] = Family(build_nemo_encoder, call_nemo_encoder)
if is_installed("transformers.models.cohere_asr_v2"):
    CONV_MODULES["cohere-v2"] = Family(
        lambda: build_parakeet_variant("cohere_asr_v2", "CohereAsrV2"), _call_with_pairwise_mask
    )
    ENCODERS["cohere-v2"] = Family(
        lambda: build_parakeet_variant("cohere_asr_v2", "CohereAsrV2", "", subsampling_factor=2),
        _select_first_output(_call_with_mask),
    )


def stream_nemotron(module, x, valid):
    """Return the outputs and the last cache, along time. Chunks are both shorter and longer than the cache."""
    cache, chunks = make_nemotron_cache(), zip(x.split(CHUNK_SIZES, 1), valid.split(CHUNK_SIZES, 1), strict=True)
    outputs = [module(chunk, ~is_valid[:, None], cache) for chunk, is_valid in chunks]
    return torch.cat([*outputs, *(layer.cache.mT for layer in cache.layers.values())], 1)


def stream_nemo(module, x, valid):
    cache, outputs = x[:, :8].mT.cos(), []
    for chunk, is_valid in zip(x.split(CHUNK_SIZES, 1), valid.split(CHUNK_SIZES, 1), strict=True):
        y, cache = module(chunk, pad_mask=~is_valid, cache=cache)
        outputs.append(y)
    return torch.cat([*outputs, cache.mT], 1)


CHUNK_SIZES = (3, 17, 1)
STREAMS = {"nemotron-stream": Family(build_nemotron, stream_nemotron)}
if HAS_NEMO:
    STREAMS["nemo-stream"] = Family(lambda: build_nemo(norm_type="layer_norm", conv_context_size=[8, 0]), stream_nemo)


def make_features(device="cpu", dtype=torch.float32):
    return torch.randn(len(LENGTHS), FRAMES, WIDTH, generator=torch.Generator().manual_seed(1)).to(device, dtype)
