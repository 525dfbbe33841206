"""The roofline plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from perf.hardware_limits import HardwareLimits
from perf.measure import Row


def write_plot(path: Path, limits: HardwareLimits, rows: Sequence[Row]) -> None:
    """Plot ops with FLOPs on a roofline, and ops without on a bandwidth panel."""
    passed = [row for row in rows if not row.failure]
    colors = {op: f"C{index}" for index, op in enumerate(dict.fromkeys(row.op for row in passed))}
    panels = [
        (draw, panel_rows)
        for draw, has_flops in ((_draw_roofline, True), (_draw_bandwidth, False))
        if (panel_rows := [row for row in passed if bool(row.flops) == has_flops])
    ]
    figure = Figure(figsize=(6.5 * max(1, len(panels)), 5), layout="constrained")
    figure.suptitle(f"avkernels on {limits.device}\n(filled: avkernels, hollow: the best baseline)")
    for index, (draw, panel_rows) in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), index + 1, xscale="log")
        draw(axes, limits, panel_rows, colors)
        for axis in (axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}", minor_formatter="")
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=130)


def _draw_roofline(axes: Axes, limits: HardwareLimits, rows: Sequence[Row], colors: dict[str, str]) -> None:
    intensities = [row.flops / row.bytes for row in rows]
    ridge = limits.flop_rate / limits.copy_rate
    x_values = np.array([min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2])
    axes.plot(x_values, np.minimum(x_values * limits.copy_rate, limits.flop_rate) / 1e12, "k", label="hardware limit")
    axes.axhline(limits.matmul_rate / 1e12, color="grey", linestyle=":", label="measured matmul")
    _draw_points(axes, rows, intensities, [row.flops / 1e12 for row in rows], colors)
    axes.set(yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s, counting multiplications that are saved")


def _draw_bandwidth(axes: Axes, limits: HardwareLimits, rows: Sequence[Row], colors: dict[str, str]) -> None:
    axes.axhline(limits.copy_rate / 1e9, color="k", label="measured copy")
    _draw_points(axes, rows, [row.bytes / 1e6 for row in rows], [row.bytes / 1e9 for row in rows], colors)
    axes.set(ylim=0, xlabel="MB read and written", ylabel="GB/s")


def _draw_points(
    axes: Axes, rows: Sequence[Row], positions: Sequence[float], work: Sequence[float], colors: dict[str, str]
) -> None:
    labelled = set()
    for row, position, amount in zip(rows, positions, work, strict=True):
        axes.plot(position, amount / row.seconds, "o", color=colors[row.op], label="" if row.op in labelled else row.op)
        labelled.add(row.op)
        if row.best_baseline:
            axes.plot(
                position, amount / row.baseline_seconds[row.best_baseline], "o", color=colors[row.op], fillstyle="none"
            )
