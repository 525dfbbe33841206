"""diffusers' own VAE classes with tiny configs, random weights and random norm affines."""

import pytest
import torch

from perf.vae import cast_model, randomize_norms

diffusers = pytest.importorskip("diffusers")

_WAN = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1}
_WAN22 = {"decoder_base_dim": 16, "is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}
_LTX = {"latent_channels": 4, "patch_size": 2, "layers_per_block": (1,) * 5}

# class, config, and the video's height and width for each latent's
CONFIGS = {
    "wan21": ("Wan", _WAN, 8),
    "wan22": ("Wan", _WAN | _WAN22 | {"in_channels": 12, "out_channels": 12}, 16),
    "qwen": ("QwenImage", _WAN, 8),
    "hunyuan": (
        "HunyuanVideo",
        {"latent_channels": 4, "block_out_channels": (8, 16, 16, 16), "layers_per_block": 1, "norm_num_groups": 2},
        8,
    ),
    "hunyuan15": (
        "HunyuanVideo15",
        {"latent_channels": 4, "block_out_channels": (8, 16, 32, 32), "layers_per_block": 1}
        | {"spatial_compression_ratio": 8},
        8,
    ),
    "cogvideox": (
        "CogVideoX",
        {"latent_channels": 4, "block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "norm_num_groups": 2}
        | {"sample_height": 32, "sample_width": 32},
        8,
    ),
    "ltx": (
        "LTXVideo",
        _LTX
        | {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}
        | {"decoder_layers_per_block": (1,) * 5},
        16,
    ),
    "ltx2": (
        "LTX2Video",
        _LTX
        | {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 16, 32)}
        | {"decoder_layers_per_block": (1,) * 4},
        16,
    ),
    "mochi": (
        "Mochi",
        dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32, 32, 64))
        | {"latent_channels": 4, "layers_per_block": (1,) * 4, "add_attention_block": (False, True, False, True)}
        | {"temporal_expansions": (2, 3), "spatial_expansions": (2, 2)},
        4,
    ),
}
_KL = {
    "latent_channels": 4,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "sample_size": 8,
}
_KL |= {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_QWEN21 = {
    "decoder_base_dim": 8,
    "dim_mult": [1, 2, 2],
    "temperal_downsample": [False, True],
    "scale_factor_spatial": 4,
}
_TAESD = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (8, 8))
_TAESD |= dict.fromkeys(("num_encoder_blocks", "num_decoder_blocks"), (1, 1))
IMAGE_CONFIGS = {
    "kl": ("", _KL, 2),
    "flux2": ("Flux2", _KL, 2),
    "refiner": ("HunyuanImageRefiner", CONFIGS["hunyuan15"][1], 8),
    "taesd": ("Tiny", _TAESD, 2),
    "qwen21": ("QwenImage21", _WAN | _QWEN21 | {"in_channels": 3, "out_channels": 3}, 4),
}
_WIDTHS = {"block_out_channels": (32, 32), "norm_num_groups": 8}
_WIDE_LTX = {"block_out_channels": (32, 32), "decoder_block_out_channels": (64,), "layers_per_block": (1, 1, 1)}
_WIDE_LTX |= {"decoder_layers_per_block": (1, 1), "decoder_spatio_temporal_scaling": (True,), "latent_channels": 32}
_WIDE_LTX |= {"spatio_temporal_scaling": (True, True), "downsample_type": ("spatial", "spatiotemporal")}
_COGVIDEOX = {"down_block_types": ("CogVideoXDownBlock3D",) * 2, "up_block_types": ("CogVideoXUpBlock3D",) * 2}
# Few distinct widths, since each compiles its own kernels
GPU_CASES = {
    "refiner": ({"block_out_channels": (32,) * 4}, (2, 3, 1, 40, 48)),
    "taesd": (dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32, 32)), (2, 3, 26, 30)),
    "kl": (_WIDTHS, (2, 3, 26, 30)),
    "qwen21": ({"base_dim": 32, "decoder_base_dim": 32, "dim_mult": [1, 1, 1]}, (2, 3, 1, 24, 28)),
    "ltx": (
        _WIDE_LTX | {"down_block_types": ("LTXVideoDownBlock3D",) * 2, "decoder_block_out_channels": (32,)},
        (1, 3, 5, 48, 56),
    ),
    "ltx2": (_WIDE_LTX | {"decoder_causal": False}, (2, 3, 5, 48, 56)),
    "cogvideox": (_WIDTHS | _COGVIDEOX, (1, 3, 17, 26, 30)),
    "mochi": ({"encoder_block_out_channels": (32,) * 3, "decoder_block_out_channels": (32,) * 3}, (2, 3, 7, 24, 28)),
}
FUSED = ("wan21", "wan22", "qwen", "hunyuan", "hunyuan15")


def build_vae(family, dtype=torch.float32, device="cpu", **changes):
    """The weights are exact in bfloat16, so that models of any dtype are the same model."""
    name, config, _ = (CONFIGS | IMAGE_CONFIGS)[family]
    torch.manual_seed(0)
    vae = getattr(diffusers, "AutoencoderTiny" if name == "Tiny" else f"AutoencoderKL{name}")(**config | changes).eval()
    randomize_norms(vae)
    return cast_model(cast_model(vae, torch.bfloat16), dtype).to(device)


def make_latents(frames=3, height=2, width=3, batch=1, seed=0):
    return (
        torch.randn(batch, 4, frames, height, width, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
    )


def make_video(family, frames=9, height=2, width=3, batch=1):
    """`height` and `width` are the latent's."""
    ratio = (CONFIGS | IMAGE_CONFIGS)[family][2]
    shape = (batch, 3, frames, height * ratio, width * ratio)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).mul(2).sub(1).bfloat16().float()


def make_input(family, action, height=5, width=6, batch=1):
    """A few frames, or an image, for `decode` or `encode`. `height` and `width` are the latent's."""
    x = make_latents(3, height, width, batch) if action is decode else make_video(family, 9, height, width, batch)
    return x if family in CONFIGS else x[:, :, :1] if family in ("qwen21", "refiner") else x[:, :, 0]


@torch.no_grad()
def decode(vae, z):
    return vae.decode(z).sample


@torch.no_grad()
def encode(vae, x):
    output = vae.encode(x)[0]
    return getattr(output, "parameters", output)
