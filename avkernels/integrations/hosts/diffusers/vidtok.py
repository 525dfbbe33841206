"""Causal VidTok: LayerNorm, and residual blocks that alternate between frames and time.

The rules cover a clip's first chunk, which is all of it without tiling. They leave the caches that a later chunk reads.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.call_replay import describe_call
from avkernels.integrations.hosts.diffusers import common, rules
from avkernels.integrations.hosts.diffusers.common import AUTOENCODER_PACKAGE, make_block_spec
from avkernels.integrations.hosts.diffusers.rules import CONV2D, POINTWISE2D, RuleBuilder
from avkernels.integrations.hosts.diffusers.segment_rules import make_resnet_spec
from avkernels.integrations.registry import Context, Patch
from avkernels.integrations.vae import layers, resampling
from avkernels.integrations.vae.frame_cache import KeyedFrameCache, copy_last_frames
from avkernels.integrations.vae.steps import Layer, Step, return_input
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path

_PREFIX = f"{AUTOENCODER_PACKAGE}autoencoder_vidtok.VidTok"
_CACHE_NAME = "causal_cache"
_FIRST_CHUNK = {"is_first_chunk": True, "cache_offset": 0}


def _make_conv_spec(size: int, stride: int = 1) -> LayerSpec:
    pads = {"time_pad": size - stride, "spatial_padding": (*[size // 2] * 4, 0, 0), "pad_mode": "constant"}
    conv = specs.make_conv_spec(specs.CONV3D, (size,) * 3, stride=(stride, 1, 1))
    return LayerSpec(f"{_PREFIX}CausalConv3d", pads | _FIRST_CHUNK, (_CACHE_NAME,), children={"conv": (conv,)})


def _make_resnet_spec(conv: LayerSpec, pointwise: LayerSpec | None) -> LayerSpec:
    children = {"nonlinearity": (specs.SILU,), "dropout": (specs.DROPOUT,), "nin_shortcut": (pointwise, None)}
    constants = {"use_conv_shortcut": False}
    return make_resnet_spec(f"{_PREFIX}ResnetBlock", conv, _NORM, POINTWISE2D, children=children, constants=constants)


def _make_time_resampler_spec(name: str, children: dict[str, Choices], *variables: str, **constants: Any) -> LayerSpec:
    def check_layer(layer: Any) -> str | None:
        return None if layer.mix_factor.shape == (1,) else "has a mix_factor of another shape than (1,)"

    constants |= {"is_causal": True, "is_first_chunk": True}
    variables = (*variables, _CACHE_NAME)
    return LayerSpec(_PREFIX + name, constants, variables, ("mix_factor",), children=children, check=check_layer)


def _make_coder_spec(name: str, direction: str, resampler: LayerSpec, time_resampler: LayerSpec) -> LayerSpec:
    def make_levels(resnet: LayerSpec, resampler: LayerSpec) -> Choices:
        children = {"block": (specs.make_list_spec(resnet),), f"{direction}sample": (resampler, None)}
        return (specs.make_list_spec(rules.make_container_spec(**children, attn=(rules.EMPTY_LIST,))),)

    def check_levels(coder: Any) -> str | None:
        spatial, temporal = (getattr(coder, f"{axis}_{direction[0]}s") for axis in ("spatial", "tempo"))
        block_count, indices = coder.num_res_blocks + (direction == "up"), range(coder.num_resolutions)
        for path, resampled in ((direction, spatial), (f"{direction}_temporal", [i for i in temporal if i in spatial])):
            levels = get_child(coder, path)
            actual = [(len(level.block), get_child(level, f"{direction}sample") is not None) for level in levels]
            if actual != [(block_count, index in resampled) for index in indices]:
                return f"has levels in {path} that do not match its attributes"
        return None

    resnet = _make_resnet_spec(_CONV, None)
    children: dict[str, Choices] = {
        "conv_in": (_CONV,),
        direction: make_levels(_make_resnet_spec(CONV2D, POINTWISE2D), resampler),
        f"{direction}_temporal": make_levels(_make_resnet_spec(_TIME_CONV, None), time_resampler),
        "mid": (rules.make_container_spec(block_1=(resnet,), attn_1=(_ATTENTION,), block_2=(resnet,)),),
        "norm_out": (_NORM,),
        "nonlinearity": (specs.SILU,),
        "conv_out": (_CONV,),
    }
    variables = "num_resolutions", "num_res_blocks", f"spatial_{direction[0]}s", f"tempo_{direction[0]}s"
    return make_block_spec(_PREFIX + name, children, check_levels, variables)


_CONV = _make_conv_spec(3)
_TIME_CONV = LayerSpec(
    f"{_PREFIX}CausalConv1d",
    {"time_pad": 2} | _FIRST_CHUNK,
    (_CACHE_NAME,),
    children={"conv": (specs.make_conv_spec(get_class_path(nn.Conv1d), (3,)),)},
)
_NORM = LayerSpec(f"{_PREFIX}LayerNorm", children={"norm": (specs.WEIGHTED_LAYER_NORM,)})
_PROJECTIONS = ("q", "k", "v", "proj_out")
_ATTENTION = LayerSpec(
    f"{_PREFIX}AttnBlock", children={"norm": (_NORM,), **dict.fromkeys(_PROJECTIONS, (_make_conv_spec(1),))}
)
_POOL = LayerSpec(
    get_class_path(nn.AvgPool3d),
    {"kernel_size": (3, 1, 1), "stride": (2, 1, 1), "padding": 0, "ceil_mode": False, "divisor_override": None},
    ("count_include_pad",),
)
_ENCODER = _make_coder_spec(
    "Encoder3D",
    "down",
    LayerSpec(
        f"{_PREFIX}Downsample2D", children={"conv": (specs.make_conv_spec(specs.CONV2D, (3, 3), stride=(2, 2)),)}
    ),
    _make_time_resampler_spec("Downsample3D", {"conv": (_make_conv_spec(3, 2),), "avg_pool": (_POOL,)}),
)
_TIME_UPSAMPLER = _make_time_resampler_spec(
    "Upsample3D", {"conv": (_CONV,)}, "num_temp_upsample", enable_cached=True, interpolation_mode="trilinear"
)
_DECODER = _make_coder_spec(
    "Decoder3D", "up", LayerSpec(f"{_PREFIX}Upsample2D", children={"conv": (CONV2D,)}), _TIME_UPSAMPLER
)


def _store_frames(builder: RuleBuilder, layer: Any, frames: Tensor) -> None:
    layer.causal_cache = frames.to(builder.precision.result, copy=True)


def _build_norm(builder: RuleBuilder, layer: Any, cache: None, activation: str = "silu") -> list[Step]:
    options = {name: builder.load_tensor(layer.norm, name) for name in ("weight", "bias")}
    options |= {"eps": layer.norm.eps, "is_centred": True, "activation": activation}
    return rules.make_norm_step(None, partial(resampling.normalize_voxels, options))


def _build_conv(builder: RuleBuilder, wrapper: Any, cache: None) -> list[Step]:
    frame_cache = KeyedFrameCache(None, vars(wrapper), _CACHE_NAME, builder.precision.result)
    return [Step(layers.Conv(builder.get_weights(wrapper.conv), "replicate", cache=frame_cache, space_pad="zeros"))]


def _build_time_conv(builder: RuleBuilder, wrapper: Any, cache: None) -> list[Step]:
    weights = builder.get_weights(wrapper.conv)

    def convolve_frames(x: Tensor, residual: Tensor | None) -> Tensor:
        frames = copy_last_frames(None, x).to(builder.precision.result)
        wrapper.causal_cache = frames.permute(0, 3, 4, 1, 2).flatten(0, 2)
        return resampling.convolve_frames(weights, x, residual)

    return [Step(convolve_frames, layer_adds_skip=True)]


def _build_projection(builder: RuleBuilder, wrapper: Any) -> Layer:
    project = builder.build_pointwise(wrapper.conv)

    def project_voxels(x: Tensor) -> Tensor:
        _store_frames(builder, wrapper, x[:, :, :0])
        return project(x)

    return project_voxels


def _build_attention(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    *projections, output = [_build_projection(builder, getattr(block, name)) for name in _PROJECTIONS]
    (norm,) = _build_norm(builder, block.norm, None, "none")
    return [Step(layers.Attention(projections, output, False), None, 1, return_input, activation=norm.activation)]


def _make_time_resampler_rule(
    resample: Callable[[RuleBuilder, Any, Layer, Tensor], tuple[Tensor, Tensor]],
) -> rules.Rule:
    """`resample(builder, layer, conv, x)` returns the conv's branch and the other."""

    def build_resampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
        (conv,), mix_factor = builder.build_module(layer.conv), builder.load_tensor(layer, "mix_factor")
        share = mix_factor.to(builder.precision.result).sigmoid().to(builder.precision.compute)
        return [Step(lambda x: torch.lerp(*resample(builder, layer, conv.layer, x), share))]

    return build_resampler


