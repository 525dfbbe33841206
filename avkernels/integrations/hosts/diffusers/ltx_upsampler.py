"""The latent upsamplers of LTX-Video and LTX-2: non-causal convs, each before a GroupNorm, around a pixel shuffle."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.common import allow_fallback, make_block_spec
from avkernels.integrations.registry import Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import StepBuilder, call_on_frames, make_clip_forward
from avkernels.integrations.vae.pixel_shuffle import unpack_clip
from avkernels.integrations.vae.steps import Layer, Step, return_input
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec, get_child

_MODULE_PREFIX = "diffusers.models.latent_upscaler.latent_upscaler_"
_SAMPLE_CONFIG = {"in_channels": 4, "mid_channels": 32, "num_blocks_per_stage": 1}
# The original's peak is a conv's weights and 5 of its largest tensors. Fused code holds 3 around a conv.
_ORIGINAL_TENSOR_COUNT, _FUSED_TENSOR_COUNT = 5, 3
_CONV2D = specs.make_conv_spec(specs.CONV2D, (3, 3), padding=(1, 1))
_CONV3D = specs.make_conv_spec(specs.CONV3D, (3, 3, 3), padding=(1, 1, 1))
_CALLABLE_CONV = (allow_fallback(_CONV3D),)


def _get_strides(shuffle: Any) -> tuple[int, ...]:
    """Return the factors along time, height and width."""
    factors = tuple(shuffle.upscale_factors[: shuffle.dims])
    return (1, *factors) if shuffle.dims == 2 else (*factors, 1, 1)[:3]


def _check_shuffle(shuffle: Any) -> str | None:
    strides = _get_strides(shuffle)
    return None if shuffle.dims in (1, 2, 3) and strides[1] == strides[2] else f"has factors {strides}"


def _make_spec(module_name: str, class_name: str) -> LayerSpec:
    prefix = f"{_MODULE_PREFIX}{module_name}."
    block = make_block_spec(
        f"{prefix}ResBlock",
        {
            **dict.fromkeys(("conv1", "conv2"), _CALLABLE_CONV),
            **dict.fromkeys(("norm1", "norm2"), (specs.GROUP_NORM,)),
            "activation": (specs.SILU,),
        },
    )
    shuffle = LayerSpec(f"{prefix}PixelShuffleND", variables=("dims", "upscale_factors"), check=_check_shuffle)
    blur = LayerSpec(f"{prefix}BlurDownsample", {"stride": 1}, variables=("dims", "kernel", "kernel_size"))
    upsamplers = (
        allow_fallback(specs.make_sequence_spec(nn.Sequential, (_CONV2D, _CONV3D), (shuffle,))),
        make_block_spec(
            f"{prefix}SpatialRationalResampler",
            {"conv": (_CONV2D,), "pixel_shuffle": (shuffle,), "blur_down": (allow_fallback(blur),)},
        ),
    )
    return make_block_spec(
        prefix + class_name,
        {
            **dict.fromkeys(("initial_conv", "final_conv"), _CALLABLE_CONV),
            "initial_norm": (specs.GROUP_NORM,),
            "initial_activation": (specs.SILU,),
            **dict.fromkeys(("res_blocks", "post_upsample_res_blocks"), (specs.make_list_spec(block),)),
            "upsampler": upsamplers,
        },
        variables=("temporal_upsample",),
        constants={"dims": 3},
    )


class _StepBuilder(StepBuilder):
    def build_model(self, model: Any) -> list[Step]:
        steps = [
            Step(self._build_conv(model.initial_conv)),
            Step(return_input, self.build_group_norm(model.initial_norm)),
        ]
        steps += self._build_blocks(model.res_blocks, self._get_pixel_growth(model.upsampler))
        steps += self._build_upsampler(model.upsampler, model.temporal_upsample)
        steps += self._build_blocks(model.post_upsample_res_blocks, 1)
        return [*steps, Step(self._build_conv(model.final_conv), activation=return_input)]

    def _get_pixel_growth(self, upsampler: Any) -> int:
        """Return a lower bound of the factor by which `upsampler` multiplies the pixels of a frame."""
        if self.context.fallback_blocks:
            return 1
        return _get_strides(upsampler[1] if isinstance(upsampler, nn.Sequential) else upsampler.pixel_shuffle)[1] ** 2

    def _build_conv(self, layer: Any, growth: int = 1) -> Layer:
        """The model's largest tensors are at least `growth` times this conv's input."""
        if self.context.is_fallback_block(layer):
            return self.make_call(layer)
        ratio = _ORIGINAL_TENSOR_COUNT * growth - _FUSED_TENSOR_COUNT
        return layers.Conv(layers.add_time_axis(self.get_weights(layer)), causal=False, workspace_ratio=ratio)

    def _build_blocks(self, blocks: Any, growth: int) -> list[Step]:
        return self.build_blocks(blocks, partial(self._build_block, growth))

    def _build_block(self, growth: int, block: Any) -> list[Step]:
        """The input is a sum of norms' results, so the first step marks it as activated."""
        return [
            Step(self._build_conv(block.conv1, growth), save_count=1, activation=return_input),
            Step(self._build_conv(block.conv2, growth), self.build_group_norm(block.norm1)),
            Step(return_input, self.build_group_norm(block.norm2, silu=False), skip=return_input),
            Step(F.silu),
        ]

    def _build_upsampler(self, module: Any, is_temporal: bool) -> list[Step]:
        """A temporal upsampler's first output frame is dropped."""
        if self.context.is_fallback_block(module):
            return [
                Step(
                    self.make_call(lambda x: module(x)[:, :, 1:])
                    if is_temporal
                    else self.make_call(module, call_on_frames)
                )
            ]
        conv, shuffle = module if isinstance(module, nn.Sequential) else (module.conv, module.pixel_shuffle)
        time, space, _ = _get_strides(shuffle)
        unpack = partial(unpack_clip, shortcut=None, time=time, space=space, dropped_frames=int(is_temporal))
        steps = [Step(self._build_conv(conv, time * space * space), activation=return_input), Step(unpack)]
        if self.context.is_fallback_block(blur := get_child(module, "blur_down")):
            steps.append(Step(self.make_call(blur, call_on_frames)))
        return steps


def _make_patch(module_name: str, class_name: str, *variants: Mapping[str, Any]) -> Patch:
    spec = _make_spec(module_name, class_name)

    def build_samples(host_class: type) -> list[Sample]:
        models = [common.build_sample_autoencoder(spec.class_path, _SAMPLE_CONFIG | dict(each)) for each in variants]
        return [Sample(model, lambda method: method(make_random_input(2, 4, 2, 3, 4))) for model in models]

    return common.make_coder_patch(spec, make_clip_forward(_StepBuilder, _StepBuilder.build_model), build_samples)


_VARIANTS: tuple[dict[str, bool], ...] = (
    {},
    {"temporal_upsample": True},
    {"temporal_upsample": True, "spatial_upsample": False},
)
PATCHES = (
    _make_patch("ltx", "LTXLatentUpsamplerModel", *_VARIANTS),
    _make_patch("ltx2", "LTX2LatentUpsamplerModel", *_VARIANTS, {"use_rational_resampler": False}),
)
