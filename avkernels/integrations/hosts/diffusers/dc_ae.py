"""AutoencoderDC (Sana): residual blocks that end in an RMS norm, and EfficientViT blocks with linear attention."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.hosts.diffusers import rules
from avkernels.integrations.hosts.diffusers.common import AUTOENCODER_PACKAGE, allow_fallback, make_block_spec
from avkernels.integrations.hosts.diffusers.rules import CONV2D, POINTWISE2D, RuleBuilder, count_channels
from avkernels.integrations.hosts.diffusers.single_norms import RMS_NORM
from avkernels.integrations.vae import layers, resampling
from avkernels.integrations.vae import pixel_shuffle as shuffle
from avkernels.integrations.vae.coder import call_on_frames
from avkernels.integrations.vae.resampling import view_as_clip, view_as_rows
from avkernels.integrations.vae.steps import Step, add_skip, return_input
from avkernels.integrations.vae.voxel_layers import project_rows
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_tensor
from avkernels.ops.conv3d_relu import conv3d_silu
from avkernels.ops.vae_blocks import depthwise_conv, linear_attention

_MODULE = f"{AUTOENCODER_PACKAGE}autoencoder_dc"
_ATTENTION_PREFIX = "diffusers.models.attention_processor.SanaMultiscale"


def _check_depthwise(conv: Any) -> str | None:
    channels, group_size, rows, columns = get_tensor(conv, "weight").shape
    is_supported = (group_size, conv.groups, conv.padding) == (1, channels, (rows // 2,) * 2) and rows == columns
    return None if is_supported and rows % 2 else "is not a depthwise convolution that keeps the size"


def _check_attention(layer: Any) -> str | None:
    if not layer.to_q.weight.shape == layer.to_k.weight.shape == layer.to_v.weight.shape:
        return "has projections of different sizes"
    for scale in layer.to_qkv_multiscale:
        channels, group_size = count_channels(scale, "proj_out")
        if (group_size, scale.proj_out.groups * group_size) != (layer.attention_head_dim, channels):
            return "does not project each head separately"
    return None


def _check_downsampler(layer: Any) -> str | None:
    (out_channels, channels), factor = count_channels(layer, "conv"), 4 if layer.downsample else 1
    is_supported = layer.conv.stride == ((1, 1) if layer.downsample else (2, 2))
    is_supported &= not layer.shortcut or layer.group_size * factor * out_channels == 4 * channels
    return None if is_supported else "has a stride or a group_size that does not match its conv"


def _check_upsampler(layer: Any) -> str | None:
    (out_channels, channels), factor = count_channels(layer, "conv"), 4 if layer.interpolate else 1
    is_supported = not layer.shortcut or layer.repeats * channels == factor * out_channels
    return None if is_supported else "has repeats that do not match its conv"


def _check_encoder(encoder: Any) -> str | None:
    out_channels, channels = count_channels(encoder, "conv_out")
    is_supported = not encoder.out_shortcut or vars(encoder).get(_GROUP_SIZE, 0) * out_channels == channels
    return None if is_supported else f"has an {_GROUP_SIZE} that does not match conv_out"


def _check_decoder(decoder: Any) -> str | None:
    out_channels, channels = count_channels(decoder, "conv_in")
    is_supported = not decoder.in_shortcut or vars(decoder).get("in_shortcut_repeats", 0) * channels == out_channels
    return None if is_supported else "has in_shortcut_repeats that do not match conv_in"


def _remove_bias(spec: LayerSpec) -> LayerSpec:
    def check_layer(layer: Any) -> str | None:
        return "has a bias" if get_tensor(layer, "bias") is not None else spec.check and spec.check(layer)

    return replace(spec, check=check_layer)


_GROUP_SIZE = "out_shortcut_average_group_size"
_DEPTHWISE = replace(specs.make_conv_spec(specs.CONV2D, (3, 3), padding=..., groups=...), check=_check_depthwise)
_SCALE = LayerSpec(
    f"{_ATTENTION_PREFIX}AttentionProjection",
    children={
        "proj_in": (_DEPTHWISE,),
        "proj_out": (_remove_bias(specs.make_conv_spec(specs.CONV2D, (1, 1), groups=...)),),
    },
)
_ATTENTION = LayerSpec(
    f"{_ATTENTION_PREFIX}LinearAttention",
    {"norm_type": "rms_norm", "residual_connection": True},
    ("eps", "attention_head_dim"),
    children={
        "processor": (LayerSpec(f"{_ATTENTION_PREFIX}AttnProcessor2_0", methods=("__call__",)),),
        **dict.fromkeys(("to_q", "to_k", "to_v", "to_out"), (specs.LINEAR,)),
        "to_qkv_multiscale": (specs.make_list_spec(_SCALE),),
        "nonlinearity": (specs.RELU,),
        "norm_out": (RMS_NORM,),
    },
    check=_check_attention,
    is_block=True,
    methods=("__call__", "__getattr__", "apply_linear_attention", "apply_quadratic_attention"),
)
_GATED_CONV = make_block_spec(
    "diffusers.models.transformers.sana_transformer.GLUMBConv",
    {
        **dict.fromkeys(("conv_inverted", "conv_point"), (POINTWISE2D,)),
        "conv_depth": (_DEPTHWISE,),
        "nonlinearity": (specs.SILU,),
        "norm": (RMS_NORM,),
    },
    constants={"norm_type": "rms_norm", "residual_connection": True},
)
_BLOCKS = (
    make_block_spec(
        f"{_MODULE}.ResBlock",
        {"conv1": (CONV2D,), "nonlinearity": (specs.SILU,), "conv2": (CONV2D,), "norm": (RMS_NORM,)},
        constants={"norm_type": "rms_norm"},
    ),
    make_block_spec(f"{_MODULE}.EfficientViTBlock", {"attn": (_ATTENTION,), "conv_out": (_GATED_CONV,)}),
)
_DOWNSAMPLER = make_block_spec(
    f"{_MODULE}.DCDownBlock2d",
    {"conv": (specs.make_conv_spec(specs.CONV2D, (3, 3), padding=(1, 1), stride=...),)},
    _check_downsampler,
    ("downsample", "shortcut", "group_size"),
    constants={"factor": 2},
)
_UPSAMPLER = make_block_spec(
    f"{_MODULE}.DCUpBlock2d",
    {"conv": (CONV2D,)},
    _check_upsampler,
    ("interpolate", "shortcut", "repeats"),
    constants={"factor": 2, "interpolation_mode": "nearest"},
)
_ENCODER = make_block_spec(
    f"{_MODULE}.Encoder",
    {
        "conv_in": (allow_fallback(CONV2D), _DOWNSAMPLER),
        "down_blocks": (specs.make_list_spec(allow_fallback(specs.make_sequential_spec(*_BLOCKS, _DOWNSAMPLER))),),
        "conv_out": (CONV2D,),
    },
    _check_encoder,
    ("out_shortcut", _GROUP_SIZE),
)
_DECODER = make_block_spec(
    f"{_MODULE}.Decoder",
    {
        "conv_in": (CONV2D,),
        "up_blocks": (specs.make_list_spec(allow_fallback(specs.make_sequential_spec(*_BLOCKS, _UPSAMPLER))),),
        "norm_out": (RMS_NORM,),
        "conv_act": (specs.RELU, specs.SILU),
        "conv_out": (allow_fallback(CONV2D), _UPSAMPLER),
    },
    _check_decoder,
    ("in_shortcut", "in_shortcut_repeats"),
)


def _build_norm(builder: RuleBuilder, layer: Any, activation: str = "none") -> Any:
    vectors = {name: builder.load_tensor(layer, name) for name in ("weight", "bias")}
    return partial(resampling.normalize_voxels, vectors | {"eps": layer.eps, "activation": activation})


def _add_normalized(builder: RuleBuilder, norm: Any, first: Any, *others: Any) -> list[Step]:
    """Return the steps of `x + norm(layers(x))`."""
    last = Step(_build_norm(builder, norm), skip=return_input, layer_adds_skip=True)
    return [Step(first, save_count=1), *[Step(layer) for layer in others], last]


def _build_resnet(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    first, second = builder.get_filters(block.conv1), layers.Conv(builder.get_filters(block.conv2))
    return _add_normalized(builder, block.norm, lambda x: conv3d_silu(x, *layers.load_weights(first, x)), second)


def _convolve_depthwise(weights: layers.Weights, input_bias: Tensor | None, is_gated: bool, x: Tensor) -> Tensor:
    input_bias = None if input_bias is None else input_bias.to(x.device).to(x.dtype)
    y = depthwise_conv(x[:, :, 0].movedim(1, -1), *layers.load_weights(weights, x), input_bias, is_gated)
    return y[:, None].movedim(-1, 1)


def _build_gated_conv(builder: RuleBuilder, block: Any, cache: None) -> list[Step]:
    weight, bias = builder.get_weights(block.conv_inverted)
    depthwise = partial(_convolve_depthwise, builder.get_weights(block.conv_depth), bias, True)
    expand, project = layers.Pointwise((weight, None)), builder.build_pointwise(block.conv_point)
    return _add_normalized(builder, block.norm, expand, depthwise, project)


def _build_attention(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    """The host's quadratic form for few tokens computes the same function."""
    *inputs, output = [builder.get_weights(each) for each in (layer.to_q, layer.to_k, layer.to_v, layer.to_out)]
    scales = [(builder.get_weights(s.proj_in), builder.get_weights(s.proj_out)) for s in layer.to_qkv_multiscale]
    settings = layer.attention_head_dim, layer.eps

    def attend_pixels(x: Tensor) -> Tensor:
        qkv = project_rows(inputs, view_as_rows(x))
        results = [linear_attention(qkv, None, *settings)]
        for filters, projection in scales:
            rows = view_as_rows(_convolve_depthwise(filters, None, False, view_as_clip(qkv, x)))
            results.append(linear_attention(rows, layers.load_weights(projection, x)[0].flatten(1), *settings))
        return view_as_clip(project_rows([output], torch.cat(results, 2)), x)

    return _add_normalized(builder, layer.norm_out, attend_pixels)


