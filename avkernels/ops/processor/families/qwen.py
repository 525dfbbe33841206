"""Qwen2-VL and its successors: one resize to whole groups of patches, and a row of `pixel_values` for each patch.

A row is (3, temporal_patch_size, patch_size, patch_size), and the merge_size x merge_size rows of a group are adjacent.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.kernels.resize_plan import TargetFormat, make_matrix
from avkernels.ops.processor import planning
from avkernels.ops.processor.planning import BatchPlan, Family, Resampling, check_sizes, make_size_error
from avkernels.ops.processor.values import MAX_PATCH_SIZE, parse_count, parse_edges

MAX_ASPECT_RATIO = 200
MAX_GROUP_SIZE = 64  # for merge_size and temporal_patch_size
MAX_PIXEL_BOUND = 1 << 40


class PatchShape(NamedTuple):
    size: int
    merge_size: int
    frame_count: int

    @property
    def group_size(self) -> int:
        return self.size * self.merge_size

    @property
    def row_length(self) -> int:
        return 3 * self.frame_count * self.size**2

    def make_jobs(self, sizes: np.ndarray, resized_sizes: np.ndarray) -> np.ndarray:
        jobs = planning.make_jobs(sizes, None, _make_template(self))
        jobs["resized_size"] = jobs["canvas_size"] = resized_sizes
        jobs["tile_stride"][:, 0] = resized_sizes[:, 1] * (self.merge_size * self.row_length // self.size)
        return jobs

    def make_format(self, copy_count: int, group_length: int) -> TargetFormat:
        vector_width = planning.get_vector_width(self.size)
        return TargetFormat(self.row_length // 3, vector_width, copy_count, self.size**2, group_length, self.size)

    def make_outputs(self, values: Tensor, frame_groups: Any, resized_sizes: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the rows, and the (time, height, width) of each grid of patches."""
        grids = np.empty((len(resized_sizes), 3), np.int64)
        grids[:, 0], grids[:, 1:] = frame_groups, resized_sizes // self.size
        return values.view(-1, self.row_length), torch.from_numpy(grids)


@functools.lru_cache(maxsize=16)
def _make_template(patch: PatchShape) -> np.ndarray:
    group_row_length = patch.merge_size * patch.row_length
    return planning.make_job(
        tile_size=patch.group_size,
        tile_stride=patch.merge_size * group_row_length,
        patch_size=patch.size,
        patch_stride=(group_row_length, patch.row_length),
        pixel_stride=(patch.size, 1),
    )


class ImagePatches(NamedTuple):
    """`pixel_bounds` are the minimum and maximum area, or None for no resize. An image fills each frame of its rows."""

    patch: PatchShape
    pixel_bounds: tuple[int, ...] | None
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        patch, resized_sizes = self.patch, self._select_sizes(sizes)
        jobs = patch.make_jobs(sizes, resized_sizes)

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            rows, grids = patch.make_outputs(values, 1, resized_sizes)
            return {"pixel_values": rows, "image_grid_thw": grids}

        stage = planning.make_stage(jobs, patch.make_format(patch.frame_count, 1), self.resampling)
        return BatchPlan((stage,), make_outputs)

    def _select_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """Round to whole groups, and scale an image whose area would then leave `pixel_bounds`."""
        side = self.patch.group_size
        if self.pixel_bounds is None:
            reason = f"with do_resize=False its sides must be multiples of patch_size * merge_size, {side}"
            check_sizes(sizes % side == 0, sizes, reason)
            return sizes
        min_pixels, max_pixels = self.pixel_bounds
        resized_sizes: list[int] = []
        for index, (height, width) in enumerate(sizes.tolist()):
            if height > MAX_ASPECT_RATIO * width or width > MAX_ASPECT_RATIO * height:
                reason = f"its aspect ratio exceeds the limit of {MAX_ASPECT_RATIO}"
                raise make_size_error(index, height, width, reason=reason)
            rows, columns = round(height / side), round(width / side)
            if (area := rows * columns * side * side) > max_pixels:
                divisor = math.sqrt(height * width / max_pixels)
                rows, columns = int(height / divisor / side) or 1, int(width / divisor / side) or 1
            elif area < min_pixels:
                factor = math.sqrt(min_pixels / (height * width))
                rows, columns = math.ceil(height * factor / side), math.ceil(width * factor / side)
            resized_sizes += rows * side, columns * side
        return make_matrix(resized_sizes, 2)


class VideoPatches(NamedTuple):
    """A sample is one video, whose last frame is repeated to fill its rows. Its size is its number of frames.

    `resized_sizes` has the height and width of each video in turn, in whole groups of patches.
    """

    patch: PatchShape
    resized_sizes: tuple[int, ...]
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        patch, resized_sizes = self.patch, make_matrix(self.resized_sizes, 2)
        frame_groups = [-(-count // patch.frame_count) for count in sample_sizes]
        jobs = patch.make_jobs(sizes, resized_sizes)
        jobs["frame_count"] = [count * patch.frame_count for count in frame_groups]
        jobs["last_source_frame"] = [count - 1 for count in sample_sizes]

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            rows, grids = patch.make_outputs(values, frame_groups, resized_sizes)
            return {"pixel_values_videos": rows, "video_grid_thw": grids}

        stage = planning.make_stage(jobs, patch.make_format(1, patch.frame_count), self.resampling)
        return BatchPlan((stage,), make_outputs)


def _make_planner(settings: Mapping[str, Any], resampling: Resampling) -> ImagePatches:
    patch = PatchShape(
        parse_count(settings, "patch_size", MAX_PATCH_SIZE),
        parse_count(settings, "merge_size", MAX_GROUP_SIZE),
        parse_count(settings, "temporal_patch_size", MAX_GROUP_SIZE),
    )
    if not settings["do_resize"]:
        return ImagePatches(patch, None, resampling)
    bounds = parse_edges(settings, "size", ("shortest_edge", "longest_edge"), MAX_PIXEL_BOUND)
    for index, name in enumerate(("min_pixels", "max_pixels")):
        if settings[name] is not None:
            bounds[index] = parse_count(settings, name, MAX_PIXEL_BOUND)
    return ImagePatches(patch, tuple(bounds), resampling)


FAMILIES = {
    "qwen2_vl": Family(
        {"Qwen2VLImageProcessor": "qwen2_vl"},
        {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": None, "max_pixels": None},
        _make_planner,
        can_skip_resize=True,
    )
}
