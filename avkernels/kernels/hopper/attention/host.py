"""The host side of a Hopper call: tensors become addresses and strides. Imports without the DSL."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.hopper.attention.config import MAX_REPEATED_ROWS, Geometry
from avkernels.kernels.hopper.launchers import bind_kernel
from avkernels.kernels.hopper.memory import make_tensor_desc
from avkernels.kernels.hopper.spec import VECTOR_BYTES, Kernel
from avkernels.kernels.problems.attention import TENSOR_COUNT, AttentionCall
from avkernels.kernels.recording import allocate_buffer, mark_direct_launcher

_STRIDED_NAMES = ("query", "key", "value", "positions")
_BIAS_NAMES = ("content_bias", "position_bias")
_POSITIONS_INDEX = AttentionCall._fields.index("positions")


def list_copied_names(call: AttentionCall) -> list[str]:
    """Return the arguments that the kernel cannot read in place."""
    return [
        name
        for name, tensor in zip(call._fields, call[:TENSOR_COUNT], strict=False)
        if tensor is not None
        and (not _is_addressable(name, tensor) or (name == "positions" and any(count_repeated_rows(call))))
    ]


def make_launcher(call: AttentionCall, kernel: Kernel, multiprocessors: int) -> Callable[..., Tensor]:
    """Return a function of the tensors, which must have the same layouts as those of `call`."""
    (head_count, head_size), scale = call.query.shape[2:], call.scale * math.log2(math.e)
    padding, (rows_before, rows_after), copied_names = (
        -head_size % 8,
        count_repeated_rows(call),
        list_copied_names(call),
    )
    copied_indices = [call._fields.index(name) for name in copied_names]
    output_desc = make_tensor_desc((*call.query.shape[:3], head_size + padding), call.query.dtype)
    position_count, center = rows_before + call.positions.shape[0] + rows_after, call.center + rows_before
    length_bytes = 0 if call.lengths is None else call.lengths.itemsize
    sizes = call.batch, call.frame_count, head_count, position_count, center
    clip_distances = call.center, call.positions.shape[0] - 1 - call.center
    batch_extent = call.batch if call.offsets is None else call.query.shape[1]
    geometry = tuple(Geometry(*sizes, *call.get_window(), *clip_distances, batch_extent, length_bytes, multiprocessors))
    strides: tuple[int, ...] = ()
    for name, tensor in zip(_STRIDED_NAMES, call[:4], strict=True):
        own = _get_dense_strides(output_desc[0])[1 - tensor.dim() :] if name in copied_names else _get_strides(tensor)
        strides += (own[1], *own[1:]) if call.offsets is not None and name != "positions" else tuple(own)
    launch = bind_kernel(kernel, strides, geometry, scale)

    def copy_tensor(index: int, tensor: Tensor) -> Tensor:
        if index == _POSITIONS_INDEX and rows_before + rows_after:
            tensor = torch.cat([tensor[:1].expand(rows_before, -1, -1), tensor, tensor[-1:].expand(rows_after, -1, -1)])
        elif not padding or index >= len(_STRIDED_NAMES) + len(_BIAS_NAMES):
            return tensor.clone(memory_format=torch.contiguous_format)
        return (F.pad(tensor, (0, padding)) if padding else tensor).contiguous()

    def launch_kernel(*arguments: Any) -> Tensor:
        tensors, output = list(arguments), allocate_buffer(*output_desc)
        for index in copied_indices:
            tensors[index] = copy_tensor(index, tensors[index])
        launch(output, *tensors, output)
        return output[..., :head_size].clone(memory_format=torch.contiguous_format) if padding else output

    return mark_direct_launcher(launch_kernel)


def count_repeated_rows(call: AttentionCall) -> tuple[int, int]:
    """Return how often the first and the last row of `positions` must repeat for the rows that the kernel reads."""
    window, max_distance = call.get_window(), call.frame_count - 1
    before, after = (min((side + 1) * window.chunk_size - 1, max_distance) for side in (window.left, window.right))
    missing = before - call.center, call.center + after + 1 - call.positions.shape[0]
    return min(max(missing[0], 0), MAX_REPEATED_ROWS), min(max(missing[1], 0), MAX_REPEATED_ROWS)


def _is_addressable(name: str, tensor: Any) -> bool:
    if name not in (*_STRIDED_NAMES, *_BIAS_NAMES):
        return tensor.is_contiguous()
    vector_length = VECTOR_BYTES // tensor.itemsize
    if tensor.shape[-1] % vector_length or tensor.stride(-1) != 1 or tensor.data_ptr() % VECTOR_BYTES:
        return False
    if name not in _STRIDED_NAMES:
        return tensor.is_contiguous()
    return all(stride > 0 and stride % vector_length == 0 for stride in _get_strides(tensor))


def _get_strides(tensor: Tensor) -> list[int]:
    """Omit the channels. An axis of size 1 may have any stride, so it gets one that TMA accepts."""
    return [
        stride if size > 1 else tensor.shape[-1]
        for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)
    ]


def _get_dense_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis:]) for axis in range(1, len(shape))]
