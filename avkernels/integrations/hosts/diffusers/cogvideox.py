"""CogVideoX's encoder and decoder: GroupNorm over each chunk, which the decoder modulates by its latents."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.hosts.diffusers.keyed_caches import Caches, KeyedStepBuilder, run_cached_coder
from avkernels.integrations.hosts.diffusers.single_convs import COGVIDEOX_CONV
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.precision import has_hopper_kernels
from avkernels.integrations.vae.steps import Step, make_residual_block
from avkernels.kernels.norms import GroupNorm
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child
from avkernels.ops.group_norm_parts import compute_coefficients
from avkernels.ops.vae_passes import modulate_silu

_PREFIX = f"{MODULE_PREFIX}cogvideox.CogVideoX"
_AUTOENCODER = f"{MODULE_PREFIX}cogvideox.AutoencoderKLCogVideoX"
_SAMPLE_CONFIG = {"latent_channels": 4, "block_out_channels": (4, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}

_CONV = (allow_fallback(COGVIDEOX_CONV),)
_POINTWISE = specs.make_conv_spec(f"{_PREFIX}SafeConv3d", (1, 1, 1), kernel_size=(1, 1, 1))
_CAUSAL_POINTWISE = replace(
    COGVIDEOX_CONV,
    constants={"time_kernel_size": 1, "time_causal_padding": (0,) * 6},
    children={"conv": (_POINTWISE,)},
    check=None,
)
_SPATIAL_NORM = LayerSpec(
    f"{_PREFIX}SpatialNorm3D",
    children={"norm_layer": (specs.GROUP_NORM,), **dict.fromkeys(("conv_y", "conv_b"), (_CAUSAL_POINTWISE,))},
)


def _check_shortcut(block: Any) -> str | None:
    has_shortcut = get_child(block, "conv_shortcut") is not None
    return None if has_shortcut == (block.in_channels != block.out_channels) else "does not use its conv_shortcut"


def _make_coder_spec(name: str, direction: str, norm: LayerSpec, resampler: str, conv: LayerSpec) -> LayerSpec:
    resnet = make_block_spec(
        f"{_PREFIX}ResnetBlock3D",
        {
            **dict.fromkeys(("conv1", "conv2"), _CONV),
            **dict.fromkeys(("norm1", "norm2"), (norm,)),
            "nonlinearity": (specs.SILU,),
            "dropout": (specs.DROPOUT,),
            "conv_shortcut": (allow_fallback(_POINTWISE), None),
        },
        _check_shortcut,
        ("in_channels", "out_channels", "temb_proj"),
        constants={"use_conv_shortcut": False},
    )
    resampler_spec = make_block_spec(f"diffusers.models.{resampler}", {"conv": (conv,)}, variables=("compress_time",))
    levels = f"{_PREFIX}{direction.capitalize()}Block3D", resnet, f"{direction}samplers", resampler_spec
    children: dict[str, Choices] = {
        "conv_in": _CONV,
        "mid_block": (make_block_spec(f"{_PREFIX}MidBlock3D", {"resnets": (specs.make_list_spec(resnet),)}),),
        f"{direction}_blocks": common.make_level_specs(*levels),
        "norm_out": (norm,),
        "conv_act": (specs.SILU,),
        "conv_out": _CONV,
    }
    return make_block_spec(_PREFIX + name, children)


_ENCODER = _make_coder_spec(
    "Encoder3D",
    "down",
    specs.GROUP_NORM,
    "downsampling.CogVideoXDownsample3D",
    specs.make_conv_spec(specs.CONV2D, (3, 3), stride=(2, 2)),
)
_DECODER = _make_coder_spec(
    "Decoder3D",
    "up",
    _SPATIAL_NORM,
    "upsampling.CogVideoXUpsample3D",
    specs.make_conv_spec(specs.CONV2D, (3, 3), padding=(1, 1)),
)


def _double_frames(x: Tensor) -> Tensor:
    """The first frame of an odd number stays single."""
    first, rest = x.movedim(1, -1).tensor_split([x.shape[2] % 2], 1)
    doubled = layers.make_contiguous(rest[:, :, None].expand(-1, -1, 2, -1, -1, -1)).flatten(1, 2)
    return (torch.cat([first, doubled], 1) if first.shape[1] else doubled).movedim(-1, 1)


def _halve_frames(x: Tensor) -> Tensor:
    """Average pairs of frames. The first frame of an odd number stays as it is."""
    first, rest = x.movedim(1, -1).tensor_split([x.shape[2] % 2], 1)
    means = torch.lerp(rest[:, ::2], rest[:, 1::2], 0.5)
    return (torch.cat([first, means], 1) if first.shape[1] else means).movedim(-1, 1)


def _resize_latents(latents: Tensor, frames: int, height: int, width: int) -> Tensor:
    """Resize by nearest neighbours. Whole factors along the height and width are left to `modulate_silu`."""
    size = latents.shape[3:] if height % latents.shape[3] == width % latents.shape[4] == 0 else (height, width)
    if frames > 1 and frames % 2:
        parts = F.interpolate(latents[:, :, :1], (1, *size)), F.interpolate(latents[:, :, 1:], (frames - 1, *size))
        return torch.cat(parts, 2)
    return F.interpolate(latents, (frames, *size))


class _StepBuilder(KeyedStepBuilder):
    latents: Tensor | None = None  # of a decoder
    resized_latents: dict[tuple[int, ...], Tensor]

    def build_encoder(self, encoder: Any, x: Tensor, caches: Caches) -> list[Step]:
        steps = [Step(self.build_conv(encoder, "conv_in", caches))]
        steps += self.build_each(encoder.down_blocks, self._build_down_block, caches, "down_block", None, None)
        steps += self.build_cached_block(encoder.mid_block, self._build_resnets, caches, "mid_block", None, None)
        return [*steps, self._build_norm_and_conv(encoder, "norm_out", "conv_out", caches)]

    def build_decoder(self, decoder: Any, x: Tensor, caches: Caches) -> list[Step]:
        self.latents, self.resized_latents = x, {}
        steps = [Step(self.build_conv(decoder, "conv_in", caches))]
        steps += self.build_cached_block(decoder.mid_block, self._build_resnets, caches, "mid_block", None, x)
        steps += self.build_each(decoder.up_blocks, self._build_up_block, caches, "up_block", None, x)
        return [*steps, self._build_norm_and_conv(decoder, "norm_out", "conv_out", caches)]

    def _build_norm_and_conv(self, parent: Any, norm_name: str, conv_name: str, caches: Caches) -> Step:
        norm, conv = get_child(parent, norm_name), self.build_conv(parent, conv_name, caches)
        if self.latents is None:
            return Step(conv, self.build_group_norm(norm))
        projections = [self.build_pointwise(get_child(norm, path)) for path in ("conv_y.conv", "conv_b.conv")]
        group_norm = self.build_group_norm(get_child(norm, "norm_layer"), silu=False)
        modulate = partial(self._modulate_by_latents, self.latents, projections)
        # Only the whole norm has a backward kernel and a Triton kernel.
        if self.precision.records_grad or not has_hopper_kernels(self.device):
            return Step(conv, group_norm, activation=partial(modulate, None))
        return Step(conv, activation=partial(modulate, group_norm))

    def _modulate_by_latents(
        self, latents: Tensor, projections: list[Any], norm: GroupNorm | None, x: Tensor
    ) -> Tensor:
        """The 1x1x1 convs commute with nearest upsampling, so they run at the latents' height and width."""
        by_size = {} if self.precision.records_grad else self.resized_latents  # a checkpoint allows no side effect
        if (size := tuple(x.shape[2:])) not in by_size:
            resized = _resize_latents(latents.to(x.dtype), *size)
            by_size[size] = resized.contiguous(memory_format=layers.CHANNELS_LAST)
        scale, shift = [project(by_size[size]).movedim(1, -1) for project in projections]
        coefficients = None if norm is None else compute_coefficients(x, norm)
        return modulate_silu(x.movedim(1, -1), scale, shift, coefficients).movedim(-1, 1)

    def _build_resnet(self, block: Any, caches: Caches) -> list[Step]:
        shortcut = get_child(block, "conv_shortcut")
        return make_residual_block(
            self._build_norm_and_conv(block, "norm1", "conv1", caches),
            self._build_norm_and_conv(block, "norm2", "conv2", caches),
            None if shortcut is None else self.build_pointwise(shortcut),
        )

    def _build_resnets(self, block: Any, caches: Caches) -> list[Step]:
        return self.build_each(block.resnets, self._build_resnet, caches, "resnet", None, self.latents)

    def _build_down_block(self, block: Any, caches: Caches) -> list[Step]:
        resamplers = [self.build_block(layer, self._build_downsampler) for layer in block.downsamplers or ()]
        return sum(resamplers, self._build_resnets(block, caches))

    def _build_up_block(self, block: Any, caches: Caches) -> list[Step]:
        resamplers = [self.build_block(layer, self._build_upsampler) for layer in block.upsamplers or ()]
        return sum(resamplers, self._build_resnets(block, caches))

    def _build_downsampler(self, layer: Any) -> list[Step]:
        conv = Step(partial(layers.halve_frame_size, layers.add_time_axis(self.get_weights(layer.conv))))
        return [Step(_halve_frames), conv] if layer.compress_time else [conv]

    def _build_upsampler(self, layer: Any) -> list[Step]:
        conv = Step(layers.Conv(layers.add_time_axis(self.get_weights(layer.conv)), upsample="space"))
        return [Step(_double_frames), conv] if layer.compress_time else [conv]


