"""KVAE for images and for videos: GroupNorm, which the decoders modulate by their latents, and replicate padding."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from avkernels.integrations.hosts.diffusers import rules, segment_rules
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, make_block_spec
from avkernels.integrations.hosts.diffusers.rules import CONV2D, POINTWISE2D, RuleBuilder, make_padded_conv_spec
from avkernels.integrations.hosts.diffusers.segment_rules import UNSHUFFLE, make_coder_rule, make_resnet_spec
from avkernels.integrations.vae import resampling
from avkernels.integrations.vae.steps import Step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path

_IMAGE, _VIDEO = f"{MODULE_PREFIX}kvae.KVAE", f"{MODULE_PREFIX}kvae_video.KVAECached"
_SAFE_CONV = f"{MODULE_PREFIX}kvae_video.KVAESafeConv3d"
_RESNET_CONSTANTS = {"use_conv_shortcut": False}


def _make_coder_spec(
    class_path: str, direction: str, resnet: LayerSpec, resampler: LayerSpec, conv: LayerSpec, **fields: Any
) -> LayerSpec:
    def check_levels(coder: Any) -> str | None:
        levels, counts = list(get_child(coder, direction))[:: 1 if direction == "down" else -1], coder.num_res_blocks
        counts = [counts + (direction == "up")] * len(levels) if type(counts) is int else list(counts)
        resamples = [get_child(level, f"{direction}sample") is not None for level in levels]
        is_supported = resamples == [True] * (coder.num_resolutions - 1) + [False]
        is_supported &= counts == [len(level.block) for level in levels]
        return None if is_supported else "has levels that do not match num_resolutions and num_res_blocks"

    children: dict[str, Choices] = {"conv_in": (conv,), "norm_out": resnet.children["norm1"], "conv_out": (conv,)}
    children |= segment_rules.make_level_children(direction, resnet, resampler, attn=(rules.EMPTY_LIST,))
    children |= fields.pop("children", {})
    return make_block_spec(
        class_path, children, check_levels, ("num_resolutions", "num_res_blocks", "last_z_shape"), **fields
    )


def _make_spatial_norm_spec(class_path: str, norm: LayerSpec, pointwise: LayerSpec) -> LayerSpec:
    children = {"norm_layer": (norm,), "conv_y": (pointwise,), "conv_b": (pointwise,)}
    return LayerSpec(class_path, {"add_conv": False}, ("conv",), children=children)


def _make_image_specs() -> tuple[LayerSpec, LayerSpec]:
    conv, activation = make_padded_conv_spec(specs.CONV2D, (3, 3), "replicate"), {"nonlinearity": (specs.SILU,)}
    norms = specs.GROUP_NORM, _make_spatial_norm_spec(f"{_IMAGE}DecoderSpatialNorm2D", specs.GROUP_NORM, POINTWISE2D)
    options = {"constants": _RESNET_CONSTANTS, "children": activation}
    resnets = [make_resnet_spec(f"{_IMAGE}ResnetBlock2D", conv, norm, POINTWISE2D, **options) for norm in norms]
    shuffle = LayerSpec(get_class_path(nn.PixelShuffle), {"upscale_factor": 2})
    downsampler, upsampler = (
        LayerSpec(
            _IMAGE + name,
            {"factor": 2},
            children={"spatial_conv": (make_padded_conv_spec(specs.CONV2D, (3, 3), "reflect", stride=(stride,) * 2),)}
            | {"linear": (POINTWISE2D,), **shuffles},
        )
        for name, stride, shuffles in (
            ("PXSDownsample", 2, {"unshuffle": (UNSHUFFLE,)}),
            ("PXSUpsample", 1, {"shuffle": (shuffle,)}),
        )
    )
    constants = {"give_pre_end": False}
    return (
        _make_coder_spec(f"{_IMAGE}Encoder2D", "down", resnets[0], downsampler, CONV2D, children=activation),
        _make_coder_spec(
            f"{_IMAGE}Decoder2D", "up", resnets[1], upsampler, conv, children=activation, constants=constants
        ),
    )


def _make_video_specs() -> tuple[LayerSpec, LayerSpec]:
    def make_conv_spec(size: tuple[int, int, int], stride: int = 1) -> LayerSpec:
        return segment_rules.make_causal_conv_spec(
            f"{_VIDEO}CausalConv3d", _SAFE_CONV, size, stride, stride=(stride, 1, 1)
        )

    def make_resampler_spec(name: str, stride: int, **children: Choices) -> LayerSpec:
        sizes = {"stride": (1, stride, stride), "kernel_size": (1, 3, 3)}
        children["spatial_conv"] = (make_padded_conv_spec(_SAFE_CONV, (1, 3, 3), "reflect", **sizes),)
        children["temporal_conv"] = make_conv_spec((3, 1, 1), stride), None
        check = segment_rules.make_flag_check("temporal_compress")
        return LayerSpec(_VIDEO + name, {"factor": 2}, ("temporal_compress",), children=children, check=check)

    conv, pointwise = make_conv_spec((3, 3, 3)), specs.make_conv_spec(_SAFE_CONV, (1, 1, 1), kernel_size=(1, 1, 1))
    norm = LayerSpec(f"{_VIDEO}GroupNorm", children={"norm_layer": (specs.GROUP_NORM,)})
    resnets = [
        make_resnet_spec(f"{_VIDEO}ResnetBlock3D", conv, each, pointwise, constants=_RESNET_CONSTANTS)
        for each in (norm, _make_spatial_norm_spec(f"{_VIDEO}SpatialNorm3D", norm, pointwise))
    ]
    linear = specs.make_conv_spec(specs.CONV3D, (1, 1, 1))
    downsampler = make_resampler_spec("PXSDownsample", 2, linear=(linear,), unshuffle=(UNSHUFFLE,))
    upsampler = make_resampler_spec("PXSUpsample", 1, linear=(pointwise,))
    return (
        _make_coder_spec(f"{_VIDEO}Encoder3D", "down", resnets[0], downsampler, conv),
        _make_coder_spec(f"{_VIDEO}Decoder3D", "up", resnets[1], upsampler, conv),
    )


def _build_image_norm(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    return segment_rules.build_modulated_norm(builder, layer, builder.build_group_norm(layer.norm_layer, silu=False))


def _mark_started(cache: Any) -> bool:
    """Return whether this is a norm's first segment."""
    if is_first := cache.get("mean") is None and cache.get("var") is None:
        cache.update(mean=1, var=1)
    return is_first


