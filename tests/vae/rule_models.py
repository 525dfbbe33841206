"""Tiny autoencoders of the families that are translated by rules."""

from typing import NamedTuple

import torch

from perf.vae import cast_model, randomize_norms
from tests.vae.models import diffusers


class Case(NamedTuple):
    """`shape` is a pixel input's. `wide_config` has few distinct widths, since each compiles its own kernels."""

    class_name: str
    config: dict
    shape: tuple
    wide_config: dict


def _for_both_coders(**settings):
    return {f"{coder}_{name}": value for coder in ("encoder", "decoder") for name, value in settings.items()}


_DC_AE = _for_both_coders(block_types=("ResBlock", "EfficientViTBlock"), qkv_multiscales=((), (5,)))
_DC_AE |= _for_both_coders(block_out_channels=(4, 8), layers_per_block=(1, 1))
_DC_AE |= {"latent_channels": 4, "attention_head_dim": 4}
_WIDE_DC_AE = _for_both_coders(block_out_channels=(64, 64)) | {"attention_head_dim": 32}
_SANA = {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}
_HUNYUAN = {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": (32, 32)}
_HUNYUAN |= {"layers_per_block": 1, "spatial_compression_ratio": 2, "sample_size": 8}
_COSMOS_WIDTHS = "encoder_block_out_channels", "decode_block_out_channels"
_MAGVIT = {"latent_channels": 4, "block_out_channels": (4, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}
_MAGVIT |= {
    f"{name}_block_types": [f"Spatial{time}{name.title()}Block3D" for time in ("", "Temporal", "Temporal")]
    for name in ("down", "up")
}
CASES = {
    "dc-ae": Case("AutoencoderDC", _DC_AE, (2, 3, 12, 20), _WIDE_DC_AE),
    "sana": Case("AutoencoderDC", _DC_AE | _SANA, (2, 3, 12, 20), _WIDE_DC_AE),
    "hunyuan-image": Case("AutoencoderKLHunyuanImage", _HUNYUAN, (2, 3, 12, 20), {}),
    "cosmos": Case(
        "AutoencoderKLCosmos",
        dict.fromkeys(_COSMOS_WIDTHS, (4, 8, 8, 4)) | {"latent_channels": 4, "num_layers": 1, "resolution": 256},
        (2, 3, 17, 16, 24),
        dict.fromkeys(_COSMOS_WIDTHS, (32,) * 4),
    ),
    "magvit": Case("AutoencoderKLMagvit", _MAGVIT, (2, 3, 9, 12, 20), {"block_out_channels": (32,) * 3}),
    "kvae": Case(
        "AutoencoderKLKVAE",
        {
            "channels": 32,
            "ch_mult": (1, 2),
            "num_enc_blocks": 1,
            "num_dec_blocks": 1,
            "z_channels": 4,
            "sample_size": 8,
        },
        (2, 3, 12, 20),
        {"ch_mult": (1, 1)},
    ),
    "kvae-video": Case(
        "AutoencoderKLKVAEVideo",
        {"ch": 32, "ch_mult": (1, 1, 1), "num_res_blocks": 1, "z_channels": 4},
        (2, 3, 37, 8, 12),
        {},
    ),
    "kandinsky": Case(
        "Kandinsky6SRVAE",
        _for_both_coders(block_out_channels=(4, 4, 4, 8)) | {"latent_channels": 4, "layers_per_block": 1},
        (2, 3, 37, 8, 16),
        _for_both_coders(block_out_channels=(32,) * 4),
    ),
    "vidtok": Case(
        "AutoencoderVidTok",
        {"ch": 8, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1},
        (2, 3, 13, 16, 24),
        {"ch": 32, "ch_mult": [1] * 4},
    ),
}


def build_vae(family, dtype=torch.float32, device="cpu", **changes):
    """The weights are exact in bfloat16, so that models of any dtype are the same model."""
    torch.manual_seed(0)
    vae = getattr(diffusers, CASES[family].class_name)(**CASES[family].config | changes).eval()
    randomize_norms(vae)
    return cast_model(cast_model(vae, torch.bfloat16), dtype).to(device)


def make_pixels(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).mul(2).sub(1).bfloat16().float()


def encode(vae, x):
    output = vae.encode(x)[0]
    return getattr(output, "parameters", output)


def decode(vae, z):
    output = vae.decode(z)
    return getattr(output, "sample", output)


def reconstruct(vae, x):
    return decode(vae, encode(vae, x)[:, :4])
