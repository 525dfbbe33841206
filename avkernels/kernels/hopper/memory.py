"""Allocation of the launchers' outputs and workspaces. Imports without the DSL."""

import functools
from typing import NamedTuple

import torch

from avkernels.kernels.torch_compat import allocate_cuda

allocate = allocate_cuda


class TensorDesc(NamedTuple):
    """The arguments of `allocate`, computed once per plan."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@functools.lru_cache(1024)
def make_tensor_desc(
    shape: tuple[int, ...], dtype: torch.dtype, memory_format: torch.memory_format = torch.contiguous_format
) -> TensorDesc:
    return TensorDesc(
        tuple(shape), torch.empty(tuple(shape), device="meta", memory_format=memory_format).stride(), dtype
    )
