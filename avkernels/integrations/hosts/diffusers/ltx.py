"""The encoders and decoders of LTX-Video and LTX-2: RMS norms that a timestep may modulate, and pixel shuffles."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common, ltx_specs
from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX
from avkernels.integrations.hosts.diffusers.streams import make_stream_method
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae import pixel_shuffle as shuffle
from avkernels.integrations.vae.coder import StepBuilder, assemble_clip
from avkernels.integrations.vae.precision import Precision, select_precision
from avkernels.integrations.vae.steps import Layer, Step, make_residual_block, return_input
from avkernels.kernels.norms import RMSNorm
from avkernels.nn.layer_check import get_child
from avkernels.ops.norm import norm_silu
from avkernels.ops.vae_passes import make_frames, make_patches


class _StepBuilder(StepBuilder):
    """`keywords` holds LTX-2's `causal`. It is empty for LTX-Video, whose convs each have `is_causal`."""

    def __init__(self, context: Context, precision: Precision, x: Tensor, keywords: Mapping[str, Any]) -> None:
        super().__init__(context, precision)
        self.x, self.keywords = x, keywords

    def build_encoder(self, encoder: Any) -> list[Step]:
        steps = [Step(self._build_conv(encoder.conv_in))]
        for block in encoder.down_blocks:
            steps += self.build_block(block, self._build_down_block, **self.keywords)
        steps += self.build_block(encoder.mid_block, partial(self._build_mid_block, None), **self.keywords)
        return [*steps, self._build_norm_and_conv(encoder.norm_out, encoder.conv_out)]

    def build_decoder(self, decoder: Any, timestep: Any) -> list[Step]:
        if (multiplier := self.load_tensor(decoder, "timestep_scale_multiplier")) is not None:
            timestep = timestep * multiplier
        steps = [Step(self._build_conv(decoder.conv_in))]
        steps += self.build_block(
            decoder.mid_block, partial(self._build_mid_block, timestep), timestep, **self.keywords
        )
        for block in decoder.up_blocks:
            steps += self.build_block(block, partial(self._build_up_block, timestep), timestep, **self.keywords)
        modulation = None
        if decoder.time_embedder is not None:
            modulation = self._compute_modulation(decoder, self._embed_timestep(decoder, timestep))
        return [*steps, self._build_norm_and_conv(decoder.norm_out, decoder.conv_out, modulation)]

    def _embed_timestep(self, block: Any, timestep: Any) -> Any:
        if block.time_embedder is None:
            return timestep
        batch = self.x.shape[0]
        with self.precision.set_autocast(self.x, True):
            embedding = block.time_embedder(
                timestep=timestep.flatten(),
                resolution=None,
                aspect_ratio=None,
                batch_size=batch,
                hidden_dtype=self.precision.result,
            )
        return embedding.view(batch, -1, 1, 1, 1)

    def _compute_modulation(self, block: Any, embedding: Any) -> Tensor | None:
        """Return (B, 2 * norms, C): each norm's shift, and then its scale less one."""
        if (table := self.load_tensor(block, "scale_shift_table")) is None:
            return None
        dtype = torch.promote_types(table.dtype, torch.float32)
        return embedding.view(self.x.shape[0], *table.shape) + table.to(dtype)

    def _is_causal(self, wrapper: Any) -> bool:
        return bool(self.keywords["causal"] if self.keywords else wrapper.is_causal)

    def _build_conv(self, wrapper: Any) -> Layer:
        if self.context.is_fallback_block(wrapper):
            return self.make_call(lambda x: wrapper(x, **self.keywords))
        conv = get_child(wrapper, "conv")
        weights = self.get_weights(conv)
        return layers.Conv(weights, "replicate", space_pad=conv.padding_mode, causal=self._is_causal(wrapper))

    def _build_norm_and_conv(self, norm: Any, wrapper: Any, modulation: Tensor | None = None) -> Step:
        conv = self._build_conv(wrapper)
        if modulation is None:
            return Step(conv, RMSNorm(eps=norm.eps))
        norms = [RMSNorm(1 + scale, shift, norm.eps) for shift, scale in modulation]
        return Step(conv, norms[0]) if len(norms) == 1 else Step(conv, activation=partial(_normalize_each_clip, norms))

    def _build_resnet(self, embedding: Any, block: Any) -> list[Step]:
        modulation = self._compute_modulation(block, embedding)
        first, second = (None, None) if modulation is None else modulation.chunk(2, 1)
        steps = make_residual_block(
            self._build_norm_and_conv(block.norm1, block.conv1, first),
            self._build_norm_and_conv(block.norm2, block.conv2, second),
            self._build_shortcut(block),
        )
        first_noise, second_noise = [self._build_noise(block, f"per_channel_scale{index}") for index in (1, 2)]
        return [steps[0], *first_noise, *steps[1:], *second_noise]

    def _build_noise(self, block: Any, name: str) -> list[Step]:
        def add_noise(x: Tensor) -> Tensor:
            noise = torch.randn(x.shape[3:], device=x.device, dtype=self.precision.result)
            return x + (noise[..., None] * scale.flatten()).to(x.dtype).movedim(-1, 0)[:, None]

        scale = self.load_tensor(block, name)
        return [] if scale is None else [Step(add_noise)]

    def _build_shortcut(self, block: Any) -> Layer | None:
        norm, conv = block.norm3, block.conv_shortcut
        if conv is not None and self.context.is_fallback_block(conv):
            project = self.make_call(conv)
        else:
            project = return_input if conv is None else self.build_pointwise(get_child(conv, "conv") or conv)
        if norm is None:
            return project
        affine = [self.load_tensor(norm, name) for name in ("weight", "bias")]

        def run_shortcut(x: Tensor) -> Tensor:
            scale, shift = [None if vector is None else vector.to(x.dtype) for vector in affine]
            return project(F.layer_norm(x.movedim(1, -1), norm.normalized_shape, scale, shift, norm.eps).movedim(-1, 1))

        return layers.HostCall(run_shortcut) if isinstance(project, layers.HostCall) else run_shortcut

    def _build_resnets(self, blocks: Any, embedding: Any) -> list[Step]:
        build = partial(self._build_resnet, embedding)
        return [
            step
            for block in blocks
            if block is not None
            for step in self.build_block(block, build, embedding, None, **self.keywords)
        ]

    def _build_resamplers(self, blocks: Any, build: Callable[[Any], list[Step]]) -> list[Step]:
        return [step for block in blocks or () for step in self.build_block(block, build, **self.keywords)]

    def _build_mid_block(self, timestep: Any, block: Any) -> list[Step]:
        return self._build_resnets(block.resnets, self._embed_timestep(block, timestep))

    def _build_up_block(self, timestep: Any, block: Any) -> list[Step]:
        steps = self._build_resnets([block.conv_in], timestep)
        steps += self._build_resamplers(block.upsamplers, self._build_upsampler)
        return steps + self._build_resnets(block.resnets, self._embed_timestep(block, timestep))

    def _build_down_block(self, block: Any) -> list[Step]:
        steps = self._build_resnets(block.resnets, None)
        steps += self._build_resamplers(block.downsamplers, self._build_downsampler)
        has_output_block = type(block).__name__ == "LTXVideoDownBlock3D"
        return steps + self._build_resnets([block.conv_out] if has_output_block else [], None)

    def _build_upsampler(self, layer: Any) -> list[Step]:
        conv, (time, space, _) = self._build_conv(layer.conv), layer.stride
        return [Step(lambda x: shuffle.unpack_clip(conv(x), x if layer.residual else None, time, space, time - 1))]

    def _build_downsampler(self, layer: Any) -> list[Step]:
        if type(layer).__name__.endswith("Conv3d"):
            weights, is_causal = self.get_weights(layer.conv), self._is_causal(layer)
            options: dict[str, Any] = {"time_pad": "replicate", "causal": is_causal, "time_stride": 2}
            return [Step(partial(layers.halve_frame_size, weights, leading_padding=1, **options))]
        conv, (time, space, _) = self._build_conv(layer.conv), layer.stride
        # A causal conv of a repeated first frame repeats its first output frame, so no copy of `x` is needed.
        repeated_frames = time - 1 if self._is_causal(layer.conv) else 0

        def halve_clip(x: Tensor) -> Tensor:
            x = layers.prepend_first_frame(x, time - 1 - repeated_frames)
            return shuffle.pack_clip(conv(x), x, time, space, repeated_frames)

        return [Step(halve_clip)]


