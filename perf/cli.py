"""The options and the progress report that the scripts share."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from avkernels.dispatch.backend import BACKENDS
from perf.hardware_limits import HardwareLimits, measure_hardware_limits
from perf.report import format_number, write_json
from perf.workers import get_default_process_count, run_jobs


def make_parser(
    description: str | None, output: str, ops: Iterable[str], milliseconds: float
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--op", nargs="+", choices=list(ops), help="default: all")
    parser.add_argument("--backend", choices=BACKENDS, help="force a backend")
    parser.add_argument("--milliseconds", type=float, default=milliseconds, help="how long each timing runs")
    parser.add_argument(
        "--processes", type=parse_positive_int, default=get_default_process_count(), help="parallel compile processes"
    )
    parser.add_argument("--style", default="simple", help="a table format of tabulate, such as github")
    parser.add_argument("--output", type=Path, default=Path("results", output), help="default: %(default)s")
    return parser


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    """For the scripts that sample random shapes."""
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--count", type=parse_positive_int, default=40, help="shapes for each op (default: %(default)s)"
    )
    parser.add_argument("--worst", type=parse_positive_int, default=20, help="rows to print (default: %(default)s)")


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def run_benchmark_jobs(
    jobs: Sequence[Callable[[], Any]], arguments: argparse.Namespace
) -> tuple[HardwareLimits, list[Any]]:
    """Return the hardware limits and each job's row. The JSON file is rewritten after each job."""
    start, limits, rows = time.monotonic(), None, {}
    for index, result in run_jobs([measure_hardware_limits, *jobs], arguments.processes):
        if index == 0:
            limits = result
        else:
            rows[index] = result
            outcome = result.failure or f"{format_number(result.seconds, 1e-6)} µs"
            progress = f"[{len(rows)}/{len(jobs)}, {time.monotonic() - start:.0f} s]"
            print(progress, f"{result.op} {result.problem}: {outcome}", file=sys.stderr, flush=True)
        write_json(arguments.output, limits, (rows[job_index] for job_index in sorted(rows)))
    assert limits is not None
    return limits, [rows[job_index] for job_index in sorted(rows)]
