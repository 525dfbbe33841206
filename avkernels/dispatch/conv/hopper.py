"""Configure and launch the Hopper conv kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import BackendSelection, Gpu
from avkernels.dispatch.conv import heuristics, operands
from avkernels.dispatch.conv.operands import CHANNEL_AXIS, WIDTH_AXIS, has_vectors_along
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.conv.arguments import Axes, Extents, Geometry, InputCopies
from avkernels.kernels.hopper.conv.config import CONSUMER_WARPS, ConvSpec, FusedRms, StoreMode
from avkernels.kernels.hopper.layout.config import MAX_EXTENT, NCDHW_ORDER, NDHWC_ORDER, Realignment
from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.hopper.norm import config as norm_config
from avkernels.kernels.hopper.spec import VECTOR_BYTES, get_dtype_name
from avkernels.kernels.integers import ceil_div, round_up
from avkernels.kernels.problems.conv import ConvProblem
from avkernels.kernels.problems.tensor import TensorLayout

_MAX_AXIS_SIZE = 2**28
_MAX_CHANNELS = 2**18
_MAX_TILE_COUNT = 2**31 - 1
_MAX_ROW_PADDING_RATIO = 1.125  # the size of a copy with padded rows, over that of a channels-last copy
_MIN_STAGED_NDHWC_CHANNELS = 17  # pixels with fewer channels already share sectors
_AXIS_ORDERS = NDHWC_ORDER, NCDHW_ORDER  # indexed by whether the tile reads NCDHW


class ConvConfig(NamedTuple):
    spec: ConvSpec
    geometry: Geometry
    inputs: InputCopies
    workspace_bytes: int
    partial_count: int  # of group sums, per clip
    cycles: float  # estimated


def get_unsupported_reason(problem: ConvProblem, y: TensorLayout) -> str | None:
    """Return why the call overflows the kernel's 32-bit coordinates, or None if it does not."""
    batch, out_channels, frames, height, width = y.shape
    max_tile_count = batch * frames * (height // 8 + 2) * (width // 8 + 4) * (out_channels // 8 + 1)
    copied = [each for each in (problem.x, problem.cache) if each and not has_vectors_along(CHANNEL_AXIS, each)]
    copies = [operands.plan_realignment(each, order)[0] for each in copied for order in _AXIS_ORDERS]
    for name, value, limit in (
        ("in_channels", problem.x.shape[1], _MAX_CHANNELS),
        ("out_channels", out_channels, _MAX_CHANNELS),
        ("max(output.shape)", max(y.shape), _MAX_AXIS_SIZE),
        ("max_tile_count", max_tile_count, _MAX_TILE_COUNT),
        ("copied_input_vector_count", max((copy.items for copy in copies), default=0), MAX_EXTENT),
    ):
        if value > limit:
            return f"{name}={value} exceeds the Hopper conv limit of {limit}"
    return None


def make_config(problem: ConvProblem, y: TensorLayout, gpu: Gpu) -> ConvConfig:
    options, norm, out_channels = problem.options, problem.output_norm, y.shape[1]
    rms = _get_rms_fusion(problem)
    tile_problem = heuristics.TileProblem(
        _make_extents(problem, y, gpu.multiprocessors),
        problem.x.dtype,
        _list_layout_options(problem, y),
        problem.algorithm,
        residual=problem.residual is not None,
        copies_border=options.space_pad != "zeros",
        upsample=options.upsample is not None,
        rms=rms,
        group_sums=bool(norm and norm.groups and out_channels // norm.groups % 4 == 0)
        and not norm_config.get_unsupported_reason(out_channels, get_dtype_name(y.dtype)),
        is_scaled=problem.input_radius > 0,
        stride=options.space_stride,
        activation=problem.activation,
        checks_tap_balance=not problem.normalized_input,
    )
    spec, swaps_axes = candidate = heuristics.select_config(tile_problem)
    extents = heuristics.get_oriented_extents(tile_problem.extents, candidate)
    product_count = spec.count_products(extents.depth, tile_problem.checks_tap_balance)
    packed_bytes = spec.count_workspace_bytes(extents.in_channels, out_channels, product_count)
    (x, cache), inputs, workspace_bytes = _plan_input_copies(problem, spec.tile.is_channels_first, packed_bytes)
    strides = [operands.get_tma_strides(layout) for layout in (x, cache or x, problem.residual or y, y)]
    strides.insert(2, Axes(*problem.weight.strides))
    vectors = (norm.scale, norm.shift) if norm and rms else (None, None)
    epsilons = (norm.eps, norm.get_min_mean_square(out_channels)) if norm and rms else (0.0, 0.0)
    strides = operands.swap_spatial_axes(strides) if swaps_axes else strides
    vector_strides = tuple(map(operands.get_vector_stride, (problem.bias, *vectors)))
    scalars = 1 / out_channels, *epsilons, int(tile_problem.checks_tap_balance), problem.input_radius
    geometry = Geometry._make((extents, *strides, vector_strides, *scalars))
    frame_groups = ceil_div(extents.frames, spec.tile.group_frames)
    partial_count = heuristics.count_tiles_per_frame(extents, spec.tile) * frame_groups * spec.phases * CONSUMER_WARPS
    cycles = heuristics.estimate_cycles(tile_problem, candidate)
    return ConvConfig(spec, geometry, inputs, workspace_bytes, partial_count, cycles)


def make_plan(selection: BackendSelection, config: ConvConfig, y: TensorLayout) -> Plan:
    spec = config.spec
    if any(copy.items for copy in config.inputs.copies):
        selection = selection.add_note("TMA cannot address the input's layout, so it is copied first")
    if spec.store_mode not in (StoreMode.NDHWC_VECTOR, StoreMode.NCDHW_TMA) and y.shape[1] >= 16:
        note = f"the output's layout or alignment allows only {spec.store_mode} stores, which are slower"
        selection = selection.add_note(note)
    algorithm = "winograd" if spec.tile.is_winograd else "direct"
    flops = heuristics.count_executed_flops(config.geometry.extents, spec)
    return Plan(selection, functools.partial(_make_launcher, config, y), str(spec.tile), algorithm, flops, (spec,))


def bind_kernel(config: ConvConfig) -> Callable[..., None]:
    """Return a function of x, weight, bias, cache and residual, and then the kernel's addresses from `y` on.

    The last two of those are passed only for scaled activations.
    """
    import tvm_ffi

    kernel, workspace_desc = (
        compile_cache.load_kernel(config.spec),
        make_tensor_desc((config.workspace_bytes,), torch.uint8),
    )
    inputs, geometry = tvm_ffi.convert(config.inputs), tvm_ffi.convert(config.geometry)

    absent_addresses = () if config.spec.is_scaled else (0, 0)

    def launch_kernel(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *output_addresses: int) -> None:
        addresses = [*operands.get_addresses(x, cache, weight, bias, residual), *output_addresses, *absent_addresses]
        kernel(allocate(*workspace_desc), inputs, geometry, addresses)

    return launch_kernel


def _make_launcher(config: ConvConfig, layout: TensorLayout) -> Launcher:
    launch_kernel, (shape, strides, dtype, _) = bind_kernel(config), layout

    def launch_conv(x: Tensor, weight: Tensor, bias: Any, cache: Any, residual: Any, *input_vectors: Any) -> Tensor:
        y = allocate(shape, strides, dtype)
        launch_kernel(x, weight, bias, cache, residual, y.data_ptr(), 0, 0, 0, *operands.get_addresses(*input_vectors))
        return y

    return launch_conv


def _get_rms_fusion(problem: ConvProblem) -> FusedRms | None:
    if (norm := problem.output_norm) is None or norm.groups:
        return None
    scale, shift = (get_dtype_name(vector.dtype if vector else None) for vector in (norm.scale, norm.shift))
    return None if "float64" in (scale, shift) else FusedRms(scale, shift, norm.silu, problem.keep_raw, norm.is_scaled)


def _make_extents(problem: ConvProblem, y: TensorLayout, multiprocessors: int) -> Extents:
    batch, channels, stored_frames, height, width = problem.x.shape
    depth, options = problem.weight.shape[2], problem.options
    covered_height, covered_width = (height, width) if options.upsample else y.shape[3:]
    return Extents(
        batch=batch,
        in_channels=channels,
        out_channels=y.shape[1],
        stored_frames=stored_frames,
        frames=y.shape[2],
        height=covered_height,
        width=covered_width,
        cached=problem.cache.shape[2] if problem.cache else 0,
        depth=depth,
        history=options.count_history_frames(depth),
        replicates_time=int(options.time_pad == "replicate"),
        doubles_frames=int(options.upsample == "space_time"),
        reflects=int(options.space_pad == "reflect" and not options.upsample),  # upsampled, it equals "replicate"
        multiprocessors=multiprocessors,
        stored_height=height,
        stored_width=width,
        time_stride=options.time_stride,
        leading_padding=options.leading_padding,
    )


def _list_layout_options(problem: ConvProblem, y: TensorLayout) -> tuple[heuristics.LayoutOption, ...]:
    """Tiles read the input in place if they can. If it must be copied, the copy can have either layout."""
    x, vector_length = problem.x, VECTOR_BYTES // y.dtype.itemsize
    if y.shape[1] % vector_length == 0 and has_vectors_along(CHANNEL_AXIS, y, problem.residual):
        ndhwc_mode = StoreMode.NDHWC_VECTOR
    else:
        has_long_pixels = y.strides[1] == 1 and y.shape[1] >= _MIN_STAGED_NDHWC_CHANNELS and y.dtype.itemsize == 2
        ndhwc_mode = StoreMode.NDHWC_UNALIGNED if has_long_pixels else StoreMode.SCALAR
    has_whole_strips = y.shape[4] % vector_length == 0 and has_vectors_along(WIDTH_AXIS, y, problem.residual)
    ncdhw_mode = StoreMode.NCDHW_TMA if has_whole_strips else StoreMode.NCDHW_UNALIGNED
    ndhwc = heuristics.LayoutOption(False, ndhwc_mode)
    ncdhw = heuristics.LayoutOption(True, StoreMode.SCALAR if problem.options.upsample else ncdhw_mode)
    if has_vectors_along(CHANNEL_AXIS, x) or y.dtype == torch.float32 or problem.options.space_stride == 2:
        return (ndhwc,)
    if has_vectors_along(WIDTH_AXIS, x, problem.cache):
        return (ncdhw,)
    channels, width = x.shape[1], x.shape[4]
    ncdhw_size, ndhwc_size = round_up(width, vector_length) * channels, round_up(channels, vector_length) * width
    is_compact = ncdhw_size <= _MAX_ROW_PADDING_RATIO * ndhwc_size
    return (ndhwc, ncdhw) if is_compact and y.strides[4] == 1 and not problem.options.upsample else (ndhwc,)


def _plan_input_copies(
    problem: ConvProblem, is_ncdhw: bool, workspace_bytes: int
) -> tuple[list[Any], InputCopies, int]:
    """Return x and the cache as the kernel reads them, the copies that produce them, and the total workspace size."""
    layouts, copies, offsets = [], [], []
    for layout in (problem.x, problem.cache):
        copy = Realignment()
        offsets.append(workspace_bytes := round_up(workspace_bytes, 256))
        if layout and not has_vectors_along(WIDTH_AXIS if is_ncdhw else CHANNEL_AXIS, layout):
            copy, layout = operands.plan_realignment(layout, _AXIS_ORDERS[is_ncdhw])
            workspace_bytes += layout.dtype.itemsize * layout.shape[0] * layout.strides[0]
        layouts.append(layout)
        copies.append(copy)
    return layouts, InputCopies._make((tuple(copies), tuple(offsets))), workspace_bytes
