"""The causal Conv3d in plain, differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.conv3d_options import ConvOptions

# cuDNN has returned wrong results on tensors past 2**31 elements, so long clips are split into chunks.
MAX_ELEMENTS = 2**30


def run_conv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor | None, residual: Tensor | None, options: ConvOptions
) -> Tensor:
    """The result has no particular memory layout."""
    shape = options.get_output_shape(x.shape, weight.shape[0])
    if 0 in shape:  # PyTorch's pads and convolutions reject empty volumes; the sums keep the gradients, which are zero
        return sum((t.sum() for t in (x, weight, bias, cache, residual) if t is not None), x.new_zeros(shape))
    depth = weight.shape[2]
    clip = pad_clip(x, cache, depth, options)
    weight, bias = weight.to(clip.dtype), None if bias is None else bias.to(clip.dtype)
    frame_elements = shape[0] * max(x.shape[1], shape[1]) * (clip.shape[3] + 2) * (clip.shape[4] + 2)
    if frame_elements * clip.shape[2] <= MAX_ELEMENTS:
        y = _convolve_padded(clip, weight, bias, options)
    else:
        step = max(1, (MAX_ELEMENTS // frame_elements - 2) // options.time_stride) * options.time_stride
        chunks = [clip[:, :, start : start + step + depth - 1] for start in range(0, clip.shape[2] - depth + 1, step)]
        y = torch.cat([_convolve_padded(chunk, weight, bias, options) for chunk in chunks], 2)
    return (y if residual is None else y + residual).to(x.dtype)


def pad_clip(x: Tensor, cache: Tensor | None, depth: int, options: ConvOptions) -> Tensor:
    """Return the upsampled input with its cache and its padding in time, in the dtype that PyTorch convolves."""
    # On a CPU, 16-bit convolutions are slow and some accumulate in 16 bits.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    cache = None if cache is None else _upsample_nearest(cache, options.upsample)
    return _pad_time(_upsample_nearest(x, options.upsample), cache, depth, options).to(dtype)


def _upsample_nearest(x: Tensor, upsample: str | None) -> Tensor:
    if upsample == "space_time":
        x = x.repeat_interleave(2, 2)[:, :, 1:]
    return x.repeat_interleave(2, 3).repeat_interleave(2, 4) if upsample else x


def _pad_time(x: Tensor, cache: Tensor | None, depth: int, options: ConvOptions) -> Tensor:
    if depth == 1:
        return x
    history = options.count_history_frames(depth)
    if cache is None and options.time_pad == "zeros":
        return F.pad(x, (0, 0, 0, 0, history, depth - 1 - history))
    segments = [x] if cache is None else [cache[:, :, -history:], x]
    first_frame, last_frame = segments[0][:, :, :1], x[:, :, -1:]
    if options.time_pad == "zeros":
        first_frame = last_frame = torch.zeros_like(last_frame)
    padding_frames = history - (0 if cache is None else segments[0].shape[2])
    return torch.cat([first_frame] * padding_frames + segments + [last_frame] * (depth - 1 - history), 2)


def _convolve_padded(clip: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Tensor:
    stride = options.time_stride, options.space_stride, options.space_stride
    if options.space_pad != "zeros":
        return F.conv3d(F.pad(clip, (1, 1, 1, 1, 0, 0), mode=options.space_pad), weight, bias, stride)
    if options.leading_padding:
        return F.conv3d(clip, weight, bias, stride, (0, 1, 1))
    # Padding by two on every side gives the same taps, shifted by one output, and needs no padded copy.
    y = F.conv3d(clip, weight, bias, stride, (0, 2, 2))
    return y[:, :, :, 1 : 1 + clip.shape[3] // 2, 1 : 1 + clip.shape[4] // 2]
