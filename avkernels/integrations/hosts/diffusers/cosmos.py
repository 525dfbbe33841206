"""Cosmos: Haar wavelets around factorized convolutions.

Every GroupNorm spans one frame, so the steps pass (B * T, C, 1, H, W), and only the layers along time see clips.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.hosts.diffusers import rules
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, make_block_spec
from avkernels.integrations.hosts.diffusers.rules import RuleBuilder, make_sequence_rule
from avkernels.integrations.vae import layers, resampling
from avkernels.integrations.vae import pixel_shuffle as shuffle
from avkernels.integrations.vae.steps import Layer, Step, make_attention_block
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_PREFIX = f"{MODULE_PREFIX}cosmos.Cosmos"


def _make_conv_spec(size: tuple[int, ...], padding: int, stride: tuple[int, ...] = (1, 1, 1)) -> LayerSpec:
    pads = {"temporal_pad": size[0] - stride[0], "spatial_pad": (padding,) * 4, "pad_mode": "constant"}
    return specs.make_conv_spec(f"{_PREFIX}CausalConv3d", size, stride=stride, **pads)


def _make_resampler_spec(name: str, direction: str, convs: dict[str, LayerSpec]) -> LayerSpec:
    """`convs` has the keys "spatial" and "temporal", in the order of conv1 and conv2."""
    flags = tuple(f"{axis}_{direction}" for axis in convs)
    names = "conv1", "conv2", "conv3"

    def check_flags(layer: Any) -> str | None:
        expected = [*[bool(getattr(layer, flag)) for flag in flags], any(getattr(layer, flag) for flag in flags)]
        has_convs = [not isinstance(get_child(layer, name), nn.Identity) for name in names]
        return None if has_convs == expected else "has flags that do not match its convs"

    choices = [(spec, specs.IDENTITY) for spec in (*convs.values(), _POINTWISE)]
    return make_block_spec(_PREFIX + name, dict(zip(names, choices, strict=True)), check_flags, flags)


def _make_attention_spec(axis: str) -> LayerSpec:
    children: dict[str, Choices] = {
        "processor": (LayerSpec(f"{_PREFIX}{axis}AttentionProcessor2_0", methods=("__call__",)),),
        "norm": _NORM,
        **dict.fromkeys(("to_q", "to_k", "to_v"), (_POINTWISE,)),
        "to_out": (specs.make_sequence_spec(nn.ModuleList, (_POINTWISE,), (specs.DROPOUT,)),),
    }
    return LayerSpec(f"{_PREFIX}CausalAttention", {"num_attention_heads": 1}, children=children)


def _make_level_spec(name: str, extra_resnets: int, **resamplers: LayerSpec) -> LayerSpec:
    def check_lengths(block: Any) -> str | None:
        lengths = len(block.resnets) - extra_resnets, len(block.attentions), len(block.temp_attentions)
        has_gap = extra_resnets and any(layer is None for layer in (*block.attentions, *block.temp_attentions))
        return None if len(set(lengths)) == 1 and not has_gap else "does not have attentions for each resnet"

    children: dict[str, Choices] = {
        "resnets": (specs.make_list_spec(_RESNET),),
        "attentions": (specs.make_list_spec(_make_attention_spec("Spatial"), None),),
        "temp_attentions": (specs.make_list_spec(_make_attention_spec("Temporal"), None),),
        **{name: (specs.make_list_spec(spec), None) for name, spec in resamplers.items()},
    }
    return make_block_spec(_PREFIX + name, children, check_lengths)


def _make_wavelet_spec(name: str) -> LayerSpec:
    def check_wavelets(layer: Any) -> str | None:
        is_haar = layer.wavelets.shape == get_tensor(layer, "_arange").shape == (2,)
        return None if is_haar and layer.patch_size in (2, 4) else "has another patch size or wavelet length"

    variables = "patch_size", "_arange"
    return LayerSpec(_PREFIX + name, {"patch_method": "haar"}, variables, ("wavelets",), check=check_wavelets)


_POINTWISE, _SPACE_CONV, _TIME_CONV = map(_make_conv_spec, ((1, 1, 1), (1, 3, 3), (3, 1, 1)), (0, 1, 0))
_CONV = (make_block_spec(f"{_PREFIX}ConvProjection3d", {"conv_s": (_SPACE_CONV,), "conv_t": (_TIME_CONV,)}),)
_NORM = (LayerSpec(f"{_PREFIX}CausalGroupNorm", {"num_groups": 1}, children={"norm": (specs.GROUP_NORM,)}),)
_RESNET = make_block_spec(
    f"{_PREFIX}ResnetBlock3d",
    {"conv1": _CONV, "conv2": _CONV, "norm1": _NORM, "norm2": _NORM}
    | {"dropout": (specs.DROPOUT,), "conv_shortcut": (_POINTWISE, specs.IDENTITY)},
)
_STRIDED_CONVS = {
    "spatial": _make_conv_spec((1, 3, 3), 0, (1, 2, 2)),
    "temporal": _make_conv_spec((3, 1, 1), 0, (2, 1, 1)),
}
_DOWNSAMPLER = _make_resampler_spec("Downsample3d", "downsample", _STRIDED_CONVS)
_UPSAMPLER = _make_resampler_spec("Upsample3d", "upsample", {"temporal": _TIME_CONV, "spatial": _SPACE_CONV})
_CODER = {"conv_in": _CONV, "mid_block": (_make_level_spec("MidBlock3d", 1),), "norm_out": _NORM, "conv_out": _CONV}
_ENCODER = _CODER | {
    "down_blocks": (specs.make_list_spec(_make_level_spec("DownBlock3d", 0, downsamplers=_DOWNSAMPLER)),),
    "patch_embed": (_make_wavelet_spec("PatchEmbed3d"),),
}
_DECODER = _CODER | {
    "up_blocks": (specs.make_list_spec(_make_level_spec("UpBlock3d", 0, upsamplers=_UPSAMPLER)),),
    "unpatch_embed": (_make_wavelet_spec("Unpatcher3d"),),
}


def _split_frames(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(0, 1).unsqueeze(1).movedim(-1, 1)


def _join_frames(batch: int, x: Tensor) -> Tensor:
    return x.movedim(1, -1).unflatten(0, (batch, -1)).squeeze(2).movedim(-1, 1)


def _call_on_clips(batch: int, call: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    return _split_frames(call(*[None if x is None else _join_frames(batch, x) for x in tensors]))


def _call_on_host_clips(batch: int, call: Layer, x: Tensor) -> Tensor:
    return _split_frames(call(_join_frames(batch, x).contiguous()))


def _make_clip_step(builder: RuleBuilder, call: Callable[..., Tensor], **fields: Any) -> Step:
    return Step(partial(_call_on_clips, builder.input.shape[0], call), **fields)


def _build_conv(builder: RuleBuilder, conv: Any, cache: None) -> list[Step]:
    weights = builder.get_weights(conv)
    if weights[0].shape[3] == 3:
        return [Step(layers.Conv(weights))]
    return [_make_clip_step(builder, partial(resampling.convolve_frames, weights), layer_adds_skip=True)]


def _build_resnet(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    steps = builder.build_children(block, "norm1 conv1 norm2 conv2")
    return rules.make_residual(steps, builder.build_shortcut(block.conv_shortcut))


def _attend_along_time(attention: Layer, x: Tensor) -> Tensor:
    pixels = x.permute(0, 3, 4, 2, 1)
    sequences = layers.make_contiguous(pixels).flatten(0, 2)[:, :, None, None].movedim(-1, 1)
    attended = attention(sequences).movedim(1, -1).reshape(pixels.shape)
    return layers.make_contiguous(attended.movedim(3, 1)).movedim(-1, 1)


def _build_attention(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    linears = block.to_q, block.to_k, block.to_v, block.to_out[0]
    *projections, output = [builder.build_pointwise(layer) for layer in linears]
    attention: Layer = layers.Attention(projections, output, causal=True)
    if "Temporal" in type(block.processor).__name__:
        attention = _make_clip_step(builder, partial(_attend_along_time, attention)).layer
    return make_attention_block(builder.build_group_norm(block.norm.norm, silu=False), attention)


def _build_level(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    attentions = list(zip(block.attentions, block.temp_attentions, strict=True))
    groups = zip(block.resnets, [*attentions, ()], strict=False)
    steps = builder.build_modules(*[module for resnet, pair in groups for module in (resnet, *pair)])
    return steps + builder.build_children(block, "downsamplers upsamplers")


def _halve_frames(weights: layers.Weights, x: Tensor) -> Tensor:
    return resampling.convolve_frames(weights, x, resampling.average_frame_pairs(x, 1), stride=2)


def _double_frames(weights: layers.Weights, x: Tensor) -> Tensor:
    x = resampling.double_frames(x, 1)
    return resampling.convolve_frames(weights, x, x)


def _build_downsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    steps = resampling.make_pooled_downsampler(builder.get_weights(layer.conv1)) if layer.spatial_downsample else []
    if layer.temporal_downsample:
        steps.append(_make_clip_step(builder, partial(_halve_frames, builder.get_weights(layer.conv2))))
    return steps + builder.build_module(layer.conv3)


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    steps = resampling.make_spread_upsampler(builder.get_weights(layer.conv2)) if layer.spatial_upsample else []
    if layer.temporal_upsample:
        steps.insert(0, _make_clip_step(builder, partial(_double_frames, builder.get_weights(layer.conv1))))
    return steps + builder.build_module(layer.conv3)


def _make_wavelet_matrix(builder: RuleBuilder, layer: Any, colors: int, gain: float) -> Tensor:
    """Return all levels of the transform as one matrix, from a patch's (color, T, H, W) to its coefficients."""
    taps = builder.load_tensor(layer, "wavelets").to(builder.precision.result).double()
    signs = torch.pow(-1, builder.load_tensor(layer, "_arange"))  # FX would emit `(-1) ** x` without its parentheses
    bands = torch.stack([taps.flip(0), taps * signs])
    level = gain * torch.einsum("at,bh,cw->abcthw", bands, bands, bands).reshape(8, 1, 2, 2, 2)
    matrix = torch.eye(colors, dtype=taps.dtype, device=taps.device)[:, :, None, None, None]
    for _ in range(int(math.log2(layer.patch_size))):
        matrix = torch.kron(level, matrix)
    return matrix.flatten(1).to(builder.precision.compute)


