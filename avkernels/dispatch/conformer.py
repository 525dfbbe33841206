"""Plan the Conformer convolution module."""

from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import (
    BackendSelection,
    Gpu,
    get_dtype_unsupported_reason,
    get_forced_backend,
    get_hopper_dtype_unsupported_reason,
    get_size_unsupported_reason,
    select_backend,
)
from avkernels.dispatch.linear import plan_linear
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.conformer import config, host
from avkernels.kernels.hopper.conformer.config import ConformerSpec, Geometry
from avkernels.kernels.hopper.spec import VECTOR_BYTES, get_dtype_name
from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.conformer import ConformerProblem, make_conformer_problem
from avkernels.kernels.problems.conformer_call import ConformerCall
from avkernels.kernels.problems.linear import LinearCall
from avkernels.kernels.problems.tensor import TensorLayout
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.reference import conformer as reference

_NORMS = {"layer": config.LAYER_NORM, "rms": config.RMS_NORM}

# The cost model of a tile, which perf/fit_cost_models.py fits.
_CYCLES_PER_CHANNEL, _CYCLES_PER_CHANNEL_AND_FRAME = 3.75, 1 / 32
_EPILOGUE_CYCLES, _EPILOGUE_CYCLES_PER_FRAME = 3000, 8
_TAIL_CYCLES_PER_FRAME = 12


def plan_conformer(call: ConformerCall, gpu: Gpu | None) -> Plan:
    problem = make_conformer_problem(call)
    dtype_reason = get_dtype_unsupported_reason(problem.x.dtype)
    selection = select_backend(
        gpu,
        get_forced_backend(),
        hopper_unsupported_reason=_get_size_unsupported_reason(problem) or _get_hopper_dtype_unsupported_reason(call),
        triton_unsupported_reason=dtype_reason,
    )
    if gpu is None or selection.backend != "hopper" or 0 in problem.x.shape:
        run = reference.conformer_conv_module if selection.backend == "torch" else _run_triton
        settings = call[len(call.tensors) :]
        return Plan(selection, lambda: lambda *tensors: run(ConformerCall._make(tensors + settings)))
    if problem.x.dtype == torch.float32:
        return _plan_float32(call, gpu, selection)
    spec, geometry, strides, _ = launch_config = _make_launch_config(problem, gpu.multiprocessors)
    label = f"128x{spec.tile_frames}, ranges={geometry.ranges}"
    label += ", x copied" if strides is None else ", strided x" if spec.strided else ""
    return Plan(
        selection,
        lambda: host.make_launcher(call, launch_config, compile_cache.load_kernel(spec)),
        label,
        kernels=(spec,),
    )


def _get_hopper_dtype_unsupported_reason(call: ConformerCall) -> str | None:
    if call.x.dtype == torch.float32:
        if any(tensor is not None and tensor.dtype != torch.float32 for tensor in (call.b1, call.b2)):
            return "the float32 kernels take float32 biases"
        if call.x.shape[2] % 8 or call.dw.shape[0] % 8:
            return f"the float32 kernels take multiples of 8 channels; got {call.x.shape[2]} and {call.dw.shape[0]}"
    return get_hopper_dtype_unsupported_reason(call.x.dtype)


