"""Run a model on meta tensors, which takes no weights and no arithmetic, so that its op calls can be recorded."""

import contextlib
import functools
import importlib
import json
import math
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avkernels import accelerate

_WAN_22 = {
    "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12,
    "patch_size": 2, "scale_factor_spatial": 16,
}  # fmt: skip
_SD = {
    "_class_name": "AutoencoderKL", "block_out_channels": (128, 256, 512, 512), "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4, "sample_size": 512,
}  # fmt: skip
_FLUX = _SD | {"latent_channels": 16, "sample_size": 1024, "use_quant_conv": False, "use_post_quant_conv": False}
VAES: dict[str, dict[str, Any]] = {
    "wan2.1": {"_class_name": "AutoencoderKLWan"},
    "wan2.2": {"_class_name": "AutoencoderKLWan", **_WAN_22},
    "qwen-image": {"_class_name": "AutoencoderKLQwenImage"},
    "hunyuan-video": {"_class_name": "AutoencoderKLHunyuanVideo"},
    "hunyuan-video-1.5": {"_class_name": "AutoencoderKLHunyuanVideo15"},
    "cogvideox": {"_class_name": "AutoencoderKLCogVideoX"},
    "ltx": {"_class_name": "AutoencoderKLLTXVideo"},
    "ltx2": {"_class_name": "AutoencoderKLLTX2Video"},
    "ltx2-upsampler": {"_class_name": "LTX2LatentUpsamplerModel"},
    "mochi": {"_class_name": "AutoencoderKLMochi"},
    "qwen-image-2.1": {"_class_name": "AutoencoderKLQwenImage21"},
    "sd": _SD,
    "sdxl": _SD | {"sample_size": 1024},
    "sd3": _FLUX,
    "flux": _FLUX,
    "flux2": {"_class_name": "AutoencoderKLFlux2"},
}
SPEECH_ENCODERS: dict[str, dict[str, Any]] = {
    "parakeet": {"model_type": "parakeet_encoder"},
    "wav2vec2-bert": {"model_type": "wav2vec2-bert"},
    "wav2vec2-conformer": {"model_type": "wav2vec2-conformer"},
    "seamless-m4t": {"model_type": "seamless_m4t"},
    "seamless-m4t-v2": {"model_type": "seamless_m4t_v2"},
    "granite-speech": {"model_type": "granite_speech"},
    "gemma3n": {"model_type": "gemma3n_audio"},
}
MODELS = VAES | SPEECH_ENCODERS

type Shapes = Sequence[tuple[int, ...]]
_SPEECH_SHAPES = [(batch, frames) for batch in (1, 2, 4, 8, 16, 32, 64) for frames in (50, 125, 375, 750, 1500)]
_VAE_CLASS_PATTERN = "Autoencoder|VAE|VQModel|LatentUpsampler"
_LTX_RATIOS = (8, 32, 32)
# A VAE loops over frames and tiles, also on meta tensors.
_MAX_VIDEO_FRAMES = 4097
_MAX_VIDEO_SIDE = 16384
_MAX_VIDEO_PIXELS = 2**32
_MAX_SPEECH_FRAMES = 2**26


class LayerEncoder(NamedTuple):
    """An encoder that calls fused layers. It takes `frame_factor` frames for each of a layer's."""

    frame_factor: int
    count_features: Callable[[Any], int]
    call: Callable[[Any, Tensor], Any] = lambda encoder, x: encoder(x)


def _call_with_mask(encoder: Any, x: Tensor) -> Any:
    return encoder(x, x.new_empty(x.shape[:2], dtype=torch.bool))


def _call_fastspeech2(encoder: Any, x: Tensor) -> Any:
    return encoder(x if encoder.embed is None else x[..., 0].long())


_GRANITE = LayerEncoder(1, lambda encoder: encoder.config.input_dim)
LAYER_ENCODERS = {
    "GraniteSpeechCTCEncoder": _GRANITE,
    "GraniteSpeechPlusCTCEncoder": _GRANITE,
    "GraniteSpeech5Encoder": LayerEncoder(1, lambda encoder: 4 * encoder.config.num_mel_bins),
    "Gemma3nAudioEncoder": LayerEncoder(4, lambda encoder: encoder.config.input_feat_size, _call_with_mask),
    "Gemma4AudioModel": LayerEncoder(4, lambda encoder: encoder.config.subsampling_conv_channels[0], _call_with_mask),
    "Phi4MultimodalAudioModel": LayerEncoder(8, lambda encoder: encoder.config.input_size, _call_with_mask),
    "LasrEncoder": LayerEncoder(4, lambda encoder: encoder.config.num_mel_bins),
    "CohereAsrV2Encoder": LayerEncoder(8, lambda encoder: encoder.config.num_mel_bins),
    "FastSpeech2ConformerEncoder": LayerEncoder(1, lambda encoder: encoder.pos_enc.embed_dim, _call_fastspeech2),
}


@torch.no_grad()
def trace_model(name: str, shapes: Shapes, dtype: torch.dtype, tiling: bool, gradients: bool = False) -> None:
    """`name` is one of MODELS, or the directory of a diffusers pipeline, a diffusers VAE or a transformers model.

    `gradients` adds a VAE's training step. That of a speech encoder has no Hopper kernel.
    """
    config = MODELS.get(name) or _read_config(name)
    if "model_type" in config:
        _trace_speech_encoder(config, shapes or _SPEECH_SHAPES, dtype)
    else:
        _trace_vae(config, shapes, dtype, tiling, gradients)