def _normalize_each_clip(norms: list[RMSNorm], x: Tensor) -> Tensor:
    return torch.cat([norm_silu(clip, norm) for clip, norm in zip(x.split(1), norms, strict=True)])


def _encode_clip(context: Context, encoder: Any, x: Tensor, keywords: Mapping[str, Any]) -> Any:
    precision, space, time = select_precision(context, encoder, x), encoder.patch_size, encoder.patch_size_t
    if precision is None or x.shape[2] % time or x.shape[3] % space or x.shape[4] % space:
        return NotImplemented
    x = x.unflatten(2, (-1, time)).transpose(2, 3).flatten(1, 2)
    x = make_patches(x, space, precision.compute).movedim(-1, 1)
    builder = _StepBuilder(context, precision, x, keywords)
    y = assemble_clip([builder.run_coder(x, partial(builder.build_encoder, encoder))], precision.result)
    return torch.cat([y, y[:, -1:].expand(-1, y.shape[1] - 2, -1, -1, -1)], 1)  # all share one log-variance


def _decode_clip(context: Context, decoder: Any, x: Tensor, timestep: Any, keywords: Mapping[str, Any]) -> Any:
    precision, space, time = (
        select_precision(context, decoder, x, (timestep,)),
        decoder.patch_size,
        decoder.patch_size_t,
    )
    if precision is None:
        return NotImplemented
    builder = _StepBuilder(context, precision, x, keywords)
    y = builder.run_coder(x, partial(builder.build_decoder, decoder, timestep))
    return make_frames(y, space, False, precision.result).unflatten(1, (-1, time)).transpose(2, 3).flatten(2, 3)


