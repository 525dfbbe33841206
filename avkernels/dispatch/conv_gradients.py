"""The convs whose gradients are faster through PyTorch's own autograd than through the backward ops."""

import math

import torch
from torch import Tensor

from avkernels.dispatch.backend import get_dtype_unsupported_reason, get_forced_backend, get_gpu_info, select_backend
from avkernels.kernels.torch_compat import is_conv_tf32_allowed

# The host time of a forward and a backward pass on Triton, and PyTorch's GPU time for both on an H100.
_TRITON_HOST_MICROSECONDS = 900
_MICROSECONDS_PER_PRODUCT, _MICROSECONDS_PER_ELEMENT = 9e-9, 1.2e-5
_RELATIVE_SPEEDS, _DEFAULT_RELATIVE_SPEED = {9: 1.0, 10: 2.0}, 0.5  # by the major compute capability


def prefers_autograd(x: Tensor, weight: Tensor, upsamples: bool = False, is_strided: bool = False) -> bool:
    """Without Hopper kernels: where there are no Triton ones either, or their launches would bound the call."""
    gpu = get_gpu_info(x.device)
    if gpu is None or get_forced_backend() is not None:
        return False
    reason = get_dtype_unsupported_reason(x.dtype)
    hopper_reason = None if x.dtype == torch.float32 and is_conv_tf32_allowed() else reason
    backend = select_backend(
        gpu, None, hopper_unsupported_reason=hopper_reason, triton_unsupported_reason=reason
    ).backend
    if backend != "triton":
        return backend == "torch"
    voxels = x.numel() // x.shape[1] * (4 if upsamples else 1)
    per_voxel = _MICROSECONDS_PER_PRODUCT * math.prod(weight.shape) + _MICROSECONDS_PER_ELEMENT * sum(weight.shape[:2])
    speed = _RELATIVE_SPEEDS.get(gpu.capability[0], _DEFAULT_RELATIVE_SPEED)
    # The backward ops treat a strided conv as one with a stride of 1, at four times the cost.
    return is_strided or voxels * per_voxel < speed * _TRITON_HOST_MICROSECONDS
