"""Argument validation that every op uses. Each error names the argument and what was expected."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class ArgumentError(ValueError):
    """An op rejects an argument, before any launch."""


class ArgumentTypeError(TypeError, ArgumentError):
    """A wrong type or dtype. PyTorch users expect either base class for the latter."""


def check_tensor(
    name: str,
    value: Any,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Validate a dense tensor. `shape` gives each axis as a size, or as a name for any size."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentTypeError(f"{name} must be a dense tensor; got a sparse or nested one")
    if value.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}; got {value.dtype}")
    if not _matches_shape(value.shape, shape):
        raise ArgumentError(f"{name} must have shape ({', '.join(map(str, shape))}); got {tuple(value.shape)}")
    if device is not None and value.device != device:
        raise ArgumentError(f"{name} must be on {device}, with the other tensors; got {value.device}")


def _matches_shape(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    for expected, size in zip(shape, sizes, strict=False):
        if not isinstance(expected, str) and expected != size:
            return False
    return len(sizes) == len(shape)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a projection of `x`."""
    is_autocast = not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype


def apply_autocast(device_type: str, *tensors: Any) -> tuple[Any, ...]:
    """Return the tensors cast as an active autocast region casts the inputs of a convolution or a linear layer."""
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOAT_DTYPES[:3] else t for t in tensors)
