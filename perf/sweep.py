"""Time each op on random shapes, through each calling interface, and print the worst first.

    python perf/sweep.py --seed 1
    python perf/sweep.py --op conv --count 100 --without-hopper

"call" is a call in a loop, so the greater of host and device time. "device" is device time alone, with L2 flushed.
A case is slow if its call takes longer than both eager PyTorch's and 25 µs, or its device time is over eager's.
"""

import functools
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that this runs as a script too

import torch

from perf import cli
from perf.hardware_limits import HardwareLimits
from perf.measure import Row, Settings, open_checked_case
from perf.ops import get_benchmarks
from perf.ops.base import Case, Problem, compile_static
from perf.report import format_number, format_table
from perf.timing import ON_GPU, capture_graph, measure_device_seconds, measure_loop_seconds
from perf.workers import reset_dynamo

SWEEP_BENCHMARKS = get_benchmarks()
INTERFACES = ("function", "module", "compile", "graph")
_HOST_BUDGET_SECONDS = 25e-6


@dataclass
class SweepRow(Row):
    """`calls` has, for each interface, the loop time of avkernels and of eager PyTorch."""

    calls: dict[str, tuple[float, float]] = field(default_factory=dict)

    def get_slowdowns(self) -> dict[str, float]:
        """Return each time divided by its limit."""
        ratios = {name: seconds / max(eager, _HOST_BUDGET_SECONDS) for name, (seconds, eager) in self.calls.items()}
        return {"device": self.seconds / self.baseline_seconds["eager"]} | ratios


def sweep_problem(op: str, problem: Problem, settings: Settings, interfaces: Sequence[str]) -> SweepRow:
    row = SweepRow(op, "sweep", str(problem))
    with open_checked_case(row, SWEEP_BENCHMARKS[op], problem, settings) as case:
        if case is not None:
            # A user's eager model runs with cuDNN's search off, which is PyTorch's default.
            torch.backends.cudnn.benchmark = False
            eager = case.baselines["eager"]
            row.seconds, row.baseline_seconds["eager"] = _measure_device_times(case, eager, settings)
            eager_loop = measure_loop_seconds(eager, settings.milliseconds)
            for name in interfaces:
                if (call := _make_interface_call(name, case)) is not None:
                    seconds = measure_loop_seconds(call, settings.milliseconds)
                    row.calls[name] = seconds, eager_loop
    return row


def _measure_device_times(case: Case, eager: Callable[[], Any], settings: Settings) -> list[float]:
    """Return the device seconds of `case` and of `eager`. Where they are close, take medians of five timings."""
    calls = [capture_graph(call) if ON_GPU else call for call in (case, eager)]

    def time_both() -> list[float]:
        return [measure_device_seconds(call, settings.milliseconds) for call in calls]

    seconds, eager_seconds = first = time_both()
    timings = [first, *(time_both() for _ in range(4 if 0.85 < seconds / eager_seconds < 1.15 else 0))]
    return [statistics.median(times) for times in zip(*timings, strict=True)]


def _make_interface_call(interface: str, case: Case) -> Callable[[], Any] | None:
    """Return the case's call through `interface`, checked against the direct call, or None if the op lacks it."""
    if interface == "function":
        return case
    if interface == "module" and case.module is not None:
        call = case.module()
    elif interface == "compile":
        reset_dynamo()
        call = functools.partial(compile_static(case.op), *case.args, **case.kwargs)
    elif interface == "graph" and ON_GPU:
        call = capture_graph(case)
    else:
        return None
    if not (error := case.error(call(), case())) <= case.tolerance:
        raise ArithmeticError(f"interface={interface}: error {error:.2e} exceeds the tolerance {case.tolerance:.0e}")
    return call