def _read_config(name: str) -> dict[str, Any]:
    root = Path(name).expanduser()
    path = next(filter(Path.is_file, (root / "vae/config.json", root / "config.json", root)), None)
    if path is None:
        choices = ", ".join(MODELS)
        raise ValueError(f"--model must be a directory with config.json or vae/config.json, or one of {choices}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if isinstance(config, dict) and (
        "model_type" in config or re.search(_VAE_CLASS_PATTERN, str(config.get("_class_name")))
    ):
        return config
    raise ValueError(f"{path} describes neither a diffusers VAE nor a transformers model")


def _accelerate_model(model: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """Return the accelerated submodules."""
    with warnings.catch_warnings(action="ignore"):
        report = accelerate(nn.Module.to(model, dtype).eval())
    if not report.replaced:
        raise ValueError(f"avkernels accelerates no part of {type(model).__name__}")
    return [model.get_submodule(entry.path) for entry in report.replaced]


def _trace_vae(config: dict[str, Any], shapes: Shapes, dtype: torch.dtype, tiling: bool, gradients: bool) -> None:
    if not shapes or any(len(shape) != 4 for shape in shapes):
        raise ValueError("a VAE needs --shape B,T,H,W, the size of the video in frames and pixels; T is 1 for images")
    for shape in shapes:
        if shape[1] > _MAX_VIDEO_FRAMES or max(shape[2:]) > _MAX_VIDEO_SIDE or math.prod(shape) > _MAX_VIDEO_PIXELS:
            limits = f"T <= {_MAX_VIDEO_FRAMES}, H and W <= {_MAX_VIDEO_SIDE}, B*T*H*W <= {_MAX_VIDEO_PIXELS}"
            raise ValueError(f"shape {shape} exceeds the limits for a video: {limits}")
    with torch.device("meta"):
        vae = getattr(importlib.import_module("diffusers"), config["_class_name"]).from_config(config)
    _accelerate_model(vae, dtype)
    if tiling and hasattr(vae, "enable_tiling"):
        vae.enable_tiling()
    for shape in shapes:
        try:
            _run_vae(vae.eval(), shape, dtype)
            if gradients:
                with torch.enable_grad():
                    y = _run_vae(vae.train(), shape, dtype)
                y.backward(torch.empty_like(y))
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                f"{type(vae).__name__} cannot encode a video of shape {shape}. In general H and W must be multiples of "
                f"its spatial compression ratio, and T - 1 of its temporal one. It raised: {error}"
            ) from error


def _run_vae(vae: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    batch, *size = shape
    make_input = functools.partial(torch.empty, dtype=dtype, device="meta", requires_grad=True)
    if "LatentUpsampler" in type(vae).__name__:
        size = [1 + (extent - 1) // ratio for extent, ratio in zip(size, _LTX_RATIOS, strict=True)]
        return vae(make_input(batch, vae.config.in_channels, *size))
    is_qwen_21 = type(vae).__name__ == "AutoencoderKLQwenImage21"  # its convs are 2-D, and its input a clip
    is_image = not is_qwen_21 and not any(isinstance(layer, nn.Conv3d) for layer in vae.modules())
    if is_image and size.pop(0) != 1:
        raise ValueError("T must be 1 for a model of images")
    channels = vae.config.in_channels // (vae.config.patch_size or 1) ** 2 if is_qwen_21 else 3
    output = vae.encode(make_input(batch, channels, *size))[0]
    return vae.decode((output if isinstance(output, Tensor) else output.mode()).contiguous())[0]


def _trace_speech_encoder(config: dict[str, Any], shapes: Shapes, dtype: torch.dtype) -> None:
    if any(len(shape) != 2 or math.prod(shape) > _MAX_SPEECH_FRAMES for shape in shapes):
        raise ValueError(
            f"a speech encoder takes --shape B,T in the encoder's frames, with B*T <= {_MAX_SPEECH_FRAMES}"
        )
    transformers = importlib.import_module("transformers")
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no model_type {config['model_type']!r}")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    modules = _accelerate_model(nn.Module.to(model, "meta"), dtype)  # `torch.Tensor(...)` ignores the default device
    encoders = [module for module in model.modules() if type(module).__name__ in LAYER_ENCODERS]
    trace = _trace_layer_encoder if encoders else _trace_speech_module
    for module in {repr(module): module for module in encoders or modules}.values():
        for batch, frame_count in shapes:
            trace(module, batch, frame_count, dtype)


def _trace_layer_encoder(encoder: Any, batch: int, frame_count: int, dtype: torch.dtype) -> None:
    """A fused layer takes what its encoder derives, such as positions, so the encoder is called."""
    factor, count_features, call = LAYER_ENCODERS[type(encoder).__name__]
    call(encoder, torch.empty(batch, factor * frame_count, count_features(encoder), dtype=dtype, device="meta"))


def _trace_speech_module(module: Any, batch: int, frame_count: int, dtype: torch.dtype) -> None:
    """`module` is a convolution module, or an encoder, which is called with and without a mask."""
    make_tensor = functools.partial(torch.empty, dtype=dtype, device="meta")
    if not hasattr(module, "layers"):
        module(make_tensor(batch, frame_count, next(w.shape[1] for w in module.parameters() if w.dim() > 1)))
        return
    config, module.layers = module.config, module.layers[:1]
    sizes = (batch, frame_count * getattr(config, "subsampling_factor", 1))
    x = make_tensor(*sizes, getattr(config, "num_mel_bins", config.hidden_size))
    module(x)
    with contextlib.suppress(RuntimeError):  # from an original method that reads the mask's values
        module(x, make_tensor(sizes, dtype=torch.bool))
