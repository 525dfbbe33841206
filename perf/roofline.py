"""Check each op, time it and its baselines, and print its fraction of the hardware limit (peak FLOP or copy rate).

    python perf/roofline.py                                    # each op's headline shapes
    python perf/roofline.py --op conv --suite all --baselines eager
    python perf/roofline.py --op conv --shape 1,96,96,4,480,832 --variant decoder --option algorithm=direct

TFLOP/s counts the multiplications in an op's definition. "executed" counts those that the kernel does, where it skips
or saves some, and "FLOP/B" and "of hardware limit" use that count.
"peak MiB" is the output and all workspace.
"""

import argparse
import ast
import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that this runs as a script too

import torch

from avkernels.cli.precompile import parse_shape
from perf import cli, report
from perf.hardware_limits import HardwareLimits
from perf.measure import Row, Settings, measure_problem
from perf.ops import get_benchmarks
from perf.ops.base import Problem
from perf.timing import ON_GPU

_SUITE_ALIASES = {"graded": "headline"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    arguments = parser.parse_args(argv)
    if arguments.list:
        print(report.format_table(_describe_benchmarks(), arguments.style))
        return 0
    if arguments.show:
        limits, rows = report.read_json(arguments.output)
    else:
        try:
            selection = _list_custom_problems(arguments) if arguments.shape else _list_suite_problems(arguments)
        except ValueError as error:
            parser.error(str(error))
        if not ON_GPU:
            print("No CUDA GPU: this runs on PyTorch's CPU path and says nothing of the kernels' speed.")
        settings = _make_settings(arguments)
        limits, rows = cli.run_benchmark_jobs(
            [functools.partial(measure_problem, *selected, settings) for selected in selection], arguments
        )
        print("\n" + ", ".join(f"{name} {version}" for name, version in report.get_versions().items()))
    _print_results(limits, rows, arguments)
    return int(any(row.failure for row in rows))


def _make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser(__doc__, "roofline.json", get_benchmarks(), milliseconds=100)
    parser.add_argument("--suite", nargs="+", help="suites to run, or all (default: headline; with no GPU, tiny)")
    parser.add_argument("--shape", nargs="+", type=parse_shape, help="run these shapes of one op instead of a suite")
    parser.add_argument("--variant", help="the layout or options of --shape")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="of --shape")
    parser.add_argument(
        "--option", nargs="+", type=_parse_option, default=[], metavar="NAME=VALUE", help="an op's keyword"
    )
    parser.add_argument(
        "--baselines", "--peers", nargs="+", help="baselines to time, or none (default: all; with no GPU, eager)"
    )
    parser.add_argument("--cudnn-engines", type=int, default=0, help="engines that baselines try (default: 0, all)")
    parser.add_argument("--list", action="store_true", help="list the ops with their axes, suites and variants")
    parser.add_argument("--show", action="store_true", help="print and plot --output again, measuring nothing")
    return parser


def _parse_option(text: str) -> tuple[str, Any]:
    name, value = text.split("=")
    return name, value if value.isidentifier() and value not in ("True", "False", "None") else ast.literal_eval(value)


def _make_settings(arguments: argparse.Namespace) -> Settings:
    names = arguments.baselines or (None if ON_GPU else ["eager"])
    baselines = None if names is None else tuple(name for name in names if name != "none")
    return Settings(
        arguments.backend, dict(arguments.option), baselines, arguments.milliseconds, arguments.cudnn_engines
    )


def _list_suite_problems(arguments: argparse.Namespace) -> list[tuple[str, str, Problem]]:
    selected = [get_benchmarks()[op] for op in dict.fromkeys(arguments.op or get_benchmarks())]
    known_suites = list(dict.fromkeys(suite for benchmark in selected for suite in benchmark.suites))
    suites = [_SUITE_ALIASES.get(suite, suite) for suite in arguments.suite or ["headline" if ON_GPU else "tiny"]]
    if "all" in suites:
        suites = [suite for suite in known_suites if suite != "tiny"]
    if unknown := set(suites) - set(known_suites):
        raise ValueError(f"--suite must be all or among {', '.join(known_suites)}; got {', '.join(sorted(unknown))}")
    return [
        (benchmark.name, suite, problem)
        for benchmark in selected
        for suite in suites
        for problem in benchmark.suites.get(suite, ())
    ]


def _list_custom_problems(arguments: argparse.Namespace) -> list[tuple[str, str, Problem]]:
    if len(arguments.op or ()) != 1:
        raise ValueError("--shape needs one --op")
    benchmark = get_benchmarks()[arguments.op[0]]
    variant = benchmark.variants[0] if arguments.variant is None else arguments.variant
    if variant not in benchmark.variants:
        raise ValueError(f"--variant must be one of {', '.join(map(repr, benchmark.variants))}; got {variant!r}")
    if any(len(sizes) != len(benchmark.suites["tiny"][0].shape) for sizes in arguments.shape):
        raise ValueError(f"a --shape of {benchmark.name} must give {benchmark.axes}")
    dtype = getattr(torch, arguments.dtype)
    return [(benchmark.name, "custom", Problem(sizes, variant, dtype)) for sizes in arguments.shape]


def _describe_benchmarks() -> list[dict[str, str]]:
    return [
        {
            "op": op.name,
            "shape": op.axes,
            "suites": ", ".join(op.suites),
            "variants": ", ".join(filter(None, op.variants)),
        }
        for op in get_benchmarks().values()
    ]


def _print_results(limits: HardwareLimits, rows: Sequence[Row], arguments: argparse.Namespace) -> None:
    print(
        limits, report.format_table([report.make_row_record(row, limits) for row in rows], arguments.style), sep="\n\n"
    )
    print("\nGeometric means", report.format_table(report.make_suite_records(rows), arguments.style), sep="\n\n")
    print(f"\nResults: {arguments.output}")
    if importlib.util.find_spec("matplotlib") is None:
        print("No plot: it needs matplotlib. Install that, then add --show to draw it.")
        return
    from perf.plot import write_plot

    write_plot(arguments.output.with_suffix(".png"), limits, rows)
    print(f"Plot: {arguments.output.with_suffix('.png')}")


if __name__ == "__main__":
    sys.exit(main())
