"""The layers of a video VAE on channels-last tensors. They are built for one call and hold its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.dispatch.conv.nested import can_tile_channels
from avkernels.integrations.vae.frame_cache import FrameCache, KeyedFrameCache
from avkernels.integrations.vae.precision import can_use_tf32
from avkernels.kernels.norms import GroupNorm, Norm, RMSNorm
from avkernels.ops.conv3d import causal_conv3d
from avkernels.ops.conv3d_norm import causal_conv3d_norm
from avkernels.ops.norm import norm_silu
from avkernels.ops.norm_conv3d_norm import norm_conv3d_norm
from avkernels.ops.scaled import can_scale_norm, scaled_conv3d, scaled_norm_silu
from avkernels.ops.strided_conv3d import strided_conv3d
from avkernels.ops.vae_layers import frame_attention

CHANNELS_LAST = torch.channels_last_3d
Weights = tuple[Tensor, Tensor | None]

# Where nested Winograd beats a conv that has the next norm in its epilogue.
_MIN_HARMONIC_MEAN_CHANNELS = 192
_MIN_GROUP_NORM_CHANNELS = 128  # lower, since no epilogue can apply a GroupNorm
_MIN_PRODUCTS_PER_TAP = 8e8  # in one frame of a chunk
_FRAMES_PER_CHUNK = 4


def convert_weights(weights: Weights, device: torch.device, dtype: torch.dtype) -> Weights:
    weight, bias = weights
    if weight.dtype == dtype and weight.device == device:
        return weights
    return weight.to(device).to(dtype), None if bias is None else bias.to(device).to(dtype)


def load_weights(weights: Weights, x: Tensor) -> Weights:
    """Return weights that may be offloaded, or stored in another dtype, as the operands of a layer on `x`."""
    return convert_weights(weights, x.device, x.dtype)


def add_time_axis(weights: Weights) -> Weights:
    """Return a 2-D convolution's weights as those of a 3-D one. A 3-D one's are returned as they are."""
    return (weights[0].unsqueeze(2), weights[1]) if weights[0].dim() == 4 else weights


def sum_time_taps(weights: Weights) -> Weights:
    """Return the 1x3x3 weights that give the same result on one frame that is padded by replication."""
    return weights[0].sum(2, keepdim=True), weights[1]


def needs_direct_conv(dtype: torch.dtype) -> bool:
    """In float32 no other rounding hides Winograd's."""
    return dtype == torch.float32


@dataclass
class HostCall:
    """A layer that runs the host's code. Nothing is known about the size of its result."""

    call: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.call(x)


