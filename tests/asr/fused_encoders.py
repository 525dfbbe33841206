"""Tiny encoders whose layers the ops reproduce. `build(layer_count=2, **config)` returns one."""

import functools

import torch

from tests.asr import models
from tests.asr.models import WIDTH, Family

# Those whose patched method runs all layers, on packed frames.
STACKS = ("parakeet", "wav2vec2-bert", "seamless-v2", *["nemo"] * models.HAS_NEMO)
NEMO_CACHES = ("cache_last_channel", "cache_last_time", "cache_last_channel_len")
CLIPPED_DISTANCES = {
    "left_max_position_embeddings": 6,
    "right_max_position_embeddings": 3,
    "conv_depthwise_kernel_size": 5,
}


def build_parakeet(layer_count=2, **config):
    sizes = {"num_mel_bins": WIDTH, "subsampling_factor": 4, "num_hidden_layers": layer_count}
    return models.build_parakeet("ParakeetEncoder", **sizes | config)


def build_nemotron(layer_count=2, **config):
    sizes = {"subsampling_factor": 2, "num_hidden_layers": layer_count, "sliding_window": 5}
    return models.build_nemotron("", **sizes | {"default_num_lookahead_tokens": 1} | config)


def build_nemo(layer_count=2, **options):
    sizes = {"subsampling": "dw_striding", "subsampling_factor": 4, "subsampling_conv_channels": 8}
    return models.build_nemo_encoder(layer_count, **sizes | {"conv_kernel_size": 9} | options)


def call_parakeet(model, x, valid, **kwargs):
    return model(x, None if valid is None else valid.long(), **kwargs)[0]


def call_wav2vec2(model, x, valid, **kwargs):
    output = model(x.clone(), valid, **kwargs)  # Wav2Vec2-Conformer masks its input in place
    return getattr(output, "last_hidden_state", output)


def call_nemo(model, x, valid):
    return model(audio_signal=x.mT, length=None)[0].mT if valid is None else models.call_nemo_encoder(model, x, valid)


def make_wav2vec2_family(family, prefix, **defaults):
    def build_encoder(layer_count=2, **config):
        config = {"attn_implementation": "sdpa", "max_source_positions": 32} | defaults | config
        if family.startswith("seamless"):
            return models.build_seamless(
                family, prefix, "ConformerEncoder", speech_encoder_layers=layer_count, **config
            )
        return models.build_wav2vec2(family, prefix, "Encoder", num_hidden_layers=layer_count, **config)

    return Family(build_encoder, call_wav2vec2)


FAMILIES = {
    "parakeet": Family(build_parakeet, call_parakeet),
    "wav2vec2-bert": make_wav2vec2_family("wav2vec2_bert", "Wav2Vec2Bert", **CLIPPED_DISTANCES),
    "wav2vec2-conformer": make_wav2vec2_family("wav2vec2_conformer", "Wav2Vec2Conformer", num_conv_pos_embeddings=2),
    "seamless": make_wav2vec2_family("seamless_m4t", "SeamlessM4T"),
    "seamless-v2": make_wav2vec2_family("seamless_m4t_v2", "SeamlessM4Tv2", **CLIPPED_DISTANCES),
    "nemotron": Family(build_nemotron, call_parakeet),
    "nemo": Family(build_nemo, call_nemo),
}
FUSED_ENCODERS = {name: family for name, family in FAMILIES.items() if name != "nemo" or models.HAS_NEMO}


def _make_layer_family(name, build):
    return Family(build, models.ENCODERS[name].call)


