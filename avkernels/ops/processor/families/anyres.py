"""LLaVA-NeXT, LLaVA-OneVision and InternVL: a grid of square tiles and a thumbnail for each image."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from avkernels.ops.processor import planning
from avkernels.ops.processor.planning import BatchPlan, Family, Resampling, compute_areas, convert_integers
from avkernels.ops.processor.values import MAX_TILES, make_setting_error, parse_count, parse_tile_size

MAX_SQUARE_SIDE = 1 << 15

type Grids = tuple[tuple[int, int], ...]


class Tiling(NamedTuple):
    """`grids` are the candidate (rows, columns), by increasing tile count. Pickles pass five positional fields."""

    family: str
    tile_size: int
    grids: Grids
    pad_tile_counts: bool
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        jobs, tile_size = planning.make_jobs(sizes, np.arange(len(sizes)).repeat(2)), self.tile_size
        jobs["resized_size"] = jobs["canvas_size"] = tile_size
        if self.family == "internvl":
            canvases, thumbnails, grids = jobs[::2], jobs[1::2], _select_internvl_grids(self, sizes)
            canvases["resized_size"] = canvases["canvas_size"] = grids * tile_size
            has_thumbnail = (tile_counts := compute_areas(grids)) > 1
            thumbnails["canvas_size"] = tile_size * has_thumbnail[:, None]
            tile_counts += has_thumbnail
        else:
            thumbnails, canvases, grids = jobs[::2], jobs[1::2], _select_llava_grids(self, sizes)
            canvases["canvas_size"] = canvas_sizes = grids * tile_size
            canvases["resized_size"] = fitted_sizes = _fit_sizes(sizes, canvas_sizes)
            canvases["canvas_offset"], tile_counts = (canvas_sizes - fitted_sizes) // 2, 1 + compute_areas(grids)
        if self.family == "llava_onevision" and len(sample_sizes) != len(sizes):
            is_square = (np.array(sample_sizes) > 1).repeat(sample_sizes)
            _pad_to_squares(thumbnails, is_square)
            canvases["canvas_size"][is_square], tile_counts[is_square] = 0, 1
        if self.pad_tile_counts:
            padding_counts = tile_counts.max() - tile_counts
            canvases["zero_count"], tile_counts = padding_counts * (3 * tile_size**2), tile_counts + padding_counts
        stage = planning.make_stage(jobs, planning.set_tile_layout(jobs, tile_size), self.resampling)
        return BatchPlan((stage,), functools.partial(self._make_outputs, sizes, sample_sizes, tile_counts.tolist()))

    def _make_outputs(
        self, sizes: np.ndarray, sample_sizes: tuple[int, ...], tile_counts: list[int], values: Tensor, stack: bool
    ) -> dict[str, Any]:
        """`pixel_values` is a list, even with `stack`, if LLaVA's images have different tile counts."""
        tile_shape = (3, self.tile_size, self.tile_size)
        if self.family == "internvl":
            tiles = values.view(-1, *tile_shape)
            return {
                "pixel_values": tiles if stack else list(tiles),
                "num_patches": convert_integers(tile_counts, stack),
            }
        outputs: dict[str, Any] = {}
        if stack and min(tile_counts) == max(tile_counts):
            outputs["pixel_values"] = values.view(len(sizes), -1, *tile_shape)
        else:
            outputs["pixel_values"] = list(values.view(-1, *tile_shape).split(tile_counts))
        outputs["image_sizes"] = convert_integers(sizes, stack) if stack else list(map(tuple, sizes.tolist()))
        if self.family == "llava_onevision":
            outputs["batch_num_images"] = convert_integers(sample_sizes, stack)
        return outputs


def _pad_to_squares(thumbnails: np.ndarray, is_square: np.ndarray) -> None:
    sizes = thumbnails["source_size"]
    sides = sizes.max(1, keepdims=True)
    reason = (
        f"in a sample of several images it is padded to a square, whose side exceeds the limit of {MAX_SQUARE_SIDE:,}"
    )
    planning.check_sizes(~is_square | (sides[:, 0] <= MAX_SQUARE_SIDE), sizes, reason)
    thumbnails["padded_size"][is_square] = sides[is_square]
    thumbnails["pad_before"] = (thumbnails["padded_size"] - sizes) // 2


