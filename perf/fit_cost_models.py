"""Refit the constants of dispatch's cost models to timings of their candidates on random shapes.

    python perf/fit_cost_models.py --seed 1 --count 100 --measure-only    # on a Hopper GPU
    python perf/fit_cost_models.py --timings results/cost_timings.json    # on any machine

The fit is least squares on log time. It prints the new values and edits no file. The counts of shapes within 5% are of
the fitted shapes, so validate new values with perf/configs.py and another seed.
"""

import contextlib
import functools
import inspect
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that this runs as a script too

import numpy as np
import torch
from scipy.optimize import least_squares
from tabulate import tabulate

import avkernels
from avkernels.dispatch import anyres_heuristics, conformer, norm
from avkernels.dispatch.backend import TARGETS
from avkernels.dispatch.conv import cudnn, heuristics, nested
from perf import cli
from perf.alternatives import get_config_space
from perf.configs import MAX_CLOSE_RATIO, compare_configs
from perf.measure import Settings
from perf.ops import get_benchmarks
from perf.ops.base import Problem
from perf.sweep import sample_problems
from perf.timing import ON_GPU

_MICROSECONDS_PER_CYCLE = 5.4e-4
_INITIAL_OVERHEAD_MICROSECONDS = 5.0
_PRIOR_WEIGHT = 0.003  # of log(new / old), so that a constant which the timings do not determine keeps its value
_INITIAL_LOG_FACTORS = 0.0, 0.3  # a model that takes the largest of several bounds has local minima
_MAX_SAMPLES_PER_SHAPE = 50

Constants = dict[str, Any]  # by name: a number, or a dict or named tuple of numbers


class CostModel(NamedTuple):
    """The fitted constants are the globals of `module` whose names match `name_pattern`.

    `estimate` takes a config and then the selector's arguments. It returns microseconds, or with `is_in_cycles` cycles
    that exclude the launch overhead.
    """

    op: str
    module: ModuleType
    name_pattern: str
    estimate: Callable[..., float]
    is_in_cycles: bool = False

    def get_constants(self) -> Constants:
        return {name: value for name, value in vars(self.module).items() if re.search(self.name_pattern, name)}

    def override_constants(self, constants: Constants) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.dict(vars(self.module), constants)

    def estimate_microseconds(self, config: Any, arguments: Sequence[Any]) -> float:
        return self.estimate(config, *arguments) * (_MICROSECONDS_PER_CYCLE if self.is_in_cycles else 1)


def _estimate_nested_microseconds(slabs: nested.Slabs | None, layer: nested.Layer, forced: bool) -> float:
    return nested.estimate_fused_microseconds(layer) if slabs is None else slabs.estimate_microseconds()


# By the name of the config space.
COST_MODELS = {
    "conv": CostModel(
        "conv", heuristics, "CYCLES|_FACTOR", lambda config, problem: heuristics.estimate_cycles(problem, config), True
    ),
    "cudnn": CostModel(
        "conv", cudnn, "^(?!_MIN).*MICROSECONDS", lambda config, *args: cudnn.estimate_microseconds(*args, config)
    ),
    "norm_conv": CostModel("norm_conv", nested, "^(?!_MIN).*MICROSECOND", _estimate_nested_microseconds),
    "conformer": CostModel(
        "conformer", conformer, "CYCLES", lambda config, _, *args: conformer.estimate_cycles(config, *args), True
    ),
    "norm": CostModel("norm", norm, "^_COST_", lambda config, problem: norm.estimate_microseconds(problem, config)),
    "anyres": CostModel(
        "anyres",
        anyres_heuristics,
        "CYCLES|INSTRUCTIONS|_CONTENTION_|_FRACTION",
        lambda config, problem, gpu: anyres_heuristics.estimate_cycles(problem, config, gpu.multiprocessors),
        True,
    ),
}


class TimedSelection(NamedTuple):
    """The selector's arguments for one shape, and the measured microseconds of each config."""

    arguments: tuple[Any, ...]
    microseconds: dict[Any, float]


def record_selection(name: str, problem: Problem, target: str) -> tuple[tuple[Any, ...], list[Any]]:
    """Plan `problem` on meta tensors, and return the selector's arguments and the candidate configs."""
    case = get_benchmarks()[COST_MODELS[name].op].build(problem, torch.device("meta"))
    return get_config_space(name).record_selection(
        lambda: avkernels.explain(case.op, *case.args, **case.kwargs, target=target)
    )


def sample_selection_problems(name: str, seed: int, count: int, target: str) -> list[Problem]:
    """Return up to `count` random problems on which the cost model has more than one candidate."""
    problems = sample_problems(COST_MODELS[name].op, seed, _MAX_SAMPLES_PER_SHAPE * count)
    return list(
        itertools.islice((each for each in problems if len(record_selection(name, each, target)[1]) > 1), count)
    )


def load_selections(path: Path, name: str, target: str) -> list[TimedSelection]:
    """Read a file from this script or perf/configs.py, without failed rows and configs that are no candidates now."""
    selections = []
    for row in json.loads(path.read_text())["rows"]:
        if row["suite"] == name and not row["failure"]:
            problem = Problem(tuple(row["shape"]), row["variant"], getattr(torch, row["dtype"]))
            (arguments, configs), seconds = record_selection(name, problem, target), row["seconds_by_config"]
            microseconds = {config: 1e6 * seconds[repr(config)] for config in configs if repr(config) in seconds}
            if len(microseconds) > 1:
                selections.append(TimedSelection(arguments, microseconds))
    return selections


