"""MiniMax-H3's encoder and its copies: GroupNorm of each frame, zeros before the clip and reflection around it."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.registry import Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import StepBuilder, make_clip_forward
from avkernels.integrations.vae.frame_norms import make_frame_norm_step
from avkernels.integrations.vae.steps import Step, make_residual_block
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child

_PREFIXES = ("minimax_h3.MiniMaxH3Video", "minimax_h3_image.MiniMaxH3Image", "p_image_oss.PImageOSS")


def _check_downsampler(layer: Any) -> str | None:
    return None if get_child(layer, "conv").stride in ((1, 2, 2), (2, 2, 2)) else "has another stride"


def _make_encoder_spec(prefix: str) -> LayerSpec:
    make_conv_spec = partial(specs.make_conv_spec, f"{prefix}CausalConv3d")
    conv = make_conv_spec((3, 3, 3), spatial_padding=1, temporal_padding=2, spatial_padding_mode="reflect")
    pointwise = make_conv_spec((1, 1, 1), spatial_padding=0, temporal_padding=0, spatial_padding_mode=...)
    strided = make_conv_spec((3, 3, 3), stride=..., spatial_padding=0, temporal_padding=2, spatial_padding_mode=...)
    convs, norms = (allow_fallback(conv),), (replace(specs.GROUP_NORM, class_path=f"{prefix}GroupNorm"),)
    children = {"conv1": convs, "conv2": convs, "norm1": norms, "norm2": norms}
    resnet = make_block_spec(f"{prefix}ResnetBlock3d", {**children, "conv_shortcut": (allow_fallback(pointwise), None)})
    constants = {"spatial_stride": 2, "spatial_padding_mode": "reflect"}
    downsampler = make_block_spec(
        f"{prefix}Downsample3d", {"conv": (strided,)}, _check_downsampler, constants=constants
    )
    blocks = common.make_level_specs(f"{prefix}DownBlock3d", resnet, "downsamplers", downsampler)
    return make_block_spec(
        f"{prefix}Encoder3d", {"conv_in": convs, "down_blocks": blocks, "norm_out": norms, "conv_out": convs}
    )


class _StepBuilder(StepBuilder):
    def build_encoder(self, encoder: Any) -> list[Step]:
        steps = [self._build_conv(encoder.conv_in), *self.build_blocks(encoder.down_blocks, self._build_down_block)]
        return [*steps, self._build_conv(encoder.conv_out, encoder.norm_out)]

    def _build_conv(self, conv: Any, norm: Any = None) -> Step:
        is_fallback = self.context.is_fallback_block(conv)
        layer = self.make_call(conv) if is_fallback else layers.Conv(self.get_weights(conv), space_pad="reflect")
        return Step(layer) if norm is None else make_frame_norm_step(layer, self.build_group_norm(norm), self.precision)

    def _build_resnet(self, block: Any) -> list[Step]:
        shortcut = None if block.conv_shortcut is None else self.build_pointwise(block.conv_shortcut)
        first, second = self._build_conv(block.conv1, block.norm1), self._build_conv(block.conv2, block.norm2)
        return make_residual_block(first, second, shortcut)

    def _build_downsampler(self, layer: Any) -> list[Step]:
        return [Step(partial(_downsample_clip, self.get_weights(layer.conv), layer.conv.stride[0]))]

    def _build_down_block(self, block: Any) -> list[Step]:
        steps = self.build_blocks(block.resnets, self._build_resnet)
        return steps + self.build_blocks(block.downsamplers, self._build_downsampler)


def _downsample_clip(weights: layers.Weights, time_stride: int, x: Tensor) -> Tensor:
    """The strided conv pads one side only with zeros, so the reflected row and column are written into a copy."""
    batch, channels, frames, height, width = x.shape
    padded = x.new_empty(batch, frames, height + 1, width + 1, channels)
    padded[:, :, :height, :width] = x.movedim(1, -1)
    padded[:, :, height, :width] = padded[:, :, height - 2, :width]
    padded[:, :, :, width] = padded[:, :, :, width - 2]
    y = layers.halve_frame_size(weights, padded.movedim(-1, 1), time_stride=time_stride)
    return y[..., : height // 2, : width // 2].contiguous(memory_format=layers.CHANNELS_LAST)


def _build_samples(cls: Any) -> list[Sample]:
    encoder = build_random_module(lambda: cls(3, 4, (4, 8, 8), 1, (2, 2, 1), (1, 2, 1), 2))
    return [Sample(encoder, lambda method: method(make_random_input(2, 3, 4, 10, 12)))]


_run_encoder = make_clip_forward(_StepBuilder, _StepBuilder.build_encoder)
PATCHES = tuple(
    common.make_coder_patch(_make_encoder_spec(MODULE_PREFIX + prefix), _run_encoder, _build_samples)
    for prefix in _PREFIXES
)
