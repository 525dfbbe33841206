"""One file per op. Each lists its `Benchmark`s in `BENCHMARKS`, where roofline.py and sweep.py find them."""

import functools
import importlib
import pkgutil

from perf.ops.base import Benchmark


@functools.cache
def get_benchmarks() -> dict[str, Benchmark]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {benchmark.name: benchmark for module in modules for benchmark in getattr(module, "BENCHMARKS", ())}
