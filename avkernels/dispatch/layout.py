"""Plan and launch the layout ops. Throughout, `channels` is None for the conversion to NDHWC."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch import compile_cache, layout_heuristics
from avkernels.dispatch.backend import BackendSelection, Gpu, get_forced_backend, select_backend
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.layout.config import (
    MAX_EXTENT,
    NDHWC_ORDER,
    Realign,
    Realignment,
    Transpose,
    TransposeJob,
    make_realignment,
)
from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.hopper.spec import get_dtype_name
from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.tensor import TensorLayout
from avkernels.kernels.problems.transposition import Transposition
from avkernels.kernels.reference import layout as reference

_MIN_TRITON_VOXELS = 48  # per image, since a Triton tile cannot span images


class _KernelCall(NamedTuple):
    """One Hopper launch. With `needs_copy` the source is made contiguous first."""

    spec: Transpose | Realign
    job: TransposeJob | Realignment
    target_shape: tuple[int, ...]
    dtype: torch.dtype
    needs_copy: bool = False


def get_ndhwc_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return shape[0], *shape[2:], round_up(shape[1], 8)


def get_ncdhw_shape(shape: Sequence[int], channels: int) -> tuple[int, ...]:
    return shape[0], channels, *shape[1:4]


def plan_layout(source: TensorLayout, channels: int | None, gpu: Gpu | None) -> Plan:
    return _plan_direction(source, channels, gpu)[0]


def plan_layout_pair(x: TensorLayout, g: TensorLayout, gpu: Gpu | None) -> Plan:
    """Plan both directions. On Hopper the second kernel starts on the multiprocessors that the first one frees."""
    to_ndhwc_plan, first_call = _plan_direction(x, None, gpu)
    to_ncdhw_plan, second_call = _plan_direction(g, x.shape[1], gpu, can_overlap=first_call is not None)

    def make_launcher() -> Launcher:
        if first_call and second_call:
            return _make_overlapped_launcher(first_call, second_call)
        to_ndhwc, to_ncdhw = to_ndhwc_plan.make_launcher(), to_ncdhw_plan.load_launcher()
        return lambda x, g: (to_ndhwc(x), to_ncdhw(g))

    config = " + ".join(filter(None, (to_ndhwc_plan.config, to_ncdhw_plan.config)))
    return Plan(to_ndhwc_plan.selection, make_launcher, config, kernels=to_ndhwc_plan.kernels + to_ncdhw_plan.kernels)


def _plan_direction(
    source: TensorLayout, channels: int | None, gpu: Gpu | None, can_overlap: bool = False
) -> tuple[Plan, _KernelCall | None]:
    """Return the plan, and its kernel call if that is a single Hopper transposition, which can overlap another."""
    shape, strides, dtype, is_aligned = source
    target_shape = get_ndhwc_shape(shape) if channels is None else get_ncdhw_shape(shape, channels)
    problem = make_transposition(shape, strides, channels)
    needs_copy = problem is None
    if needs_copy and not _has_target_inner_axis(shape, strides, channels):
        problem = make_transposition(shape, [math.prod(shape[axis + 1 :]) for axis in range(5)], channels)
    selection = _choose_backend(dtype, problem, math.prod(shape[2:] if channels is None else shape[1:4]), gpu)
    has_work = selection.backend != "torch" and 0 not in target_shape
    # PyTorch already copies aligned channels as vectors.
    needs_realignment = channels is None and needs_copy and (problem or shape[1] % 8 or not is_aligned)
    if has_work and selection.backend == "hopper" and needs_realignment:
        copy = make_realignment(shape, strides, NDHWC_ORDER, dtype.itemsize)
        if copy.items <= MAX_EXTENT:
            call = _KernelCall(Realign(get_dtype_name(dtype)), copy, target_shape, dtype)
            return Plan(selection, functools.partial(_make_launcher, call), "realign", kernels=(call.spec,)), None
    if problem is None or not has_work:
        if selection.backend != "torch":
            selection = selection.add_note("there is nothing to transpose, so PyTorch makes the copy")
        launcher = reference.to_ndhwc if channels is None else functools.partial(reference.to_ncdhw, channels=channels)
        return Plan(selection, lambda: launcher), None
    if needs_copy:
        selection = selection.add_note("the input's strides cost a contiguous copy first")
    if selection.backend == "triton":
        return Plan(selection, lambda: functools.partial(_run_triton, problem, target_shape, needs_copy)), None
    spec, tile = layout_heuristics.select_config(problem, dtype, is_aligned or needs_copy, gpu)
    call = _KernelCall(
        spec, TransposeJob(problem, tile, can_overlap and not needs_copy), target_shape, dtype, needs_copy
    )
    config = f"{spec.method} {tile.rows}x{tile.columns}"
    plan = Plan(selection, functools.partial(_make_launcher, call), config, kernels=(spec,))
    return plan, None if needs_copy else call


def _choose_backend(
    dtype: torch.dtype, problem: Transposition | None, voxels: int, gpu: Gpu | None
) -> BackendSelection:
    forced = get_forced_backend()
    dtype_reason = f"the kernels support 16-bit and 32-bit dtypes; got {dtype}" if dtype.itemsize > 4 else None
    size_reason = (
        "PyTorch is faster than Triton on so few voxels" if voxels < _MIN_TRITON_VOXELS and not forced else None
    )
    return select_backend(
        gpu,
        forced,
        hopper_unsupported_reason=dtype_reason or (_get_int32_overflow_reason(problem) if problem else None),
        triton_unsupported_reason=dtype_reason or size_reason,
    )


def _make_launcher(call: _KernelCall) -> Launcher:
    import tvm_ffi

    kernel, job, needs_copy = compile_cache.load_kernel(call.spec), tvm_ffi.convert(call.job), call.needs_copy
    target_desc = make_tensor_desc(call.target_shape, call.dtype)

    def launch_layout(source: Tensor) -> Tensor:
        target = allocate(*target_desc)
        kernel(source.contiguous() if needs_copy else source, target.data_ptr(), job)
        return target

    return launch_layout


def _make_overlapped_launcher(*calls: _KernelCall) -> Launcher:
    import tvm_ffi

    first_kernel, second_kernel = (compile_cache.load_kernel(call.spec) for call in calls)
    first_job, second_job = (tvm_ffi.convert(call.job) for call in calls)
    ndhwc_desc, ncdhw_desc = (make_tensor_desc(call.target_shape, call.dtype) for call in calls)

    def launch_layout(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        # Both are allocated first: the second kernel must not write to memory that the first could still be using.
        x_ndhwc, g_ncdhw = allocate(*ndhwc_desc), allocate(*ncdhw_desc)
        first_kernel(x, x_ndhwc.data_ptr(), first_job)
        second_kernel(g, g_ncdhw.data_ptr(), second_job)
        return x_ndhwc, g_ncdhw

    return launch_layout


def _run_triton(problem: Transposition, target_shape: tuple[int, ...], needs_copy: bool, source: Tensor) -> Tensor:
    from avkernels.kernels.triton import layout as triton

    target = source.new_empty(target_shape)
    triton.run_transposition(source.contiguous() if needs_copy else source, target, problem)
    return target


def _get_int32_overflow_reason(problem: Transposition) -> str | None:
    if max(problem.length, problem.columns) > MAX_EXTENT:
        return f"an axis of {max(problem.length, problem.columns)} elements exceeds the Hopper limit of {MAX_EXTENT}"
    max_tile_count = problem.batch * ceil_div(problem.length, 8) * ceil_div(problem.columns, 8)
    return f"{max_tile_count} tiles exceed the Hopper limit of {MAX_EXTENT}" if max_tile_count > MAX_EXTENT else None


def _has_target_inner_axis(shape: Sequence[int], strides: Sequence[int], channels: int | None) -> bool:
    """Return whether the source's innermost axis in memory is the target's too, which leaves a plain copy."""
    axis = 1 if channels is None else 3
    return shape[axis] > 1 and strides[axis] == 1


def make_transposition(shape: Sequence[int], strides: Sequence[int], channels: int | None) -> Transposition | None:
    """Return None if the voxels are not evenly spaced, or the source's innermost axis is not dense."""
    row_stride: int | None
    if channels is None:
        rows, columns, length = shape[1], math.prod(shape[2:]), round_up(shape[1], 8)
        row_stride, column_stride = strides[1], _get_flattened_stride(shape[2:], strides[2:])
    else:
        rows = length = math.prod(shape[1:4])
        columns, row_stride, column_stride = channels, _get_flattened_stride(shape[1:4], strides[1:4]), strides[4]
    if row_stride is None or (columns > 1 and column_stride != 1):
        return None
    # The stride of a size-1 axis is arbitrary, and must not count against alignment.
    row_stride = row_stride if rows > 1 else round_up(columns, 8)
    batch_stride = strides[0] if shape[0] > 1 else rows * row_stride
    return Transposition(shape[0], rows, columns, length, batch_stride, row_stride, channels is None)


def _get_flattened_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """Return the stride of these axes flattened into one, or None if they cannot be."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False)):
        return None
    return axes[-1][1] if axes else 1
