"""The smallest VAEs that still hold every kind of layer."""

import importlib
from functools import partial
from unittest import mock

import torch

from avkernels.integrations.hosts.diffusers import single_layers, single_norms
from tests.integrations.subject import Subject
from tests.vae import models, rule_models, wan_hosts

VAE_MODULE = importlib.import_module("diffusers.models.autoencoders.vae")
AutoencoderMixin = VAE_MODULE.AutoencoderMixin
WAN = {"base_dim": 4, "dim_mult": [1, 1], "temperal_downsample": [True], "dropout": 0.25}
HUNYUAN = {"block_out_channels": (4, 8, 8), "spatial_compression_ratio": 4}
HUNYUAN_BLOCKS = {
    "down_block_types": ("HunyuanVideoDownBlock3D",) * 3,
    "up_block_types": ("HunyuanVideoUpBlock3D",) * 3,
}
# The config, and the video's height and width for each latent's
CONFIGS = {
    "wan21": (WAN | {"scale_factor_spatial": 2}, 2),
    "wan22": (WAN | {"decoder_base_dim": 4, "scale_factor_spatial": 4}, 4),
    "qwen": (WAN, 2),
    "hunyuan": (HUNYUAN | HUNYUAN_BLOCKS, 4),
    "hunyuan15": (HUNYUAN | {"temporal_compression_ratio": 2}, 4),
}
SHARED_BLOCKS = ("ResidualBlock", "ResnetBlock", "ResnetBlockCausal3D", "MidBlock", "MidBlock3D")


def make_tensor(*shape):
    """Draws no random numbers, which vmap forbids."""
    return 1.5 * torch.arange(torch.Size(shape).numel()).float().pow(1.5).sin().view(shape)


def decode_latents(vae, z):
    return vae.decode(z).sample


def encode_video(vae, x):
    return vae.encode(x).latent_dist.parameters


def stream_chunks(name, length, vae, x):
    """`x` is the first chunk and the second chunk's output is returned, so gradients pass through the frame cache."""
    coder, cache = getattr(vae, name), [None] * 64
    flags = {"first_chunk": True} if name == "decoder" and "Wan" in type(vae).__name__ else {}
    coder(x, feat_cache=cache, feat_idx=[0], **flags)
    return coder(make_tensor(*x.shape[:2], length, *x.shape[3:]), feat_cache=cache, feat_idx=[0])


def build_subject_vae(family):
    return models.build_vae(family, **CONFIGS[family][0])


def build_tiled_vae(family):
    vae, ratio = build_subject_vae(family), CONFIGS[family][1]
    if family == "hunyuan15":
        vae.enable_tiling(4 * ratio, 4 * ratio, 4, 4, 0.25)
    else:
        vae.enable_tiling(4 * ratio, 4 * ratio, tile_sample_stride_height=3 * ratio, tile_sample_stride_width=3 * ratio)
    return vae


def make_subject(build, forward, shape, has_derivative_tests=True, **options):
    make_input = partial(make_tensor, *shape)
    derivative_options = {"forward": forward, "make_input": make_input} if has_derivative_tests else {}
    return Subject(build, lambda model: forward(model, make_input()), **options, **derivative_options)


def list_vae_subjects(family):
    build, ratio = partial(build_subject_vae, family), CONFIGS[family][1]
    skipped_blocks = SHARED_BLOCKS if family == "wan22" else ()  # Wan 2.1 has the same classes
    yield "decode", make_subject(build, decode_latents, (1, 4, 2, 2, 2), skipped_blocks=skipped_blocks)
    yield "encode", make_subject(build, encode_video, (1, 3, 5, 2 * ratio, 2 * ratio), skipped_blocks=SHARED_BLOCKS)
    build_tiled = partial(build_tiled_vae, family)
    if family != "wan21":  # Wan 2.2 runs the same loops
        yield "tiled-decode", make_subject(build_tiled, decode_latents, (1, 4, 1, 5, 5), False, max_depth=0)
    if family in ("wan22", "qwen"):
        yield (
            "tiled-encode",
            make_subject(build_tiled, encode_video, (1, 3, 1, 8 * ratio, 2 * ratio), False, max_depth=0),
        )
        channels = 12 if family == "wan22" else 3
        yield "stream-decode", make_subject(build, partial(stream_chunks, "decoder", 1), (1, 4, 1, 2, 2), max_depth=1)
        yield (
            "stream-encode",
            make_subject(build, partial(stream_chunks, "encoder", 2), (1, channels, 1, 4, 4), max_depth=1),
        )


