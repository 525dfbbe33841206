"""A tensor's metadata, as far as it affects a plan."""

from typing import NamedTuple, Self, overload

import torch
from torch import Tensor

ALIGNMENT_BYTES = 16
_CHANNELS_LAST_AXES = (1, 4, 3, 2, 0)  # innermost first


class TensorLayout(NamedTuple):
    """`is_aligned` is whether the data pointer is a multiple of ALIGNMENT_BYTES."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool = True

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """Return what `Tensor.is_contiguous` would."""
        is_row_major, expected_stride = memory_format == torch.contiguous_format, 1
        for axis in reversed(range(len(self.shape))) if is_row_major else _CHANNELS_LAST_AXES:
            if self.shape[axis] != 1 and self.strides[axis] != expected_stride:
                return is_row_major and 0 in self.shape
            expected_stride *= self.shape[axis]
        return True

    def make_dense(self, memory_format: torch.memory_format, shape: tuple[int, ...] | None = None) -> Self:
        """Return the layout of a new tensor with this dtype and, by default, this shape."""
        shape = tuple(self.shape if shape is None else shape)
        return type(self)(shape, torch.empty(shape, device="meta", memory_format=memory_format).stride(), self.dtype)


@overload
def get_layout(tensor: Tensor) -> TensorLayout: ...
@overload
def get_layout(tensor: None) -> None: ...
def get_layout(tensor: Tensor | None) -> TensorLayout | None:
    if tensor is None:
        return None
    return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT_BYTES == 0)
