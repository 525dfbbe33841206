"""Idefics3 and SmolVLM: a resize to the longest edge, one to whole tiles, and a thumbnail of the second result.

Each resize rounds to uint8, so each is a stage.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.ops.processor import planning
from avkernels.ops.processor.planning import BatchPlan, Family, Resampling, compute_areas, split_samples
from avkernels.ops.processor.values import MAX_TILE_SIZE, make_setting_error, parse_edges
from avkernels.ops.validation import check_choice

MAX_LONGEST_EDGE = 4096


class IdeficsTiles(NamedTuple):
    """`longest_edge` is None for no first resize."""

    longest_edge: int | None
    tile_size: int
    splits_images: bool
    returns_grids: bool
    mask_dtype: torch.dtype
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        stages, tile_size, grids = [], self.tile_size, np.zeros_like(sizes)
        if self.longest_edge is not None:
            scaled_sizes = _scale_to_long_sides(sizes, self.longest_edge)
            scaled_sizes += scaled_sizes & _find_short_sides(sizes)  # up to an even number
            stages.append(planning.make_intermediate_stage(sizes, np.maximum(scaled_sizes, 1), self.resampling))
            sizes = stages[-1].jobs["resized_size"]
        if self.splits_images:
            grids = -(
                -_scale_to_long_sides(sizes, -(-sizes.max(1, keepdims=True) // tile_size) * tile_size) // tile_size
            )
            planning.check_sizes(grids.all(1), sizes, "that is too thin to split")
            stages.append(planning.make_intermediate_stage(sizes, grids * tile_size, self.resampling))
            sizes = grids * tile_size
            grids *= compute_areas(grids)[:, None] > 1
        jobs = planning.make_jobs(sizes, np.arange(len(sizes)).repeat(2))  # the grid, then the thumbnail
        jobs["resized_size"][::2], jobs["canvas_size"][::2] = sizes, grids * tile_size
        jobs["resized_size"][1::2] = jobs["canvas_size"][1::2] = tile_size
        target = planning.set_tile_layout(jobs, tile_size)

        samples = np.arange(len(sample_sizes)).repeat(sample_sizes).repeat(2)
        tile_counts = compute_areas(jobs["canvas_size"]) // tile_size**2
        sample_tile_counts = np.bincount(samples, tile_counts, len(sample_sizes)).astype(np.int64)
        is_used = np.arange(sample_tile_counts.max()) < sample_tile_counts[:, None]
        offsets = np.flatnonzero(is_used)[tile_counts.cumsum() - tile_counts] * (3 * tile_size**2)
        jobs = planning.pad_to_offsets(jobs, offsets, is_used.size * 3 * tile_size**2)

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            mask = planning.stack_on_device(is_used, values.device).to(self.mask_dtype)
            outputs: dict[str, Any] = {
                "pixel_values": values.view(*is_used.shape, 3, tile_size, tile_size),
                "pixel_attention_mask": mask[..., None, None].expand(-1, -1, tile_size, tile_size).contiguous(),
            }
            if self.returns_grids:
                outputs["rows"], outputs["cols"] = (split_samples(counts, sample_sizes) for counts in grids.T.tolist())
            return outputs

        return BatchPlan((*stages, planning.make_stage(jobs, target, self.resampling)), make_outputs)


def _find_short_sides(sizes: np.ndarray) -> np.ndarray:
    """The height of a square counts as its short side."""
    return (sizes[:, :1] <= sizes[:, 1:]) == (True, False)


def _scale_to_long_sides(sizes: np.ndarray, long_sides: Any) -> np.ndarray:
    """Keep each aspect ratio, and round the short side down."""
    ratios = sizes[:, 1:] / sizes[:, :1]
    short_sides = np.concatenate((long_sides / ratios, long_sides * ratios), 1).astype(np.int64)
    return np.where(_find_short_sides(sizes), short_sides, long_sides)


def _make_planner(settings: Mapping[str, Any], resampling: Resampling) -> IdeficsTiles:
    if not settings["do_pad"]:
        raise make_setting_error("do_pad", settings["do_pad"], "samples are always padded to the same number of tiles")
    check_choice("mask_dtype", settings["mask_dtype"], (torch.int64, torch.float32))
    return IdeficsTiles(
        parse_edges(settings, "size", ("longest_edge",), MAX_LONGEST_EDGE)[0] if settings["do_resize"] else None,
        parse_edges(settings, "max_image_size", ("longest_edge",), MAX_TILE_SIZE)[0],
        bool(settings["do_image_splitting"]),
        bool(settings["return_row_col_info"]),
        settings["mask_dtype"],
        resampling,
    )


FAMILIES = {
    "idefics3": Family(
        {"Idefics3ImageProcessor": "idefics3", "SmolVLMImageProcessor": "smolvlm"},
        {
            "resample": "lanczos",
            "max_image_size": {"longest_edge": 364},
            "do_image_splitting": True,
            "do_pad": True,
            "return_row_col_info": False,
            "mask_dtype": torch.int64,
        },
        _make_planner,
        can_skip_resize=True,
        is_nested=True,
        device_keys=("pixel_attention_mask",),
        list_keys=("rows", "cols"),
    )
}
