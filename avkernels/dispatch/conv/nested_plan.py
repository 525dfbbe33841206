"""Plan and launch norm + SiLU + conv as nested Winograd, whose passes kernels/hopper/nested describes."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import Gpu, get_forced_backend, select_backend
from avkernels.dispatch.conv import operands
from avkernels.dispatch.conv.nested import (
    DTYPE,
    Layer,
    Slabs,
    can_tile_channels,
    estimate_fused_microseconds,
    select_slabs,
)
from avkernels.dispatch.norm import plan_norm
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.hopper.nested import config, winograd
from avkernels.kernels.hopper.nested.winograd import TILE_SIZE
from avkernels.kernels.hopper.norm.config import CHANNELS_PER_SUM
from avkernels.kernels.hopper.point_gemm.config import GemmSizes, PointGemmSpec
from avkernels.kernels.hopper.spec import get_dtype_name
from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.norm import NormDesc, NormProblem
from avkernels.kernels.problems.tensor import TensorLayout

_MIN_FIRST_FRAME_MICROSECONDS = 200.0  # a stream has one such frame, which must repay compiling more kernels
# Of each argument of `run_passes` that a part slices: the weight, the bias, the residual and y.
_OUTPUT_CHANNEL_AXES = None, 0, 0, None, 1, None, None, None, 1, None, None, None, None


class _Passes(NamedTuple):
    filters: config.FilterSpec
    inputs: config.InputSpec | config.TileInputSpec
    gemm: PointGemmSpec
    outputs: config.OutputSpec


def plan_nested(problem: ConvProblem, y: TensorLayout, gpu: Gpu | None) -> Plan | None:
    """Return None if nested Winograd cannot run the problem, or is slower and was not requested."""
    norm, output_norm, forced = problem.input_norm, problem.output_norm, get_forced_backend()
    if problem.algorithm not in ("auto", "nested") or problem.options.upsample or y.dtype != DTYPE or not norm:
        return None
    if gpu is None or forced not in (None, "hopper") or select_backend(gpu, None).backend != "hopper":
        return None
    if not operands.has_vectors_along(operands.CHANNEL_AXIS, problem.x, problem.cache, problem.residual, y):
        return None
    (batch, channels, frames, height, width), depth = problem.x.shape, problem.weight.shape[2]
    cached = problem.cache.shape[2] if problem.cache else 0
    layer = Layer(batch, channels, y.shape[1], frames, cached, height, width, gpu.multiprocessors, depth)
    has_group_norm = bool(norm.groups or (output_norm and output_norm.groups))
    can_tile = can_tile_channels(channels, y.shape[1]) and not has_group_norm
    layer = layer._replace(
        can_tile=can_tile, is_activated=norm.part == "none", max_workspace_bytes=problem.max_workspace_bytes
    )
    if frames == 1 and not cached and problem.options.time_pad == "zeros":  # only one time tap reads a frame
        single = layer._replace(depth=1)
        layer = single if estimate_fused_microseconds(single) >= _MIN_FIRST_FRAME_MICROSECONDS else layer
    if (slabs := select_slabs(layer, problem.algorithm == "nested")) is None:
        return None
    passes = _select_passes(problem, norm, slabs)
    fuses_output_norm = getattr(passes.outputs, "norm", None) is not None
    blocks = config.count_output_blocks(passes.outputs, slabs.layer.out_channels, slabs.rows_and_columns[1])
    partial_count = passes.outputs.group_sums * slabs.lines * layer.frame_groups * blocks
    input_plan = output_plan = None
    if norm.groups and norm.part == "all":
        input_plan = plan_norm(NormProblem(problem.x, norm._replace(part="coefficients"), torch.channels_last_3d), gpu)
    if output_norm and not fuses_output_norm:
        output_plan = plan_norm(NormProblem(y, output_norm, problem.output_format, partial_count), gpu)
    sources = [source for source in (problem.x, problem.cache) if source and slabs.is_tiled and not layer.is_activated]
    norm_plans = [plan_norm(NormProblem(source, norm, torch.channels_last_3d), gpu) for source in sources]

    def make_launcher() -> Launcher:
        run_passes = _bind_passes(problem, norm, y, slabs, passes, [plan.load_launcher() for plan in norm_plans])
        if slabs.part_count > 1:
            run_passes = functools.partial(_run_parts, run_passes, slabs.part_count)
        compute_coefficients, normalize = (plan and plan.load_launcher() for plan in (input_plan, output_plan))
        partials = make_tensor_desc((batch, y.shape[1] // CHANNELS_PER_SUM, partial_count, 2), torch.float64)

        def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *vectors: Any) -> Any:
            scale, shift, coefficients, *output_vectors = (*vectors, None) if len(vectors) == 2 else vectors
            coefficients = compute_coefficients(x, scale, shift) if compute_coefficients else coefficients
            sums = allocate(*partials) if partial_count else None
            raw = allocate(y.shape, y.strides, DTYPE)
            if fuses_output_norm:
                activated = allocate(y.shape, y.strides, DTYPE) if problem.keep_raw else raw
                run_passes(x, weight, bias, cache, residual, scale, shift, None, raw, None, activated, *output_vectors)
            else:
                run_passes(x, weight, bias, cache, residual, scale, shift, coefficients, raw, sums, None, None, None)
                if normalize is None:
                    return raw
                activated = normalize(raw, *output_vectors, sums)
            return activated, raw if problem.keep_raw else None

        return launch_conv

    transform = "F(4x4,3x3)" if slabs.is_tiled else f"F(6,3) along {'HW'[slabs.swaps_axes]}"
    label = f"{slabs.gemm.tile_m}x{slabs.gemm.tile_n} {transform}, {len(slabs.list_spans())} slabs"
    label += f" for each of {slabs.part_count} parts" if slabs.part_count > 1 else ""
    kernels = *passes, *(spec for plan in (input_plan, output_plan, *norm_plans) if plan for spec in plan.kernels)
    return Plan(select_backend(gpu, forced), make_launcher, label, "nested", _count_executed_flops(slabs), kernels)


def _select_passes(problem: ConvProblem, norm: NormDesc, slabs: Slabs) -> _Passes:
    layer, output_norm, has_residual = slabs.layer, problem.output_norm, bool(problem.residual)
    filters = config.FilterSpec(replace(slabs.gemm, blocks=1), layer.in_channels, *_get_vector_dtypes(norm))
    if slabs.is_tiled:
        fused_norm = None
        if output_norm and layer.out_channels <= config.MAX_TILE_NORM_CHANNELS:
            vectors = filter(None, (output_norm.scale, output_norm.shift))
            if all(vector.is_aligned and vector.is_contiguous() for vector in vectors):
                fused_norm = config.OutputNorm(*_get_vector_dtypes(output_norm), output_norm.silu)
        outputs = config.TileOutputSpec(has_residual, norm=fused_norm)
        return _Passes(filters, config.TileInputSpec(layer.in_channels), slabs.gemm, outputs)
    if layer.is_activated:
        inputs = config.InputSpec(layer.in_channels, False, False, layer.depth, "none")
    else:
        kind: Any = "group" if norm.groups else "rms"
        inputs = config.InputSpec(layer.in_channels, bool(norm.shift or norm.groups), norm.silu, layer.depth, kind)
    groups = output_norm.groups if output_norm else 0
    has_group_sums = groups > 0 and layer.out_channels // groups % CHANNELS_PER_SUM == 0
    has_group_sums &= not layer.max_workspace_bytes  # which does not count them, and may split the channels
    return _Passes(filters, inputs, slabs.gemm, config.OutputSpec(has_residual, layer.depth, has_group_sums))


def _get_vector_dtypes(norm: NormDesc) -> tuple[str, str]:
    return get_dtype_name(norm.scale and norm.scale.dtype), get_dtype_name(norm.shift and norm.shift.dtype)


def _count_executed_flops(slabs: Slabs) -> int:
    """Count those on real columns and channels."""
    layer, columns = slabs.layer, slabs.rows_and_columns[1]
    taps = slabs.total_segments * (ceil_div(columns, TILE_SIZE) if slabs.is_tiled else 3 * columns)
    return 2 * slabs.points * layer.products * taps * layer.in_channels * layer.out_channels * slabs.part_count


def _bind_passes(
    problem: ConvProblem, norm: NormDesc, layout: TensorLayout, slabs: Slabs, passes: _Passes, norms: list[Launcher]
) -> Launcher:
    """`norms` are applied to x and the cache before an input pass that has no norm."""
    from tvm_ffi import convert

    layer, history = slabs.layer, problem.options.count_history_frames(3)
    transform_filters, transform_inputs, multiply, transform_outputs = map(compile_cache.load_kernel, passes)
    offsets = [config.count_vector_bytes(layer.in_channels, layer.out_channels)]  # of each later buffer
    peak_bytes = 4 * config.PEAKS_PER_SEGMENT * slabs.total_segments
    for size in (peak_bytes, slabs.count_filter_bytes(), *slabs.count_buffer_bytes(slabs.segments)):
        offsets.append(offsets[-1] + round_up(size, 1024))
    workspace_shape, tap_strides = (offsets.pop(),), (1, 3) if slabs.swaps_axes else (3, 1)
    strides = *tap_strides, *map(operands.get_vector_stride, (problem.bias, norm.scale, norm.shift))
    max_length = math.sqrt(math.prod(problem.x.shape[1:]) if norm.groups else layer.in_channels)
    scales = winograd.get_headroom(max_length), winograd.get_output_scale_factor(max_length)
    filter_layout = convert(config.FilterLayout._make((layer.out_channels, peak_bytes // 4, *strides, *scales)))
    dense_cache = problem.cache.make_dense(torch.channels_last_3d) if problem.cache else None
    dense_problem = problem._replace(x=problem.x.make_dense(torch.channels_last_3d), cache=dense_cache)
    gemm_sizes = GemmSizes(slabs.points, 0, layer.in_channels, layer.out_channels, layer.multiprocessors)
    slab_arguments = [
        (
            convert(_make_slab(dense_problem if norms else problem, norm, layout, slabs, *span)),
            convert(gemm_sizes._replace(positions=slabs.count_positions(span[1]))),
            convert(_make_slab(problem, norm, layout, slabs, *span)),
        )
        for span in slabs.list_spans()
    ]

    def run_passes(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *others: Any) -> None:
        """`others` are the norm's scale, shift and coefficients, and the fields of `Addresses` from y on."""
        scale, shift, coefficients, *outputs = others
        weight = weight if weight.shape[2] == layer.depth else weight.narrow(2, history, 1)
        if not weight.is_contiguous() or weight.data_ptr() % 16:
            weight = weight.clone(memory_format=torch.contiguous_format)
        workspace = allocate(workspace_shape, (1,), torch.uint8)
        peaks, filters, transformed, sums = (workspace.data_ptr() + offset for offset in offsets)
        transform_filters(
            workspace, filter_layout, [*operands.get_addresses(weight, bias, scale, shift), filters, peaks]
        )
        tensors = x, cache, coefficients, weight, residual, *outputs
        addresses = [*operands.get_addresses(*tensors), peaks, transformed, sums]
        activated = [normalize(source, scale, shift) for normalize, source in zip(norms, (x, cache), strict=False)]
        input_addresses = [*operands.get_addresses(*activated), *addresses[len(activated) :]]
        for input_slab, sizes, slab in slab_arguments:
            transform_inputs(workspace, input_slab, input_addresses)
            multiply(workspace, sizes, [transformed, filters, sums])
            transform_outputs(workspace, slab, addresses)

    return run_passes