def _build_group_norm(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    _mark_started({} if cache is None else cache)
    return builder.build_module(layer.norm_layer)


def _build_video_norm(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    norm = builder.build_group_norm(layer.norm_layer.norm_layer, silu=False)
    return segment_rules.build_modulated_norm(builder, layer, norm, _mark_started(cache["norm"]))


def _build_downsampler(builder: RuleBuilder, layer: Any, caches: Any) -> list[Step]:
    return segment_rules.build_downsampler(
        builder, layer, [layer.temporal_conv] if layer.temporal_compress else [], caches
    )


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    single_count = segment_rules.count_single_frames(cache)

    def double_frames(x: Tensor) -> Tensor:
        """The original leaves any segment of one frame as it is."""
        return x if x.shape[2] == 1 else resampling.double_frames(x, single_count)

    return segment_rules.build_upsampler(builder, layer, double_frames if layer.temporal_compress else None, cache)


def _get_level_caches(cache: Any, direction: str, index: int) -> tuple[Any, Any]:
    return cache[index], cache[index][direction]


def _build_image_decoder(builder: RuleBuilder, decoder: Any, cache: None) -> list[Step]:
    decoder.last_z_shape = builder.input[:, :, 0].shape
    return _RULES["KVAECachedDecoder3D"](builder, decoder, None)


_RULES: dict[str, rules.Rule] = {
    **dict.fromkeys(("KVAEEncoder2D", "KVAECachedEncoder3D"), make_coder_rule("down", _get_level_caches)),
    "KVAEDecoder2D": _build_image_decoder,
    "KVAECachedDecoder3D": make_coder_rule("up", _get_level_caches),
    **dict.fromkeys(("KVAEResnetBlock2D", "KVAECachedResnetBlock3D"), rules.build_resnet),
    "Conv2d": rules.build_conv2d,
    "GroupNorm": rules.build_group_norm,
    "KVAEDecoderSpatialNorm2D": _build_image_norm,
    "KVAEPXSDownsample": lambda builder, layer, cache: segment_rules.build_downsampler(builder, layer),
    "KVAEPXSUpsample": lambda builder, layer, cache: segment_rules.build_upsampler(builder, layer),
    "KVAECachedCausalConv3d": partial(segment_rules.build_causal_conv, "replicate"),
    "KVAECachedGroupNorm": _build_group_norm,
    "KVAECachedSpatialNorm3D": _build_video_norm,
    "KVAECachedPXSDownsample": _build_downsampler,
    "KVAECachedPXSUpsample": _build_upsampler,
}
_IMAGE_FAMILY = rules.Family(
    f"{MODULE_PREFIX}kvae.AutoencoderKLKVAE",
    *_make_image_specs(),
    _RULES,
    {"channels": 32, "ch_mult": (1, 2), "num_enc_blocks": 1, "num_dec_blocks": 1, "z_channels": 4},
    ((2, 3, 6, 8), (2, 4, 3, 4)),
    is_stateless=True,
    blend_axes=rules.IMAGE_BLEND_AXES,
)
_VIDEO_FAMILY = rules.Family(
    f"{MODULE_PREFIX}kvae_video.AutoencoderKLKVAEVideo",
    *_make_video_specs(),
    _RULES,
    {"ch": 32, "ch_mult": (1, 1, 2), "num_res_blocks": 1, "z_channels": 4, "temporal_compress_times": 2},
    ((1, 3, 5, 8, 12), (1, 4, 3, 2, 3)),
    partial(segment_rules.accepts_segment, "temporal_compress"),
    start_clip=lambda vae, name: getattr(vae, f"_make_{name}_cache")(),
    takes_cache=True,
)
PATCHES = (*_IMAGE_FAMILY.make_patches(), *_VIDEO_FAMILY.make_patches())
