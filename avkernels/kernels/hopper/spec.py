"""What identifies one compiled Hopper kernel. Imports without the DSL."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

SHARED_MEMORY_BYTES = 227 * 1024
VECTOR_BYTES = 16
SECTOR_BYTES = 32
STREAMING_BYTES = 2**26  # a tensor this large cannot come from L2


class KernelSpec:
    """Base of the frozen dataclasses that hold everything a kernel has compiled in. The repr is the cache key."""

    @property
    def entry_point(self) -> str:
        """The "module:function" that `get_entry` calls with this spec, so that configs do not import kernels."""
        raise NotImplementedError

    def get_entry(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """Return the `cute.jit` launcher and fake values for its arguments, without the stream, which comes last."""
        return pkgutil.resolve_name(self.entry_point)(self)


Kernel = Callable[..., None]


def get_dtype_name(dtype: torch.dtype | None) -> str:
    """As a spec holds it. An absent tensor's is empty."""
    return str(dtype or "").removeprefix("torch.")


def get_element_bytes(dtype_name: str) -> int:
    return getattr(torch, dtype_name).itemsize