def _run_parts(run_passes: Launcher, part_count: int, *tensors: Any) -> None:
    parts = [
        [tensor] * part_count if tensor is None or axis is None else tensor.chunk(part_count, axis)
        for tensor, axis in zip(tensors, _OUTPUT_CHANNEL_AXES, strict=True)
    ]
    for arguments in zip(*parts, strict=True):
        run_passes(*arguments)


def _make_slab(
    problem: ConvProblem, norm: NormDesc, y: TensorLayout, slabs: Slabs, first_segment: int, segments: int
) -> config.Slab:
    layer, options = slabs.layer, problem.options
    pad_flags = options.time_pad == "replicate", options.space_pad != "zeros", options.space_pad == "reflect"
    sizes = config.SlabSizes(
        *layer[1:5],
        options.count_history_frames(layer.depth),
        *slabs.rows_and_columns,
        *(slabs.lines, layer.frame_groups, first_segment, segments, slabs.count_positions(segments)),
        *map(int, (*pad_flags, slabs.swaps_axes, not layer.is_activated, norm.silu)),
    )
    strides = [*map(operands.get_tma_strides, (problem.x, problem.cache or problem.x, problem.residual or y, y))]
    strides = operands.swap_spatial_axes(strides) if slabs.swaps_axes else strides
    limits = [
        config.NormLimits(each.eps, each.get_min_mean_square(channels))
        for each, channels in ((norm, layer.in_channels), (problem.output_norm or norm, layer.out_channels))
    ]
    return config.Slab._make((sizes, *[(batch, *others) for batch, _, *others in strides], *limits))
