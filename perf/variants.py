"""Measure a whole model as it is, under `torch.compile`, and after `accelerate`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import avkernels
from perf.ops.base import compute_relative_error
from perf.timing import ON_GPU, measure_time_and_memory

_MAX_RECOMPILES = 64  # a video VAE calls its coder with several chunk lengths, tile sizes and cache states


class Measurement(NamedTuple):
    seconds: float
    gibibytes: float | None  # the peak allocated on a GPU, with the weights and the input
    error: float | None


@contextlib.contextmanager
def apply_variant(name: str, model: Any, dtype: torch.dtype | None = None) -> Iterator[None]:
    """`name` is "stock", "compile", "avkernels" or "fastvae". `dtype` goes to `accelerate`."""
    with contextlib.ExitStack() as stack:
        if name == "avkernels":
            avkernels.accelerate(model, dtype=dtype)
            stack.callback(avkernels.restore, model)
            if not ON_GPU:  # where the original code would run
                stack.enter_context(avkernels.use_backend("torch"))
        elif name == "compile":
            torch.compiler.reset()
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MAX_RECOMPILES))
            for module in (model.encoder, model.decoder) if hasattr(model, "decode") else (model,):
                stack.enter_context(mock.patch.object(module, "forward", torch.compile(module.forward, dynamic=False)))
        elif name == "fastvae":
            import fastvae

            stack.callback(fastvae.accelerate_vae(model).restore)
            stack.enter_context(torch.backends.cudnn.flags(True, benchmark=True, benchmark_limit=0))
        yield


def compute_reference(call: Callable[[], Tensor]) -> Tensor:
    """Return the result with TF32 off, on the host."""
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        return call().cpu()


def measure_call(
    call: Callable[[], Tensor], reference: Tensor | None, repeats: int, min_seconds: float = 0
) -> Measurement:
    """The first call warms up and gives the error. `reference` may cover only the start of each axis."""
    y, error = call(), None
    if reference is not None:
        error = compute_relative_error(y[tuple(map(slice, reference.shape))], reference.to(y.device))
    del y
    return Measurement(*measure_time_and_memory(call, repeats, ON_GPU, min_seconds), error)