def flatten_constants(value: Any, label: str = "") -> Iterator[tuple[str, float]]:
    """Yield (label, number) for each nonzero number. A zero disables its term and is not fitted."""
    if isinstance(value, tuple | dict):
        for key, item in (value if isinstance(value, dict) else value._asdict()).items():  # type: ignore[attr-defined]
            yield from flatten_constants(item, f"{label}[{key}]" if label else key)
    elif value:
        yield label, value


def scale_constants(value: Any, factors: Iterator[float]) -> Any:
    """Multiply each number that `flatten_constants` yields by the next factor."""
    if isinstance(value, dict):
        return {key: scale_constants(item, factors) for key, item in value.items()}
    if isinstance(value, tuple):
        return type(value)(*(scale_constants(item, factors) for item in value))
    return value and value * float(next(factors))


def fit_constants(model: CostModel, selections: Sequence[TimedSelection]) -> Constants:
    """The parameters are log(new / old) of each constant, which keeps it positive, and last of the launch overhead."""
    constants = model.get_constants()
    calls = [(config, each.arguments) for each in selections for config in each.microseconds]
    measured = np.array([value for each in selections for value in each.microseconds.values()])

    def compute_residuals(log_factors: np.ndarray) -> np.ndarray:
        factors = np.exp(log_factors)
        with model.override_constants(scale_constants(constants, iter(factors))):
            estimated = np.array([model.estimate_microseconds(*call) for call in calls])
        overhead = model.is_in_cycles * _INITIAL_OVERHEAD_MICROSECONDS * factors[-1]
        return np.concatenate([np.log((estimated + overhead) / measured), _PRIOR_WEIGHT * log_factors])

    starts = [np.full(len(list(flatten_constants(constants))) + 1, start) for start in _INITIAL_LOG_FACTORS]
    solution = min((least_squares(compute_residuals, start, ftol=1e-4) for start in starts), key=lambda each: each.cost)
    return scale_constants(constants, iter(np.exp(solution.x)))


def format_selection_accuracy(name: str, constants: Constants, selections: Sequence[TimedSelection]) -> str:
    """A selected config that was not timed counts as a miss."""
    select_config = inspect.unwrap(get_config_space(name).selector.default)  # bypasses any lru_cache
    with COST_MODELS[name].override_constants(constants):
        times = [each.microseconds.get(select_config(*each.arguments)) for each in selections]
    close_count = sum(
        time is not None and time <= MAX_CLOSE_RATIO * min(each.microseconds.values())
        for time, each in zip(times, selections, strict=True)
    )
    return f"{close_count} of {len(times)} ({close_count / len(times):.0%}), {times.count(None)} not timed"


def print_fit(name: str, selections: Sequence[TimedSelection], style: str) -> None:
    model = COST_MODELS[name]
    old, new = model.get_constants(), fit_constants(model, selections)
    new_values = dict(flatten_constants(new))
    rows = [(label, f"{value:.3g}", f"{new_values[label]:.3g}") for label, value in flatten_constants(old)]
    rows.append(
        ("within 5% of the fastest", *(format_selection_accuracy(name, each, selections) for each in (old, new)))
    )
    print(tabulate(rows, (model.module.__name__, "old", "new"), style, disable_numparse=True), end="\n\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser(__doc__, "cost_timings.json", COST_MODELS, milliseconds=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=cli.parse_positive_int, default=40, help="shapes for each cost model")
    parser.add_argument("--target", choices=TARGETS, default="H100", help="the GPU of the timings (default: H100)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--timings", type=Path, help="fit these saved timings instead of measuring")
    mode.add_argument("--measure-only", action="store_true", help="save the timings to --output without fitting")
    arguments = parser.parse_args(argv)
    names, has_failures = arguments.op or list(COST_MODELS), False
    if arguments.timings is None:
        if not ON_GPU:
            parser.exit(1, "Measuring needs a Hopper GPU. Pass --timings to fit saved timings.\n")
        settings = Settings(arguments.backend, baselines=(), milliseconds=arguments.milliseconds)
        jobs = [
            functools.partial(compare_configs, COST_MODELS[name].op, problem, settings, name)
            for name in names
            for problem in sample_selection_problems(name, arguments.seed, arguments.count, arguments.target)
        ]
        has_failures = any(row.failure for row in cli.run_benchmark_jobs(jobs, arguments)[1])
    elif not arguments.timings.is_file():
        parser.error(f"--timings {arguments.timings} is not a file")
    path = arguments.timings or arguments.output
    for name in () if arguments.measure_only else names:
        if selections := load_selections(path, name, arguments.target):
            print_fit(name, selections, arguments.style)
        else:
            print(f"{path} has no timings of the {name} candidates for --target {arguments.target}.", file=sys.stderr)
            has_failures = True
    return int(has_failures)


if __name__ == "__main__":
    sys.exit(main())