@functools.lru_cache(maxsize=16)
def list_grids(min_tile_count: int, max_tile_count: int) -> Grids:
    return tuple(
        (tile_count // columns, columns)
        for tile_count in range(min_tile_count, max_tile_count + 1)
        for columns in range(1, tile_count + 1)
        if tile_count % columns == 0
    )


@functools.lru_cache(maxsize=16)
def _make_grid_array(grids: Grids) -> np.ndarray:
    return np.array(grids)


def _select_llava_grids(tiling: Tiling, sizes: np.ndarray) -> np.ndarray:
    """Select the first grid that maximises the image's effective resolution."""
    grids, heights, widths = _make_grid_array(tiling.grids), sizes[:, :1], sizes[:, 1:]
    canvas_sizes = grids * tiling.tile_size
    scales = np.minimum(canvas_sizes[:, 0] / heights, canvas_sizes[:, 1] / widths)
    effective_pixels = np.minimum(np.trunc(heights * scales) * np.trunc(widths * scales), heights * widths)
    return grids[effective_pixels.argmax(1)]


def _select_internvl_grids(tiling: Tiling, sizes: np.ndarray) -> np.ndarray:
    """Of the grids nearest in aspect ratio, select the last with under twice the image's area, or else the first."""
    grids, heights, widths = _make_grid_array(tiling.grids), sizes[:, :1], sizes[:, 1:]
    ratio_errors = np.abs(widths / heights - grids[:, 1] / grids[:, 0])
    is_nearest = ratio_errors == ratio_errors.min(1, keepdims=True)
    is_half_filled = 2 * heights * widths > grids[:, 0] * grids[:, 1] * tiling.tile_size**2
    return grids[(is_nearest * (1 + is_half_filled * np.arange(len(grids)))).argmax(1)]


def _fit_sizes(sizes: np.ndarray, canvas_sizes: np.ndarray) -> np.ndarray:
    scales = (canvas_sizes / sizes).min(1, keepdims=True)
    return np.minimum(np.ceil(sizes * scales).astype(np.int64), canvas_sizes)


def _parse_pinpoints(pinpoints: Any, tile_size: int) -> Grids:
    try:
        grids = tuple((int(height // tile_size), int(width // tile_size)) for height, width in pinpoints)
        is_multiple = not any(height % tile_size or width % tile_size for height, width in pinpoints)
    except (TypeError, ValueError):
        grids, is_multiple = (), False
    if not (grids and is_multiple and all(rows > 0 and 0 < rows * columns <= MAX_TILES for rows, columns in grids)):
        reason = f"it must list (height, width) pairs of 1 to {MAX_TILES} whole tiles of size {tile_size}"
        raise make_setting_error("image_grid_pinpoints", pinpoints, reason)
    return tuple(sorted(grids, key=math.prod))


def _parse_patch_range(settings: Mapping[str, Any]) -> Grids:
    if not settings["crop_to_patches"]:
        return ((1, 1),)
    max_count = parse_count(settings, "max_patches", MAX_TILES)
    return list_grids(parse_count(settings, "min_patches", max_count), max_count)


def _make_planner(family: str, settings: Mapping[str, Any], resampling: Resampling) -> Tiling:
    tile_size = parse_tile_size(settings, "size", by_shortest_edge=family != "internvl")
    if settings["crop_size"] is not None and parse_tile_size(settings, "crop_size") != tile_size:
        raise make_setting_error("crop_size", settings["crop_size"], f"it must equal size, {tile_size}")
    if family == "internvl":
        return Tiling(family, tile_size, _parse_patch_range(settings), False, resampling)
    grids = _parse_pinpoints(settings["image_grid_pinpoints"], tile_size)
    return Tiling(family, tile_size, grids, bool(settings["do_pad"]), resampling)


_CROP_DEFAULTS = {"crop_size": None, "do_center_crop": None}  # accepted only with values that have no effect
_LLAVA_DEFAULTS = {**_CROP_DEFAULTS, "image_grid_pinpoints": None, "do_pad": True}
_INTERNVL_DEFAULTS = {**_CROP_DEFAULTS, "crop_to_patches": True, "min_patches": 1, "max_patches": 12}
FAMILIES = {
    name: Family({class_name: package}, defaults, functools.partial(_make_planner, name))
    for name, class_name, package, defaults in (
        ("llava_next", "LlavaNextImageProcessor", "llava_next", _LLAVA_DEFAULTS),
        ("llava_onevision", "LlavaOnevisionImageProcessor", "llava_onevision", _LLAVA_DEFAULTS),
        ("internvl", "GotOcr2ImageProcessor", "got_ocr2", _INTERNVL_DEFAULTS),
    )
}
