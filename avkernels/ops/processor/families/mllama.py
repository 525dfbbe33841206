"""Mllama: each image in the top left corner of a black canvas, with padding to a fixed number of tiles."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from avkernels.ops.processor import planning
from avkernels.ops.processor.families.anyres import list_grids
from avkernels.ops.processor.planning import BatchPlan, Family, Resampling, compute_areas
from avkernels.ops.processor.values import MAX_TILES, make_setting_error, parse_count, parse_tile_size


class MllamaTiles(NamedTuple):
    tile_size: int
    max_tile_count: int
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        tile_size, (grids, grid_ids) = self.tile_size, _list_candidates(self.max_tile_count)
        selected = _select_canvases(sizes, grids * tile_size)
        jobs = planning.make_jobs(sizes)
        jobs["canvas_size"] = grids[selected] * tile_size
        jobs["resized_size"] = _fit_sizes(sizes, np.minimum(np.maximum(sizes, tile_size), jobs["canvas_size"]))
        target, image_elements = planning.set_tile_layout(jobs, tile_size), 3 * self.max_tile_count * tile_size**2
        is_used = np.arange(max(sample_sizes)) < np.array(sample_sizes)[:, None]
        jobs = planning.pad_to_offsets(jobs, np.flatnonzero(is_used) * image_elements, is_used.size * image_elements)

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            tile_counts = compute_areas(grids)[selected]
            ids, padded_counts = np.zeros(is_used.shape, np.int64), np.ones(is_used.shape, np.int64)
            ids[is_used], padded_counts[is_used] = grid_ids[selected], tile_counts
            mask = np.arange(self.max_tile_count) < padded_counts[..., None]
            return {
                "pixel_values": values.view(*mask.shape, 3, tile_size, tile_size),
                "aspect_ratio_ids": planning.stack_on_device(ids, values.device),
                "aspect_ratio_mask": planning.stack_on_device(mask, values.device),
                "num_tiles": planning.split_samples(tile_counts.tolist(), sample_sizes),
            }

        return BatchPlan((planning.make_stage(jobs, target, self.resampling),), make_outputs)


@functools.lru_cache(maxsize=16)
def _list_candidates(max_tile_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the grids by tile count and then rows, and their ids, which count from 1 by rows and then columns."""
    grids = np.array(sorted(list_grids(1, max_tile_count)))
    order = compute_areas(grids).argsort(kind="stable")
    return grids[order], order + 1


def _select_canvases(sizes: np.ndarray, canvas_sizes: np.ndarray) -> np.ndarray:
    """Return the index of the first canvas with the least enlargement or, if none holds the image, least reduction."""
    scales = np.minimum(canvas_sizes[:, 0] / sizes[:, :1], canvas_sizes[:, 1] / sizes[:, 1:])
    holds_image = scales >= 1
    return np.where(holds_image.any(1), np.where(holds_image, scales, np.inf).argmin(1), scales.argmax(1))


def _fit_sizes(sizes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """One side reaches its bound, the height if both could, and the other is rounded down."""
    scales = bounds / sizes
    scaled_sizes = np.minimum(np.maximum((sizes * scales[:, ::-1]).astype(np.int64), 1), bounds)
    return np.where((scales[:, 1:] < scales[:, :1]) == (True, False), scaled_sizes, bounds)


def _make_planner(settings: Mapping[str, Any], resampling: Resampling) -> MllamaTiles:
    if not settings["do_pad"]:
        raise make_setting_error("do_pad", settings["do_pad"], "images are always padded to max_image_tiles")
    tile_size = parse_tile_size(settings, "size")
    return MllamaTiles(tile_size, parse_count(settings, "max_image_tiles", MAX_TILES), resampling)


FAMILIES = {
    "mllama": Family(
        {"MllamaImageProcessor": "mllama"},
        {"resample": "bilinear", "max_image_tiles": 4, "do_pad": True},
        _make_planner,
        is_nested=True,
        device_keys=("aspect_ratio_ids", "aspect_ratio_mask"),
        list_keys=("num_tiles",),
    )
}
