"""How close dispatch's choice of tile config comes to the fastest one, on random shapes.

    python perf/configs.py --seed 1

Every config is checked and timed. The fastest and the selected one are then timed again alternately, since the minimum
of many noisy times is itself too low.
"""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that this runs as a script too

import avkernels
from avkernels.kernels.hopper.spec import get_dtype_name
from perf import cli
from perf.alternatives import CONFIG_SPACES, get_config_space
from perf.measure import Row, Settings, compile_kernels, format_label, open_checked_case
from perf.ops import get_benchmarks
from perf.ops.base import Problem
from perf.report import format_number, format_table
from perf.sweep import sample_problems
from perf.timing import ON_GPU, capture_graph, measure_device_seconds

MAX_CLOSE_RATIO = 1.05
_RETIMING_COUNT = 3


@dataclass
class ConfigRow(Row):
    """`seconds` is the selected config's. `seconds_by_config` has the first timing of each config, by its repr."""

    shape: tuple[int, ...] = ()
    variant: str = ""
    dtype: str = ""
    fastest: str = ""
    fastest_seconds: float = 0.0
    seconds_by_config: dict[str, float] = field(default_factory=dict)

    @property
    def slowdown(self) -> float:
        return self.seconds / self.fastest_seconds


def make_config_row(op: str, problem: Problem, space_name: str) -> ConfigRow:
    dtype = get_dtype_name(problem.dtype)
    return ConfigRow(op, space_name, str(problem), shape=problem.shape, variant=problem.variant, dtype=dtype)


def compare_configs(op: str, problem: Problem, settings: Settings, space_name: str | None = None) -> ConfigRow:
    """`space_name` names the config space, by default that of `op`."""
    row = make_config_row(op, problem, space_name or op)
    config_space = get_config_space(row.suite)
    with open_checked_case(row, get_benchmarks()[op], problem, settings) as case:
        if case is None:
            return row
        expected = case()

        def time_config(config: Any) -> tuple[float, str]:
            with config_space.force_config(config):
                name = format_label(compile_kernels(case))
                if not (error := case.error(case(), expected)) <= 2 * case.tolerance:
                    raise ArithmeticError(f"with {name} the result differs by {error:.2e}")
                return measure_device_seconds(capture_graph(case), settings.milliseconds), name

        configs = config_space.list_configs(lambda: avkernels.explain(case.op, *case.args, **case.kwargs)) or [None]
        seconds, names = zip(*map(time_config, configs), strict=True)
        row.seconds_by_config = dict(zip(map(repr, configs), seconds, strict=True))
        best = seconds.index(min(seconds))
        row.fastest, row.seconds, row.fastest_seconds = names[best], seconds[0], seconds[best]
        if best:
            timings = [(time_config(configs[0])[0], time_config(configs[best])[0]) for _ in range(_RETIMING_COUNT)]
            row.seconds, row.fastest_seconds = map(statistics.median, zip(*timings, strict=True))
    return row


def _sample_config_problems(op: str, seed: int, count: int) -> list[Problem]:
    """A layout transform in both directions selects two configs, so here it takes one direction."""
    sampled = sample_problems(op, seed, count)
    return [dataclasses.replace(each, variant="to_ndhwc") if each.variant == "both" else each for each in sampled]


def _print_results(rows: Sequence[ConfigRow], row_count: int, style: str) -> None:
    passed = [row for row in rows if not row.failure]
    worst = [
        {"op": row.op, "shape": row.problem, "selected": row.config, "µs": format_number(row.seconds, 1e-6)}
        | {"fastest": row.fastest, "slower by": f"{row.slowdown - 1:.0%}"}
        for row in sorted(passed, key=lambda row: -row.slowdown)[:row_count]
    ]
    summary = []
    for op in dict.fromkeys(row.op for row in passed):
        ratios = [row.slowdown for row in passed if row.op == op]
        close = f"{sum(ratio <= MAX_CLOSE_RATIO for ratio in ratios)} of {len(ratios)}"
        summary.append({"op": op, "within 5% of the fastest": close, "at worst": f"{max(ratios) - 1:.0%} slower"})
    print(format_table(worst, style), format_table(summary, style), sep="\n\n")
    for row in rows:
        if row.failure:
            print(f"Failed: {row.op} {row.problem}: {row.failure}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser(__doc__, "configs.json", CONFIG_SPACES, milliseconds=2)
    cli.add_sampling_arguments(parser)
    arguments = parser.parse_args(argv)
    if not ON_GPU:
        parser.exit(1, "Only the Hopper kernels have tile configs to compare, and this machine has no CUDA GPU.\n")
    settings = Settings(arguments.backend, baselines=(), milliseconds=arguments.milliseconds)
    jobs = [
        functools.partial(compare_configs, op, problem, settings)
        for op in arguments.op or CONFIG_SPACES
        for problem in _sample_config_problems(op, arguments.seed, arguments.count)
    ]
    _, rows = cli.run_benchmark_jobs(jobs, arguments)
    _print_results(rows, arguments.worst, arguments.style)
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