def _build_downsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    weights = builder.get_filters(layer.conv)
    if layer.downsample and layer.shortcut:
        pack = Step(partial(shuffle.pack_clip, time=1, space=2), skip=return_input, layer_adds_skip=True)
        return [Step(layers.Conv(weights), save_count=1), pack]
    if layer.downsample:
        return [Step(layers.Conv(weights)), Step(lambda x: shuffle.pack_clip(x, None, 1, 2))]
    if layer.shortcut:
        return resampling.make_pooled_downsampler(weights, leading_padding=1)
    return [Step(partial(layers.halve_frame_size, weights, leading_padding=1))]


def _build_upsampler(builder: RuleBuilder, layer: Any, cache: None) -> list[Step]:
    weights = builder.get_filters(layer.conv)
    if layer.interpolate:
        (step,) = resampling.make_spread_upsampler(weights)
        return [step if layer.shortcut else Step(step.layer)]
    steps = [Step(layers.Conv(weights))]
    steps = add_skip(steps, partial(shuffle.repeat_channels, weights[0].shape[0])) if layer.shortcut else steps
    return [*steps, Step(lambda x: shuffle.unpack_clip(x, None, 1, 2))]


def _build_encoder(builder: RuleBuilder, encoder: Any, cache: None) -> list[Step]:
    head, shortcut = builder.build_module(encoder.conv_out), shuffle.average_channels
    head = add_skip(head, partial(shortcut, count_channels(encoder, "conv_out")[0])) if encoder.out_shortcut else head
    return builder.build_children(encoder, "conv_in down_blocks") + head