# Those whose original code calls fused layers, which take any mask. `build(layer_count)` returns one.
LAYER_FAMILIES = {
    "granite": _make_layer_family("granite", lambda count: models.build_granite("CTCEncoder", num_layers=count)),
    "granite-plus": _make_layer_family(
        "granite-plus",
        lambda count: models.build_granite(
            "CTCEncoder", "granite_speech_plus", "GraniteSpeechPlus", num_layers=count, cat_hidden_layers=[1]
        ),
    ),
    "granite5": _make_layer_family(
        "granite5", lambda count: models.build_granite5("GraniteSpeech5Encoder", num_hidden_layers=count)
    ),
    "granite5-subsampling": _make_layer_family(
        "granite5",
        lambda count: models.build_granite5("GraniteSpeech5Encoder", num_hidden_layers=count, subsample_layers=[0]),
    ),
    "gemma3n": _make_layer_family(
        "gemma3n",
        lambda count: models.build_gemma3n(
            "Gemma3nAudioEncoder",
            conf_num_hidden_layers=count,
            gradient_clipping=2.5,
            conf_attention_chunk_size=2,
            conf_attention_context_left=3,
            conf_attention_logit_cap=3.0,
            conf_reduction_factor=1,
        ),
    ),
    **{
        name: _make_layer_family(
            "gemma4",
            lambda count, is_clipped=name != "gemma4": models.build_gemma4(
                "Gemma4AudioModel",
                num_hidden_layers=count,
                subsampling_conv_channels=[WIDTH, 8],
                use_clipped_linears=is_clipped,
                gradient_clipping=2.5,
                attention_chunk_size=2,
                attention_context_left=3,
                attention_logit_cap=3.0,
                output_proj_dims=8,
            ),
        )
        for name in ("gemma4", "gemma4-clipped")
    },
    "phi4": _make_layer_family(
        "phi4", lambda count: models.build_phi4("Model", num_blocks=count, time_reduction=4, nemo_conv_channels=8)
    ),
    "lasr": _make_layer_family(
        "lasr",
        lambda count: models.build_parakeet_variant(
            "lasr", "Lasr", "", num_hidden_layers=count, subsampling_conv_kernel_size=1
        ),
    ),
    **{
        name: _make_layer_family(
            "torchaudio", functools.partial(models.torchaudio_conformer, convolution_first=name != "torchaudio")
        )
        for name in ("torchaudio", "torchaudio-convolution-first")
    },
    **{
        name: _make_layer_family(
            "fastspeech2",
            functools.partial(models.build_fastspeech2_decoder, decoder_normalize_before=name != "fastspeech2"),
        )
        for name in ("fastspeech2", "fastspeech2-pre-norm")
    },
}
FEED_FORWARD_MODULES = {
    "parakeet": Family(lambda: models.build_parakeet("ParakeetEncoderFeedForward")),
    "nemotron": Family(lambda: models.build_nemotron("FeedForward")),
    "lasr": Family(lambda: models.build_parakeet_variant("lasr", "Lasr", "FeedForward", hidden_act="gelu")),
    "granite": Family(lambda: models.build_granite("ConformerFeedForward")),
    "granite-plus": Family(
        lambda: models.build_granite("ConformerFeedForward", "granite_speech_plus", "GraniteSpeechPlus")
    ),
    "torchaudio": Family(lambda: models.torchaudio_conformer().conformer_layers[0].ffn1),
    "granite5": Family(lambda: models.build_granite5("GraniteSpeech5EncoderFeedForward")),
    "wav2vec2-bert": Family(lambda: models.build_wav2vec2("wav2vec2_bert", "Wav2Vec2Bert", "FeedForward")),
    "wav2vec2-conformer": Family(
        lambda: models.build_wav2vec2("wav2vec2_conformer", "Wav2Vec2Conformer", "FeedForward")
    ),
    "seamless": Family(lambda: models.build_seamless("seamless_m4t", "SeamlessM4T", "ConformerFeedForward")),
    "seamless-v2": Family(lambda: models.build_seamless("seamless_m4t_v2", "SeamlessM4Tv2", "ConformerFeedForward")),
    "gemma3n": Family(lambda: models.build_gemma3n("Gemma3nAudioConformerFeedForward", gradient_clipping=1.5)),
    "gemma4": Family(lambda: models.build_gemma4("Gemma4AudioFeedForward", gradient_clipping=1.5, hidden_act="gelu")),
    "gemma4-clipped": Family(lambda: models.build_gemma4("Gemma4AudioFeedForward", use_clipped_linears=True)),
    "phi4": Family(lambda: models.build_phi4("MLP")),
    "fastspeech2": Family(models.build_fastspeech2_feed_forward),
}
if "cohere-v2" in models.ENCODERS:
    LAYER_FAMILIES["cohere-v2"] = _make_layer_family(
        "cohere-v2",
        lambda count: models.build_parakeet_variant(
            "cohere_asr_v2",
            "CohereAsrV2",
            "",
            num_hidden_layers=count,
            subsampling_factor=4,
            subsampling_conv_channels=8,
        ),
    )
    FEED_FORWARD_MODULES["cohere-v2"] = Family(
        lambda: models.build_parakeet_variant("cohere_asr_v2", "CohereAsrV2", "FeedForward")
    )


def stream_nemotron(model, x, lookahead=1):
    """Return the outputs of consecutive chunks, and the last keys."""
    chunk_frames, state, outputs = 2 * (lookahead + 1), {}, []
    for chunk in (x[:, : chunk_frames - 1], *x[:, chunk_frames - 1 :].split(chunk_frames, 1)[:-1]):
        output = model(chunk, num_lookahead_tokens=lookahead, use_cache=True, **state)
        state = {name: output[name] for name in ("cache" if "cache" in output else "past_key_values", "padding_cache")}
        outputs.append(output[0])
    return torch.cat([*outputs, next(iter(state.values())).layers[-1].keys.transpose(1, 2).flatten(2)], 1)


def stream_nemo(model, x):
    caches, outputs = model.get_initial_cache_state(len(x), x.dtype, x.device), []
    for index, chunk in enumerate(x[:, :16].split(4, 1)):
        y, _, *caches = model(
            audio_signal=chunk.mT, length=torch.tensor([4, 4, 4 - index]), **dict(zip(NEMO_CACHES, caches, strict=True))
        )
        outputs.append(y.mT)
    return torch.cat([*outputs, caches[0][-1], caches[1][-1].mT], 1)