def _run_coder(
    build_steps: Any, context: Context, coder: Any, sample: Tensor, temb: Any = None, conv_cache: Any = None
) -> Any:
    if temb is not None:
        return NotImplemented
    return run_cached_coder(_StepBuilder, build_steps, context, coder, sample, conv_cache)


def _build_samples(name: str, host_class: type) -> list[Sample]:
    """Each streams chunks of an odd and an even number of frames."""

    def stream_chunks(method: Any) -> list[Tensor]:
        x = make_random_input(1, 3, 9, 16, 16) if name == "encoder" else make_random_input(1, 4, 5, 2, 2)
        first, second = x.tensor_split(2, 2)
        y, cache = method(first)
        return [y, method(second, conv_cache=cache)[0]]

    return [Sample(getattr(common.build_sample_autoencoder(_AUTOENCODER, _SAMPLE_CONFIG), name), stream_chunks)]


PATCHES = (
    Patch(_AUTOENCODER, common.make_blend_methods(_AUTOENCODER, _SAMPLE_CONFIG, common.VIDEO_BLEND_AXES)),
    common.make_coder_patch(
        _ENCODER, partial(_run_coder, _StepBuilder.build_encoder), partial(_build_samples, "encoder")
    ),
    common.make_coder_patch(
        _DECODER, partial(_run_coder, _StepBuilder.build_decoder), partial(_build_samples, "decoder")
    ),
)