def _build_encoder(builder: RuleBuilder, encoder: Any, cache: None) -> list[Step]:
    size = encoder.patch_embed.patch_size
    matrix = _make_wavelet_matrix(builder, encoder.patch_embed, builder.input.shape[1], 8**-0.5)

    def transform_patches(x: Tensor) -> Tensor:
        patches = shuffle.pack_clip(x, None, size, size, size - 1)
        return _split_frames(layers.Pointwise((matrix, None))(patches))

    steps = builder.build_children(encoder, "conv_in down_blocks mid_block norm_out conv_out")
    return [Step(transform_patches), *steps, Step(partial(_join_frames, builder.input.shape[0]))]


def _build_decoder(builder: RuleBuilder, decoder: Any, cache: None) -> list[Step]:
    layer, batch = decoder.unpatch_embed, builder.input.shape[0]

    def invert_patches(x: Tensor) -> Tensor:
        size = layer.patch_size
        matrix = _make_wavelet_matrix(builder, layer, x.shape[1] // size**3, 8**0.5)
        return shuffle.unpack_clip(
            layers.Pointwise((matrix.T, None))(_join_frames(batch, x)), None, size, size, size - 1
        )

    steps = builder.build_children(decoder, "conv_in mid_block up_blocks norm_out conv_out")
    return [Step(_split_frames), *steps, Step(invert_patches)]


def _accepts_input(coder: Any, x: Tensor, cache: None) -> bool:
    """The original pads any other size."""
    if (patch_embed := get_child(coder, "patch_embed")) is None:
        return True
    multiple = patch_embed.patch_size << rules.count_flagged_layers(coder, "spatial_downsample")
    return (x.shape[2] - 1) % patch_embed.patch_size == x.shape[3] % multiple == x.shape[4] % multiple == 0


PATCHES = rules.Family(
    f"{MODULE_PREFIX}cosmos.AutoencoderKLCosmos",
    make_block_spec(f"{_PREFIX}Encoder3d", _ENCODER),
    make_block_spec(f"{_PREFIX}Decoder3d", _DECODER),
    {
        "CosmosEncoder3d": _build_encoder,
        "CosmosDecoder3d": _build_decoder,
        "Identity": make_sequence_rule(""),
        "GroupNorm": rules.build_group_norm,
        "CosmosCausalGroupNorm": make_sequence_rule("norm"),
        "CosmosCausalConv3d": _build_conv,
        "CosmosConvProjection3d": make_sequence_rule("conv_s conv_t"),
        "CosmosResnetBlock3d": _build_resnet,
        "CosmosCausalAttention": _build_attention,
        **dict.fromkeys(("CosmosDownBlock3d", "CosmosMidBlock3d", "CosmosUpBlock3d"), _build_level),
        "CosmosDownsample3d": _build_downsampler,
        "CosmosUpsample3d": _build_upsampler,
    },
    dict.fromkeys(("encoder_block_out_channels", "decode_block_out_channels"), (4, 8, 8, 8))
    | {"latent_channels": 4, "num_layers": 1},
    ((2, 3, 9, 16, 24), (2, 4, 2, 2, 3)),
    _accepts_input,
    lambda x: partial(_call_on_host_clips, x.shape[0]),
    is_stateless=True,
).make_patches()
