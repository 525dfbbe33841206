"""Imported only while Dynamo traces, since the decorator imports Dynamo."""

from collections.abc import Callable

import torch


@torch.compiler.assume_constant_result
def call_at_trace_time[T](function: Callable[..., T], *args: object) -> T:
    return function(*args)