def _halve_frames(builder: RuleBuilder, layer: Any, conv: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    _store_frames(builder, layer, x[:, :, -1:])
    padded = layers.prepend_first_frame(x, 1).movedim(1, -1)
    means = padded.unfold(1, 3, 2).movedim(-1, 2).mean(2).movedim(-1, 1)
    return conv(x)[:, :, 1::2], means


def _double_frames(builder: RuleBuilder, layer: Any, conv: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    """The first frames are interpolated apart from the others."""
    _store_frames(builder, layer, x[:, :, -layer.num_temp_upsample :])
    parts = [part for part in x.tensor_split([layer.num_temp_upsample], 2) if part.shape[2]]
    x = resampling.interpolate_frames(*parts)
    return conv(x), x


def _build_coder(direction: str, builder: RuleBuilder, coder: Any, cache: None) -> list[Step]:
    levels = []
    for pair in zip(get_child(coder, direction), get_child(coder, f"{direction}_temporal"), strict=True):
        blocks = [block for blocks in zip(pair[0].block, pair[1].block, strict=True) for block in blocks]
        levels.append(builder.build_modules(*blocks, *[get_child(level, f"{direction}sample") for level in pair]))
    stem, head = [builder.build_children(coder, paths) for paths in ("conv_in", "norm_out conv_out")]
    mid = builder.build_children(coder.mid, "block_1 attn_1 block_2")
    return rules.join_steps(stem, *([*levels, mid] if direction == "down" else [mid, *levels[::-1]]), head)


def _build_downsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    return [Step(partial(layers.halve_frame_size, builder.get_filters(layer.conv)))]


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    return [Step(layers.Conv(builder.get_filters(layer.conv), upsample="space"))]


def _accepts_input(coder: Any, x: Tensor, cache: None) -> bool:
    """No clip may shrink to nothing."""
    return x.shape[2] >> rules.count_flagged_layers(coder, "time_pad", 1) > 0


def _list_cache_owners(coder: Any) -> list[dict[str, Any]]:
    return [vars(layer) for layer in coder.modules() if _CACHE_NAME in vars(layer)]


def _add_replay(patch: Patch) -> Patch:
    """A first chunk only writes the caches, so a recording returns them with its output."""
    if (method := patch.methods.get("forward")) is None:
        return patch

    def record_call(context: Context, coder: Any, coder_input: Tensor) -> Any:
        run = partial(method.run, context, coder, coder_input)
        if (call := describe_call(coder, ((coder_input,), {}))) is None:
            return run()
        return call.run_and_record(context, lambda: (run(), [s[_CACHE_NAME] for s in _list_cache_owners(coder)]))[0]

    def replay_call(coder: Any, *args: Any, **kwargs: Any) -> Any:
        call = describe_call(coder, (args, kwargs))
        if call is None or (result := call.replay_launches()) is NotImplemented:
            return NotImplemented
        for state, frames in zip(_list_cache_owners(coder), result[1], strict=True):
            state[_CACHE_NAME] = frames
        return result[0]

    return replace(patch, methods={"forward": replace(method, run=record_call, shortcut=replay_call)})


_FAMILY = rules.Family(
    f"{AUTOENCODER_PACKAGE}autoencoder_vidtok.AutoencoderVidTok",
    _ENCODER,
    _DECODER,
    {
        "VidTokEncoder3D": partial(_build_coder, "down"),
        "VidTokDecoder3D": partial(_build_coder, "up"),
        "Conv2d": rules.build_conv2d,
        "VidTokCausalConv3d": _build_conv,
        "VidTokCausalConv1d": _build_time_conv,
        "VidTokLayerNorm": _build_norm,
        "VidTokResnetBlock": rules.build_resnet,
        "VidTokAttnBlock": _build_attention,
        "VidTokDownsample2D": _build_downsampler,
        "VidTokUpsample2D": _build_upsampler,
        "VidTokDownsample3D": _make_time_resampler_rule(_halve_frames),
        "VidTokUpsample3D": _make_time_resampler_rule(_double_frames),
    },
    {"ch": 4, "ch_mult": [1, 2, 2], "num_res_blocks": 1},
    ((2, 3, 8, 8, 12), (2, 4, 3, 2, 3)),
    _accepts_input,
    blend_axes=common.VIDEO_BLEND_AXES,
)
PATCHES = [_add_replay(patch) for patch in _FAMILY.make_patches()]
