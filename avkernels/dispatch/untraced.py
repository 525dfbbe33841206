"""Evaluate Python that Dynamo cannot trace."""

from collections.abc import Callable
from typing import Any

import torch


def call_untraced[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`. Dynamo evaluates it once, while tracing, and keeps the result as a constant."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*args)
    from avkernels.dispatch.trace_time import call_at_trace_time

    return call_at_trace_time(function, *args)
