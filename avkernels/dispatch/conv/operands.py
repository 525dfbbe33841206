"""How the conv kernel can access a (B, C, T, H, W) tensor, given its strides and alignment."""

import itertools
import operator
from collections.abc import Sequence

from torch import Tensor

from avkernels.kernels.hopper.conv.arguments import Axes
from avkernels.kernels.hopper.layout.config import Realignment, make_realignment
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.problems.tensor import TensorLayout

CHANNEL_AXIS, WIDTH_AXIS = 1, 4


def get_tma_strides(layout: TensorLayout) -> Axes:
    """An axis of size 1 may have any stride, so it gets one that TMA accepts."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return Axes(*(stride if size > 1 else VECTOR_BYTES // layout.dtype.itemsize for size, stride in pairs))


def has_vectors_along(axis: int, *layouts: TensorLayout | None) -> bool:
    """Return whether every layout has unit stride along `axis`, and 16-byte aligned starts along the other axes."""
    return all(
        layout.is_aligned and (stride == 1 or layout.shape[axis] == 1)
        if index == axis
        else stride > 0 and stride * layout.dtype.itemsize % VECTOR_BYTES == 0
        for layout in filter(None, layouts)
        for index, stride in enumerate(get_tma_strides(layout))
    )


def plan_realignment(layout: TensorLayout, order: Sequence[int]) -> tuple[Realignment, TensorLayout]:
    """Return the copy that puts the axes in `order`, innermost first, and the layout of its result."""
    copy = make_realignment(layout.shape, layout.strides, order, layout.dtype.itemsize)
    sizes = [1, copy.vectors * VECTOR_BYTES // layout.dtype.itemsize, *copy.sizes]
    strides = dict(zip(order, itertools.accumulate(sizes, operator.mul), strict=True))
    return copy, TensorLayout(layout.shape, tuple(strides[axis] for axis in range(5)), layout.dtype)


def get_vector_stride(layout: TensorLayout | None) -> int:
    return layout.strides[0] if layout else 0


def swap_spatial_axes(strides: list[Axes]) -> list[Axes]:
    return [axes._replace(row=axes.column, column=axes.row) for axes in strides]


def get_addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
