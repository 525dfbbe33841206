"""The encoder and decoder of AutoencoderKL (SD, SDXL, SD3, FLUX) and its two variants, as clips of one frame."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.dispatch.backend import get_forced_backend
from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.blocks import BlockStepBuilder
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import call_on_frames, make_image_forward
from avkernels.integrations.vae.precision import can_use_tf32, needs_grad
from avkernels.integrations.vae.steps import Step
from avkernels.nn import layer_specs as specs

_AUTOENCODERS = (
    "diffusers.models.autoencoders.autoencoder_kl.AutoencoderKL",
    f"{MODULE_PREFIX}flux2.AutoencoderKLFlux2",
)
_MIN_TRAINING_PIXELS = 160_000  # below this, the launches take the host longer than the original code takes the GPU
_BLOCKS = "diffusers.models.unets.unet_2d_blocks"
_SAMPLE_CONFIG = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "block_out_channels": (4, 8),
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 2,
}

_CONV = specs.make_conv_spec(specs.CONV2D, (3, 3), padding=(1, 1))
_CALLABLE_CONV = (allow_fallback(_CONV),)
_RESNET = make_block_spec(
    "diffusers.models.resnet.ResnetBlock2D",
    {
        **dict.fromkeys(("conv1", "conv2"), _CALLABLE_CONV),
        **dict.fromkeys(("norm1", "norm2"), (specs.GROUP_NORM,)),
        **dict.fromkeys(("upsample", "downsample", "time_emb_proj"), (None,)),
        "nonlinearity": (specs.SILU,),
        "dropout": (specs.DROPOUT,),
        "conv_shortcut": (allow_fallback(specs.make_conv_spec(specs.CONV2D, (1, 1))), None),
    },
    lambda block: "scales by a time embedding" if block.time_embedding_norm == "scale_shift" else None,
    ("time_embedding_norm", "skip_time_act", "training"),
    constants={"output_scale_factor": 1.0},
)
_UPSAMPLER = make_block_spec(
    "diffusers.models.upsampling.Upsample2D",
    {"conv": (_CONV,), "norm": (None,)},
    variables=("channels", "Conv2d_0"),
    constants={"use_conv": True, "use_conv_transpose": False, "interpolate": True, "name": "conv"},
)
_DOWNSAMPLER = make_block_spec(
    "diffusers.models.downsampling.Downsample2D",
    {"conv": (specs.make_conv_spec(specs.CONV2D, (3, 3), stride=(2, 2)),), "norm": (None,)},
    variables=("channels",),
    constants={"use_conv": True, "padding": 0},
)
_MID_BLOCK = common.make_mid_block_spec(
    f"{_BLOCKS}.UNetMidBlock2D", _RESNET, allow_fallback(common.ATTENTION), *common.CHECKPOINTING_ATTRIBUTES
)
_CODER_CHILDREN = common.make_coder_children(_CALLABLE_CONV, _MID_BLOCK)
_DOWN_BLOCKS = common.make_level_specs(f"{_BLOCKS}.DownEncoderBlock2D", _RESNET, "downsamplers", _DOWNSAMPLER)
_UP_BLOCKS = common.make_level_specs(f"{_BLOCKS}.UpDecoderBlock2D", _RESNET, "upsamplers", _UPSAMPLER)
_ENCODER = make_block_spec("diffusers.models.autoencoders.vae.Encoder", _CODER_CHILDREN | {"down_blocks": _DOWN_BLOCKS})
_DECODER = make_block_spec("diffusers.models.autoencoders.vae.Decoder", _CODER_CHILDREN | {"up_blocks": _UP_BLOCKS})
_MASK_DECODER = replace(
    _DECODER, class_path="diffusers.models.autoencoders.vae.MaskConditionDecoder", delegated=("condition_encoder",)
)


class _StepBuilder(BlockStepBuilder):
    adapter = staticmethod(call_on_frames)
    block_arguments = (None,)  # the time embedding

    def build_fused_conv(self, layer: Any, upsample: str | None = None) -> layers.Conv:
        return layers.Conv(layers.add_time_axis(self.get_weights(layer)), upsample=upsample)

    def build_decoder(self, decoder: Any, level_steps: Sequence[Step] = ()) -> list[Step]:
        """A trained decoder amplifies its first conv's error most, and for few channels cuDNN does not use TF32."""
        stem, *steps = super().build_decoder(decoder, level_steps)
        if isinstance(stem.layer, layers.Conv) and can_use_tf32(self.precision.compute, self.device):
            stem = Step(partial(_run_torch_conv, self.get_weights(decoder.conv_in)))
        return [stem, *steps]

    def build_upsampler(self, layer: Any) -> list[Step]:
        return [Step(self.build_fused_conv(layer.conv, "space"))]

    def build_downsampler(self, layer: Any) -> list[Step]:
        weights = layers.add_time_axis(self.get_weights(layer.conv))
        return [Step(partial(layers.halve_frame_size, weights), row_factor=0.5, is_stencil=True)]


