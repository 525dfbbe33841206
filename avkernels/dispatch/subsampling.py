"""Plan a subsampling stage."""

import math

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
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.kernels.hopper.spec import get_dtype_name
from avkernels.kernels.hopper.subsampling import config, host
from avkernels.kernels.problems.subsampling import SubsamplingCall
from avkernels.kernels.reference import subsampling as reference


def plan_subsampling(call: SubsamplingCall, gpu: Gpu | None) -> Plan:
    channels, settings, dtype_reason = (
        call.weight.shape[0],
        (call.padding, call.activation),
        get_dtype_unsupported_reason(call.x.dtype),
    )
    limits = (
        ("positions", math.prod(call.x.shape[:3]), config.MAX_POSITIONS),
        ("channels", channels, config.MAX_CHANNELS),
    )
    triton_limit = "positions per utterance", math.prod(call.x.shape[1:3]), 2**30
    triton_reason, is_float32 = get_size_unsupported_reason("the kernels", triton_limit), call.x.dtype == torch.float32
    selection = select_backend(
        gpu,
        get_forced_backend(),
        hopper_unsupported_reason=get_hopper_dtype_unsupported_reason(call.x.dtype)
        or (triton_reason if is_float32 else None)
        or (f"the Hopper kernels take multiples of 8 channels; got {channels}" if channels % 8 else None)
        or get_size_unsupported_reason("the Hopper kernels", *limits),
        triton_unsupported_reason=dtype_reason or triton_reason,
    )
    if gpu is not None and selection.backend == "hopper" and not is_float32:
        spec = config.SubsamplingSpec(
            get_dtype_name(call.x.dtype), None if call.first_weight is None else call.activation
        )
        return Plan(
            selection,
            lambda: host.make_launcher(call, compile_cache.load_kernel(spec), gpu.multiprocessors),
            kernels=(spec,),
        )

    def make_launcher() -> Launcher:
        run = reference.subsample_frames
        if selection.backend != "torch":
            from avkernels.kernels.triton.subsampling import subsample_frames as run
        return lambda *tensors: run(SubsamplingCall._make(tensors + settings))

    return Plan(selection, make_launcher)
