"""The convs that are faster in cuDNN, whose tiles can span frames and clips while those of the kernels cannot.

The constants are fitted to H100 timings of random shapes.
"""

import math

import torch

from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.tensor import TensorLayout

_TINY_FRAME_PIXELS, _SMALL_FRAME_PIXELS, _SMALL_CHANNELS_LAST_FRAME_PIXELS = 64, 512, 1024
_MIN_FRAME_COUNT = 12
_MIN_WIDE_CHANNELS = 192

# The Hopper conv.
_LAUNCH_OVERHEAD_MICROSECONDS, _MICROSECONDS_PER_CYCLE, _MICROSECONDS_PER_PACKED_WEIGHT = 6.2, 5.4e-4, 2e-6
_MIN_FALLBACK_MICROSECONDS = 40  # below this, PyTorch's host time outweighs the gain
# PyTorch's conv.
_CUDNN_OVERHEAD_MICROSECONDS, _MICROSECONDS_PER_WEIGHT = 17, 5.6e-6
_MICROSECONDS_PER_PRODUCT, _MICROSECONDS_PER_ELEMENT = 2e-9, 2.3e-6
_PAD_OVERHEAD_MICROSECONDS, _MICROSECONDS_PER_PADDED_ELEMENT = 9, 1e-5


def get_reason_to_skip_hopper(problem: ConvProblem, y: TensorLayout, hopper_cycles: float) -> str | None:
    """Return a reason only if the kernel's tiles are mostly empty and the caller has not requested an algorithm."""
    batch, _, frames, height, width = problem.x.shape
    if problem.algorithm != "auto" or height * width > _SMALL_FRAME_PIXELS or batch * frames < _MIN_FRAME_COUNT:
        return None
    reason = "cuDNN is faster on many small frames, which leave the kernel's tiles mostly empty"
    return reason if should_use_cudnn(problem, y, hopper_cycles) else None


@Overridable
def should_use_cudnn(problem: ConvProblem, y: TensorLayout, hopper_cycles: float) -> bool:
    hopper, cudnn = (estimate_microseconds(problem, y, hopper_cycles, uses_cudnn) for uses_cudnn in (False, True))
    return hopper > max(1.1 * cudnn, _MIN_FALLBACK_MICROSECONDS)


def estimate_microseconds(problem: ConvProblem, y: TensorLayout, hopper_cycles: float, uses_cudnn: bool) -> float:
    if not uses_cudnn:
        packing_microseconds = _MICROSECONDS_PER_PACKED_WEIGHT * math.prod(problem.weight.shape)
        return _LAUNCH_OVERHEAD_MICROSECONDS + _MICROSECONDS_PER_CYCLE * hopper_cycles + packing_microseconds
    (out_channels, channels, depth, _, _), options = problem.weight.shape, problem.options
    voxels = math.prod(y.shape) // out_channels
    weight_count = 9 * depth * channels * max(channels, out_channels)  # few output channels save cuDNN little
    copy_count = (depth == 3) + (options.space_pad != "zeros") + (options.upsample is not None)
    per_copy = _PAD_OVERHEAD_MICROSECONDS + _MICROSECONDS_PER_PADDED_ELEMENT * voxels * channels
    per_voxel = _MICROSECONDS_PER_PRODUCT * weight_count + _MICROSECONDS_PER_ELEMENT * (channels + out_channels)
    fixed_microseconds = _CUDNN_OVERHEAD_MICROSECONDS + _MICROSECONDS_PER_WEIGHT * weight_count
    return fixed_microseconds + copy_count * per_copy + voxels * per_voxel


def get_reason_to_skip_triton(problem: ConvProblem) -> str | None:
    """Triton also repacks the weights. On the widest layers cuDNN gains more than PyTorch's extra passes cost."""
    (_, channels, frames, height, width), options = problem.x.shape, problem.options
    if height * width * (4 if options.upsample else 1) <= _TINY_FRAME_PIXELS:
        return "cuDNN is faster than Triton on frames this small"
    if options.space_pad != "zeros" or options.upsample is not None:  # PyTorch would pad or upsample a copy
        return None
    is_channels_last = problem.output_format == torch.channels_last_3d
    max_pixels = _SMALL_CHANNELS_LAST_FRAME_PIXELS if is_channels_last else _SMALL_FRAME_PIXELS
    if channels >= _MIN_WIDE_CHANNELS and height * width <= max_pixels:
        return "cuDNN is faster than Triton on small frames with many channels"
    is_widest, copies_fit = channels >= (448 if frames >= 4 else 576), math.prod(problem.x.shape) <= 2**30
    return "cuDNN is faster than Triton on a layer this wide" if is_widest and copies_fit else None
