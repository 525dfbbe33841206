"""Mochi's encoder and decoder: GroupNorm over each frame, and resampling by linear layers and pixel shuffles."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.diffusers import common
from avkernels.integrations.hosts.diffusers.common import LINEAR, MODULE_PREFIX, allow_fallback, make_block_spec
from avkernels.integrations.hosts.diffusers.keyed_caches import Caches, KeyedStepBuilder, run_cached_coder
from avkernels.integrations.hosts.diffusers.single_convs import COGVIDEOX_CONV, SAFE_CONV_PATH
from avkernels.integrations.hosts.diffusers.streams import make_stream_method
from avkernels.integrations.registry import Context, Patch, Sample
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.coder import call_on_voxels
from avkernels.integrations.vae.frame_norms import make_frame_norm_step
from avkernels.integrations.vae.pixel_shuffle import unpack_clip
from avkernels.integrations.vae.steps import Layer, Step, make_residual_block, return_input
from avkernels.integrations.vae.voxel_layers import TemporalAttention, convolve_blocks, project_voxels
from avkernels.kernels.integers import ceil_div
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_PREFIX = f"{MODULE_PREFIX}mochi.Mochi"
_AUTOENCODER = f"{MODULE_PREFIX}mochi.AutoencoderKLMochi"
_MAX_SEQUENCES_PER_CALL = 2**15  # of a down block's attention, as in the original
_MAX_ELEMENTS_PER_CONV = 2**30  # above this, the original splits a conv's input in time
_PROJECTIONS = ("to_q", "to_k", "to_v")
_SAMPLE_CONFIG = {
    "latent_channels": 4,
    **dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (32, 32)),
    "layers_per_block": (1, 1, 1),
    "temporal_expansions": (2,),
    "spatial_expansions": (2,),
    "add_attention_block": (False, True, True),
}


def _check_attention(attention: Any) -> str | None:
    shapes = [get_tensor(get_child(attention, name), "weight").shape for name in _PROJECTIONS]
    if not shapes[0] == shapes[1] == shapes[2]:
        return "has projections of different shapes"
    return None if attention.norm_q.eps == attention.norm_k.eps else "has different eps in norm_q and norm_k"


def _check_block_conv(wrapper: Any) -> str | None:
    conv = get_child(wrapper, "conv")
    time, space, _ = size = tuple(get_tensor(conv, "weight").shape[2:])
    if not size == conv.kernel_size == conv.stride == (time, space, space):
        return f"conv has the stride {conv.stride} and the kernel size {size}"
    padding = (0, 0, 0, 0, time - 1, 0)
    return None if wrapper.time_causal_padding == padding else f"has a time_causal_padding other than {padding}"


_UNIT_LENGTH_NORM = LayerSpec("diffusers.models.normalization.LpNorm", {"p": 2, "dim": -1}, variables=("eps",))
_ATTENTION = replace(
    common.ATTENTION,
    constants={"is_causal": True, "residual_connection": False, "rescale_output_factor": 1.0},
    variables=("heads",),
    children={
        "processor": (
            LayerSpec("diffusers.models.attention_processor.MochiVaeAttnProcessor2_0", methods=("__call__",)),
        ),
        **dict.fromkeys(_PROJECTIONS, (specs.LINEAR,)),
        **dict.fromkeys(("norm_q", "norm_k"), (_UNIT_LENGTH_NORM,)),
        "to_out": (specs.make_sequence_spec(nn.ModuleList, (specs.LINEAR,), (specs.DROPOUT,)),),
    },
    check=_check_attention,
    is_block=True,
)
_BLOCK_CONV = replace(
    COGVIDEOX_CONV,
    constants={"pad_mode": "replicate"},
    variables=("time_kernel_size", "time_causal_padding"),
    children={
        "conv": (replace(specs.make_conv_spec(SAFE_CONV_PATH, (1, 1, 1), stride=..., kernel_size=...), check=None),)
    },
    check=_check_block_conv,
    is_block=True,
)
_NORM = LayerSpec(
    f"{_PREFIX}ChunkedGroupNorm3D", variables=("chunk_size",), children={"norm_layer": (specs.GROUP_NORM,)}
)
_RESNET = make_block_spec(
    f"{_PREFIX}ResnetBlock3D",
    {
        **dict.fromkeys(("conv1", "conv2"), (allow_fallback(COGVIDEOX_CONV),)),
        **dict.fromkeys(("norm1", "norm2"), (_NORM,)),
        "nonlinearity": (specs.SILU,),
    },
)
_RESNETS = (specs.make_list_spec(_RESNET),)
_LEVEL_CHILDREN: dict[str, Choices] = {
    "resnets": _RESNETS,
    "norms": (specs.make_list_spec(_NORM, None),),
    "attentions": (specs.make_list_spec(_ATTENTION, None),),
}
_MID_BLOCK = make_block_spec(f"{_PREFIX}MidBlock3D", _LEVEL_CHILDREN)
_DOWN_BLOCK = make_block_spec(f"{_PREFIX}DownBlock3D", _LEVEL_CHILDREN | {"conv_in": (_BLOCK_CONV,)})
_UP_BLOCK = make_block_spec(
    f"{_PREFIX}UpBlock3D",
    {"resnets": _RESNETS, "proj": (LINEAR,)},
    variables=("temporal_expansion", "spatial_expansion"),
)
_CODER_CHILDREN: dict[str, Choices] = {
    **dict.fromkeys(("block_in", "block_out"), (_MID_BLOCK,)),
    "nonlinearity": (specs.SILU,),
    "proj_out": (LINEAR,),
}
# Fused code calls it in any case. While it matches, that call can be replayed.
_FOURIER_FEATURES = LayerSpec(
    f"{MODULE_PREFIX}mochi.FourierFeatures", variables=("start", "stop", "step"), is_block=True
)
_ENCODER = make_block_spec(
    f"{_PREFIX}Encoder3D",
    {
        "proj_in": (LINEAR,),
        "down_blocks": (specs.make_list_spec(_DOWN_BLOCK),),
        "norm_out": (_NORM,),
        "fourier_features": (_FOURIER_FEATURES,),
    }
    | _CODER_CHILDREN,
)
_STEM = allow_fallback(specs.make_conv_spec(specs.CONV3D, (1, 1, 1)))
_DECODER = make_block_spec(
    f"{_PREFIX}Decoder3D", {"conv_in": (_STEM,), "up_blocks": (specs.make_list_spec(_UP_BLOCK),)} | _CODER_CHILDREN
)


def _attend_over_time(attention: Any, max_sequences: int | None, voxels: Tensor) -> Tensor:
    """`voxels` is (B, T, H, W, C), and each pixel is one sequence."""
    sequences = voxels.movedim(1, 3).contiguous()
    chunks = [attention(chunk) for chunk in sequences.flatten(0, 2).split(max_sequences or sequences.numel())]
    return (chunks[0] if len(chunks) == 1 else torch.cat(chunks)).unflatten(0, sequences.shape[:3]).movedim(3, 1)


def _downsample_clip(weights: layers.Weights, x: Tensor) -> Tensor:
    """The original's chunks of a large clip overlap by `time - 1` frames, and each restarts the stride."""
    time = weights[0].shape[2]
    frames = x.shape[2] + time - 1
    element_count = frames * math.prod(x.shape[:2]) * math.prod(x.shape[3:])
    if time == 1 or element_count <= _MAX_ELEMENTS_PER_CONV:
        return convolve_blocks(weights, x, time - 1)
    length = ceil_div(frames, element_count // _MAX_ELEMENTS_PER_CONV + 1)
    padded = layers.prepend_first_frame(x, time - 1)
    chunks = [
        padded[:, :, max(start - min(time - 1, length), 0) : start + length] for start in range(0, frames, length)
    ]
    outputs = [convolve_blocks(weights, chunk, 0).movedim(1, -1) for chunk in chunks]
    return torch.cat(outputs, 1).movedim(-1, 1)


class _StepBuilder(KeyedStepBuilder):
    def build_encoder(self, encoder: Any, x: Tensor, caches: Caches) -> list[Step]:
        steps = [Step(self.build_pointwise(encoder.proj_in, call_on_voxels))]
        steps += self.build_cached_block(encoder.block_in, self._build_level, caches, "block_in")
        steps += self.build_each(encoder.down_blocks, self._build_down_block, caches, "down_block")
        steps += self.build_cached_block(encoder.block_out, self._build_level, caches, "block_out")
        head = self.build_pointwise(encoder.proj_out, call_on_voxels)
        return [*steps, Step(head, activation=self._build_norm(encoder.norm_out))]

    def build_decoder(self, decoder: Any, x: Tensor, caches: Caches) -> list[Step]:
        steps = [Step(self.build_pointwise(decoder.conv_in))]
        steps += self.build_cached_block(decoder.block_in, self._build_level, caches, "block_in")
        steps += self.build_each(decoder.up_blocks, self._build_up_block, caches, "up_block")
        steps += self.build_cached_block(decoder.block_out, self._build_level, caches, "block_out")
        return [*steps, Step(self.build_pointwise(decoder.proj_out, call_on_voxels), activation=F.silu)]

    def _build_norm(self, layer: Any, silu: bool = True) -> Layer:
        return partial(layers.normalize_frames, self.build_group_norm(layer.norm_layer, silu))

    def _build_resnet(self, block: Any, caches: Caches) -> list[Step]:
        def build_step(index: int) -> Step:
            norm = self.build_group_norm(get_child(block, f"norm{index}.norm_layer"))
            return make_frame_norm_step(self.build_conv(block, f"conv{index}", caches), norm, self.precision)

        return make_residual_block(build_step(1), build_step(2), None)

    def _build_level(self, block: Any, caches: Caches, max_sequences: int | None = None) -> list[Step]:
        steps = []
        for index, (resnet, norm, attention) in enumerate(
            zip(block.resnets, block.norms, block.attentions, strict=False)
        ):
            steps += self.build_cached_block(resnet, self._build_resnet, caches, f"resnet_{index}")
            if attention is not None:
                step = self._build_attention(attention, max_sequences)
                steps.append(step._replace(save_count=1, skip=return_input, activation=self._build_norm(norm, False)))
        return steps

    def _build_attention(self, attention: Any, max_sequences: int | None) -> Step:
        if self.context.is_fallback_block(attention):
            return Step(self.make_call(partial(_attend_over_time, attention, max_sequences), call_on_voxels))
        *projections, output = [self.get_weights(get_child(attention, name)) for name in (*_PROJECTIONS, "to_out.0")]
        min_norm = get_child(attention, "norm_q").eps
        return Step(TemporalAttention(projections, output, attention.heads, min_norm), layer_adds_skip=True)

    def _build_down_block(self, block: Any, caches: Caches) -> list[Step]:
        if self.context.is_fallback_block(block.conv_in):
            strided_conv = self.make_cached_call(block.conv_in, caches._replace(previous={}), "conv_in")
        else:
            caches.updated["conv_in"] = None
            strided_conv = partial(_downsample_clip, self.get_weights(block.conv_in.conv))
        return [Step(strided_conv), *self._build_level(block, caches, _MAX_SEQUENCES_PER_CALL)]

    def _build_up_block(self, block: Any, caches: Caches) -> list[Step]:
        steps = self.build_each(block.resnets, self._build_resnet, caches, "resnet")
        unpack = partial(unpack_clip, shortcut=None, time=block.temporal_expansion, space=block.spatial_expansion)
        project = self.build_pointwise(block.proj, call_on_voxels)
        if isinstance(project, layers.Pointwise) and self.precision.compute == torch.float32:
            project = partial(project_voxels, project.weights)
        return [*steps, Step(project), Step(unpack)]


def _run_encoder(context: Context, encoder: Any, hidden_states: Tensor, conv_cache: Any = None) -> Any:
    arguments = context, encoder, hidden_states, conv_cache
    # The features' frequencies reach 128 cycles per unit, so they need the input before it is rounded.
    return run_cached_coder(_StepBuilder, _StepBuilder.build_encoder, *arguments, encoder.fourier_features)


def _run_decoder(context: Context, decoder: Any, hidden_states: Tensor, conv_cache: Any = None) -> Any:
    return run_cached_coder(_StepBuilder, _StepBuilder.build_decoder, context, decoder, hidden_states, conv_cache)


def _drop_first_frames(vae: Any, y: Tensor) -> Tensor:
    ratio = vae.temporal_compression_ratio
    return y[:, :, ratio - 1 :] if vae.drop_last_temporal_frames and y.shape[2] >= ratio else y


def _build_samples(name: str, channels: int, host_class: type) -> list[Sample]:
    coder = getattr(common.build_sample_autoencoder(_AUTOENCODER, _SAMPLE_CONFIG), name)
    return [Sample(coder, lambda method: method(make_random_input(2, channels, 3, 4, 6))[0])]


PATCHES = (
    Patch(
        _AUTOENCODER,
        common.make_blend_methods(_AUTOENCODER, _SAMPLE_CONFIG, common.VIDEO_BLEND_AXES),
        streams={"decode": make_stream_method("decode", 0, trim_first_output=_drop_first_frames)},
    ),
    common.make_coder_patch(_ENCODER, _run_encoder, partial(_build_samples, "encoder", 3)),
    common.make_coder_patch(_DECODER, _run_decoder, partial(_build_samples, "decoder", 4)),
)
