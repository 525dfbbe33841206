"""The classes of LTX-Video and LTX-2, which differ in their norms and in where causality is set."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.hosts.diffusers.single_convs import LTX2_CONV, LTX_CONV
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_PATCH_SIZES = ("patch_size", "patch_size_t")


class CoderSpecs(NamedTuple):
    encoder: LayerSpec
    decoder: LayerSpec


def _count_channels(layer: Any) -> tuple[int, int]:
    """Return the output and input channels of a resampler's conv."""
    return get_tensor(get_child(layer, "conv.conv"), "weight").shape[:2]


def _check_stride(layer: Any) -> str | None:
    stride = layer.stride
    is_supported = len(stride) == 3 and stride[1] == stride[2] and stride[0] in (1, 2) and stride[1] >= 1
    return None if is_supported else f"has stride {stride}"


def _check_upsampler(layer: Any) -> str | None:
    out_channels, in_channels = _count_channels(layer)
    if layer.residual and math.prod(layer.stride) // layer.upscale_factor * in_channels != out_channels:
        return "has an upscale_factor that does not match conv"
    return _check_stride(layer)


def _check_downsampler(layer: Any) -> str | None:
    out_channels, in_channels = _count_channels(layer)
    if layer.group_size * out_channels != in_channels:
        return "has a group_size that does not match conv"
    return _check_stride(layer)


def _make_coder_specs(
    prefix: str, conv: LayerSpec, norm: LayerSpec, shortcut: LayerSpec, *coder_variables: str
) -> CoderSpecs:
    callable_conv = (allow_fallback(conv),)
    resnet = make_block_spec(
        f"{prefix}ResnetBlock3d",
        {
            **dict.fromkeys(("conv1", "conv2"), callable_conv),
            **dict.fromkeys(("norm1", "norm2"), (norm,)),
            "nonlinearity": (specs.SILU,),
            "dropout": (specs.DROPOUT,),
            "norm3": (specs.LAYER_NORM, None),
            "conv_shortcut": (allow_fallback(shortcut), None),
        },
        optional_tensors=("per_channel_scale1", "per_channel_scale2", "scale_shift_table"),
    )
    resnets = (specs.make_list_spec(resnet),)
    upsampler = make_block_spec(
        f"{prefix}Upsampler3d", {"conv": (conv,)}, _check_upsampler, ("stride", "residual", "upscale_factor")
    )
    downsampler = make_block_spec(
        f"{prefix}Downsampler3d", {"conv": (conv,)}, _check_downsampler, ("stride", "group_size")
    )
    down_children: dict[str, Choices] = {"resnets": resnets}
    strided = specs.make_conv_spec(specs.CONV3D, (3, 3, 3), stride=(2, 2, 2), padding=(0, 1, 1))
    down_children["downsamplers"] = (
        specs.make_list_spec(downsampler, replace(conv, children={"conv": (strided,)})),
        None,
    )
    down_blocks = specs.make_list_spec(
        make_block_spec(f"{prefix}DownBlock3D", down_children | {"conv_out": (resnet, None)}),
        make_block_spec(f"{prefix}095DownBlock3D", down_children),
    )
    # Fused code calls each `time_embedder`.
    up_block = make_block_spec(
        f"{prefix}UpBlock3d",
        {"conv_in": (resnet, None), "upsamplers": (specs.make_list_spec(upsampler), None), "resnets": resnets},
        variables=("time_embedder",),
    )
    children: dict[str, Choices] = {
        "conv_in": callable_conv,
        "mid_block": (make_block_spec(f"{prefix}MidBlock3d", {"resnets": resnets}, variables=("time_embedder",)),),
        "norm_out": (norm,),
        "conv_act": (specs.SILU,),
        "conv_out": callable_conv,
    }
    variables = (*_PATCH_SIZES, *coder_variables)
    return CoderSpecs(
        make_block_spec(f"{prefix}Encoder3d", children | {"down_blocks": (down_blocks,)}, variables=variables),
        make_block_spec(
            f"{prefix}Decoder3d",
            children | {"up_blocks": (specs.make_list_spec(up_block),)},
            variables=(*variables, "time_embedder"),
            optional_tensors=("timestep_scale_multiplier", "scale_shift_table"),
        ),
    )


_POINTWISE = specs.make_conv_spec(specs.CONV3D, (1, 1, 1))
LTX = _make_coder_specs(
    f"{MODULE_PREFIX}ltx.LTXVideo",
    LTX_CONV,
    LayerSpec("diffusers.models.normalization.RMSNorm", dict.fromkeys(("weight", "bias")), variables=("eps",)),
    replace(LTX_CONV, constants={"kernel_size": (1, 1, 1)}, children={"conv": (_POINTWISE,)}, check=None),
)
LTX2 = _make_coder_specs(
    f"{MODULE_PREFIX}ltx2.LTX2Video",
    LTX2_CONV,
    LayerSpec(f"{MODULE_PREFIX}ltx2.PerChannelRMSNorm", {"channel_dim": 1}, variables=("eps",)),
    _POINTWISE,
    "is_causal",
)
