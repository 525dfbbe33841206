"""Plan linear layers and LayerNorm.

`uses_float8` permits rounding: Triton, and rows that fail `is_float8_width`, keep 16 bits.
"""

import importlib
from typing import Any

import torch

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
from avkernels.dispatch.overrides import Overridable
from avkernels.dispatch.plan import Plan
from avkernels.kernels.hopper.float32_linear import host as float32_host
from avkernels.kernels.hopper.float32_linear.config import TF32_TILE_CHANNELS, TILE_CHANNELS, Float32LinearSpec
from avkernels.kernels.hopper.gemm.config import BLOCK_M, TILE_M
from avkernels.kernels.hopper.linear import config, host
from avkernels.kernels.hopper.linear.config import Geometry, LayerNormSpec, LinearSpec, SplitLinearSpec
from avkernels.kernels.hopper.spec import VECTOR_BYTES, get_dtype_name
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.linear import LayerNormCall, LinearCall
from avkernels.kernels.reference import linear as reference
from avkernels.kernels.torch_compat import is_matmul_tf32_allowed

_MAX_TRITON_NORM_WIDTH = 2**14
_MIN_SPLIT_CHANNELS = 128
_MIN_REREAD_TILE_ROWS, _MAX_REREAD_CHANNELS = 64, 1024  # where more row tiles cost less than a deeper split


def plan_linear(call: LinearCall, gpu: Gpu | None) -> Plan:
    rows, (out_channels, in_channels) = call.x.shape[0] * call.x.shape[1], call.weight0.shape
    dtype_reason = get_dtype_unsupported_reason(call.x.dtype)
    hopper_reason = get_hopper_dtype_unsupported_reason(call.x.dtype)
    hopper_reason = hopper_reason or _get_size_unsupported_reason(rows, config.MAX_CHANNELS, in_channels, out_channels)
    uses_float8 = call.uses_float8 and is_float8_width(in_channels) and not dtype_reason
    if call.norm_weight is not None and not uses_float8:
        hopper_reason = hopper_reason or f"the Hopper kernels cannot fuse a norm of {in_channels} channels"
    selection = select_backend(
        gpu, get_forced_backend(), hopper_unsupported_reason=hopper_reason, triton_unsupported_reason=dtype_reason
    )
    if gpu is None or selection.backend != "hopper" or rows == 0:
        return _plan_without_hopper("run_linear", call, selection)
    geometry = Geometry(rows, in_channels, out_channels, len(call.list_layers()), gpu.multiprocessors)
    dtype, call = get_dtype_name(call.x.dtype), call._replace(uses_float8=uses_float8)
    if call.x.dtype == torch.float32:
        return _plan_float32(call, geometry, selection)
    spec: LinearSpec | SplitLinearSpec
    if not uses_float8 and (split := select_split(geometry)):
        spec, label = SplitLinearSpec(dtype, call.activation, *split), f"{BLOCK_M}x{split[0]}, K split {split[1]} ways"
    else:
        spec = LinearSpec(dtype, call.activation, select_tile_rows(geometry, uses_float8), in_channels * uses_float8)
        label = f"{TILE_M}x{spec.tile_rows}"
    return Plan(
        selection,
        lambda: host.make_linear_launcher(call, geometry, compile_cache.load_kernel(spec)),
        label,
        kernels=(spec,),
    )


def _plan_float32(call: LinearCall, geometry: Geometry, selection: BackendSelection) -> Plan:
    is_tf32 = is_matmul_tf32_allowed()
    spec = Float32LinearSpec(call.activation, select_tile_channels(geometry, is_tf32), is_tf32)
    return Plan(
        selection,
        lambda: float32_host.make_launcher(call, spec, geometry, compile_cache.load_kernel(spec)),
        f"{TILE_M}x{spec.tile_channels}, {'one product' if is_tf32 else 'three products'} of float16 parts",
        kernels=(spec,),
    )


def is_float8_width(in_channels: int) -> bool:
    """Return whether the Hopper kernels round rows of this many channels."""
    return in_channels % VECTOR_BYTES == 0 and in_channels <= config.MAX_NORM_WIDTH


