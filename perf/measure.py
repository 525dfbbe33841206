"""Check one problem, then time it and its baselines."""

import contextlib
import inspect
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import avkernels
from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import Backend
from avkernels.dispatch.explain import Explanation
from perf.alternatives import disable_hopper
from perf.ops import get_benchmarks
from perf.ops.base import Benchmark, Case, Problem
from perf.timing import DEVICE, ON_GPU, measure_device_seconds, measure_host_seconds, measure_peak_bytes
from perf.workers import release_gpu, reset_dynamo


@dataclass(frozen=True)
class Settings:
    """`baselines` of None means all. `options` go to each op that has such a keyword. 0 `cudnn_engines` means all."""

    backend: Backend | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] | None = None
    milliseconds: float = 100
    cudnn_engines: int = 0
    without_hopper: bool = False


@dataclass
class Row:
    """Times are in seconds. A row with a `failure` has none."""

    op: str
    suite: str
    problem: str
    config: str = ""
    flops: int = 0
    executed_flops: int = 0
    bytes: int = 0
    error: float | None = None
    seconds: float = 0.0
    host_seconds: float | None = None
    peak_bytes: int | None = None
    baseline_seconds: dict[str, float] = field(default_factory=dict)
    baseline_setup_seconds: dict[str, float] = field(default_factory=dict)
    failure: str = ""

    @property
    def best_baseline(self) -> str | None:
        return min(self.baseline_seconds, key=self.baseline_seconds.__getitem__, default=None)

    def get_speedup(self, baseline: str | None) -> float | None:
        return self.baseline_seconds[baseline] / self.seconds if baseline in self.baseline_seconds else None


def measure_problem(op: str, suite: str, problem: Problem, settings: Settings) -> Row:
    row = Row(op, suite, str(problem))
    with open_checked_case(row, get_benchmarks()[op], problem, settings) as case:
        if case is not None:
            row.seconds = measure_device_seconds(case, settings.milliseconds)
            if ON_GPU:
                row.host_seconds, row.peak_bytes = measure_host_seconds(case), measure_peak_bytes(case)
            _time_baselines(row, case, settings)
    return row


@contextlib.contextmanager
def open_checked_case(row: Row, benchmark: Benchmark, problem: Problem, settings: Settings) -> Iterator[Case | None]:
    """Yield the problem's case, compiled and checked under `settings`, or None if the check fails.

    An exception here or in the block becomes `row.failure`, so that the other rows still run.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(_set_cudnn_flags(benchmark=True, benchmark_limit=settings.cudnn_engines))
        if settings.backend:
            stack.enter_context(avkernels.use_backend(settings.backend))
        if settings.without_hopper:
            stack.enter_context(disable_hopper())
        case = None
        with _record_failure(row):
            case = _prepare_case(row, benchmark, problem, settings)
        with _record_failure(row):
            yield case


def _prepare_case(row: Row, benchmark: Benchmark, problem: Problem, settings: Settings) -> Case:
    if ON_GPU and settings.baselines != ():
        reset_dynamo()
    torch.manual_seed(0)
    case = benchmark.build(problem, DEVICE)
    keywords = inspect.signature(case.op).parameters
    case.kwargs.update({name: value for name, value in settings.options.items() if name in keywords})
    row.flops, row.executed_flops, row.bytes, row.config = case.flops, case.flops, case.bytes, case.config or ""
    if case.config is None:
        explanation = compile_kernels(case)
        row.config, row.executed_flops = format_label(explanation), explanation.executed_flops or case.flops
    output = case()
    with _set_cudnn_flags(allow_tf32=False):
        row.error = case.error(output, case.reference())
    if not row.error <= case.tolerance:
        raise ArithmeticError(f"error {row.error:.2e} exceeds the tolerance {case.tolerance:.0e}")
    return case


def compile_kernels(case: Case) -> Explanation:
    """Release the GPU to other jobs while compiling the kernels that are not cached."""
    explanation = avkernels.explain(case.op, *case.args, **case.kwargs)
    for spec in explanation.kernels:
        if not compile_cache.get_entry_path(spec).exists():
            with release_gpu():
                compile_cache.get_object_code(spec)
    return explanation


def _time_baselines(row: Row, case: Case, settings: Settings) -> None:
    for name, baseline in case.baselines.items():
        if settings.baselines is None or name in settings.baselines:
            start = time.perf_counter()
            baseline()
            row.baseline_setup_seconds[name] = time.perf_counter() - start
            row.baseline_seconds[name] = measure_device_seconds(baseline, settings.milliseconds)


def format_label(explanation: Explanation) -> str:
    return " ".join(filter(None, (explanation.backend, explanation.algorithm, explanation.config)))


def _set_cudnn_flags(**flags: Any) -> contextlib.AbstractContextManager[Any]:
    return torch.backends.cudnn.flags(enabled=True, **flags) if ON_GPU else contextlib.nullcontext()


@contextlib.contextmanager
def _record_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        row.failure = f"{type(error).__name__}: {error}".splitlines()[0][:120]
