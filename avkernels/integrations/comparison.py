"""Compare fused code with host source that was never tested, on small models on the CPU."""

import contextlib
import contextvars
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.dispatch.backend import use_backend
from avkernels.integrations.hosts.tested_sources import TESTED_DIGESTS
from avkernels.integrations.registry import Context, Patch, Sample, find_patch
from avkernels.nn.layer_check import Inspection, get_class_path

_verified_digests: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
_is_comparing = contextvars.ContextVar("avkernels_is_comparing", default=False)


def get_source_mismatch(cls: type, target: str, name: str, digests: tuple[str, ...], fallback_count: int) -> str | None:
    """Return why the source with these `digests` cannot be bypassed by method `name` of the patch of `target`.

    `fallback_count` is part of the cache key: a comparison that a replaced function prevented is repeated without it.
    """
    return _compare_once(cls, target, name, digests, fallback_count)


def are_digests_verified(digests: tuple[str, ...]) -> bool:
    """During a comparison, the source that it covers counts as verified."""
    return _is_comparing.get() or not set(digests).difference(TESTED_DIGESTS, *list(_verified_digests.values()))


@functools.cache
def _compare_once(cls: type, target: str, name: str, digests: tuple[str, ...], fallback_count: int) -> str | None:
    verified, untested = _verified_digests[target, name], set(digests) - TESTED_DIGESTS
    if untested <= verified:
        return None
    host_class = [base for base in cls.__mro__ if get_class_path(base) == target][-1]
    prefix = f"the source behind {host_class.__name__}.{name} differs from the tested releases"
    if (patch := find_patch(host_class)) is None:
        return f"{prefix}, and its module no longer holds the class"
    # A new thread has none of the caller's autocast, gradient, device, tracing or stream capture state.
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(contextvars.Context().run, compare_method, patch, name, host_class)
    if error := outcome.exception():
        return f"{prefix}, and the comparison failed: {type(error).__name__}: {error}"
    verified |= outcome.result()
    return None if untested <= verified else f"{prefix}, and no sample covers it"


def compare_method(patch: Patch, name: str, host_class: type) -> set[str]:
    """Return the digests of the source that the samples ran. Raise ValueError if a result differs."""
    method, digests = patch.methods[name], set[str]()
    with torch.no_grad(), use_backend("torch"), contextlib.ExitStack() as stack:
        stack.callback(_is_comparing.reset, _is_comparing.set(True))
        for sample in method.build_samples(host_class) if method.build_samples else ():
            inspection = inspect_sample(patch, name, sample)
            context = Context(None, inspection.tensors, [], inspection.inspect_item)
            expected = list(_flatten_result(sample.call(getattr(sample.instance, name))))
            actual = list(_flatten_result(sample.call(functools.partial(method.run, context, sample.instance))))
            for result, reference in zip(actual, expected, strict=True):
                if result.shape != reference.shape:
                    raise ValueError(
                        f"shape {tuple(result.shape)} differs from the original's {tuple(reference.shape)}"
                    )
                error = float((result - reference).abs().max() / reference.abs().max().clamp(min=1e-30))
                if not error <= method.tolerance:
                    raise ValueError(f"relative error {error:.2g} exceeds {method.tolerance}")
            digests.update(inspection.list_digests())
    return digests


def inspect_sample(patch: Patch, name: str, sample: Sample) -> Inspection:
    """Raise ValueError unless all of the sample is eligible, so that no user's function runs on it."""
    inspection, spec = Inspection(), patch.methods[name].spec
    assert spec is not None
    reason = inspection.check_root(sample.instance, spec, patch.queries[name])
    if reason or inspection.fallback_reasons:
        raise ValueError(reason or inspection.fallback_reasons[0])
    return inspection


def _flatten_result(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, list | tuple):
        for item in result:
            yield from _flatten_result(item)
    elif result is not None:
        yield torch.as_tensor(result).to("cpu", torch.float64)


def build_random_module[M: nn.Module](build: Callable[[], M]) -> M:
    """Return `build()` in float64 with random weights, and without drawing from the global generator."""
    with torch.device("meta"):
        module = build()
    nn.Module.to(module, torch.float64).to_empty(device="cpu").eval()
    generator = torch.Generator().manual_seed(0)
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_floating_point():
            tensor.zero_()
        elif tensor.dim() == 0:  # the only scalar buffers are limits for a clamp
            tensor.fill_(1e10)
        elif tensor.dim() > 1 and tensor[0].numel() > 1:  # the gain takes a decoder's output past the clamp at 1
            tensor.data.normal_(0, 1.5 * tensor[0].numel() ** -0.5, generator=generator)
        else:
            tensor.data.uniform_(0.5, 1.5, generator=generator)
    return module


def make_random_input(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