def _run_ltx_encoder(context: Context, encoder: Any, hidden_states: Tensor) -> Any:
    return _encode_clip(context, encoder, hidden_states, {})


def _run_ltx_decoder(context: Context, decoder: Any, hidden_states: Tensor, temb: Any = None) -> Any:
    return _decode_clip(context, decoder, hidden_states, temb, {})


def _run_ltx2_encoder(context: Context, encoder: Any, hidden_states: Tensor, causal: Any = None) -> Any:
    return _encode_clip(context, encoder, hidden_states, {"causal": causal or encoder.is_causal})


def _run_ltx2_decoder(
    context: Context, decoder: Any, hidden_states: Tensor, temb: Any = None, causal: Any = None
) -> Any:
    return _decode_clip(context, decoder, hidden_states, temb, {"causal": causal or decoder.is_causal})


def _get_stream_refusal(coder: Any) -> str | None:
    for layer in coder.modules():
        if not getattr(layer, "is_causal", True):
            return "its convs are not causal"
        if any(getattr(layer, name, None) is not None for name in ("time_embedder", "per_channel_scale1")):
            return "it takes a timestep or injects noise"
    return None if coder.patch_size_t == 1 else f"its patch_size_t is {coder.patch_size_t}, not 1"


def _count_frames_per_latent(vae: Any) -> int:
    downsamplers = (layer for block in vae.encoder.down_blocks for layer in block.downsamplers or ())
    return math.prod(getattr(layer, "stride", (2,))[0] for layer in downsamplers)


_STREAMS = {
    "decode": make_stream_method("decode", 2, get_refusal=_get_stream_refusal),
    "encode": make_stream_method("encode", 3, _count_frames_per_latent, get_refusal=_get_stream_refusal),
}


def _make_patches(
    class_path: str, coders: ltx_specs.CoderSpecs, runners: tuple[Any, Any], *configs: Mapping[str, Any]
) -> list[Patch]:
    def build_samples(name: str, host_class: type) -> list[Sample]:
        encoder_inputs = (make_random_input(1, 3, 5, 16, 16),)
        inputs = encoder_inputs if name == "encoder" else (make_random_input(2, 4, 2, 2, 3), make_random_input(2))
        models = [common.build_sample_autoencoder(class_path, config) for config in configs]
        return [Sample(getattr(vae, name), lambda method: method(*inputs)) for vae in models]

    blend_methods = common.make_blend_methods(class_path, configs[0], common.VIDEO_BLEND_AXES | {"blend_t": 2})
    return [
        Patch(class_path, blend_methods, streams=_STREAMS),
        *(
            common.make_coder_patch(spec, run, partial(build_samples, name))
            for name, spec, run in zip(coders._fields, coders, runners, strict=True)
        ),
    ]


_SAMPLE = {
    "latent_channels": 4,
    "patch_size": 2,
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, True),
    "decoder_spatio_temporal_scaling": (True, True),
    "decoder_block_out_channels": (16, 32),
}
_CONDITIONED = {"timestep_conditioning": True, "upsample_residual": (True, True), "upsample_factor": (2, 2)}
_LTX_SAMPLE = _SAMPLE | {"block_out_channels": (4, 8), "down_block_types": ("LTXVideoDownBlock3D",) * 2}
_LTX_095_SAMPLE = {
    "block_out_channels": (4, 8, 16),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 2,
    "downsample_type": ("spatial", "spatiotemporal"),
}
_LTX2_SAMPLE = _SAMPLE | {"block_out_channels": (8, 16), "downsample_type": ("spatial", "spatiotemporal")}
PATCHES = (
    *_make_patches(
        f"{MODULE_PREFIX}ltx.AutoencoderKLLTXVideo",
        ltx_specs.LTX,
        (_run_ltx_encoder, _run_ltx_decoder),
        _LTX_SAMPLE,
        _LTX_SAMPLE | _LTX_095_SAMPLE | _CONDITIONED,
    ),
    *_make_patches(
        f"{MODULE_PREFIX}ltx2.AutoencoderKLLTX2Video",
        ltx_specs.LTX2,
        (_run_ltx2_encoder, _run_ltx2_decoder),
        _LTX2_SAMPLE,
        _LTX2_SAMPLE | _CONDITIONED | {"decoder_causal": False},
    ),
)
