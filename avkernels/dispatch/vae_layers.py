"""Plan the VAEs' attention and channel spreading. They have no Hopper kernels, so sm90 runs the Triton ones."""

import math

import torch

from avkernels.dispatch.backend import (
    BackendSelection,
    Gpu,
    get_dtype_unsupported_reason,
    get_forced_backend,
    get_size_unsupported_reason,
    select_backend,
)
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.problems.tensor import TensorLayout
from avkernels.kernels.reference import vae_layers as reference

_MAX_HEAD_DIM = 64
_MAX_SEQUENCE_ROWS = 2**31 - 1  # which keeps the grid and the sequence indices within 32 bits


def plan_frame_attention(dtype: torch.dtype, frame_size: int, gpu: Gpu | None) -> Plan:
    selection = select_triton_backend(dtype, gpu)

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda query, key, value: reference.frame_attention(query, key, value, frame_size).contiguous()
        from avkernels.kernels.triton import frame_attention as triton

        return lambda query, key, value: triton.frame_attention(query, key, value, frame_size)

    return Plan(selection, make_launcher)


def plan_temporal_attention(qkv: TensorLayout, heads: int, min_norm: float, gpu: Gpu | None) -> Plan:
    head_dim, row_count = qkv.shape[3] // (3 * heads), math.prod(qkv.shape[:3]) * heads
    limits = ("head_dim", head_dim, _MAX_HEAD_DIM), ("B * T * pixels * heads", row_count, _MAX_SEQUENCE_ROWS)
    reason = "the output is empty" if 0 in qkv.shape else get_size_unsupported_reason("the Triton kernels", *limits)
    selection = BackendSelection("torch", reason) if reason else select_triton_backend(qkv.dtype, gpu)

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda qkv: reference.temporal_attention(qkv, heads, min_norm)
        from avkernels.kernels.triton import temporal_attention as triton

        return lambda qkv: triton.temporal_attention(qkv.contiguous(), heads, min_norm)

    return Plan(selection, make_launcher)


def plan_spread_channels(x: TensorLayout, channels: int, frames: int, gpu: Gpu | None) -> Plan:
    if x.shape[4] in (channels, 2 * channels):
        selection = select_triton_backend(x.dtype, gpu)
    else:
        selection = BackendSelection("torch", f"the kernel needs {channels} or {2 * channels} input channels")

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda x: reference.spread_channels(x, channels, frames).contiguous()
        from avkernels.kernels.triton import spread_channels as triton

        return lambda x: triton.spread_channels(x.contiguous(), channels, frames)

    return Plan(selection, make_launcher)


def select_triton_backend(dtype: torch.dtype, gpu: Gpu | None) -> BackendSelection:
    selection = select_backend(
        gpu,
        None if get_forced_backend() == "hopper" else get_forced_backend(),
        hopper_unsupported_reason="the op has no Hopper kernel",
        triton_unsupported_reason=None if dtype == torch.float32 else get_dtype_unsupported_reason(dtype),
    )
    return selection._replace(is_slow_fallback=False)
