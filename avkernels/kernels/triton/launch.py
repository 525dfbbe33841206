"""Launch Triton kernels without the host time of `kernel[grid](...)`, which specializes every argument again."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from avkernels.kernels.recording import active_recording, allocate_buffer
from avkernels.kernels.torch_compat import get_raw_stream

_MAX_CACHE_KEYS = 4096
_SPECIALIZED_ALIGNMENT_BYTES = 16

_compiled_kernels: dict[Hashable, Callable[..., None]] = {}


def make_empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`allocate_buffer`, also for Triton's interpreter. `shape` and `dtype` default to those of `like`."""
    shape = tuple(like.shape if shape is None else shape)
    if like.is_cuda:
        return allocate_buffer(shape, _get_dense_strides(shape), dtype or like.dtype)
    buffer = like.new_empty(shape, dtype=dtype)
    if (recording := active_recording.get()) is not None:
        recording.add_buffer(buffer)
    return buffer


@functools.lru_cache(1024)
def _get_dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def launch_kernel(
    kernel: Any,
    grid: tuple[int, ...],
    tensors: Sequence[Tensor | None],
    values: tuple[Any, ...],
    num_warps: int = 4,
    num_stages: int = 3,
) -> None:
    """Call `kernel[grid](*tensors, *values)` on the current device, which must be that of `tensors[0]`.

    An active recording is told of the call. A parameter in `values` must always get the same type, since 1 and 1.0 are
    one cache key.
    """
    addresses: Any = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    dtypes, device = [None if tensor is None else tensor.dtype for tensor in tensors], tensors[0].get_device()  # type: ignore[union-attr]
    is_aligned = math.gcd(*filter(None, addresses)) % _SPECIALIZED_ALIGNMENT_BYTES == 0
    alignments = None if is_aligned else tuple([(address or 0) % _SPECIALIZED_ALIGNMENT_BYTES for address in addresses])
    key = id(kernel), grid, values, num_warps, num_stages, device, alignments, *dtypes
    if (launch := _compiled_kernels.get(key)) and not _has_launch_hooks():
        launch(*addresses)
    elif compiled := kernel[grid](*tensors, *values, num_warps=num_warps, num_stages=num_stages):  # None if interpreted
        if len(_compiled_kernels) >= _MAX_CACHE_KEYS:
            _compiled_kernels.clear()
        launch = _compiled_kernels[key] = _bind_compiled_kernel(compiled, grid, values, device)
    if (recording := active_recording.get()) is None:
        return
    if launch and not _has_launch_hooks():
        recording.add_kernel_call(launch, (), tensors)
    else:
        recording.add_kernel_call(
            lambda *others: launch_kernel(kernel, grid, others, values, num_warps, num_stages), tensors, ()
        )


def _bind_compiled_kernel(compiled: Any, grid: tuple[int, ...], values: Any, device: int) -> Callable[..., None]:
    run, (x, y, z), metadata = compiled.run, (*grid, 1, 1)[:3], compiled.packed_metadata

    def launch_on_addresses(*addresses: int | None) -> None:
        """It references `compiled`, which Triton would otherwise unload."""
        run(x, y, z, get_raw_stream(device), compiled.function, metadata, None, None, None, *addresses, *values)

    return launch_on_addresses


def _has_launch_hooks() -> bool:
    """Triton's profiler installs them. The setting is a chain of hooks, unless a single function has replaced it."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
