"""Plan the staged Conformer module. Its kernels are bound by memory or by FMAs, so sm90 runs the Triton ones too."""

import functools
import importlib
from typing import Any

import torch

from avkernels.dispatch.backend import (
    BackendSelection,
    Gpu,
    get_dtype_unsupported_reason,
    get_forced_backend,
    get_gpu_info,
    get_size_unsupported_reason,
)
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.problems.conformer_stages import MAX_STAGED_TAPS, StagedCall


def plan_stages(call: Any, gpu: Gpu | None) -> Plan:
    """Plan a StagedCall or a StagedGradCall."""
    selection = _select_backend(call.w1.dtype, call.dw.shape[-1], gpu)
    if call.x.numel() == 0:
        selection = BackendSelection("torch", "x is empty")
    call_type, settings = type(call), call[call._fields.index("eps") :]

    def make_launcher() -> Launcher:
        package = "triton" if selection.backend == "triton" else "reference"
        module = importlib.import_module(f"avkernels.kernels.{package}.conformer_stages")
        run = module.run_forward if call_type is StagedCall else module.run_backward
        return lambda *tensors: run(call_type._make(tensors + settings))

    return Plan(selection, make_launcher, algorithm="staged")


def has_staged_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """For up to MAX_STAGED_TAPS taps."""
    return _selects_triton(device, dtype, get_forced_backend())


@functools.cache
def _selects_triton(device: torch.device, dtype: torch.dtype, forced: str | None) -> bool:
    """`forced` is part of the cache key."""
    return _select_backend(dtype, MAX_STAGED_TAPS, get_gpu_info(device)).backend == "triton"


def _select_backend(dtype: torch.dtype, taps: int, gpu: Gpu | None) -> BackendSelection:
    limit = "taps", taps, MAX_STAGED_TAPS
    if reason := get_dtype_unsupported_reason(dtype) or get_size_unsupported_reason("the staged kernels", limit):
        return BackendSelection("torch", reason)
    return select_triton_backend(dtype, gpu)
