"""The convs with few voxels for their weights. The kernel would pack those, and leave its tiles partly empty.

The constants are fitted to H100 timings.
"""

import math
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu, get_triton_error
from avkernels.dispatch.conv.operands import CHANNEL_AXIS, has_vectors_along
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.memory import allocate
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.tensor import TensorLayout

_MAX_VOXELS = 2**16
_HOST_MICROSECONDS, _HOST_MICROSECONDS_PER_SLAB = 40, 35
_MICROSECONDS_PER_SLAB = 8
_BYTES_PER_MICROSECOND = 2.6e6
_FLOPS_PER_MICROSECOND = 5.4e6  # of one multiprocessor
_MAX_TIME_RATIO = 0.9


def plan_im2col(problem: ConvProblem, y: TensorLayout, gpu: Gpu, best_microseconds: float) -> Plan | None:
    """Return None unless it can run the problem in less than `best_microseconds`."""
    voxel_count = math.prod(y.shape) // y.shape[1]
    if voxel_count > _MAX_VOXELS or not _is_supported(problem, y):
        return None
    slab_count = ceil_div(voxel_count, y.shape[1])  # a slab is about as large as the packed weights would be
    if not should_use_im2col(estimate_microseconds(problem, voxel_count, slab_count, gpu), best_microseconds):
        return None

    def make_launcher() -> Launcher:
        from avkernels.kernels.triton.im2col import run_conv3d

        def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any) -> Tensor:
            output = allocate(y.shape, y.strides, y.dtype)
            run_conv3d(x, weight, bias, cache, residual, output, problem.options, ceil_div(voxel_count, slab_count))
            return output

        return launch_conv

    selection = BackendSelection("triton", "on so few voxels, im2col and cuBLAS are faster, since they pack no weights")
    return Plan(selection, make_launcher, f"im2col, {slab_count} slabs", "direct")


@Overridable
def should_use_im2col(microseconds: float, best_microseconds: float) -> bool:
    return microseconds < _MAX_TIME_RATIO * best_microseconds


def estimate_microseconds(problem: ConvProblem, voxel_count: int, slab_count: int, gpu: Gpu) -> float:
    weight_count, out_channels = math.prod(problem.weight.shape), problem.weight.shape[0]
    reading = slab_count * 2 * weight_count / _BYTES_PER_MICROSECOND
    multiplying = 2 * voxel_count * weight_count / (_FLOPS_PER_MICROSECOND * gpu.multiprocessors)
    passes = voxel_count * (2 * weight_count // out_channels + 8 * out_channels) / _BYTES_PER_MICROSECOND
    device = slab_count * _MICROSECONDS_PER_SLAB + max(reading, multiplying) + passes
    return max(device, _HOST_MICROSECONDS + slab_count * _HOST_MICROSECONDS_PER_SLAB)


def _is_supported(problem: ConvProblem, y: TensorLayout) -> bool:
    options = problem.options
    if problem.algorithm not in ("auto", "direct") or problem.activation or problem.input_radius or options.upsample:
        return False
    if options.time_stride != 1 or options.space_stride != 1 or y.dtype.itemsize != 2 or y.shape[1] % 8:
        return False
    are_dense = all(each.is_contiguous(torch.channels_last_3d) for each in (y, problem.residual) if each)
    are_contiguous = all(each.is_contiguous() for each in (problem.weight, problem.bias) if each)
    is_channels_last = has_vectors_along(CHANNEL_AXIS, problem.x, problem.cache) and problem.x.shape[1] % 8 == 0
    return are_dense and are_contiguous and is_channels_last and problem.weight.is_aligned and not get_triton_error()
