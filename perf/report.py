"""Rows as tables and as JSON."""

import dataclasses
import itertools
import json
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from avkernels.cli.check import get_installed_versions
from perf.hardware_limits import HardwareLimits
from perf.measure import Row


def format_table(records: Sequence[dict[str, str]], style: str = "simple") -> str:
    """Omit empty columns, and right-align numeric columns."""
    names = [name for name in dict.fromkeys(itertools.chain(*records)) if any(record.get(name) for record in records)]
    cells = [[record.get(name, "") for name in names] for record in records]
    text_columns = {
        "op",
        "suite",
        "shape",
        "config",
        "limit",
        "best baseline",
        "failure",
        "slow interfaces",
        "suites",
        "variants",
    }
    align = ["left" if name in text_columns else "right" for name in names]
    return tabulate(cells, names, tablefmt=style, colalign=align, disable_numparse=True)


def format_number(value: float | None, unit: float = 1.0, suffix: str = "") -> str:
    """Three significant digits, or more where the integer part has more."""
    if not value:
        return ""
    value /= unit
    return (f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}") + suffix


def make_row_record(row: Row, limits: HardwareLimits) -> dict[str, str]:
    record = {"op": row.op, "suite": row.suite, "shape": row.problem, "config": row.config}
    if row.failure:
        return record | {"failure": row.failure}
    limit_name, min_seconds = limits.get_lower_bound(row.executed_flops, row.bytes)
    return record | {
        "µs": format_number(row.seconds, 1e-6),
        "TFLOP/s": format_number(row.flops / row.seconds, 1e12),
        "executed": format_number(row.executed_flops / row.seconds, 1e12) if row.executed_flops != row.flops else "",
        "GB/s": format_number(row.bytes / row.seconds, 1e9) if limit_name == "memory" else "",
        "FLOP/B": format_number(row.executed_flops / row.bytes) or "0",
        "limit": limit_name,
        "of hardware limit": f"{min_seconds / row.seconds:.0%}",
        "error": f"{row.error:.1e}" if row.error else "0",
        "vs eager": format_number(row.get_speedup("eager"), suffix="x"),
        "vs best": format_number(row.get_speedup(row.best_baseline), suffix="x"),
        "best baseline": row.best_baseline or "",
        "host µs": format_number(row.host_seconds, 1e-6),
        "peak MiB": format_number(row.peak_bytes, 2**20),
    }


def make_suite_records(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Geometric means over each op's suite, and its worst speed-up."""
    records = []
    for (op, suite), group in itertools.groupby(rows, lambda row: (row.op, row.suite)):
        passed = [row for row in group if not row.failure]
        speedups = [row.get_speedup(row.best_baseline) for row in passed]
        records.append(
            {
                "op": op,
                "suite": suite,
                "shapes": str(len(passed)),
                "TFLOP/s": format_number(_compute_geometric_mean(row.flops / row.seconds for row in passed), 1e12),
                "GB/s": format_number(
                    _compute_geometric_mean(row.bytes / row.seconds for row in passed if not row.flops), 1e9
                ),
                "vs eager": format_number(
                    _compute_geometric_mean(row.get_speedup("eager") for row in passed), suffix="x"
                ),
                "vs best": format_number(_compute_geometric_mean(speedups), suffix="x"),
                "worst vs best": format_number(min(filter(None, speedups), default=None), suffix="x"),
            }
        )
    return records


def get_versions() -> dict[str, str]:
    cuda = {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    return get_installed_versions() | (cuda if torch.cuda.is_available() else {})


def write_json(path: Path, limits: HardwareLimits | None, rows: Iterable[Any]) -> None:
    document = {
        "arguments": sys.argv[1:],
        "versions": get_versions(),
        "hardware_limits": limits and dataclasses.asdict(limits),
        "rows": [dataclasses.asdict(row) for row in rows],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")


def read_json(path: Path) -> tuple[HardwareLimits, list[Row]]:
    document = json.loads(path.read_text())
    return HardwareLimits(**document["hardware_limits"]), [Row(**row) for row in document["rows"]]


def _compute_geometric_mean(values: Iterable[float | None]) -> float | None:
    known_values = [value for value in values if value]
    return statistics.geometric_mean(known_values) if known_values else None