def _plan_float32(call: ConformerCall, gpu: Gpu, selection: BackendSelection) -> Plan:
    """The float32 linear kernels, with Triton kernels between them."""

    def plan_projection(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Plan:
        tensors = x, weight.flatten(1), None, None, bias, None, None, residual, None, None, call.row_count
        return plan_linear(LinearCall(*tensors, "none", 1.0), gpu)

    source, hidden = (
        call.x.new_empty((*call.x.shape[:2], each.shape[1]), device="meta") for each in (call.w1, call.w2)
    )
    expand = plan_projection(call.x if call.pre_norm == "none" else source, call.w1, call.b1, None)
    project = plan_projection(hidden, call.w2, call.b2, call.x if call.residual else None)
    settings = call[len(call.tensors) :]

    def make_launcher() -> Launcher:
        from avkernels.kernels.triton.conformer import run_between_projections

        launchers = expand.make_launcher(), project.make_launcher()
        return mark_direct_launcher(
            lambda *tensors: run_between_projections(ConformerCall._make(tensors + settings), *launchers)
        )

    return Plan(selection, make_launcher, expand.config, kernels=expand.kernels + project.kernels)


def _run_triton(call: ConformerCall) -> Any:
    if call.x.numel() == 0:
        y = call.x.new_empty(call.x.shape)
        return y if call.cache is None else (y, call.cache.clone(memory_format=torch.contiguous_format))
    from avkernels.kernels.triton import conformer as triton

    return triton.conformer_conv_module(call.mask_unused_rows())


def _get_size_unsupported_reason(problem: ConformerProblem) -> str | None:
    batch, frames, width = problem.x.shape
    return get_size_unsupported_reason(
        "the Hopper kernels",
        ("taps", problem.taps, config.MAX_TAPS),
        ("channels", max(width, problem.inner_width), config.MAX_WIDTH),
        ("frames", batch * frames, config.MAX_ROWS),
    )


def _make_launch_config(problem: ConformerProblem, multiprocessors: int) -> host.LaunchConfig:
    (batch, frames, width), taps, left = problem.x.shape, problem.taps, problem.left
    strides = _get_tma_strides(problem.x)
    is_strided = strides is not None and strides[1] != frames * strides[0]
    pitch = round_up(frames, config.STRIDED_BOX) if is_strided else frames
    rows, lag = batch * pitch, round_up(taps - 1 - left, 8)
    history = round_up(left, 8) + lag
    sizes = (get_dtype_name(problem.x.dtype), width, problem.inner_width, taps, history)
    features = (problem.activation, problem.mid_norm in _NORMS, problem.is_streaming and taps > 1, is_strided)
    candidates = [
        ConformerSpec(*sizes, *features, tile, problem.is_packed) for tile in config.TILE_FRAMES if tile >= history
    ]
    spec = select_spec(candidates, rows, lag, multiprocessors)
    norms = (_NORMS.get(norm, config.NO_NORM) for norm in (problem.pre_norm, problem.mid_norm))
    ranges = split_into_ranges(spec, rows + lag, multiprocessors)
    deferred = _count_deferred_rows(spec, rows, *ranges) if problem.pre_norm in _NORMS and not problem.is_packed else 0
    geometry = Geometry._make(
        (batch, frames, pitch, left, lag, *norms, int(problem.residual), *ranges, deferred, multiprocessors)
    )
    return host.LaunchConfig(spec, geometry, strides, spec.get_workspace(0, rows, batch).end)


@Overridable
def select_spec(candidates: list[ConformerSpec], rows: int, lag: int, multiprocessors: int) -> ConformerSpec:
    return min(candidates, key=lambda spec: estimate_cycles(spec, rows, lag, multiprocessors))


def _get_tma_strides(x: TensorLayout) -> tuple[int, int] | None:
    """Return the frame and batch strides by which TMA reads x, or None where a copy is needed or is cheaper."""
    (batch, frames, width), (batch_stride, frame_stride, channel_stride) = x.shape, x.strides
    vector_length = VECTOR_BYTES // x.dtype.itemsize
    if frames == 1:
        frame_stride = batch_stride if batch > 1 else width
    if batch == 1:
        batch_stride = frames * frame_stride
    is_misaligned = any(size % vector_length or size < width for size in (width, frame_stride, batch_stride))
    if channel_stride != 1 or is_misaligned or not x.is_aligned:
        return None
    padding_frames = -frames % config.STRIDED_BOX
    if batch_stride != frames * frame_stride and 4 * padding_frames > frames and batch * padding_frames > 4096:
        return None
    return frame_stride, batch_stride


def split_into_ranges(spec: ConformerSpec, rows: int, multiprocessors: int) -> tuple[int, int, int]:
    """Return the expand kernel's (ranges, tiles per range, clusters) that minimise the busiest cluster's tile count.

    A range keeps one cluster busy for each block of channels. Clusters that are left over share a last, shorter range.
    """
    clusters, blocks = multiprocessors // spec.expand_cluster, spec.inner_tiles // spec.expand_cluster
    full_ranges, spare_clusters = divmod(clusters, blocks)
    tiles = max(ceil_div(rows * blocks, clusters * spec.tile_frames), spec.overlap_rows // spec.tile_frames + 1)
    while True:
        stride = spec.get_range_stride(tiles)
        ranges = max(1, ceil_div(rows - spec.overlap_rows, stride))
        if ranges <= full_ranges:
            return ranges, tiles, ranges * blocks
        if (
            spare_clusters
            and ceil_div(blocks, spare_clusters) * ceil_div(rows - full_ranges * stride, spec.tile_frames) <= tiles
        ):
            return full_ranges + 1, tiles, clusters
        tiles += 1


def _count_deferred_rows(spec: ConformerSpec, rows: int, ranges: int, tiles: int, clusters: int) -> int:
    """Count the rows of the ranges that have enough tiles and CTAs to compute their own LayerNorm statistics."""
    stride = spec.get_range_stride(tiles)
    if stride <= (config.STATISTICS_LOOKAHEAD_TILES + 1) * spec.tile_frames or spec.inner_tiles < 4:
        return 0
    return rows if clusters * spec.expand_cluster == ranges * spec.inner_tiles else (ranges - 1) * stride


def estimate_cycles(spec: ConformerSpec, rows: int, lag: int, multiprocessors: int) -> float:
    """Estimate both GEMMs. A narrow tile is bound by L2 bandwidth, and all epilogues but the last are overlapped."""
    per_channel = _CYCLES_PER_CHANNEL + _CYCLES_PER_CHANNEL_AND_FRAME * spec.tile_frames
    epilogue = _EPILOGUE_CYCLES + spec.tile_frames * (_EPILOGUE_CYCLES_PER_FRAME + spec.window_steps)
    expand_tiles = split_into_ranges(spec, rows + lag, multiprocessors)[1]
    project_tiles = ceil_div(ceil_div(rows, spec.tile_frames) * spec.width_tiles, multiprocessors)
    expand = expand_tiles * max(spec.width * per_channel, epilogue / 2) + epilogue
    return expand + project_tiles * spec.inner * per_channel + _TAIL_CYCLES_PER_FRAME * spec.tile_frames
