"""Plan and launch norm + SiLU."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import Gpu, get_dtype_unsupported_reason, get_forced_backend, select_backend
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels import scaling
from avkernels.kernels.hopper.norm import config
from avkernels.kernels.hopper.norm.launch import NormLauncher
from avkernels.kernels.hopper.spec import VECTOR_BYTES, get_dtype_name
from avkernels.kernels.norms import GroupNorm, make_norm
from avkernels.kernels.problems.norm import NormProblem
from avkernels.kernels.reference import norm as reference

_MAX_TRITON_CHANNELS = 8192
_MAX_SINGLE_LAUNCH_GROUP_SIZE = 2**17  # elements


class _CostMicroseconds(NamedTuple):
    """The cost model of a GroupNorm, fitted to timings on random shapes."""

    launch_overhead: float
    per_group: float
    per_element: float
    per_group_element: float = 0.0  # the latency of one group
    per_plane: float = 0.0  # of NCDHW, where the three-launch path takes a warp for each


_COST_BY_THREADS_PER_GROUP = {
    0: _CostMicroseconds(10.1, 2e-3, 1.8e-6, per_plane=6.3e-4),
    32: _CostMicroseconds(4.6, 1.2e-4, 2.8e-6, 9.4e-3),
    config.THREADS: _CostMicroseconds(5.0, 1.9e-3, 2.5e-6, 8.1e-4),
}


def plan_norm(problem: NormProblem, gpu: Gpu | None) -> Plan:
    """The launcher takes x, scale and shift.

    With `problem.partial_count`, it also takes fp64 (B, C / 4, partial_count, 2): a (sum, sum of squares) pair for each
    run of 4 channels. For the part "apply", it takes the coefficients instead.
    """
    x, norm, input_format, forced = problem.x, problem.norm, problem.input_format, get_forced_backend()
    channels, voxels = x.shape[1], math.prod(x.shape[2:])
    is_channels_last = input_format == torch.channels_last_3d or voxels == 1
    is_ncdhw = norm.groups > 0 and not is_channels_last and not norm.is_scaled
    triton_reason = get_dtype_unsupported_reason(x.dtype)
    hopper_reason = None if x.dtype == torch.float32 else triton_reason
    if not (hopper_reason or is_ncdhw):
        hopper_reason = config.get_unsupported_reason(channels, get_dtype_name(x.dtype), norm.groups > 0)
    if not triton_reason and channels > _MAX_TRITON_CHANNELS:
        triton_reason = f"channels={channels} exceeds the Triton norm limit of {_MAX_TRITON_CHANNELS}"
    prefers_triton = not (is_channels_last or is_ncdhw or forced or hopper_reason or triton_reason)
    if prefers_triton:  # not a slow fallback: the Hopper kernel would need a layout conversion on each side
        hopper_reason = "Triton reads a tensor that is not channels-last in place"
    selection = select_backend(
        gpu, forced, hopper_unsupported_reason=hopper_reason, triton_unsupported_reason=triton_reason
    )
    if prefers_triton and selection.backend == "triton":
        selection = selection._replace(is_slow_fallback=False)
    threads_per_group = select_threads_per_group(problem)
    if selection.backend != "hopper" or 0 in x.shape:
        return Plan(selection, lambda: functools.partial(_run_fallback, problem, selection.backend, threads_per_group))
    vector_length = VECTOR_BYTES // x.dtype.itemsize
    is_vectorized = voxels % vector_length == 0 and (x.is_aligned or input_format is None) and not threads_per_group
    ncdhw_width = 0 if not is_ncdhw else vector_length if is_vectorized else 1
    dtype, scale, shift = (get_dtype_name(each.dtype if each else None) for each in (x, norm.scale, norm.shift))
    has_partials = problem.partial_count > 0 or norm.part == "apply"  # the same kernel as the producer's
    spec = config.NormSpec(
        dtype,
        channels,
        norm.groups,
        scale,
        shift,
        norm.silu,
        has_partials,
        ncdhw_width,
        threads_per_group,
        norm.is_scaled,
    )
    return Plan(selection, functools.partial(_make_hopper_launcher, problem, spec), spec.label, kernels=(spec,))


@Overridable
def select_threads_per_group(problem: NormProblem) -> int:
    """Return the threads that normalise one group in a single launch, or 0 for the three-launch path."""
    if len(candidates := list_threads_per_group(problem)) == 1:
        return candidates[0]
    return min(candidates, key=functools.partial(estimate_microseconds, problem))


def estimate_microseconds(problem: NormProblem, threads_per_group: int) -> float:
    shape, groups = problem.x.shape, problem.norm.groups
    group_count, group_size = shape[0] * groups, math.prod(shape[1:]) // groups
    plane_count = 0 if problem.input_format == torch.channels_last_3d else shape[0] * shape[1]
    counts = 1, group_count, group_count * group_size, group_size, plane_count
    return sum(map(operator.mul, _COST_BY_THREADS_PER_GROUP[threads_per_group], counts))


def list_threads_per_group(problem: NormProblem) -> list[int]:
    groups = problem.norm.groups
    is_small = groups and math.prod(problem.x.shape[1:]) // groups <= _MAX_SINGLE_LAUNCH_GROUP_SIZE
    needs_coefficients = problem.partial_count or problem.norm.is_scaled or problem.norm.part != "all"
    return list(_COST_BY_THREADS_PER_GROUP) if is_small and not needs_coefficients else [0]


def _make_hopper_launcher(problem: NormProblem, spec: config.NormSpec) -> Launcher:
    x, norm, output_format, partial_count = problem
    min_mean_square = norm.get_min_mean_square(spec.channels)
    launcher = NormLauncher(compile_cache.load_kernel(spec), spec, x.shape, norm.eps, min_mean_square, partial_count)
    parts: dict[str, Launcher] = {"coefficients": launcher.compute_coefficients, "apply": launcher.apply_coefficients}
    launch = parts.get(norm.part, launcher)
    copies_x = not (problem.input_format == spec.memory_format and (x.is_aligned or spec.ncdhw_width == 1))
    copies_scale, copies_shift = (
        v is not None and not (v.is_aligned and v.is_contiguous()) for v in (norm.scale, norm.shift)
    )
    copies_y = output_format != spec.memory_format and norm.part != "coefficients"
    if not (copies_x or copies_scale or copies_shift or copies_y):
        return launch

    def launch_with_copies(x: Tensor, scale: Any, shift: Any, partials: Tensor | None = None) -> Tensor:
        x = x.clone(memory_format=spec.memory_format) if copies_x else x
        scale = scale.clone(memory_format=torch.contiguous_format) if copies_scale else scale
        shift = shift.clone(memory_format=torch.contiguous_format) if copies_shift else shift
        y = launch(x, scale, shift, partials)
        return torch.empty_like(y, memory_format=output_format).copy_(y) if copies_y else y

    return launch_with_copies


def _run_fallback(
    problem: NormProblem,
    backend: str,
    threads_per_group: int,
    x: Tensor,
    scale: Any,
    shift: Any,
    coefficients: Any = None,
) -> Tensor:
    norm = make_norm(scale, shift, problem.norm.groups, problem.norm.eps, problem.norm.min_norm, problem.norm.silu)
    if isinstance(norm, GroupNorm) and problem.norm.part == "coefficients":
        return reference.compute_coefficients(x, norm)
    y = torch.empty_like(x, dtype=problem.norm.get_output_dtype(x.dtype), memory_format=problem.output_format)
    if x.numel() == 0:
        return y
    if coefficients is not None:
        return y.copy_(reference.apply_coefficients(x, coefficients, norm.silu))
    if backend == "torch":
        activated = reference.norm_silu(x, norm)
        if problem.norm.is_scaled:
            activated = scaling.scale_activations(activated, scaling.get_radius(problem.norm.groups), scale, shift)
        return y.copy_(activated)
    from avkernels.kernels.triton import norm as triton

    triton.norm_silu(x.contiguous(memory_format=problem.output_format), y, norm, threads_per_group)
    return y
