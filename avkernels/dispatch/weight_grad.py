"""Plan and launch the conv's weight gradient: the Hopper kernel, or else PyTorch's own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import (
    BackendSelection,
    Gpu,
    get_dtype_unsupported_reason,
    get_forced_backend,
    get_size_unsupported_reason,
    select_backend,
)
from avkernels.dispatch.borders import load_border_passes
from avkernels.dispatch.conv.operands import CHANNEL_AXIS, WIDTH_AXIS, get_addresses, get_tma_strides, has_vectors_along
from avkernels.dispatch.layout import get_ndhwc_shape, plan_layout
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.hopper.memory import allocate
from avkernels.kernels.hopper.spec import get_dtype_name
from avkernels.kernels.hopper.weight_grad.config import (
    TAP_GROUP_COUNT,
    TILE_HEIGHT,
    TILE_M,
    TILE_WIDTH,
    Extents,
    Geometry,
    TapGroup,
    WeightGradSpec,
)
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.problems.tensor import TensorLayout
from avkernels.kernels.problems.weight_grad import WeightGradProblem
from avkernels.kernels.reference import gradients as reference

_CTA_OVERHEAD_STAGES = 6  # its prologue, and storing and reducing its partial sums
_MAX_WAVES = 8
_MAX_CTA_STAGES = 2048  # tensor cores truncate each addition, so long sums drift
_MIN_REPACK_ELEMENTS = 2**21  # below this, cuDNN's slower transpositions take less time than a launch


class _KernelCall(NamedTuple):
    """One launch, for the input channels from `first_channel`."""

    spec: WeightGradSpec
    geometry: Geometry
    first_channel: int


def plan_weight_grad(problem: WeightGradProblem, gpu: Gpu | None) -> Plan:
    """The launcher takes dy, x and cache. A forced backend without a kernel for the call leaves it to PyTorch."""
    batch, out_channels, frames, height, width = problem.dy.shape
    reason = get_dtype_unsupported_reason(problem.dy.dtype) or get_size_unsupported_reason(
        "the Hopper weight gradient kernels",
        ("channels", max(out_channels, problem.x.shape[1]), 2**16),
        ("pixel tiles", batch * (frames + 2) * ceil_div(height, TILE_HEIGHT) * ceil_div(width, TILE_WIDTH), 2**30),
    )
    forced = get_forced_backend()
    selection = select_backend(
        gpu,
        "torch" if forced == "triton" or (forced and reason) else forced,
        hopper_unsupported_reason=reason,
        triton_unsupported_reason="PyTorch's weight gradient serves where the Hopper kernel does not",
    )
    if gpu is None or selection.backend != "hopper":
        return _plan_pytorch(problem, selection._replace(is_slow_fallback=False), gpu)
    inputs = [(problem.dy, ConvOptions()), (problem.x, problem.options), (problem.cache or problem.x, problem.options)]
    repacks = [None if has_vectors_along(CHANNEL_AXIS, each) else plan_layout(each, None, gpu) for each, _ in inputs]
    dy, x, cache = [_get_operand_strides(*pair) for pair in inputs]
    is_dy_ncdhw = repacks[0] is not None and can_read_ncdhw(problem.dy)
    if is_dy_ncdhw:
        repacks[0], dy = None, tuple(get_tma_strides(problem.dy))
    calls, first_channel, dy_block = [], 0, 64 if -out_channels % 64 < 32 else 32
    for tile_n, channels in select_column_tiles(problem.x.shape[1]):
        spec = WeightGradSpec(get_dtype_name(problem.dy.dtype), dy_block, tile_n, is_dy_ncdhw)
        extents, groups = _plan_work(problem, spec, channels, gpu.multiprocessors)
        geometry = Geometry._make((extents, groups, x, cache, dy, problem.result.strides))
        calls.append(_KernelCall(spec, geometry, first_channel))
        first_channel += channels
    kernels = [call.spec for call in calls] + [spec for plan in repacks if plan for spec in plan.kernels]
    config = " + ".join(f"{call.geometry.extents.cta_count} CTAs of {TILE_M}x{call.spec.tile_n}" for call in calls)
    return Plan(
        selection, lambda: _make_launcher(problem, calls, repacks, gpu), config, "direct", kernels=tuple(kernels)
    )


@Overridable
def can_read_ncdhw(dy: TensorLayout) -> bool:
    return has_vectors_along(WIDTH_AXIS, dy)


def select_column_tiles(channels: int) -> list[tuple[int, int]]:
    """Return the `tile_n` and the input channels of each launch."""
    remainder = channels % 64 if channels % 64 <= 32 else 0
    return [(tile_n, count) for tile_n, count in ((64, channels - remainder), (32, remainder)) if count]


def get_frame_padding(options: ConvOptions) -> tuple[str | None, int]:
    """Return the arguments of `pad_frames` that give the frames that the gradient reads."""
    return None if options.space_pad == "zeros" else options.space_pad, 2 if options.upsample else 1


def _needs_gather(options: ConvOptions) -> bool:
    return get_frame_padding(options) != (None, 1)


def _get_operand_strides(layout: TensorLayout, options: ConvOptions) -> tuple[int, ...]:
    """Return the strides that the kernel reads, after any repack and gather."""
    if _needs_gather(options) or not has_vectors_along(CHANNEL_AXIS, layout):
        batch, frames, *sizes, channels = get_ndhwc_shape(layout.shape)
        sizes = [size * (2 if options.upsample else 1) + 2 * (options.space_pad != "zeros") for size in sizes]
        layout = layout.make_dense(torch.channels_last_3d, (batch, channels, frames, *sizes))
    return tuple(get_tma_strides(layout))


def _plan_work(
    problem: WeightGradProblem, spec: WeightGradSpec, channels: int, multiprocessors: int
) -> tuple[Extents, tuple[TapGroup, ...]]:
    (batch, out_channels, frames, height, width), options = problem.dy.shape, problem.options
    depth, cached = problem.result.shape[2], problem.cache.shape[2] if problem.cache else 0
    history, blocks_per_tap = options.count_history_frames(depth), ceil_div(out_channels, spec.dy_block)
    column_tile_count, groups, first_row_tile = ceil_div(channels, spec.tile_n), [], 0
    for tap in range(TAP_GROUP_COUNT):
        rows = min(tap + 1, depth) * blocks_per_tap * spec.dy_block
        end_row_tile = rows // TILE_M if tap < depth - 1 else ceil_div(rows, TILE_M)
        first_tap = first_row_tile * spec.dy_block_count // blocks_per_tap
        start, stop = first_tap - history, frames + tap - history
        if options.time_pad == "zeros":
            start, stop = max(start, -cached), min(stop, frames)
        tile_count = (end_row_tile - first_row_tile) * column_tile_count
        groups.append(TapGroup(0, first_row_tile, tile_count, 0, start, max(stop - start, 0)))
        first_row_tile = end_row_tile
    stages_per_frame = batch * ceil_div(height, TILE_HEIGHT) * ceil_div(width, TILE_WIDTH)
    stage_counts = [group.frame_count * stages_per_frame * (group.tile_count > 0) for group in groups]
    split_counts = select_split_counts([group.tile_count for group in groups], stage_counts, multiprocessors)
    cta_count = 0
    for index, split_count in enumerate(split_counts):
        groups[index] = groups[index]._replace(first_cta=cta_count, split_count=split_count)
        cta_count += groups[index].tile_count * split_count
    border, doubles_frames = int(options.space_pad != "zeros"), int(options.upsample == "space_time")
    sizes = batch, channels, out_channels, frames, height, width, border, cached, depth, history, doubles_frames
    return Extents(*sizes, blocks_per_tap, column_tile_count, cta_count), tuple(groups)


def select_split_counts(tile_counts: Sequence[int], stage_counts: Sequence[int], multiprocessors: int) -> list[int]:
    """Return how many CTAs share a tile, for each group. Each candidate splits the longest CTAs of the previous one."""
    split_counts = [min(count, 1) for count in stage_counts]
    best = math.inf, split_counts
    while True:
        lengths = [ceil_div(count, splits or 1) for count, splits in zip(stage_counts, split_counts, strict=True)]
        wave_count = ceil_div(math.sumprod(tile_counts, split_counts), multiprocessors)
        cost = wave_count * (max(lengths) + _CTA_OVERHEAD_STAGES) * (2 if max(lengths) > _MAX_CTA_STAGES else 1)
        if cost < best[0]:
            best = cost, list(split_counts)
        if wave_count > _MAX_WAVES or max(lengths) == 1:
            return best[1]
        split_counts[lengths.index(max(lengths))] += 1


def _make_launcher(
    problem: WeightGradProblem, calls: list[_KernelCall], repacks: list[Plan | None], gpu: Gpu
) -> Launcher:
    import tvm_ffi

    prepare_dy, prepare_x, prepare_cache = _make_preparers(problem, repacks, gpu, is_hopper=True)
    launches = [(compile_cache.load_kernel(c.spec), tvm_ffi.convert(c.geometry), c.first_channel) for c in calls]
    workspace_bytes = max(call.geometry.extents.cta_count * call.spec.partial_bytes for call in calls)
    shape, strides, dtype, _ = problem.result

    def launch_kernels(dy: Tensor, x: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor | None]:
        result, workspace = allocate(shape, strides, dtype), allocate((workspace_bytes,), (1,), torch.uint8)
        bias_grad = allocate(shape[:1], (1,), dtype) if problem.needs_bias else None
        dy, x = prepare_dy(dy), prepare_x(x)
        cache = x if cache is None else prepare_cache(cache)  # even an unused tensor map must be valid
        for kernel, geometry, first_channel in launches:
            offset = first_channel * dtype.itemsize
            inputs = x.data_ptr() + offset, cache.data_ptr() + offset, dy.data_ptr()
            outputs = result.data_ptr() + offset * strides[1], *get_addresses(None if first_channel else bias_grad)
            kernel(workspace, geometry, [*inputs, *outputs])
        return result, bias_grad

    return launch_kernels


def _make_preparers(
    problem: WeightGradProblem, repacks: list[Plan | None], gpu: Gpu | None, is_hopper: bool
) -> list[Launcher]:
    """Return the functions that repack dy, x and the cache, and gather the last two. Their channels may be padded."""
    pad_frames = load_border_passes(problem.dy, gpu).pad_frames if _needs_gather(problem.options) else None
    padding = get_frame_padding(problem.options)

    def make_preparer(plan: Plan | None, gather: Launcher | None) -> Launcher:
        repack = plan.load_launcher() if plan else None
        memory_format = (
            torch.channels_last_3d if repack or is_hopper or problem.x.strides[1] == 1 else torch.contiguous_format
        )

        def prepare_operand(x: Tensor) -> Tensor:
            if repack:
                x = repack(x).movedim(-1, 1)
            elif gather and is_hopper and x.shape[1] % 8:
                x = F.pad(x.movedim(1, -1), (0, -x.shape[1] % 8)).movedim(-1, 1)
            return gather(x, *padding, memory_format) if gather else x

        return prepare_operand

    return list(map(make_preparer, repacks, (None, pad_frames, pad_frames)))


def _plan_pytorch(problem: WeightGradProblem, selection: BackendSelection, gpu: Gpu | None) -> Plan:
    """cuDNN computes in channels-last, and transposes more slowly than the layout kernels."""
    layouts, (shape, strides, dtype, _) = (problem.dy, problem.x, problem.cache or problem.x), problem.result
    is_large = dtype != torch.float64 and math.prod(problem.dy.shape) >= _MIN_REPACK_ELEMENTS
    is_repacked = is_large and shape[1] % 8 == 0 and select_triton_backend(dtype, gpu).backend == "triton"
    repacks = [plan_layout(each, None, gpu) if is_repacked and each.strides[1] != 1 else None for each in layouts]

    def make_launcher() -> Launcher:
        prepare_dy, prepare_x, prepare_cache = _make_preparers(problem, repacks, gpu, is_hopper=False)

        def compute_grads(dy: Tensor, x: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor | None]:
            bias_grad = dy.sum((0, 2, 3, 4)) if problem.needs_bias else None
            operands = prepare_dy(dy), prepare_x(x), None if cache is None else prepare_cache(cache)
            grad = reference.compute_weight_grad(*operands, shape[2], problem.options)
            if grad.shape != shape or grad.stride() != strides or grad.dtype != dtype:
                grad = x.new_empty_strided(shape, strides).copy_(grad[: shape[0]])
            return grad, bias_grad

        return compute_grads

    return Plan(selection, make_launcher, kernels=tuple(spec for plan in repacks if plan for spec in plan.kernels))
