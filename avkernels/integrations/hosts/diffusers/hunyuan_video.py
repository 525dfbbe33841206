"""HunyuanVideo: GroupNorm over each tile, nearest upsampling and strided downsampling."""

import functools
from typing import Any

from torch import Tensor

from avkernels.integrations.hosts.diffusers import common, hunyuan_common
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_mid_block_spec
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.steps import Layer, Step
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec

_PREFIX = f"{MODULE_PREFIX}hunyuan_video.HunyuanVideo"
_UPSAMPLE_OPTIONS: dict[Any, str] = {(1, 2, 2): "space", (2, 2, 2): "space_time"}
_STRIDES = ((1, 2, 2), (2, 2, 2), (2, 1, 1))
_SAMPLE_CONFIG = {"latent_channels": 4, "block_out_channels": (4, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}


def _check_upsampler(layer: Any) -> str | None:
    return None if tuple(layer.upsample_factor) in _UPSAMPLE_OPTIONS else f"upsamples by {layer.upsample_factor}"


def _check_downsampler(layer: Any) -> str | None:
    return None if layer.conv.conv.stride in _STRIDES else f"has stride {layer.conv.conv.stride}"


_CONV = (hunyuan_common.make_padded_conv_spec(f"{_PREFIX}CausalConv3d"),)
_CALLABLE_CONV = (allow_fallback(*_CONV),)
_RESNET = common.make_block_spec(
    f"{_PREFIX}ResnetBlockCausal3D",
    {
        **dict.fromkeys(("conv1", "conv2"), _CALLABLE_CONV),
        **dict.fromkeys(("norm1", "norm2"), (specs.GROUP_NORM,)),
        "nonlinearity": (specs.SILU,),
        "dropout": (specs.DROPOUT,),
        "conv_shortcut": (allow_fallback(hunyuan_common.make_padded_conv_spec(f"{_PREFIX}CausalConv3d", 1)), None),
    },
)
_UPSAMPLER = LayerSpec(
    f"{_PREFIX}UpsampleCausal3D",
    variables=("upsample_factor",),
    children={"conv": _CONV},
    check=_check_upsampler,
    is_block=True,
)
_DOWNSAMPLER = common.make_block_spec(
    f"{_PREFIX}DownsampleCausal3D",
    {"conv": (hunyuan_common.make_padded_conv_spec(f"{_PREFIX}CausalConv3d", stride=...),)},
    _check_downsampler,
)
# The mid block builds the attention mask, so it is the fallback for its attention.
_MID_BLOCK = make_mid_block_spec(f"{_PREFIX}MidBlock3D", _RESNET, common.ATTENTION, *common.CHECKPOINTING_ATTRIBUTES)
_CODER_CHILDREN = common.make_coder_children(_CALLABLE_CONV, _MID_BLOCK)
_DOWN_BLOCKS = common.make_level_specs(f"{_PREFIX}DownBlock3D", _RESNET, "downsamplers", _DOWNSAMPLER)
_UP_BLOCKS = common.make_level_specs(f"{_PREFIX}UpBlock3D", _RESNET, "upsamplers", _UPSAMPLER)
_ENCODER = common.make_block_spec(f"{_PREFIX}Encoder3D", _CODER_CHILDREN | {"down_blocks": _DOWN_BLOCKS})
_DECODER = common.make_block_spec(f"{_PREFIX}Decoder3D", _CODER_CHILDREN | {"up_blocks": _UP_BLOCKS})


class _StepBuilder(hunyuan_common.HunyuanStepBuilder):
    def build_shortcut(self, layer: Any) -> Layer:
        return self.build_pointwise(layer if self.context.is_fallback_block(layer) else layer.conv)

    def build_upsampler(self, layer: Any) -> list[Step]:
        return [Step(self.build_fused_conv(layer.conv, _UPSAMPLE_OPTIONS[tuple(layer.upsample_factor)]))]

    def build_downsampler(self, layer: Any) -> list[Step]:
        conv = layer.conv.conv
        weights, (time_stride, space_stride, _) = self.get_weights(conv), conv.stride
        if space_stride == 1:
            return [Step(layers.Conv(weights, "replicate")), Step(_drop_odd_frames)]
        options = {"time_pad": "replicate", "space_pad": "replicate", "time_stride": time_stride, "leading_padding": 1}
        return [Step(functools.partial(layers.halve_frame_size, weights, **options), row_factor=0.5, is_stencil=True)]


def _drop_odd_frames(x: Tensor) -> Tensor:
    return x[:, :, ::2].contiguous(memory_format=layers.CHANNELS_LAST)


PATCHES = hunyuan_common.make_patches(
    f"{MODULE_PREFIX}hunyuan_video.AutoencoderKLHunyuanVideo", _SAMPLE_CONFIG, _StepBuilder, _ENCODER, _DECODER
)
