"""HunyuanImage 2.1: GroupNorm, and resampling that moves values between channels and pixels."""

from functools import partial
from typing import Any

from avkernels.integrations.hosts.diffusers import common, rules
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.hosts.diffusers.hunyuan_video15 import make_spatial_upsampler
from avkernels.integrations.hosts.diffusers.rules import CONV2D, POINTWISE2D, RuleBuilder, count_channels
from avkernels.integrations.vae import layers
from avkernels.integrations.vae import pixel_shuffle as shuffle
from avkernels.integrations.vae.coder import call_on_frames
from avkernels.integrations.vae.steps import Step, add_skip, make_attention_block
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec

_PREFIX = f"{MODULE_PREFIX}hunyuanimage.HunyuanImage"


def _make_shortcut_spec(name: str, children: dict[str, Choices], conv_name: str, ratio: str) -> LayerSpec:
    """A module with a shortcut around `conv_name`. The attribute `ratio` must match that conv's channel counts."""

    def check_ratio(layer: Any) -> str | None:
        larger, smaller = count_channels(layer, conv_name)[:: -1 if ratio == "group_size" else 1]
        return None if getattr(layer, ratio) * smaller == larger else f"has a {ratio} that does not match {conv_name}"

    return make_block_spec(_PREFIX + name, children | {conv_name: (CONV2D,)}, check_ratio, (ratio,))


_CONV, _NORM = (allow_fallback(CONV2D),), (specs.GROUP_NORM,)
# The original applies a conv_shortcut to the block's output, where it cannot fit.
_RESNET = make_block_spec(
    f"{_PREFIX}ResnetBlock",
    {"conv1": _CONV, "conv2": _CONV, "norm1": _NORM, "norm2": _NORM}
    | {"nonlinearity": (specs.SILU,), "conv_shortcut": (None,)},
)
_PROJECTIONS = ("to_q", "to_k", "to_v", "proj")
_ATTENTION = make_block_spec(
    f"{_PREFIX}AttentionBlock", {"norm": _NORM, **dict.fromkeys(_PROJECTIONS, (allow_fallback(POINTWISE2D),))}
)
_CODER: dict[str, Choices] = {
    "conv_in": _CONV,
    "mid_block": (common.make_mid_block_spec(f"{_PREFIX}MidBlock", _RESNET, _ATTENTION),),
    "norm_out": _NORM,
    "nonlinearity": (specs.SILU,),
    "conv_out": _CONV,
}
_DOWN_BLOCKS = specs.make_list_spec(_RESNET, _make_shortcut_spec("Downsample", {}, "conv", "group_size"))
_UP_BLOCKS = specs.make_list_spec(_RESNET, _make_shortcut_spec("Upsample", {}, "conv", "repeats"))


def _build_attention(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    *projections, output = [builder.build_pointwise(getattr(block, name)) for name in _PROJECTIONS]
    attention = layers.Attention(projections, output, causal=False)
    return make_attention_block(builder.build_group_norm(block.norm, silu=False), attention)


def _build_mid_block(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    pairs = zip([None, *block.attentions], block.resnets, strict=True)
    return builder.build_modules(*[module for pair in pairs for module in pair])


def _add_averaged_input(builder: RuleBuilder, parent: Any, paths: str) -> list[Step]:
    channels = count_channels(parent, paths.split()[-1])[0]
    return add_skip(builder.build_children(parent, paths), partial(shuffle.average_channels, channels))


def _build_downsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    """The shortcut is rearranged as the conv's output is, so the conv can add it."""
    return [*_add_averaged_input(builder, layer, "conv"), Step(partial(shuffle.move_to_channels, frames=1))]


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    return make_spatial_upsampler(builder.build_module(layer.conv)[0], count_channels(layer, "conv")[0])


def _build_encoder(builder: RuleBuilder, encoder: Any, cache: None) -> list[Step]:
    steps = builder.build_children(encoder, "conv_in down_blocks mid_block")
    return steps + _add_averaged_input(builder, encoder, "norm_out conv_out")


def _build_decoder(builder: RuleBuilder, decoder: Any, cache: None) -> list[Step]:
    shortcut = partial(shuffle.repeat_channels, count_channels(decoder, "conv_in")[0])
    stem = add_skip(builder.build_module(decoder.conv_in), shortcut)
    return stem + builder.build_children(decoder, "mid_block up_blocks norm_out conv_out")


PATCHES = rules.Family(
    f"{MODULE_PREFIX}hunyuanimage.AutoencoderKLHunyuanImage",
    _make_shortcut_spec("Encoder2D", _CODER | {"down_blocks": (_DOWN_BLOCKS,)}, "conv_out", "group_size"),
    _make_shortcut_spec("Decoder2D", _CODER | {"up_blocks": (_UP_BLOCKS,)}, "conv_in", "repeat"),
    {
        "HunyuanImageEncoder2D": _build_encoder,
        "HunyuanImageDecoder2D": _build_decoder,
        "Conv2d": rules.build_conv2d,
        "GroupNorm": rules.build_group_norm,
        "HunyuanImageResnetBlock": rules.build_resnet,
        "HunyuanImageAttentionBlock": _build_attention,
        "HunyuanImageMidBlock": _build_mid_block,
        "HunyuanImageDownsample": _build_downsampler,
        "HunyuanImageUpsample": _build_upsampler,
    },
    {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": (32, 64)}
    | {"layers_per_block": 1, "spatial_compression_ratio": 2, "sample_size": 8},
    ((2, 3, 6, 8), (2, 4, 3, 4)),
    make_adapter=lambda x: call_on_frames,
    is_stateless=True,
    blend_axes=rules.IMAGE_BLEND_AXES,
).make_patches()
