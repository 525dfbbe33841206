"""Magvit (EasyAnimate). Its coders take a few frames in each call, and each conv keeps its last two on the module."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.hosts.diffusers import common, rules
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.hosts.diffusers.rules import RuleBuilder, make_sequence_rule
from avkernels.integrations.hosts.diffusers.single_layers import MAGVIT_CONV, make_magvit_conv_spec
from avkernels.integrations.vae import layers, resampling
from avkernels.integrations.vae.frame_norms import make_frame_norm_step
from avkernels.integrations.vae.resampling import HostFrameCache
from avkernels.integrations.vae.steps import Layer, Step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec

_PREFIX = f"{MODULE_PREFIX}magvit.EasyAnimate"
_CACHE_NAME = "prev_features"


def _check_downsampler(layer: Any) -> str | None:
    is_supported = layer.conv.stride == (1, 2, 2) and layer.conv.t_stride == 1
    return None if is_supported or (layer.conv.stride, layer.conv.t_stride) == ((2, 2, 2), 2) else "has another stride"


def _check_mid_block(block: Any) -> str | None:
    return None if len(block.convs) else "is empty"


_CONV, _NORM = (allow_fallback(MAGVIT_CONV),), (specs.GROUP_NORM,)
_RESNET = make_block_spec(
    f"{_PREFIX}ResidualBlock3D",
    {"conv1": _CONV, "conv2": _CONV, "norm1": _NORM, "norm2": _NORM}
    | {"nonlinearity": (specs.SILU,), "dropout": (specs.DROPOUT,)}
    | {"shortcut": (allow_fallback(specs.make_conv_spec(specs.CONV3D, (1, 1, 1))), specs.IDENTITY)},
    variables=("spatial_group_norm",),
    constants={"output_scale_factor": 1},
)
_STRIDED_CONV = make_magvit_conv_spec(stride=..., t_stride=...)
_DOWNSAMPLER = make_block_spec(f"{_PREFIX}Downsampler3D", {"conv": (_STRIDED_CONV,)}, _check_downsampler)
_UPSAMPLER = make_block_spec(
    f"{_PREFIX}Upsampler3D", {"conv": (MAGVIT_CONV,)}, None, ("temporal_upsample", "spatial_group_norm", _CACHE_NAME)
)
_RESNETS: dict[str, Choices] = {"convs": (specs.make_list_spec(_RESNET),)}


def _make_coder_spec(name: str, direction: str, block: str, resampler: LayerSpec) -> LayerSpec:
    level = make_block_spec(_PREFIX + block, _RESNETS | {f"{direction}sampler": (resampler, None)})
    children = common.make_coder_children(_CONV, make_block_spec(f"{_PREFIX}MidBlock3d", _RESNETS, _check_mid_block))
    children[f"{direction}_blocks"] = (specs.make_list_spec(level),)
    return make_block_spec(_PREFIX + name, children, variables=("spatial_group_norm",))


def _make_cache(builder: RuleBuilder, conv: Any, copy_frames: Layer, index: slice) -> HostFrameCache:
    return HostFrameCache(None, vars(conv), _CACHE_NAME, builder.precision.result, copy_frames, index)


def _build_conv(builder: RuleBuilder, conv: Any, cache: None) -> list[Step]:
    frame_cache = _make_cache(builder, conv, torch.clone, slice(None))
    return [Step(layers.Conv(builder.get_weights(conv), "replicate", cache=frame_cache, space_pad="zeros"))]


def _build_norm_and_conv(builder: RuleBuilder, parent: Any, norm_layer: Any, conv: Any) -> Step:
    norm, (step,) = builder.build_group_norm(norm_layer), builder.build_module(conv)
    if parent.spatial_group_norm:
        return make_frame_norm_step(step.layer, norm, builder.precision)
    return step._replace(norm=norm)


def _build_resnet(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    pairs = (block.norm1, block.conv1), (block.norm2, block.conv2)
    steps = [_build_norm_and_conv(builder, block, *pair) for pair in pairs]
    return rules.make_residual(steps, builder.build_shortcut(block.shortcut))


def _build_downsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    weights, stride = builder.get_weights(layer.conv), layer.conv.t_stride
    frame_cache = _make_cache(builder, layer.conv, partial(resampling.pad_frames, "zeros", 0), slice(-1))

    def downsample_chunk(x: Tensor) -> Tensor:
        """The strided conv takes no cache, so it runs on earlier frames too, whose outputs are dropped."""
        if (previous := frame_cache.update_frames(x)) is not None:
            x = torch.cat([previous[:, :, stride - 1 :].movedim(1, -1), x.movedim(1, -1)], 1).movedim(-1, 1)
        y = layers.halve_frame_size(weights, x, time_pad="replicate", time_stride=stride)
        return y if previous is None else y[:, :, 2 // stride :].contiguous(memory_format=layers.CHANNELS_LAST)

    return [Step(downsample_chunk)]


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    weights = builder.get_weights(layer.conv)
    upsample = partial(resampling.spread_voxels, weights[0].shape[1])
    frame_cache = _make_cache(builder, layer.conv, upsample, slice(None, None, 2))
    conv = Step(layers.Conv(weights, "replicate", "space", frame_cache, "zeros"))

    def resample_time(x: Tensor) -> Tensor:
        if layer.prev_features is None:
            layer.prev_features = x.to(builder.precision.result)
            return x
        return resampling.double_frames(x) if layer.spatial_group_norm else resampling.interpolate_frames(x)

    return [conv, Step(resample_time)] if layer.temporal_upsample else [conv]


def _make_coder_rule(paths: str) -> rules.Rule:
    def build_coder(builder: RuleBuilder, coder: Any, cache: None) -> list[Step]:
        head = _build_norm_and_conv(builder, coder, coder.conv_norm_out, coder.conv_out)
        return [*builder.build_children(coder, paths), head]

    return build_coder


def _accepts_input(coder: Any, x: Tensor, cache: None) -> bool:
    """The caches must be plain pairs of frames without gradients, and no chunk may shrink to nothing."""
    strides, is_first = 1, True
    for layer in coder.modules():
        if "t_stride" in (state := vars(layer)):
            strides *= state["t_stride"]
            if (frames := state.get(_CACHE_NAME)) is not None:
                is_first = False
                if type(frames) is not Tensor or frames.shape[2:3] != (2,) or frames.requires_grad:
                    return False
    return is_first or x.shape[2] >= strides


PATCHES = rules.Family(
    f"{MODULE_PREFIX}magvit.AutoencoderKLMagvit",
    _make_coder_spec("Encoder", "down", "DownBlock3D", _DOWNSAMPLER),
    _make_coder_spec("Decoder", "up", "UpBlock3d", _UPSAMPLER),
    {
        "EasyAnimateEncoder": _make_coder_rule("conv_in down_blocks mid_block"),
        "EasyAnimateDecoder": _make_coder_rule("conv_in mid_block up_blocks"),
        "EasyAnimateCausalConv3d": _build_conv,
        "EasyAnimateResidualBlock3D": _build_resnet,
        "EasyAnimateDownBlock3D": make_sequence_rule("convs downsampler"),
        "EasyAnimateMidBlock3d": make_sequence_rule("convs"),
        "EasyAnimateUpBlock3d": make_sequence_rule("convs upsampler"),
        "EasyAnimateDownsampler3D": _build_downsampler,
        "EasyAnimateUpsampler3D": _build_upsampler,
    },
    {"latent_channels": 4, "block_out_channels": (4, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2},
    ((1, 3, 5, 16, 24), (1, 4, 2, 2, 3)),
    _accepts_input,
    start_clip=lambda vae, name: vae._clear_conv_cache(),
    blend_axes=common.VIDEO_BLEND_AXES,
).make_patches()
