"""The host side of a Hopper call: tensors become addresses. Imports without the DSL."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.hopper.conformer import config
from avkernels.kernels.hopper.conformer.config import ConformerSpec, Geometry
from avkernels.kernels.hopper.launchers import bind_kernel
from avkernels.kernels.hopper.memory import make_tensor_desc
from avkernels.kernels.hopper.spec import Kernel
from avkernels.kernels.problems.conformer_call import ConformerCall
from avkernels.kernels.recording import allocate_buffer, mark_direct_launcher

_TYPES = {
    torch.float32: config.FLOAT32,
    torch.bfloat16: config.BFLOAT16,
    torch.float16: config.FLOAT16,
    torch.int32: config.INT32,
    torch.int64: config.INT64,
    torch.bool: 0,
}
_UNTAGGED = ("x", "w1", "dw", "w2", "mask", "cache", "row_count")


class LaunchConfig(NamedTuple):
    """`strides` are the frame and batch strides of x, or None if x has to be copied."""

    spec: ConformerSpec
    geometry: Geometry
    strides: tuple[int, int] | None
    workspace_bytes: int


def make_launcher(call: ConformerCall, plan: LaunchConfig, kernel: Kernel) -> Callable[..., Any]:
    """Return a function of the tensors, which must have the same layouts as those of `call`."""
    copies, width = _list_copies(call, plan), plan.spec.width
    launch = _make_direct_launcher(call, plan, kernel)
    if not copies:
        return launch

    def launch_with_copies(*tensors: Any) -> Any:
        result = launch(*[copies[index](t) if index in copies else t for index, t in enumerate(tensors)])
        if width % 8 == 0:
            return result
        y, *cache = result if isinstance(result, tuple) else (result,)
        y = y[..., :width].clone(memory_format=torch.contiguous_format)
        return (y, *cache) if cache else y

    return launch_with_copies


def _make_direct_launcher(call: ConformerCall, plan: LaunchConfig, kernel: Kernel) -> Callable[..., Any]:
    (batch, frames, _), width, dtype = call.x.shape, plan.spec.width_pitch, call.x.dtype
    workspace_buffer, y_desc = (
        make_tensor_desc((plan.workspace_bytes,), torch.uint8),
        make_tensor_desc((batch, frames, width), dtype),
    )
    cache_desc = None if call.cache is None else make_tensor_desc(call.cache.shape, dtype)
    tags = [
        0 if tensor is None or name in _UNTAGGED else _TYPES.get(tensor.dtype, config.FLOAT32) << config.TYPE_SHIFT
        for name, tensor in zip(call._fields, call.tensors, strict=False)
    ]
    offsets = *tags, 0, 0, *(plan.strides or (width, frames * width))  # the strides follow the addresses
    launch = bind_kernel(kernel, plan.geometry, call.eps, call.mid_eps, offsets=offsets)

    def launch_kernels(*tensors: Any) -> Any:
        y, next_cache = allocate_buffer(*y_desc), None if cache_desc is None else allocate_buffer(*cache_desc)
        launch(allocate_buffer(*workspace_buffer), *tensors, y, next_cache, None, None)
        return y if next_cache is None else (y, next_cache)

    return mark_direct_launcher(launch_kernels)


def _list_copies(call: ConformerCall, plan: LaunchConfig) -> dict[int, Callable[[Tensor], Tensor]]:
    """Return, by argument position, a copy function for each tensor that the kernels cannot read in place."""
    width_pad, inner_pad = -plan.spec.width % 8, -plan.spec.inner % 8
    matrices = {"x": (width_pad, 2), "w1": (width_pad, 1), "w2": (inner_pad, 1)}
    copies: dict[int, Callable[[Tensor], Tensor]] = {}
    for index, (name, tensor) in enumerate(zip(call._fields, call.tensors, strict=False)):
        if tensor is None or (name == "x" and plan.strides is not None):
            continue
        padding, axis = matrices.get(name, (0, 0))
        if padding:
            copies[index] = functools.partial(_pad_rows, padding, axis)
        elif tensor.dtype not in _TYPES or not tensor.is_contiguous() or (axis and tensor.data_ptr() % 16):
            copies[index] = _make_dense
    return copies


def _pad_rows(padding: int, axis: int, tensor: Tensor) -> Tensor:
    """Append zeros to `axis`, so that every row starts on 16 bytes, as TMA needs."""
    return F.pad(tensor.flatten(axis), (0, padding)).contiguous()


def _make_dense(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.dtype in _TYPES else torch.float32
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