def _run_torch_conv(weights: layers.Weights, x: Tensor) -> Tensor:
    y = F.conv2d(x[:, :, 0].contiguous(), *layers.load_weights(weights, x), padding=1)
    return y[:, :, None].contiguous(memory_format=layers.CHANNELS_LAST)


_encode_image = make_image_forward(_StepBuilder, _StepBuilder.build_encoder)
_decode_image = make_image_forward(_StepBuilder, _StepBuilder.build_decoder)


def _is_small_step(context: Context, sample: Tensor, scale: int) -> bool:
    """Return whether host time would bound a call with gradients, on images `scale` times as wide as `sample`."""
    if torch.compiler.is_compiling() or sample.dim() != 4 or not needs_grad(context, sample):
        return False
    batch, _, height, width = sample.shape
    return batch * height * width * scale**2 < _MIN_TRAINING_PIXELS and get_forced_backend() is None


def _run_encoder(context: Context, encoder: Any, sample: Tensor) -> Any:
    return NotImplemented if _is_small_step(context, sample, 1) else _encode_image(context, encoder, sample)


def _run_decoder(context: Context, decoder: Any, sample: Tensor, latent_embeds: Any = None) -> Any:
    if latent_embeds is not None or _is_small_step(context, sample, 2 ** (len(decoder.up_blocks) - 1)):
        return NotImplemented
    return _decode_image(context, decoder, sample)


def _run_mask_decoder(
    context: Context, decoder: Any, z: Tensor, image: Any = None, mask: Any = None, latent_embeds: Any = None
) -> Any:
    """Outside `mask`, the features of each level are replaced by those of `image`."""
    if image is None or mask is None or latent_embeds is not None:
        return _run_decoder(context, decoder, z, latent_embeds)
    if not isinstance(image, Tensor) or not isinstance(mask, Tensor):
        return NotImplemented
    if needs_grad(context, z, [image, mask, *decoder.condition_encoder.parameters()]):
        return NotImplemented
    features: dict[str, Tensor] = {}

    def blend_features(x: Tensor, is_resized: bool = True) -> Tensor:
        if not features:
            features.update(decoder.condition_encoder((1 - mask) * image, mask))
        weights = F.interpolate(mask, size=x.shape[2:], mode="nearest") if is_resized else mask
        return torch.addcmul(x * weights, features[str(tuple(x.shape))], 1 - weights)

    def build_steps(builder: _StepBuilder, decoder: Any) -> list[Step]:
        *steps, head = builder.build_decoder(decoder, [Step(builder.make_call(blend_features))])
        return [*steps, Step(builder.make_call(partial(blend_features, is_resized=False))), head]

    return make_image_forward(_StepBuilder, build_steps)(context, decoder, z)


def _build_mask_samples(host_class: type) -> list[Sample]:
    config = {name: _SAMPLE_CONFIG[name] for name in ("up_block_types", "block_out_channels", "norm_num_groups")}
    decoder, z = build_random_module(lambda: host_class(4, 3, **config)), make_random_input(2, 4, 5, 6)
    conditions = make_random_input(2, 3, 10, 12), make_random_input(2, 1, 10, 12).sigmoid()
    return [Sample(decoder, lambda method: [method(z), method(z, *conditions)])]


def _build_samples(name: str, channels: int, host_class: type) -> list[Sample]:
    coder = getattr(common.build_sample_autoencoder(_AUTOENCODERS[0], _SAMPLE_CONFIG), name)
    return [Sample(coder, lambda method: method(make_random_input(2, channels, 5, 6)))]


PATCHES = (
    *(
        Patch(path, common.make_blend_methods(path, _SAMPLE_CONFIG, {"blend_v": 2, "blend_h": 3}))
        for path in _AUTOENCODERS
    ),
    common.make_coder_patch(_ENCODER, _run_encoder, partial(_build_samples, "encoder", 3)),
    common.make_coder_patch(_DECODER, _run_decoder, partial(_build_samples, "decoder", 4)),
    common.make_coder_patch(_MASK_DECODER, _run_mask_decoder, _build_mask_samples),
)
