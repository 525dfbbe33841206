"""Wan's changes of frame rate, and the shortcuts that Wan 2.2 adds around its resampling blocks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.integrations.vae.frame_cache import FrameCache
from avkernels.integrations.vae.layers import (
    CHANNELS_LAST,
    Conv,
    Weights,
    concatenate_frames,
    load_weights,
    run_strided_conv,
)
from avkernels.integrations.vae.precision import Precision, can_use_tf32
from avkernels.integrations.vae.steps import Step
from avkernels.kernels.upsampling import UpsamplingWeights, arrange_weights
from avkernels.ops.upsampling import upsampling_conv
from avkernels.ops.vae_layers import spread_channels

# The input channels from which a WideUpsampler beats the conv kernel.
MIN_WIDE_CHANNELS, MIN_WIDE_TF32_CHANNELS = 512, 384
_FIRST_FRAME_MARKER = "Rep"  # Wan's cache entry for a temporal upsampler that has passed the first frame through


def _is_first_frame(cache: FrameCache, x: Tensor) -> bool:
    """For a stream's first chunk. The host passes all of it through, also if a changed layer has added frames."""
    return x.shape[2] == 1 or not cache.is_private


@dataclass
class DoubleFrames:
    """A causal 3x1x1 convolution whose two halves become consecutive frames. It ignores a clip's first frame."""

    weights: Weights
    cache: FrameCache
    matrices: Tensor | None = (
        None  # of the halves, with the taps side by side; made for the first chunk that needs them
    )

    def __call__(self, x: Tensor) -> Tensor:
        entry = self.cache.swap_entry(_FIRST_FRAME_MARKER)
        if entry is None:
            return x if _is_first_frame(self.cache, x) else concatenate_frames([x[:, :, :1], self(x[:, :, 1:])])
        self.cache.swap_entry(entry)
        previous = self.cache.update_frames(x)
        batch, channels, frames, height, width = x.shape
        weight, bias = load_weights(self.weights, x)
        if torch.is_grad_enabled():  # `out=` has no derivative
            halves = _convolve_frames((weight, bias), _pad_frames(x, previous), 1).unflatten(4, (2, -1))
            return halves.movedim(4, 2).contiguous().flatten(1, 2).movedim(-1, 1)
        if self.matrices is None:
            self.matrices = weight.flatten(2).mT.reshape(2, channels, 3 * channels)
        biases = x.new_zeros(2, channels) if bias is None else bias.view(2, channels)
        if can_use_tf32(x.dtype, x.device):
            return self._run_as_conv(self.matrices, biases, x, previous)
        y = x.new_empty((batch, frames, 2, height * width, channels))
        for clip in range(batch):
            input_frames = [frame for part in (previous, x) if part is not None for frame in part[clip].movedim(0, -1)]
            stacked = torch.cat(input_frames, -1).flatten(0, 1)
            for frame, end in enumerate(range(len(input_frames) - frames + 1, len(input_frames) + 1)):
                taps = stacked[:, max(0, end - 3) * channels : end * channels]
                for half in range(2):  # each product is written to its output frame, so no interleaving copy follows
                    matrix = self.matrices[half, :, -taps.shape[1] :]
                    torch.addmm(biases[half], taps, matrix.T, out=y[clip, frame, half])
        return y.view(batch, 2 * frames, height, width, channels).movedim(-1, 1)

    @staticmethod
    def _run_as_conv(matrices: Tensor, biases: Tensor, x: Tensor, previous: Tensor | None) -> Tensor:
        """The original is a conv, which may use TF32 where a matrix product may not."""
        batch, channels, frames, height, width = x.shape
        weight = matrices.view(2 * channels, 3, 1, 1, channels).movedim(-1, 1)
        halves = F.conv3d(_pad_frames(x, previous).movedim(-1, 1), weight).unflatten(1, (2, channels))
        y = x.new_empty((batch, frames, 2, height, width, channels))
        torch.add(halves.permute(0, 3, 1, 4, 5, 2), biases[:, None, None], out=y)
        return y.flatten(1, 2).movedim(-1, 1)