def import_autoencoder_module(name):
    return importlib.import_module(f"diffusers.models.autoencoders.autoencoder_kl_{name}")


def build_conv(module_name, class_name, **options):
    torch.manual_seed(0)
    return getattr(import_autoencoder_module(module_name), class_name)(4, 6, 3, **options).eval()


def make_conv_subject(module_name, class_name, forward, **options):
    return make_subject(partial(build_conv, module_name, class_name, **options), forward, (1, 4, 3, 4, 5))


_LTX = {"layers_per_block": (1, 1), "decoder_layers_per_block": (1, 1), "decoder_block_out_channels": (16,)}
_LTX |= dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), (True,))
_LTX |= {"upsample_residual": (True,), "upsample_factor": (2,), "downsample_type": ("spatiotemporal",)}
_COGVIDEOX = {"down_block_types": ("CogVideoXDownBlock3D",) * 2, "up_block_types": ("CogVideoXUpBlock3D",) * 2}
_MOCHI = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32, 32))
_MOCHI |= {"temporal_expansions": (2,), "spatial_expansions": (2,), "add_attention_block": (False, True, False)}
# The family, its config, and the shapes of the latents and of the video
WHOLE_CLIP_CONFIGS = {
    "kl": ("kl", {"block_out_channels": (4, 8)}, (1, 4, 2, 2), (1, 3, 4, 4)),
    "qwen21": ("qwen21", WAN | {"decoder_base_dim": 4, "scale_factor_spatial": 2}, (1, 4, 1, 2, 2), (1, 3, 1, 4, 4)),
    "ltx": (
        "ltx",
        _LTX | {"block_out_channels": (4, 8), "down_block_types": ("LTXVideo095DownBlock3D",)},
        (1, 4, 2, 2, 2),
        (1, 3, 3, 8, 8),
    ),
    "ltx2": ("ltx2", _LTX | {"block_out_channels": (8,), "decoder_causal": False}, (1, 4, 2, 2, 2), (1, 3, 3, 8, 8)),
    "cogvideox": (
        "cogvideox",
        _COGVIDEOX | {"block_out_channels": (4, 8), "temporal_compression_ratio": 2},
        (1, 4, 2, 2, 2),
        (1, 3, 3, 4, 4),
    ),
    "mochi": ("mochi", _MOCHI | {"layers_per_block": (1, 1, 1)}, (1, 4, 2, 2, 2), (1, 3, 3, 4, 4)),
}
RESNET_BLOCKS = ("ResidualBlock", "ResnetBlock2D", "ResnetBlock3d", "ResnetBlock3D", "MidBlock", "MidBlock2D")


def list_whole_clip_subjects(family, config, latent_shape, video_shape):
    build = partial(models.build_vae, family, **config)
    yield "decode", make_subject(build, decode_latents, latent_shape)
    yield "encode", make_subject(build, encode_video, video_shape, skipped_blocks=RESNET_BLOCKS)


def make_blend_subject(family):
    def blend_tiles(vae):
        a = make_tensor(1, 2, *[3] * (2 if family in ("kl", "flux2") else 3))
        return [getattr(vae, name)(a, a.cos(), 2) for name in ("blend_v", "blend_h", "blend_t") if hasattr(vae, name)]

    derivatives = {"forward": decode_latents, "make_input": partial(make_tensor, 1, 4, 2, 2)}
    return Subject(
        partial(models.build_vae, family), blend_tiles, max_depth=0, **derivatives if family == "flux2" else {}
    )


def make_tiled_qwen21_subject():
    def build():
        vae = models.build_vae("qwen21")
        vae.enable_tiling(8, 8, 4, 4)
        return vae

    return Subject(build, lambda vae: vae(make_tensor(1, 3, 1, 12, 8)).sample, max_depth=0)


def call_qwen21_coders(vae, x):
    return vae.decoder(vae.encoder(x, [None] * 64, [0])[:, :4], [None] * 64, [0], first_chunk=True)


def make_conditioned_ltx_subject():
    """The first release's blocks, with noise and a timestep."""
    config = _LTX | {"timestep_conditioning": True, "decoder_inject_noise": (False, True), "upsample_factor": (1,)}
    config |= {"block_out_channels": (4,), "down_block_types": ("LTXVideoDownBlock3D",)}

    def build():
        vae = models.build_vae("ltx", **config)
        for name, parameter in vae.named_parameters():
            if "per_channel_scale" in name:
                parameter.data.fill_(0.5)
        return vae

    def run(vae):
        return vae.decode(vae.encode(make_tensor(1, 3, 3, 8, 8)).latent_dist.mode(), torch.tensor([0.05])).sample

    return Subject(build, run, skipped_blocks=("CausalConv3d", "SizeEmbeddings", "Upsampler3d"))


