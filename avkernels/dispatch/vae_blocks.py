"""Plan the ops of `ops/vae_blocks.py`. They have no Hopper kernels, so sm90 runs the Triton ones."""

import importlib
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu, get_size_unsupported_reason
from avkernels.dispatch.plan import Launcher, Plan
from avkernels.dispatch.vae_layers import select_triton_backend
from avkernels.kernels.recording import mark_direct_launcher
from avkernels.kernels.reference import vae_blocks as reference
from avkernels.kernels.torch_compat import is_conv_tf32_allowed

_MAX_FILTER_SIZE, _MAX_HEAD_SIZE = 5, 64
_GROUP_SIZES = (1, 2, 4, 8)


def plan_depthwise_conv(arguments: Any, gpu: Gpu | None) -> Plan:
    reason = get_size_unsupported_reason("the kernels", ("filter rows", arguments.weight.shape[2], _MAX_FILTER_SIZE))
    return _plan_kernel("depthwise_conv", arguments, (arguments.is_gated,), gpu, reason)


def plan_linear_attention(arguments: Any, gpu: Gpu | None) -> Plan:
    reason = get_size_unsupported_reason("the kernels", ("channels in a head", arguments.head_size, _MAX_HEAD_SIZE))
    return _plan_kernel("linear_attention", arguments, (arguments.head_size, arguments.eps), gpu, reason)


def plan_time_conv(arguments: Any, gpu: Gpu | None) -> Plan:
    needs_float32 = arguments.x.dtype == torch.float32 and not is_conv_tf32_allowed()
    reason = "PyTorch's flags do not allow TF32 in float32 convolutions" if needs_float32 else None
    return _plan_kernel("time_conv", arguments, (arguments.padding, arguments.stride), gpu, reason)


def plan_add_pooled(arguments: Any, gpu: Gpu | None) -> Plan:
    group_size = 4 * arguments.shortcut.shape[3] // arguments.x.shape[3]
    reason = None if group_size in _GROUP_SIZES else f"the group size {group_size} is not in {_GROUP_SIZES}"
    return _plan_kernel("add_pooled", arguments, (), gpu, reason)


def _plan_kernel(name: str, arguments: Any, settings: tuple[Any, ...], gpu: Gpu | None, reason: str | None) -> Plan:
    """`name` is that of the reference function, and of the Triton module and its function."""
    shape, selection = arguments.get_output_shape(), select_triton_backend(arguments.x.dtype, gpu)
    if reason or 0 in shape or 0 in arguments.x.shape:
        selection = BackendSelection("torch", reason or "the input or the output is empty")

    def make_launcher() -> Launcher:
        if selection.backend == "torch":
            return lambda *tensors: getattr(reference, name)(*tensors, *settings)
        from avkernels.kernels.triton.launch import make_empty

        run_kernel = getattr(importlib.import_module(f"avkernels.kernels.triton.{name}"), name)

        @mark_direct_launcher
        def launch_kernel(x: Tensor, *others: Tensor | None) -> Tensor:
            y = make_empty(x, shape)
            run_kernel(y, *[None if tensor is None else tensor.contiguous() for tensor in (x, *others)], *settings)
            return y

        return launch_kernel

    return Plan(selection, make_launcher)
