"""Kandinsky 6's super-resolution VAE: KVAE's structure with RMS norms and zero padding."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from avkernels.integrations.hosts.diffusers import rules, segment_rules
from avkernels.integrations.hosts.diffusers.common import AUTOENCODER_PACKAGE
from avkernels.integrations.hosts.diffusers.rules import RuleBuilder
from avkernels.integrations.vae import resampling
from avkernels.integrations.vae.norm_specs import make_unit_length_norm_spec
from avkernels.integrations.vae.steps import Step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec

_MODULE = f"{AUTOENCODER_PACKAGE}autoencoder_kandinsky6_sr"
_PREFIX, _SAFE_CONV = f"{_MODULE}.Kandinsky6SR", f"{_MODULE}.Kandinsky6SRSafeConv3d"


def _make_conv_spec(size: tuple[int, int, int], stride: int = 1) -> LayerSpec:
    conv_spec = segment_rules.make_causal_conv_spec(f"{_PREFIX}CausalConv3d", _SAFE_CONV, size, stride)
    return replace(conv_spec, constants={**conv_spec.constants, "time_stride": stride})


def _make_resampler_spec(name: str, stride: int, temporal_conv: LayerSpec, **children: Choices) -> LayerSpec:
    sizes = {"stride": (1, stride, stride), "kernel_size": (1, 3, 3)}
    children["spatial_conv"] = (rules.make_padded_conv_spec(_SAFE_CONV, (1, 3, 3), "zeros", **sizes),)
    children |= {"temporal_conv": (temporal_conv, None), "linear": (_POINTWISE,)}
    check = segment_rules.make_flag_check("compress_time")
    return LayerSpec(_PREFIX + name, variables=("compress_time",), children=children, check=check)


def _make_coder_spec(name: str, direction: str, norm: LayerSpec, resampler: LayerSpec) -> LayerSpec:
    resnet = segment_rules.make_resnet_spec(f"{_PREFIX}ResnetBlock3D", _CONV, norm, _POINTWISE)
    children: dict[str, Choices] = {"conv_in": (_CONV,), "norm_out": (norm,), "conv_out": (_CONV,)}
    return LayerSpec(
        _PREFIX + name, children=children | segment_rules.make_level_children(direction, resnet, resampler)
    )


_CONV, _POINTWISE = _make_conv_spec((3, 3, 3)), specs.make_conv_spec(_SAFE_CONV, (1, 1, 1), kernel_size=(1, 1, 1))
_NORM = replace(make_unit_length_norm_spec(f"{_MODULE}.Kandinsky6VAERMSNorm"), constants={}, tensors_or_zero=())
_SPATIAL_NORM = LayerSpec(
    f"{_PREFIX}SpatialNorm3D", children={"norm_layer": (_NORM,), "conv_y": (_POINTWISE,), "conv_b": (_POINTWISE,)}
)
_HALVING_CONVS = specs.make_sequence_spec(nn.ModuleList, *[(_make_conv_spec((2, 1, 1), stride),) for stride in (1, 2)])
_DOWNSAMPLER = _make_resampler_spec("Downsample", 2, _HALVING_CONVS, unshuffle=(segment_rules.UNSHUFFLE,))


def _build_norm(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    return rules.make_norm_step(replace(builder.build_unit_length_norm(layer), shift=None))


def _build_spatial_norm(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    is_first, cache["is_first_segment"] = bool(cache["is_first_segment"]), False
    norm = replace(builder.build_unit_length_norm(layer.norm_layer, silu=False), shift=None)
    return segment_rules.build_modulated_norm(builder, layer, norm, is_first)


def _build_downsampler(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    time_arguments = (list(layer.temporal_conv), cache["temporal_conv"]) if layer.compress_time else ((), ())
    return segment_rules.build_downsampler(builder, layer, *time_arguments)


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: Any) -> list[Step]:
    if not layer.compress_time:
        return segment_rules.build_upsampler(builder, layer)
    single_count = segment_rules.count_single_frames(cache["temporal_conv"])
    double_frames = partial(resampling.double_frames, single_count=single_count)
    return segment_rules.build_upsampler(builder, layer, double_frames, cache["temporal_conv"])


def _get_level_caches(cache: Any, direction: str, index: int) -> tuple[Any, Any]:
    return cache[direction][index]["block"], cache[direction][index][f"{direction}sample"]


PATCHES = rules.Family(
    f"{_PREFIX}VAE",
    _make_coder_spec("Encoder3D", "down", _NORM, _DOWNSAMPLER),
    _make_coder_spec("Decoder3D", "up", _SPATIAL_NORM, _make_resampler_spec("Upsample", 1, _make_conv_spec((3, 1, 1)))),
    {
        "Kandinsky6SREncoder3D": segment_rules.make_coder_rule("down", _get_level_caches),
        "Kandinsky6SRDecoder3D": segment_rules.make_coder_rule("up", _get_level_caches),
        "Kandinsky6SRCausalConv3d": partial(segment_rules.build_causal_conv, "zeros"),
        "Kandinsky6VAERMSNorm": _build_norm,
        "Kandinsky6SRSpatialNorm3D": _build_spatial_norm,
        "Kandinsky6SRResnetBlock3D": rules.build_resnet,
        "Kandinsky6SRDownsample": _build_downsampler,
        "Kandinsky6SRUpsample": _build_upsampler,
    },
    dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (4, 4, 8))
    | {"latent_channels": 4, "layers_per_block": 1, "temporal_compression_ratio": 2},
    ((1, 3, 5, 8, 12), (1, 4, 3, 2, 3)),
    partial(segment_rules.accepts_segment, "compress_time"),
    start_clip=lambda vae, name: getattr(vae, name).make_cache(),
    takes_cache=True,
).make_patches()
