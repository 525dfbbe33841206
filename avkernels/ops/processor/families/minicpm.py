"""MiniCPM-V 4.6: an overview of each image and a grid of slices, with all their patches side by side in one strip."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.kernels.resize_plan import TargetFormat
from avkernels.ops.processor import planning
from avkernels.ops.processor.families.anyres import list_grids
from avkernels.ops.processor.planning import BatchPlan, Family, Resampling, compute_areas
from avkernels.ops.processor.values import MAX_PATCH_SIZE, MAX_TILE_SIZE, MAX_TILES, parse_count
from avkernels.ops.validation import check_choice

_MERGE_SIZES = {"16x": 4, "4x": 2}


class MiniCpmSlices(NamedTuple):
    """A slice has about `resolution` x `resolution` pixels, in whole groups of merge_size x merge_size patches."""

    resolution: int
    max_slice_count: int
    patch_size: int
    merge_size: int
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        patch_size, slice_grids = self.patch_size, self._select_grids(sizes)
        jobs = planning.make_jobs(sizes, np.arange(len(sizes)).repeat(2))  # the overview, then the slices
        grids = np.ones((len(jobs), 2), np.int64)
        grids[1::2] = slice_grids
        slice_sizes = self._fit_slices(jobs["source_size"], grids)
        jobs["resized_size"], jobs["tile_size"] = slice_sizes * grids, slice_sizes
        grids[1::2] = slice_grids = slice_grids * (compute_areas(slice_grids) > 1)[:, None]
        jobs["canvas_size"] = slice_sizes * grids

        slice_counts, slice_lengths = compute_areas(grids), compute_areas(slice_sizes) // patch_size
        ends = (lengths := slice_counts * slice_lengths).cumsum()
        jobs["target_offset"], strip_length = ends - lengths, int(ends[-1])
        jobs["tile_stride"][:, 0], jobs["tile_stride"][:, 1] = grids[:, 1] * slice_lengths, slice_lengths
        jobs["patch_size"], jobs["patch_stride"], jobs["pixel_stride"] = patch_size, patch_size, (strip_length, 1)
        jobs["patch_stride"][:, 0] = slice_sizes[:, 1]

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            return {
                "pixel_values": values.view(1, 3, patch_size, strip_length),
                "target_sizes": torch.from_numpy((slice_sizes // patch_size).astype(np.int32).repeat(slice_counts, 0)),
                "grids": slice_grids.tolist(),
                "num_patches_per_image": (1 + slice_counts[1::2]).tolist(),
            }

        target = TargetFormat(patch_size * strip_length, planning.get_vector_width(patch_size * self.merge_size))
        return BatchPlan((planning.make_stage(jobs, target, self.resampling, 3 * target.channel_stride),), make_outputs)

    def _select_grids(self, sizes: np.ndarray) -> np.ndarray:
        """Select the nearest aspect ratio among the grids that have the needed slice count, or one more or less."""
        grids, counts, log_ratios = _list_candidates(self.max_slice_count)
        needed_counts = np.minimum(-(-compute_areas(sizes)[:, None] // self.resolution**2), self.max_slice_count)
        errors = abs(_compute_log_ratios(sizes)[:, None] - log_ratios)
        is_allowed = (abs(counts - needed_counts) <= 1) & ((counts > 1) == (needed_counts > 1))
        return grids[np.where(is_allowed, errors, np.inf).argmin(1)]

    def _fit_slices(self, sizes: np.ndarray, grids: np.ndarray) -> np.ndarray:
        cell_sizes, group_size = np.maximum(np.rint(sizes / grids), 1), self.patch_size * self.merge_size
        ratios = cell_sizes[:, 1:] / cell_sizes[:, :1]
        heights = np.trunc(self.resolution / np.sqrt(ratios))
        group_counts = np.rint(np.concatenate((heights, np.trunc(heights * ratios)), 1) / group_size)
        return np.maximum(group_counts, 1).astype(np.int64) * group_size


@functools.lru_cache(maxsize=16)
def _list_candidates(max_slice_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    grids = np.array(list_grids(1, max_slice_count))
    return grids, compute_areas(grids), _compute_log_ratios(grids)


def _compute_log_ratios(sizes: np.ndarray) -> np.ndarray:
    """NumPy's logarithm can differ from `math.log` in the last bit, which decides ties."""
    return np.fromiter(map(math.log, (sizes[:, 1] / sizes[:, 0]).tolist()), np.float64, len(sizes))


def _make_planner(settings: Mapping[str, Any], resampling: Resampling) -> MiniCpmSlices:
    check_choice("downsample_mode", settings["downsample_mode"], tuple(_MERGE_SIZES))
    return MiniCpmSlices(
        parse_count(settings, "scale_resolution", MAX_TILE_SIZE),
        parse_count(settings, "max_slice_nums", MAX_TILES) if settings["slice_mode"] else 1,
        parse_count(settings, "patch_size", MAX_PATCH_SIZE),
        _MERGE_SIZES[settings["downsample_mode"]],
        resampling,
    )


FAMILIES = {
    "minicpm_v": Family(
        {"MiniCPMV4_6ImageProcessor": "minicpmv4_6"},
        {
            "scale_resolution": 448,
            "slice_mode": True,
            "max_slice_nums": 9,
            "patch_size": 14,
            "downsample_mode": "16x",
            "use_image_id": None,  # affects only the text
        },
        _make_planner,
        list_keys=("grids", "num_patches_per_image"),
    )
}