def _convolve_frames(weights: Weights, x: Tensor, stride: int) -> Tensor:
    """A 3x1x1 convolution of (B, T, H, W, C), as a product. cuDNN's gradients may differ from run to run."""
    if can_use_tf32(x.dtype, x.device):
        return run_strided_conv(weights, (stride, 1, 1), x.movedim(-1, 1)).movedim(1, -1)
    weight, bias = load_weights(weights, x)
    taps = torch.cat([x[:, tap : x.shape[1] - 2 + tap : stride] for tap in range(3)], -1)
    return F.linear(taps, weight.flatten(2).mT.flatten(1), bias)


def _pad_frames(x: Tensor, previous: Tensor | None) -> Tensor:
    """Return (B, 2 + T, H, W, C): zeros where `previous` lacks frames, `previous`, and `x`."""
    parts = [part.movedim(1, -1) for part in (previous, x) if part is not None]
    zero_frames = 2 if previous is None else 2 - previous.shape[2]
    return torch.cat([x.new_zeros((x.shape[0], zero_frames, *parts[0].shape[2:])), *parts], 1)


@dataclass
class HalveFrames:
    """A 3x1x1 convolution of stride 2 that reaches one frame back. It passes a clip's first frame through."""

    weights: Weights
    cache: FrameCache

    def __call__(self, x: Tensor) -> Tensor:
        previous = self.cache.update_frames(x)
        if previous is None and _is_first_frame(self.cache, x):
            return x
        clip = x if previous is None else torch.cat([previous[:, :, -1:], x], 2)
        if torch.is_grad_enabled():
            y = _convolve_frames(self.weights, clip.movedim(1, -1), 2).movedim(-1, 1)
        else:
            y = run_strided_conv(self.weights, (2, 1, 1), clip)
        return torch.cat([x[:, :, :1], y], 2).contiguous(memory_format=CHANNELS_LAST) if previous is None else y


@dataclass
class WideUpsampler:
    """The upsampling conv as a matrix product and a pass, which also adds a residual group's shortcut."""

    weights: Weights
    time_factor: int = 1  # of the shortcut
    arranged: UpsamplingWeights | None = None  # made for the first chunk

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        weight, bias = load_weights(self.weights, x)
        self.arranged = self.arranged or arrange_weights(weight)
        shortcut = None if shortcut is None else shortcut.movedim(1, -1)
        return upsampling_conv(x.movedim(1, -1), self.arranged, bias, shortcut, self.time_factor).movedim(-1, 1)


def make_upsampling_step(weights: Weights, precision: Precision, device: torch.device) -> Step:
    dtype = precision.compute
    min_channels = MIN_WIDE_TF32_CHANNELS if can_use_tf32(dtype, device) else MIN_WIDE_CHANNELS
    is_true_float32 = dtype == torch.float32 and not can_use_tf32(dtype, device)
    if weights[0].shape[1] < min_channels or is_true_float32 or precision.records_grad:
        return Step(Conv(weights, upsample="space"))
    return Step(WideUpsampler(weights), row_factor=2, is_stencil=True, layer_adds_skip=True)


@dataclass
class UpsamplingShortcut:
    """Spread the channels over blocks of `time_factor` x 2 x 2 voxels. A clip's first frame is not doubled."""

    out_channels: int
    time_factor: int
    is_at_start: bool

    def __call__(self, x: Tensor) -> Tensor:
        y = spread_channels(x.movedim(1, -1), self.out_channels, self.time_factor).movedim(-1, 1)
        if self.is_at_start:
            y, self.is_at_start = y[:, :, self.time_factor - 1 :].contiguous(memory_format=CHANNELS_LAST), False
        return y


def run_downsampling_shortcut(out_channels: int, time: int, space: int, x: Tensor) -> Tensor:
    """Move each block of `time` x `space` x `space` voxels into the channels, and average groups of those."""
    x = x.movedim(1, -1)
    if x.shape[1] % time:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, time - x.shape[1] % time, 0))
    x = x.unflatten(3, (-1, space)).unflatten(2, (-1, space)).unflatten(1, (-1, time))
    if x.shape[-1] * time == out_channels:  # the usual case: the mean of each square, and the frames as channels
        y = x.mean((4, 6)).permute(0, 1, 3, 4, 5, 2).flatten(4)
    else:
        y = x.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4).unflatten(4, (out_channels, -1)).mean(-1)
    return y.movedim(-1, 1)
