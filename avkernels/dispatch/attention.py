"""Plan relative-position attention."""

import importlib

import torch

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import (
    Gpu,
    get_dtype_unsupported_reason,
    get_forced_backend,
    get_hopper_dtype_unsupported_reason,
    get_size_unsupported_reason,
    select_backend,
)
from avkernels.dispatch.plan import Plan
from avkernels.kernels.hopper.attention import config, host
from avkernels.kernels.hopper.spec import get_dtype_name
from avkernels.kernels.integers import round_up
from avkernels.kernels.problems.attention import TENSOR_COUNT, WIDE_HEAD_SIZE, AttentionCall
from avkernels.kernels.reference import attention as reference


def plan_attention(call: AttentionCall, gpu: Gpu | None) -> Plan:
    settings, dtype, reason = call[TENSOR_COUNT:], call.query.dtype, _get_size_unsupported_reason(call)
    selection = select_backend(
        gpu,
        get_forced_backend(),
        hopper_unsupported_reason=reason or get_hopper_dtype_unsupported_reason(dtype),
        triton_unsupported_reason=reason or get_dtype_unsupported_reason(dtype),
    )

    if selection.backend == "torch" or call.query.numel() == 0:
        run = reference.relative_position_attention
        return Plan(selection, lambda: lambda *tensors: run(AttentionCall._make(tensors + settings)))
    is_wide = call.query.shape[3] > config.MAX_HEAD_SIZE
    if selection.backend == "triton" or gpu is None or dtype == torch.float32 or is_wide:
        label = "Triton, three products of TF32 parts" if dtype == torch.float32 else "Triton" * is_wide
        return Plan(
            selection, lambda: importlib.import_module("avkernels.kernels.triton.attention").make_launcher(call), label
        )
    head_size = round_up(call.query.shape[3], 8)
    features = call.key_mask is not None, any(host.count_repeated_rows(call))
    spec = config.AttentionSpec(get_dtype_name(dtype), head_size, *features)
    label = f"{config.TILE_QUERIES}x{config.TILE_KEYS}"
    if copied_names := host.list_copied_names(call):
        label += f", {' and '.join(copied_names)} copied"
    return Plan(
        selection,
        lambda: host.make_launcher(call, compile_cache.load_kernel(spec), gpu.multiprocessors),
        label,
        kernels=(spec,),
    )


def _get_size_unsupported_reason(call: AttentionCall) -> str | None:
    (batch, frame_count), (head_count, head_size) = (call.batch, call.frame_count), call.query.shape[2:]
    is_wide = head_size == WIDE_HEAD_SIZE and not call.is_clipped and call.padding_weights is None
    return get_size_unsupported_reason(
        "the kernels",
        ("channels per head", head_size, WIDE_HEAD_SIZE if is_wide else config.MAX_HEAD_SIZE),
        ("frames", frame_count, config.MAX_FRAMES),
        ("rows of positions", call.positions.shape[0], 2 * config.MAX_FRAMES),
        ("queries", batch * frame_count * head_count, 2**31 - 1),
    )