def make_upsampler_subject(class_name, **options):
    def build():
        torch.manual_seed(0)
        return getattr(models.diffusers, class_name)(4, 32, 1, **options).eval()

    return make_subject(build, lambda model, x: model(x), (1, 4, 2, 2, 2))


def make_mask_decoder_subject():
    def build():
        torch.manual_seed(0)
        return VAE_MODULE.MaskConditionDecoder(4, 3, ("UpDecoderBlock2D",) * 2, (4, 8), 1, 2).eval()

    def call_decoder(decoder, z):
        return torch.cat([decoder(z), decoder(z, make_tensor(1, 3, 8, 8), make_tensor(1, 1, 8, 8).sigmoid())])

    return make_subject(build, call_decoder, (1, 4, 4, 4), skipped_blocks=RESNET_BLOCKS)


def make_minimax_subject(module_name, prefix, **options):
    def build():
        torch.manual_seed(0)
        encoder = getattr(import_autoencoder_module(module_name), f"{prefix}Encoder3d")
        return encoder(3, 4, (4, 8), 1, (2, 1), (2, 1), 2).eval()

    return make_subject(build, lambda encoder, x: encoder(x), (1, 3, 3, 4, 4), **options)


# The changes to each config, and the input's shape
RULE_CONFIGS = {
    "dc-ae": ({}, (1, 3, 4, 6)),
    "sana": ({}, (1, 3, 4, 6)),
    "hunyuan-image": ({}, (1, 3, 4, 4)),
    "cosmos": ({}, (1, 3, 9, 16, 16)),
    "magvit": ({}, (1, 3, 5, 8, 8)),
    "kvae": ({}, (1, 3, 4, 4)),
    "kvae-video": ({"ch_mult": (1, 2), "temporal_compress_times": 2}, (1, 3, 3, 4, 4)),
    "kandinsky": ({}, (1, 3, 5, 8, 8)),
    "vidtok": ({"ch_mult": [1, 2], "tempo_ds": [0], "tempo_us": [1]}, (1, 3, 4, 4, 4)),
}


def list_rule_subjects(family, changes, shape):
    def blend_tiles(vae):
        a = make_tensor(1, 2, *[3] * (len(shape) - 2))
        return [getattr(vae, name)(a, a.cos(), 2) for name in ("blend_v", "blend_h")]

    build = partial(rule_models.build_vae, family, **changes)
    options = {"skipped_blocks": ("ResBlock", "EfficientViTBlock")} if family == "sana" else {}
    options["supports_vmap"] = family not in ("kvae-video", "kandinsky")
    yield family, make_subject(build, rule_models.reconstruct, shape, family != "sana", **options)
    if family in ("dc-ae", "hunyuan-image", "magvit", "kvae", "vidtok"):
        yield f"{family}-blend", Subject(build, blend_tiles, max_depth=0)