def plan_layer_norm(call: LayerNormCall, gpu: Gpu | None) -> Plan:
    rows, width, dtypes = (
        call.x.shape[0] * call.x.shape[1],
        call.x.shape[2],
        (call.dtype, call.x.dtype, call.weight.dtype),
    )
    dtype_reason = "the kernels do not take float64" if torch.float64 in dtypes else None
    selection = select_backend(
        gpu,
        get_forced_backend(),
        hopper_unsupported_reason=dtype_reason or _get_size_unsupported_reason(rows, config.MAX_NORM_WIDTH, width),
        triton_unsupported_reason=dtype_reason
        or get_size_unsupported_reason("the Triton kernels", ("channels", width, _MAX_TRITON_NORM_WIDTH)),
    )
    if selection.backend != "hopper" or rows == 0:
        return _plan_without_hopper("run_layer_norm", call, selection)
    spec = LayerNormSpec(*map(get_dtype_name, dtypes), width)  # type: ignore[call-arg, arg-type]
    return Plan(
        selection, lambda: host.make_layer_norm_launcher(call, compile_cache.load_kernel(spec)), kernels=(spec,)
    )


def _plan_without_hopper(function_name: str, call: Any, selection: BackendSelection) -> Plan:
    is_triton, make_call, settings = (
        selection.backend == "triton" and call.x.numel() > 0,
        type(call)._make,
        call[call._fields.index("row_count") + 1 :],
    )

    def make_launcher() -> Any:
        run = getattr(
            importlib.import_module("avkernels.kernels.triton.linear") if is_triton else reference, function_name
        )
        return lambda *tensors: run(make_call(tensors + settings))

    return Plan(selection, make_launcher)


def _get_size_unsupported_reason(rows: int, max_channels: int, *channel_counts: int) -> str | None:
    if any(count % 8 for count in channel_counts):
        return f"the Hopper kernels take multiples of 8 channels; got {' and '.join(map(str, channel_counts))}"
    limits = ("rows", rows, config.MAX_ROWS), ("channels", max(channel_counts), max_channels)
    return get_size_unsupported_reason("the Hopper kernels", *limits)


@Overridable
def select_split(geometry: Geometry) -> tuple[int, ...] | None:
    """Return the tile rows and the split count of the split-K kernel, or None if the tiles fill half of the GPU."""
    channel_tiles = geometry.weight_count * ceil_div(geometry.out_channels, BLOCK_M)
    for tile_rows in config.SPLIT_TILE_ROWS:
        tile_count = ceil_div(geometry.rows, tile_rows) * channel_tiles
        can_reread_weights = tile_rows >= _MIN_REREAD_TILE_ROWS and geometry.in_channels <= _MAX_REREAD_CHANNELS
        if tile_rows >= geometry.rows or (can_reread_weights and 2 * tile_count <= geometry.multiprocessors):
            break
    if 2 * tile_count > geometry.multiprocessors:
        return None
    max_count = 4 if 5 * tile_count <= geometry.multiprocessors else 2  # clusters of 4 cannot use every multiprocessor
    max_count = min(max_count, max(geometry.in_channels // _MIN_SPLIT_CHANNELS, 1))
    return tile_rows, max(count for count in config.SPLIT_COUNTS if count <= max_count)


@Overridable
def select_tile_channels(geometry: Geometry, is_tf32: bool) -> int:
    """For float32. Each tile also costs the time to read its rows of x."""

    def estimate_cost(tile_channels: int) -> int:
        pair_count = ceil_div(geometry.rows, TILE_M) * ceil_div(
            geometry.weight_rows, config.CLUSTER_SIZE * tile_channels
        )
        return ceil_div(pair_count, geometry.multiprocessors // config.CLUSTER_SIZE) * (tile_channels + BLOCK_M)

    return min(TF32_TILE_CHANNELS if is_tf32 else TILE_CHANNELS, key=estimate_cost)


def list_tile_rows(geometry: Geometry, uses_float8: bool) -> list[int]:
    return [rows for rows in config.TILE_ROWS if not uses_float8 or rows <= config.MAX_FLOAT8_TILE_ROWS]


@Overridable
def select_tile_rows(geometry: Geometry, uses_float8: bool) -> int:
    return min(list_tile_rows(geometry, uses_float8), key=lambda tile_rows: estimate_cycles(geometry, tile_rows))


def estimate_cycles(geometry: Geometry, tile_rows: int) -> float:
    """A tile is bound by its MMAs or by L2 bandwidth. All epilogues but the last are overlapped."""
    pair_count = ceil_div(geometry.rows, tile_rows) * geometry.pairs_per_row_tile
    steps = ceil_div(pair_count, geometry.multiprocessors // config.CLUSTER_SIZE)
    per_channel = max(2.3 + tile_rows / 16, 6.1 + tile_rows / 36)
    return steps * geometry.in_channels * per_channel + 12 * tile_rows
