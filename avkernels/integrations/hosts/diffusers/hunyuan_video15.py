"""HunyuanVideo 1.5: RMS norms, and resampling that moves values between channels and voxels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from avkernels.integrations.hosts.diffusers import common, hunyuan_common
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_mid_block_spec
from avkernels.integrations.hosts.diffusers.streams import make_stream_method
from avkernels.integrations.vae import layers
from avkernels.integrations.vae import pixel_shuffle as shuffle
from avkernels.integrations.vae.norm_specs import make_unit_length_norm_spec
from avkernels.integrations.vae.steps import Step, make_attention_block
from avkernels.kernels.norms import Norm
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_PREFIX = f"{MODULE_PREFIX}hunyuanvideo15.HunyuanVideo15"
SAMPLE_CONFIG = {
    "latent_channels": 4,
    "block_out_channels": (4, 8, 16, 16),
    "layers_per_block": 1,
    "spatial_compression_ratio": 8,
}


def get_out_channels(wrapper: Any) -> int:
    return get_tensor(get_child(wrapper, "conv"), "weight").shape[0]


def _make_shortcut_spec(path: str, children: dict[str, Choices], conv_name: str, ratio: str, *flags: str) -> LayerSpec:
    """A module with a shortcut around `conv_name`. The attribute `ratio` must match that conv's channel counts."""

    def check_ratio(layer: Any) -> str | None:
        out_channels, in_channels = get_tensor(get_child(layer, f"{conv_name}.conv"), "weight").shape[:2]
        larger, smaller = (in_channels, out_channels) if ratio == "group_size" else (out_channels, in_channels)
        return None if getattr(layer, ratio) * smaller == larger else f"has a {ratio} that does not match {conv_name}"

    variables = (ratio, *flags, *common.CHECKPOINTING_ATTRIBUTES)
    return LayerSpec(path, variables=variables, children=children, check=check_ratio, is_block=True)


def make_coder_specs(prefix: str, resampler_suffix: str = "") -> tuple[LayerSpec, LayerSpec]:
    """Return the encoder's and the decoder's spec, for classes whose paths start with `prefix`."""
    conv = (hunyuan_common.make_padded_conv_spec(f"{prefix}CausalConv3d"),)
    pointwise = allow_fallback(specs.make_conv_spec(specs.CONV3D, (1, 1, 1)))
    norm = (make_unit_length_norm_spec(f"{prefix}RMS_norm"),)
    resnet = common.make_block_spec(
        f"{prefix}ResnetBlock",
        {
            **dict.fromkeys(("conv1", "conv2"), (allow_fallback(*conv),)),
            **dict.fromkeys(("norm1", "norm2"), norm),
            "nonlinearity": (specs.SILU,),
            "conv_shortcut": (pointwise, None),
        },
    )
    attention = common.make_block_spec(
        f"{prefix}AttnBlock", {"norm": norm, **dict.fromkeys(("to_q", "to_k", "to_v", "proj_out"), (pointwise,))}
    )
    downsampler, upsampler = (
        _make_shortcut_spec(prefix + name + resampler_suffix, {"conv": conv}, "conv", ratio, flag)
        for name, ratio, flag in (
            ("Downsample", "group_size", "add_temporal_downsample"),
            ("Upsample", "repeats", "add_temporal_upsample"),
        )
    )
    mid_block = make_mid_block_spec(f"{prefix}MidBlock", resnet, attention, *common.CHECKPOINTING_ATTRIBUTES)
    children: dict[str, Choices] = {
        "conv_in": conv,
        "mid_block": (mid_block,),
        "norm_out": norm,
        "conv_act": (specs.SILU,),
        "conv_out": conv,
    }
    down_blocks = common.make_level_specs(f"{prefix}DownBlock3D", resnet, "downsamplers", downsampler)
    up_blocks = common.make_level_specs(f"{prefix}UpBlock3D", resnet, "upsamplers", upsampler)
    return (
        _make_shortcut_spec(f"{prefix}Encoder3D", children | {"down_blocks": down_blocks}, "conv_out", "group_size"),
        _make_shortcut_spec(f"{prefix}Decoder3D", children | {"up_blocks": up_blocks}, "conv_in", "repeat"),
    )


def make_spatial_upsampler(conv: Step, channels: int) -> list[Step]:
    """The shortcut is rearranged as the conv's `channels` outputs are, so the conv can add it."""
    conv = conv._replace(save_count=1, skip=partial(shuffle.repeat_channels, channels))
    return [conv, Step(partial(shuffle.move_to_voxels, frames=1), row_factor=2)]


class Hunyuan15StepBuilder(hunyuan_common.HunyuanStepBuilder):
    output_norm_name = "norm_out"

    def build_norm(self, layer: Any) -> Norm:
        return self.build_unit_length_norm(layer)

    def build_attention(self, block: Any) -> list[Step]:
        projections = [self.build_pointwise(layer) for layer in (block.to_q, block.to_k, block.to_v)]
        attention = layers.Attention(projections, self.build_pointwise(block.proj_out), causal=True)
        return make_attention_block(self.build_unit_length_norm(block.norm, silu=False), attention)

    def build_upsampler(self, layer: Any) -> list[Step]:
        conv, channels = Step(self.build_fused_conv(layer.conv), save_count=1), get_out_channels(layer.conv)
        if layer.add_temporal_upsample:
            shortcut = partial(shuffle.upsample_shortcut, channels // 8)
            return [conv, Step(partial(shuffle.upsample_clip, channels // 8), skip=shortcut, row_factor=2)]
        return make_spatial_upsampler(conv, channels)

    def build_downsampler(self, layer: Any) -> list[Step]:
        conv, channels = Step(self.build_fused_conv(layer.conv), save_count=1), get_out_channels(layer.conv)
        if layer.add_temporal_downsample:
            shortcut = partial(shuffle.downsample_shortcut, 8 * channels)
            return [conv, Step(shuffle.downsample_clip, skip=shortcut, row_factor=0.5)]
        rearrange = partial(shuffle.move_to_channels, frames=1)
        return [
            conv,
            Step(rearrange, skip=lambda x: shuffle.average_channels(4 * channels, rearrange(x)), row_factor=0.5),
        ]

    def build_encoder(self, encoder: Any) -> list[Step]:
        *steps, head = super().build_encoder(encoder)
        shortcut = partial(shuffle.average_channels, get_out_channels(encoder.conv_out))
        return [*steps, head._replace(save_count=1, skip=shortcut)]

    def build_decoder(self, decoder: Any, level_steps: Sequence[Step] = ()) -> list[Step]:
        stem, *steps = super().build_decoder(decoder, level_steps)
        shortcut = partial(shuffle.repeat_channels, get_out_channels(decoder.conv_in))
        return [stem._replace(save_count=1, skip=shortcut), *steps]


def _count_frames_per_latent(vae: Any) -> int:
    return 2 ** sum(getattr(layer, "add_temporal_downsample", False) for layer in vae.encoder.modules())


_STREAMS = {
    "decode": make_stream_method("decode", 1),
    "encode": make_stream_method("encode", 1, _count_frames_per_latent),
}
PATCHES = hunyuan_common.make_patches(
    f"{MODULE_PREFIX}hunyuanvideo15.AutoencoderKLHunyuanVideo15",
    SAMPLE_CONFIG,
    Hunyuan15StepBuilder,
    *make_coder_specs(_PREFIX),
    streams=_STREAMS,
)