class SmallAutoencoder(torch.nn.Module, AutoencoderMixin):
    """One layer of each kind that is replaced singly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv2d, self.conv3d = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.Conv3d(4, 4, 3, padding=(0, 1, 1))
        self.norm = torch.nn.GroupNorm(2, 4)
        self.rms_norm = models.diffusers.models.normalization.RMSNorm(5, 0.25, bias=True)

    def encode(self, x):
        return self.conv3d(x)

    def decode(self, z):
        return self.rms_norm(self.conv2d(self.norm(z[:, :, 0].contiguous())))


def run_single_layers(model, x):
    with (
        mock.patch.object(single_layers, "MIN_CONV_PRODUCTS", 0),
        mock.patch.object(single_norms, "MIN_NORM_ELEMENTS", 0),
    ):
        return model.decode(model.encode(x))


class ConvAutoencoder(torch.nn.Sequential, AutoencoderMixin):
    pass


def build_magvit_conv():
    return ConvAutoencoder(build_conv("magvit", "EasyAnimateCausalConv3d"))


def run_in_chunks(model, x):
    model[0].prev_features = None
    with mock.patch.object(single_layers, "MIN_CONV_PRODUCTS", 0):
        return torch.cat([model(x[:, :, :1]), model(x[:, :, 1:])], 2)


def stream_wan_host_chunks(host, vae, x):
    cache, flags = [None] * 64, {"first_chunk": True} if host.patch_size == 2 else {}
    return [vae.decoder(x, cache, [0], **flags)[0], vae.decoder(x.cos(), cache, [0])[0]]


def list_wan_host_subjects(name, host):
    """The stand-ins share their layers, so only one of them is mutated at every depth."""
    widths, size = [1, 1] if host.patch_size == 2 else [1, 2], 4 * host.patch_size
    build = partial(wan_hosts.build_vae, name, dim_mult=widths, temperal_downsample=[True], dropout=0.25)
    options = {"max_depth": {"stand-in-2.2": 4, "stand-in-diffsynth": 0}.get(name, 99)}
    yield "decode", make_subject(build, wan_hosts.decode_latents, (1, 4, 2, 2, 2), **options)
    if name == "stand-in-2.1":
        options = {"skipped_blocks": ("ResidualBlock", "AttentionBlock")}
    yield "encode", make_subject(build, wan_hosts.encode_video, (1, 3, 5, size, size), **options)
    if "comfyui" not in name:
        yield "stream", make_subject(build, partial(stream_wan_host_chunks, host), (1, 4, 1, 2, 2), False, max_depth=1)


SUBJECTS = {
    **{
        f"{name}-{direction}": subject
        for name in wan_hosts.INSTALLED
        for direction, subject in list_wan_host_subjects(name, wan_hosts.HOSTS[name])
    },
    **{f"{family}-{name}": subject for family in CONFIGS for name, subject in list_vae_subjects(family)},
    **{
        f"{name}-{direction}": subject
        for name, arguments in WHOLE_CLIP_CONFIGS.items()
        for direction, subject in list_whole_clip_subjects(*arguments)
    },
    **{
        f"{family}-blend": make_blend_subject(family)
        for family in ("kl", "flux2", "ltx", "ltx2", "cogvideox", "mochi", "refiner")
    },
    **{name: subject for family, each in RULE_CONFIGS.items() for name, subject in list_rule_subjects(family, *each)},
    "qwen21-tiled": make_tiled_qwen21_subject(),
    "qwen21-coders": make_subject(
        partial(models.build_vae, "qwen21", **WHOLE_CLIP_CONFIGS["qwen21"][1]),
        call_qwen21_coders,
        (1, 3, 1, 4, 4),
        max_depth=1,
    ),
    "ltx-conditioned": make_conditioned_ltx_subject(),
    "ltx-upsampler": make_upsampler_subject("LTXLatentUpsamplerModel", temporal_upsample=True),
    "ltx2-upsampler": make_upsampler_subject("LTX2LatentUpsamplerModel"),
    "mask-decoder": make_mask_decoder_subject(),
    "minimax": make_minimax_subject("minimax_h3", "MiniMaxH3Video"),
    "minimax-image": make_minimax_subject("minimax_h3_image", "MiniMaxH3Image", max_depth=0),
    "p-image": make_minimax_subject("p_image_oss", "PImageOSS", max_depth=0),
    "refiner": make_subject(
        partial(models.build_vae, "refiner", **CONFIGS["hunyuan15"][0]),
        lambda vae, x: decode_latents(vae, encode_video(vae, x)[:, :4]),
        (1, 3, 1, 8, 8),
        skipped_blocks=(*SHARED_BLOCKS, "AttnBlock"),  # the specs of HunyuanVideo 1.5
    ),
    "taesd": make_subject(partial(models.build_vae, "taesd"), lambda vae, x: vae.decoder(vae.encoder(x)), (1, 3, 4, 4)),
    "single-layers": make_subject(SmallAutoencoder, run_single_layers, (1, 4, 4, 4, 5)),
    "magvit-conv": make_subject(build_magvit_conv, run_in_chunks, (1, 4, 3, 4, 5)),
    "cogvideox": make_conv_subject(
        "cogvideox", "CogVideoXCausalConv3d", lambda conv, x: conv(make_tensor(*x.shape), conv(x)[1])[0]
    ),
    "cogvideox-replicate": make_conv_subject(
        "cogvideox", "CogVideoXCausalConv3d", lambda conv, x: conv(x)[0], pad_mode="replicate"
    ),
    "ltx": make_conv_subject("ltx", "LTXVideoCausalConv3d", lambda conv, x: conv(x)),
    "ltx2": make_conv_subject(
        "ltx2", "LTX2VideoCausalConv3d", lambda conv, x: conv(x, causal=False), spatial_padding_mode="reflect"
    ),
}
