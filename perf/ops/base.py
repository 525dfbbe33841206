"""How an op describes its shapes, its work, its baselines and its check to the benchmark scripts."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    """A row of a table, before any tensor exists. `variant` names a layout or a set of options."""

    shape: tuple[int, ...]
    variant: str = ""
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = "" if self.dtype == torch.bfloat16 else str(self.dtype).removeprefix("torch.")
        return " ".join(filter(None, (",".join(map(str, self.shape)), self.variant, dtype)))


def make_problems(shapes: Iterable[tuple[int, ...]], variant: str = "") -> list[Problem]:
    return [Problem(shape, variant) for shape in shapes]


def make_tenfold_problems(problem: Problem, axis: int) -> list[Problem]:
    """Return `problem`, and it with ten times the size along `axis`, to show whether time and memory are linear."""
    larger = tuple(size * (10 if index == axis else 1) for index, size in enumerate(problem.shape))
    return [problem, replace(problem, shape=larger)]


def compute_relative_error(actual: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> float:
    """The relative Frobenius error: of the worst output where there are several, and infinite for NaN."""
    if not isinstance(actual, Tensor):
        return max(compute_relative_error(*pair) for pair in zip(actual, expected, strict=True))
    if actual.shape != expected.shape:
        return math.inf
    error = ((actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)).item()
    return math.inf if math.isnan(error) else error


@dataclass
class Case:
    """One call, `op(*args, **kwargs)`, with its tensors allocated.

    `flops` counts tensor-core work as the op's definition does (0 if it has none), and `bytes` each input read and
    each output written once. `reference()` gives the fp32 result (TF32 is off while it runs), and
    `error(output, reference())` may be at most `tolerance`. `baselines` are other implementations; one is "eager".
    They are called only if selected, so an unused `torch.compile` wrapper costs nothing.
    """

    op: Callable[..., Any]
    args: tuple[Any, ...]
    flops: int
    bytes: int
    reference: Callable[[], Any]
    tolerance: float
    baselines: Mapping[str, Callable[[], Any]]
    kwargs: dict[str, Any] = field(default_factory=dict)
    error: Callable[[Any, Any], float] = compute_relative_error
    config: str | None = None  # the label of an `op` that avkernels.explain does not know
    module: Callable[[], Callable[[], Any]] | None = None  # builds the same call through avkernels.nn, for the sweep

    def __call__(self) -> Any:
        return self.op(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Benchmark:
    """An op's problems.

    `suites` has "headline" for the main shapes, "tiny" for those that run when there is no GPU, and any others
    ("untuned", "small", ...). `variants` lists what `build` accepts, the default first. `sample_problem` gives the
    sweep a random problem: tiny to huge, aligned or ragged, in any dtype and variant.
    """

    name: str
    axes: str
    suites: Mapping[str, Sequence[Problem]]
    build: Callable[[Problem, torch.device], Case]
    variants: tuple[str, ...] = ("",)
    sample_problem: Callable[[random.Random], Problem] | None = None


def make_normal_tensor(
    shape: Sequence[int], device: torch.device, dtype: torch.dtype, scale: float = 1.0, shift: float = 0.0
) -> Tensor:
    return torch.empty(tuple(shape), device=device, dtype=dtype).normal_(shift, scale)


def sample_size(rng: random.Random, low: int, high: int, multiple: int = 1) -> int:
    """Return a log-uniform size, rounded up to `multiple` with probability 1/2."""
    size = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    return -(-size // multiple) * multiple if rng.random() < 0.5 else size


def sample_clip_sizes(rng: random.Random, *sizes: int) -> tuple[int, ...]:
    """Return (batch, frames, height, width) as given or, with probability 1/8, those of many small clips."""
    if rng.random() >= 1 / 8:
        return sizes
    return sample_size(rng, 4, 2048), sample_size(rng, 1, 9), sample_size(rng, 2, 24), sample_size(rng, 2, 24)


def compile_static(function: Callable[..., Any], *, tuned: bool = False) -> Callable[..., Any]:
    """`function` compiled for one shape. `tuned` also searches block sizes, which takes seconds a kernel."""
    options = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True} if tuned else None
    return torch.compile(function, dynamic=False, options=options)


def add_backward(forward: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """Return a function of `dy` and then `forward`'s arguments, which gives every gradient and the output."""

    @functools.wraps(forward)
    def run_forward_and_backward(dy: Tensor, *tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            y = forward(*leaves, **options)
        return *torch.autograd.grad(y, leaves, dy.to(y.dtype)), y.detach()

    return run_forward_and_backward
