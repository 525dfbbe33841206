"""The configs that dispatch could have selected for a call, and how to force one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from avkernels.dispatch import anyres_heuristics, backend, conformer, layout_heuristics, linear, norm
from avkernels.dispatch.conv import cudnn, nested
from avkernels.dispatch.conv import heuristics as conv_heuristics
from avkernels.dispatch.conv.im2col import should_use_im2col
from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.hopper.layout.config import MAX_TMA_BOX_EXTENT, BoxTranspose
from avkernels.ops.operator import override_config


class ConfigSpace(NamedTuple):
    """`list_candidates` takes the arguments of `selector`, and yields the results that it could return."""

    selector: Overridable[..., Any]
    list_candidates: Callable[..., Iterator[Any] | list[Any]]

    def record_selection(self, plan_call: Callable[[], Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """Return the arguments and configs of the last selection in `plan_call()`, the selected config first."""
        selections: list[tuple[tuple[Any, ...], list[Any]]] = [((), [])]

        def select_and_record(*args: Any) -> Any:
            selected = self.selector.default(*args)
            selections.append((args, list(dict.fromkeys([selected, *self.list_candidates(*args)]))))
            return selected

        with override_config(self.selector, select_and_record):
            plan_call()
        return selections[-1]

    def list_configs(self, plan_call: Callable[[], Any]) -> list[Any]:
        return self.record_selection(plan_call)[1]

    @contextlib.contextmanager
    def force_config(self, config: Any) -> Iterator[None]:
        """im2col is disabled, since it would run in place of any config."""
        with override_config(self.selector, lambda *args: config), override_config(should_use_im2col, lambda *_: False):
            yield


def disable_hopper() -> AbstractContextManager[None]:
    """Make dispatch choose between Triton and PyTorch, as it does on other GPUs."""
    return override_config(backend.get_dsl_error, lambda: "the Hopper kernels are disabled")


def _list_conv_candidates(problem: conv_heuristics.TileProblem) -> list[Any]:
    """Return the candidates whose estimate is within twice the lowest."""
    cycles = {each: conv_heuristics.estimate_cycles(problem, each) for each in conv_heuristics.list_candidates(problem)}
    return [candidate for candidate in cycles if cycles[candidate] <= 2 * min(cycles.values())]


def _list_nested_candidates(layer: nested.Layer, forced: bool) -> Iterator[Any]:
    yield None
    groups = itertools.groupby(nested.list_candidates(layer), lambda slabs: (slabs.gemm, slabs.swaps_axes))
    yield from (min(group, key=nested.Slabs.estimate_microseconds) for _, group in groups)


def _list_layout_candidates(problem: Any, dtype: Any, is_aligned: bool, gpu: Any) -> Iterator[Any]:
    for kernel in filter(None, layout_heuristics.list_kernels(problem, dtype, is_aligned)):
        for voxels in (16, 32, 64, 128, 256, 512, 1024):
            tile = layout_heuristics.make_tile(kernel, problem, voxels)
            fits_tma_box = not isinstance(kernel, BoxTranspose) or voxels <= MAX_TMA_BOX_EXTENT
            if fits_tma_box and tile.rows * tile.columns * dtype.itemsize <= 2**16:
                yield kernel, tile


CONFIG_SPACES = {
    "conv": ConfigSpace(conv_heuristics.select_config, _list_conv_candidates),
    "norm_conv": ConfigSpace(nested.select_slabs, _list_nested_candidates),
    "conformer": ConfigSpace(conformer.select_spec, lambda candidates, *_: candidates),
    "linear": ConfigSpace(linear.select_tile_rows, linear.list_tile_rows),
    "norm": ConfigSpace(norm.select_threads_per_group, norm.list_threads_per_group),
    "layout": ConfigSpace(layout_heuristics.select_config, _list_layout_candidates),
    "anyres": ConfigSpace(anyres_heuristics.select_config, anyres_heuristics.list_candidates),
}


def get_config_space(name: str) -> ConfigSpace:
    """`name` is an op, or "cudnn" for the conv's choice between the Hopper kernel and cuDNN."""
    return ConfigSpace(cudnn.should_use_cudnn, lambda *_: [False, True]) if name == "cudnn" else CONFIG_SPACES[name]
