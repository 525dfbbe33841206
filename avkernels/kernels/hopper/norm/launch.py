"""Allocate the norm kernels' output and workspace, and launch them."""

import math
from typing import Any

import torch
from torch import Tensor

from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.hopper.norm.config import NormSpec
from avkernels.kernels.hopper.spec import Kernel
from avkernels.kernels.integers import ceil_div, round_up

# Enough to fill an H100 in the first launch: four blocks on each multiprocessor, or every warp slot twice over.
_MAX_PARTIALS = 528
_MAX_NCDHW_WARPS = 16896


class NormLauncher:
    """A call's constant arguments. Its tensors must be dense, in the spec's layout, and aligned to its loads.

    `partial_count` counts the partial sums for each clip, where the spec takes them from the producer of x.
    """

    def __init__(
        self,
        kernel: Kernel,
        spec: NormSpec,
        shape: tuple[int, ...],
        eps: float,
        min_mean_square: float,
        partial_count: int = 0,
    ) -> None:
        batch, channels, voxels = shape[0], shape[1], math.prod(shape[2:])
        self._kernel = kernel
        self._y = make_tensor_desc(shape, getattr(torch, spec.output_dtype), spec.memory_format)
        self._workspace = None
        self._scalars: tuple[float, ...] = (batch * voxels, eps, min_mean_square)
        if spec.threads_per_group:
            self._scalars = (voxels, eps)
        elif spec.groups:
            count = partial_count or _count_partials(spec, batch, voxels)
            self._coefficient_bytes = round_up(4 * (3 + spec.is_scaled) * batch * channels, 16)
            partial_bytes = 0 if partial_count else 16 * batch * count * channels // spec.channels_per_sum
            self._workspace = make_tensor_desc((self._coefficient_bytes + partial_bytes,), torch.uint8)
            self._scalars = (voxels, count, eps)

    def __call__(self, x: Tensor, scale: Tensor | None, shift: Tensor | None, partials: Tensor | None = None) -> Tensor:
        y = allocate(*self._y)
        addresses = y.data_ptr(), *_get_vector_addresses(scale, shift)
        if self._workspace is None:
            self._kernel(x, *addresses, *self._scalars)
            return y
        workspace = allocate(*self._workspace)
        coefficients = workspace.data_ptr()
        sums = coefficients + self._coefficient_bytes if partials is None else partials.data_ptr()
        self._kernel(x, *addresses, sums, coefficients, *self._scalars)
        return y

    def compute_coefficients(self, x: Tensor, scale: Any, shift: Any, partials: Tensor | None = None) -> Tensor:
        assert self._workspace is not None
        coefficients = allocate(*make_tensor_desc((x.shape[0], 3, x.shape[1]), torch.float32))
        partials = allocate(*self._workspace) if partials is None else partials
        addresses = 0, *_get_vector_addresses(scale, shift), partials.data_ptr(), coefficients.data_ptr()
        self._kernel(x, *addresses, *self._scalars)
        return coefficients

    def apply_coefficients(self, x: Tensor, scale: Any, shift: Any, coefficients: Tensor) -> Tensor:
        y, (voxels, _, eps) = allocate(*self._y), self._scalars
        self._kernel(x, y.data_ptr(), 0, 0, 0, coefficients.data_ptr(), voxels, 0, eps)
        return y


def _get_vector_addresses(scale: Tensor | None, shift: Tensor | None) -> tuple[int, int]:
    return 0 if scale is None else scale.data_ptr(), 0 if shift is None else shift.data_ptr()


def _count_partials(spec: NormSpec, batch: int, voxels: int) -> int:
    if spec.ncdhw_width:
        return min(ceil_div(_MAX_NCDHW_WARPS, batch * spec.channels), ceil_div(voxels, spec.ncdhw_tile))
    return min(_MAX_PARTIALS, ceil_div(voxels, 2 * spec.voxels_per_block))