def _build_decoder(builder: RuleBuilder, decoder: Any, cache: None) -> list[Step]:
    stem, shortcut = builder.build_module(decoder.conv_in), shuffle.repeat_channels
    stem = add_skip(stem, partial(shortcut, count_channels(decoder, "conv_in")[0])) if decoder.in_shortcut else stem
    norm = _build_norm(builder, decoder.norm_out, "relu" if isinstance(decoder.conv_act, nn.ReLU) else "silu")
    blocks = builder.build_modules(*list(decoder.up_blocks)[::-1])
    return [*stem, *blocks, Step(norm), *builder.build_module(decoder.conv_out)]


_CODER_CONFIG = {
    "block_types": ("ResBlock", "EfficientViTBlock"),
    "block_out_channels": (4, 8),
    "layers_per_block": (1, 1),
    "qkv_multiscales": ((), (5,)),
}
PATCHES = rules.Family(
    f"{_MODULE}.AutoencoderDC",
    _ENCODER,
    _DECODER,
    {
        "Encoder": _build_encoder,
        "Decoder": _build_decoder,
        "Conv2d": rules.build_conv2d,
        "ResBlock": _build_resnet,
        "EfficientViTBlock": rules.make_sequence_rule("attn conv_out"),
        "SanaMultiscaleLinearAttention": _build_attention,
        "GLUMBConv": _build_gated_conv,
        "DCDownBlock2d": _build_downsampler,
        "DCUpBlock2d": _build_upsampler,
    },
    {f"{coder}_{name}": value for coder in ("encoder", "decoder") for name, value in _CODER_CONFIG.items()}
    | {"latent_channels": 4, "attention_head_dim": 4},
    ((2, 3, 6, 8), (2, 4, 3, 4)),
    make_adapter=lambda x: call_on_frames,
    is_stateless=True,
    blend_axes=rules.IMAGE_BLEND_AXES,
).make_patches()