def _make_record(row: SweepRow, limits: HardwareLimits) -> dict[str, str]:
    record = {"op": row.op, "shape": row.problem, "config": row.config}
    if row.failure:
        return record | {"failure": row.failure}
    record |= {
        "device µs": format_number(row.seconds, 1e-6),
        "of hardware limit": f"{_get_limit_fraction(row, limits):.0%}" if row.bytes else "",
        "device vs eager": format_number(row.get_speedup("eager"), suffix="x"),
        "eager call µs": format_number(next((eager for _, eager in row.calls.values()), None), 1e-6),
    }
    record |= {
        f"{name} µs": format_number(row.calls[name][0], 1e-6) if name in row.calls else "" for name in INTERFACES
    }
    return record | {"slow interfaces": ", ".join(name for name, ratio in row.get_slowdowns().items() if ratio > 1)}


def _get_limit_fraction(row: SweepRow, limits: HardwareLimits) -> float:
    return limits.get_lower_bound(row.executed_flops, row.bytes)[1] / row.seconds


def _print_results(limits: HardwareLimits, rows: Sequence[SweepRow], row_count: int, style: str) -> None:
    passed = [row for row in rows if not row.failure]
    by_eager = sorted(passed, key=lambda row: -max(row.get_slowdowns().values()))
    # Launch overhead dominates tiny cases, so they are not ranked against the hardware limits.
    large_rows = (row for row in passed if row.bytes and row.seconds > _HOST_BUDGET_SECONDS)
    by_limit_fraction = sorted(large_rows, key=lambda row: _get_limit_fraction(row, limits))
    print(limits)
    for title, selected_rows in (
        ("Failed", [row for row in rows if row.failure]),
        ("Worst against eager PyTorch", by_eager[:row_count]),
        ("Worst against the hardware limit, of those over 25 µs", by_limit_fraction[:row_count]),
    ):
        if selected_rows:
            print(f"\n{title}", format_table([_make_record(row, limits) for row in selected_rows], style), sep="\n\n")
    print("\nCases that are slow, of those timed", format_table(_count_slow_cases(passed), style), sep="\n\n")
    slow_count = sum(max(row.get_slowdowns().values()) > 1 for row in passed)
    print(f"\n{len(rows)} cases: {len(rows) - len(passed)} failed, {slow_count} slow")


def _count_slow_cases(rows: Sequence[SweepRow]) -> list[dict[str, str]]:
    records = []
    for op in dict.fromkeys(row.op for row in rows):
        op_rows = [row for row in rows if row.op == op]
        record = {
            "op": op,
            "minimum speed-up": format_number(
                min(row.baseline_seconds["eager"] / row.seconds for row in op_rows), suffix="x"
            ),
        }
        for name in ("device", *INTERFACES):
            ratios = [row.get_slowdowns()[name] for row in op_rows if name in row.get_slowdowns()]
            record[name] = f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}" if ratios else ""
        records.append(record)
    return records


def sample_problems(op: str, seed: int, count: int) -> list[Problem]:
    benchmark, rng = SWEEP_BENCHMARKS[op], random.Random(f"{op} {seed}")
    return [] if benchmark.sample_problem is None else [benchmark.sample_problem(rng) for _ in range(count)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser(__doc__, "sweep.json", SWEEP_BENCHMARKS, milliseconds=10)
    cli.add_sampling_arguments(parser)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES, help="default: all")
    parser.add_argument("--without-hopper", action="store_true", help="dispatch as on other GPUs: Triton or PyTorch")
    arguments = parser.parse_args(argv)
    if not ON_GPU:
        print("No CUDA GPU: this runs the tiny shapes on PyTorch's CPU path and says nothing of the kernels' speed.")
    settings = Settings(
        arguments.backend,
        baselines=("eager",),
        milliseconds=arguments.milliseconds,
        without_hopper=arguments.without_hopper,
    )
    jobs = [
        functools.partial(sweep_problem, op, problem, settings, arguments.through)
        for op in arguments.op or SWEEP_BENCHMARKS
        for problem in (
            sample_problems(op, arguments.seed, arguments.count) if ON_GPU else SWEEP_BENCHMARKS[op].suites["tiny"]
        )
    ]
    limits, rows = cli.run_benchmark_jobs(jobs, arguments)
    _print_results(limits, rows, arguments.worst, arguments.style)
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