@dataclass
class Conv:
    """A 3x3x3 or 1x3x3 convolution. `pad` applies to every axis, except where `space_pad` is given.

    | field | meaning |
    |---|---|
    | `allows_float32_winograd` | overrides `needs_direct_conv` |
    | `splits_input` | TF32 takes the input as two parts of twice the channels, which keeps 19 bits of it |
    | `frame_norm` | the input is this norm's result for each frame, so its range is known; not with gradients |
    | `workspace_ratio` | unless 0, the workspace is at most the weights plus this many times the input |
    """

    weights: Weights
    pad: str = "zeros"
    upsample: str | None = None
    cache: FrameCache | KeyedFrameCache | None = None
    space_pad: str | None = None
    causal: bool = True
    allows_float32_winograd: bool = False
    splits_input: bool = False
    frame_norm: GroupNorm | None = None
    workspace_ratio: int = 0

    def __call__(self, x: Tensor, residual: Tensor | None = None, is_normalized: bool = False) -> Tensor:
        batch, _, frames, height, width = x.shape
        if self.frame_norm and self.should_fuse_input_norm(self.frame_norm, frames, batch * height * width):
            return cast(Tensor, self.run_between_norms(x, residual, self.frame_norm, True, is_activated=True)[0])
        x, weights, options = self._prepare_call(x, residual)
        return causal_conv3d(x, *weights, normalized_input=is_normalized, **options)

    def run_with_output_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, keep_raw: bool, is_normalized: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, weights, options = self._prepare_call(x, residual)
        return causal_conv3d_norm(x, *weights, norm, keep_raw=keep_raw, normalized_input=is_normalized, **options)

    def run_between_norms(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, is_normalized: bool, **norm_options: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        x, (weight, bias), options = self._prepare_call(x, residual)
        options |= {"normalized_input": is_normalized, "max_workspace_bytes": self._get_workspace_limit(x)}
        return norm_conv3d_norm(x, norm, weight, bias, **options, **norm_options)

    def run_scaled(
        self, x: Tensor, residual: Tensor | None, input_norm: Norm | None, norm: Norm | None, keep_raw: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        input_norm = self.frame_norm if self.frame_norm and x.dtype == torch.float16 else input_norm
        x, weights, options = self._prepare_call(x, residual, is_scaled=True)
        return scaled_conv3d(x, *weights, input_norm, norm, keep_raw=keep_raw, **options)

    def takes_scaled_input(self, norm: Norm | None, voxels: int) -> bool:
        """Return whether, in TF32, `norm`'s result can be scaled activations, for clips of up to `voxels` voxels."""
        # All chunks of a stream must get the same result, and a host's cache holds float32.
        can_cache = self.cache is None or (self.cache.is_private and isinstance(norm, RMSNorm))
        return norm is not None and can_cache and can_scale_norm(norm, self.weights[0].shape[1], voxels)

    def should_fuse_input_norm(self, norm: Norm | None, frames: int, voxels_per_frame: int) -> bool:
        """Return whether this conv applies `norm` to its own input. All chunks of a stream get the same result."""
        weight = self.weights[0]
        out_channels, channels, depth = weight.shape[:3]
        if norm is None or weight.dtype != torch.bfloat16 or self.upsample:
            return False
        if self.cache is None:
            chunk_count = max(1, frames // _FRAMES_PER_CHUNK) if frames > 1 or depth == 1 else 0
        elif isinstance(self.cache, FrameCache) and self.cache.is_private and isinstance(norm, RMSNorm):
            chunk_count = self.cache.state.length_factor
        else:
            return False
        saves_norm_pass = isinstance(norm, GroupNorm) and self.frame_norm is None
        min_channels = _MIN_GROUP_NORM_CHANNELS if saves_norm_pass else _MIN_HARMONIC_MEAN_CHANNELS
        is_wide = 2 * channels * out_channels >= min_channels * (channels + out_channels)
        product_count = chunk_count * voxels_per_frame * channels * out_channels
        return is_wide and chunk_count > 0 and product_count >= _MIN_PRODUCTS_PER_TAP

    def is_faster_on_activations(self) -> bool:
        """Return whether a conv that could apply its RMS norm should leave that to the previous layer."""
        out_channels, channels, depth = self.weights[0].shape[:3]
        return depth == 3 and can_tile_channels(channels, out_channels)

    def _get_workspace_limit(self, x: Tensor) -> int:
        """An eighth of the input is left for the coder's small tensors and for the allocator's rounding."""
        element_count = self.weights[0].numel() + self.workspace_ratio * x.numel() - x.numel() // 8
        return self.workspace_ratio and element_count * x.element_size()

    def _prepare_call(
        self, x: Tensor, residual: Tensor | None, is_scaled: bool = False
    ) -> tuple[Tensor, Weights, dict[str, Any]]:
        options, dtype = self._prepare_options(x, residual), torch.float32 if is_scaled else x.dtype
        weight, bias = convert_weights(self.weights, x.device, dtype)
        is_direct = needs_direct_conv(dtype) and not self.allows_float32_winograd
        if self.workspace_ratio:  # Winograd's filters are a third larger, and a norm's result is a copy of the input
            is_direct = is_direct or weight.numel() > 3 * (self.workspace_ratio - 1) * x.numel()
        options["algorithm"] = "direct" if is_direct else "auto"
        if self.splits_input:
            options["cache"] = None if options["cache"] is None else _split_bits(options["cache"])
            x, weight = _split_bits(x), torch.cat([weight, weight], 1)
        return x, (weight, bias), options

    def _prepare_options(self, x: Tensor, residual: Tensor | None) -> dict[str, Any]:
        cache = None if self.cache is None else self.cache.update_frames(x)
        pads = {"time_pad": self.pad, "space_pad": self.space_pad or self.pad, "causal": self.causal}
        return {"cache": cache, "residual": residual, "upsample": self.upsample, **pads}


def _split_bits(x: Tensor) -> Tensor:
    """Return the leading 8 bits of float32 values, and in further channels the remainders."""
    voxels = x.movedim(1, -1)
    leading = voxels.bfloat16().float()
    return torch.cat([leading, voxels - leading], -1).movedim(-1, 1)


@dataclass
class Pointwise:
    """A 1x1x1 convolution, as a matrix product."""

    weights: Weights

    def __call__(self, x: Tensor) -> Tensor:
        if self.weights[0].dim() > 2 and can_use_tf32(x.dtype, x.device):  # a product follows another flag
            return run_strided_conv(add_time_axis(self.weights), (1, 1, 1), x)
        weight, bias = load_weights(self.weights, x)
        return F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


@dataclass
class Attention:
    """One head. A voxel attends to its own frame, and with `causal` to the earlier frames too.

    `projections` give the queries, keys and values: one layer each, or one for all three. If the input
    has only some rows of each frame, `gather_frames` returns the keys or values of all rows.
    """

    projections: Sequence[Callable[[Tensor], Tensor]]
    output: Callable[[Tensor], Tensor]
    causal: bool
    gather_frames: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        batch, _, frames, height, width = x.shape
        projected = [project(x) for project in self.projections]
        query, key, value = projected if len(projected) == 3 else projected[0].chunk(3, 1)
        if self.gather_frames is not None:
            key, value = self.gather_frames(key), self.gather_frames(value)
        sequence_count, frame_size = batch if self.causal else batch * frames, key.shape[3] * width
        query, key, value = [t.movedim(1, -1).reshape(sequence_count, -1, t.shape[1]) for t in (query, key, value)]
        attended = frame_attention(query, key, value, frame_size)
        return self.output(attended.view(batch, frames, height, width, -1).movedim(-1, 1))


def normalize_frames(norm: Norm, x: Tensor, is_scaled: bool = False) -> Tensor:
    """Apply `norm` to each frame as a clip of its own. With `is_scaled`, return scaled activations."""
    apply_norm = scaled_norm_silu if is_scaled else norm_silu
    if x.shape[0] == 1:  # each view costs host time
        return apply_norm(x.transpose(0, 2), norm).transpose(0, 2)
    frames = x.transpose(1, 2).flatten(0, 1).unsqueeze(2)
    return apply_norm(frames, norm)[:, :, 0].unflatten(0, (x.shape[0], -1)).transpose(1, 2)


def concatenate_frames(chunks: list[Tensor]) -> Tensor:
    """Concatenate along axis 2, without a copy if there is only one."""
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 2)


def halve_frame_size(weights: Weights, x: Tensor, leading_padding: int = 0, **options: Any) -> Tensor:
    """A convolution of stride 2 along H and W, by default with zeros after the last row and column only."""
    return strided_conv3d(x, *load_weights(weights, x), leading_padding=leading_padding, **options)


def run_strided_conv(weights: Weights, stride: Sequence[int], x: Tensor) -> Tensor:
    weight, bias = load_weights(weights, x)
    y = F.conv3d(x, weight, None, stride)
    return (y if bias is None else y + bias[:, None, None, None]).contiguous(memory_format=CHANNELS_LAST)


def prepend_first_frame(x: Tensor, count: int) -> Tensor:
    """Pad time by replication."""
    voxels = x.movedim(1, -1)
    return torch.cat([*[voxels[:, :1]] * count, voxels], 1).movedim(-1, 1) if count else x


def make_contiguous(view: Tensor) -> Tensor:
    """A faster `view.contiguous()`. A view as another dtype has no derivative."""
    return view.contiguous() if view.requires_grad else view_as_vectors(view).contiguous().view(view.dtype)


def view_as_vectors(x: Tensor) -> Tensor:
    """View `x` as 16-byte elements if it is aligned, since PyTorch's strided copy moves one element at a time."""
    if torch.compiler.is_compiling() or x.device.type not in ("cuda", "cpu") or x.stride(-1) != 1:
        return x
    is_unaligned = any(n * x.element_size() % 16 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return x if is_unaligned else x.view(torch.complex128)
