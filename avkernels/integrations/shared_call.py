"""Decide, on all ranks at once, whether a call of a model is split across a process group."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import get_forced_backend, use_backend
from avkernels.integrations.collectives import agree_on_call


class _SharedCall(NamedTuple):
    group: Any  # None if every rank computes the whole result


_current_call: ContextVar[_SharedCall | None] = ContextVar("avkernels_shared_call", default=None)


def warn_unsharded(reason: str) -> None:
    warnings.warn(f"avkernels: every rank of process_group computes the whole result, since {reason}", stacklevel=1)


def get_active_group(x: Tensor) -> Any:
    """Return the process group across which the current call splits `x`, or None."""
    call = None if torch.compiler.is_compiling() or x.is_meta else _current_call.get()
    return None if call is None else call.group


def force_fused_code(x: Any) -> contextlib.AbstractContextManager[Any]:
    """On a CPU the original code is faster, so fused code runs only where the original cannot take its place."""
    is_needed = isinstance(x, Tensor) and x.is_cpu and get_forced_backend() is None
    return use_backend("torch") if is_needed else contextlib.nullcontext()


@contextlib.contextmanager
def share_call(group: Any, name: str, x: Any, can_shard: Callable[[], bool] | None) -> Iterator[None]:
    """Decide for this call and those inside it, in which the ranks may differ.

    Without `can_shard`, only compare the ranks' inputs, which determine how many tiles and slices follow.
    """
    if group is None or _current_call.get() is not None or not isinstance(x, Tensor) or x.is_meta:
        yield
        return
    if can_shard is None:
        agree_on_call(group, name, x, False)
        yield
        return
    with force_fused_code(x):
        is_sharded = agree_on_call(group, name, x, can_shard())
        if not is_sharded:
            warn_unsharded("some rank must run original code, for gradients, true float32 or as accelerate reported")
        token = _current_call.set(_SharedCall(group if is_sharded else None))
        try:
            yield
        finally:
            _current_call.reset(token)
