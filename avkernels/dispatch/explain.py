"""Report what a call would run, compile it ahead of time, or record the calls of a model."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import TARGETS, Backend, Gpu
from avkernels.kernels.hopper.spec import KernelSpec


@dataclass(frozen=True)
class Explanation:
    """`config` is a short label of the tile config. `executed_flops` is set where it differs from the nominal count."""

    backend: Backend
    reason: str
    config: str = ""
    algorithm: str = ""
    executed_flops: int | None = None
    kernels: tuple[KernelSpec, ...] = ()

    def __str__(self) -> str:
        return f"{', '.join(filter(None, (self.backend, self.algorithm, self.config)))}: {self.reason}"


@dataclass
class Recorder:
    """The state of `record_calls`. With `is_dry_run`, the first op call raises CallRecorded instead of running."""

    target: Gpu | None
    is_dry_run: bool = False
    explanations: list[Explanation] = field(default_factory=list)
    by_signature: dict[Hashable, Explanation] = field(default_factory=dict)


class CallRecorded(Exception):
    """Unwinds a public function after a dry run has recorded its op call."""


active_recorder: ContextVar[Recorder | None] = ContextVar("avkernels_recorder", default=None)
_explainers: dict[str, Callable[..., Explanation]] = {}


@contextlib.contextmanager
def record_calls(target: str | Gpu | None = None, *, is_dry_run: bool = False) -> Iterator[list[Explanation]]:
    """Collect the explanation of each op call that this thread makes in the block. The tensors may be on `meta`."""
    recorder = Recorder(_get_target(target), is_dry_run)
    token = active_recorder.set(recorder)
    try:
        with contextlib.suppress(CallRecorded):
            yield recorder.explanations
    finally:
        active_recorder.reset(token)


def make_explainer_decorator[Explainer: Callable[..., Explanation]](
    op: Callable[..., Any],
) -> Callable[[Explainer], Explainer]:
    """Register `explainer(target, *args, **kwargs)` for a public op. A `target` of None means the tensors' device."""

    def register_explainer(explainer: Explainer) -> Explainer:
        _explainers[op.__name__] = explainer
        return explainer

    return register_explainer


def register_explainable[Function: Callable[..., Any]](op: Function) -> Function:
    """Register a public function that calls one `Operator`, so that `explain` can dry-run it."""
    make_explainer_decorator(op)(functools.partial(_explain_by_dry_run, op))
    return op


def _explain_by_dry_run(op: Callable[..., Any], target: Gpu | None, /, *args: Any, **kwargs: Any) -> Explanation:
    with record_calls(target, is_dry_run=True) as explanations:
        op(*args, **kwargs)
    return explanations[0]


def _get_target(target: str | Gpu | None) -> Gpu | None:
    if not (target is None or isinstance(target, Gpu) or target in TARGETS):
        raise ValueError(f"target must be one of {', '.join(TARGETS)}; got {target!r}")
    return TARGETS[target] if isinstance(target, str) else target


def explain(op: Callable[..., Any] | str, *args: Any, target: str | Gpu | None = None, **kwargs: Any) -> Explanation:
    """Return the backend and tile config that `op(*args, **kwargs)` would use, and why.

    `target` names a GPU ("H100", "A100", ...) to answer for instead of the tensors' device, which may then be `meta`.
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", repr(op))
    if name not in _explainers:
        raise ValueError(f"op must be one of {', '.join(sorted(_explainers))}; got {name}")
    return _explainers[name](_get_target(target), *args, **kwargs)


def precompile(op: Callable[..., Any] | str, *args: Any, target: str | Gpu = "H100", **kwargs: Any) -> Explanation:
    """Put the Hopper kernels of `op(*args, **kwargs)` into the compile cache. Needs no GPU."""
    explanation = explain(op, *args, target=target, **kwargs)
    compile_cache.compile_kernels(explanation.kernels)
    return explanation
