"""Gemma 3, which resizes an image and its pan-and-scan crops to squares, and Gemma 4, which cuts it into patches."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avkernels.kernels.resize_plan import TargetFormat, make_matrix
from avkernels.ops.processor import planning
from avkernels.ops.processor.inputs import MAX_PIXELS
from avkernels.ops.processor.planning import BatchPlan, Family, Resampling, check_sizes, compute_areas
from avkernels.ops.processor.values import (
    MAX_PATCH_SIZE,
    MAX_TILES,
    is_finite,
    make_setting_error,
    parse_count,
    parse_tile_size,
)

SOFT_TOKEN_COUNTS = (70, 140, 280, 560, 1120)
MAX_POOLING_SIZE = 16


class PanAndScan(NamedTuple):
    min_crop_size: int
    max_crop_count: int
    min_aspect_ratio: float

    def list_crops(self, index: int, height: int, width: int) -> list[tuple[int, ...]]:
        """Return (index, pad_before, padded_size) of each crop along the longer side. The last may be shorter."""
        short_side, long_side = (height, width) if height <= width else (width, height)
        if (ratio := long_side / short_side) < self.min_aspect_ratio:
            return []
        count = min(max(min(int(ratio + 0.5), long_side // self.min_crop_size), 2), self.max_crop_count)
        if min(length := -(-long_side // count), short_side) < self.min_crop_size:
            return []
        if (count - 1) * length >= long_side:
            raise planning.make_size_error(index, height, width, reason="its last pan-and-scan crop would be empty")
        if height <= width:
            return [(index, 0, -left, height, min(length, width - left)) for left in range(0, width, length)]
        return [(index, -top, 0, min(length, height - top), width) for top in range(0, height, length)]


@functools.lru_cache(maxsize=16)
def _make_square_template(tile_size: int) -> tuple[np.ndarray, TargetFormat]:
    job = planning.make_job(resized_size=tile_size, canvas_size=tile_size)
    return job, planning.set_tile_layout(job, tile_size)


class Gemma3Squares(NamedTuple):
    tile_size: int
    pan_and_scan: PanAndScan | None
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        (template, target), crop_counts = _make_square_template(self.tile_size), [0] * len(sizes)
        if self.pan_and_scan is None:
            jobs = planning.make_jobs(sizes, None, template)
        else:
            rows: list[int] = []
            for index, (height, width) in enumerate(sizes.tolist()):
                crops = self.pan_and_scan.list_crops(index, height, width)
                rows += index, 0, 0, height, width
                for crop in crops:
                    rows += crop
                crop_counts[index] = len(crops)
            fields = make_matrix(rows, 5)
            jobs = planning.make_jobs(sizes, fields[:, 0], template)
            jobs["pad_before"], jobs["padded_size"] = fields[:, 1:3], fields[:, 3:]

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            tiles = values.view(-1, 3, self.tile_size, self.tile_size)
            crop_count_output = planning.convert_integers(crop_counts, stack)
            return {"pixel_values": tiles if stack else list(tiles), "num_crops": crop_count_output}

        return BatchPlan((planning.make_stage(jobs, target, self.resampling),), make_outputs)


class Gemma4Patches(NamedTuple):
    """A token pools pooling_size x pooling_size patches. A patch is a row of (patch_size, patch_size, 3) elements."""

    patch_size: int
    pooling_size: int
    max_token_count: int
    resampling: Resampling

    def plan_batch(self, sizes: np.ndarray, sample_sizes: tuple[int, ...]) -> BatchPlan:
        token_grids, patch_size = self._select_token_grids(sizes), self.patch_size
        token_counts, grids = compute_areas(token_grids), token_grids * self.pooling_size
        check_sizes(token_counts <= self.max_token_count, sizes, "it would take more than max_soft_tokens tokens")
        jobs, row_count, row_length = (
            planning.make_jobs(sizes),
            self.max_token_count * self.pooling_size**2,
            3 * patch_size**2,
        )
        jobs["resized_size"] = jobs["canvas_size"] = grids * patch_size
        planning.set_tile_layout(jobs, patch_size)
        jobs["pixel_stride"], jobs["zero_count"] = (3 * patch_size, 3), (row_count - compute_areas(grids)) * row_length

        def make_outputs(values: Tensor, stack: bool) -> dict[str, Any]:
            positions = [_make_position_ids(row_count, *grid) for grid in grids.tolist()]
            return {
                "pixel_values": values.view(-1, row_count, row_length),
                "image_position_ids": planning.stack_on_device(positions, values.device, torch.int16).long(),
                "num_soft_tokens_per_image": planning.convert_integers(token_counts, stack),
            }

        target = TargetFormat(1, 1 if patch_size % 4 else 4)
        return BatchPlan((planning.make_stage(jobs, target, self.resampling),), make_outputs)

    def _select_token_grids(self, sizes: np.ndarray) -> np.ndarray:
        """Scale each image to the token budget, and round down. A thinner image than one token takes one line."""
        side = self.patch_size * self.pooling_size
        scales = np.sqrt(self.max_token_count * side**2 / compute_areas(sizes))[:, None]
        grids = (scales * sizes / side).astype(np.int64)
        if np.count_nonzero(grids) == grids.size:
            return grids
        return np.where(grids.all(1, keepdims=True), grids, (sizes // sizes[:, ::-1]).clip(1, self.max_token_count))


@functools.lru_cache(maxsize=256)
def _make_position_ids(row_count: int, height: int, width: int) -> np.ndarray:
    """Return the (column, row) of each patch, and -1 for padding. int16 holds 1120 tokens of 16 patches in a line."""
    positions = np.full((row_count, 2), -1, np.int16)
    positions[: height * width] = np.indices((height, width))[::-1].reshape(2, -1).T
    return positions


def _make_gemma3_planner(settings: Mapping[str, Any], resampling: Resampling) -> Gemma3Squares:
    pan_and_scan = None
    if settings["do_pan_and_scan"]:
        if not is_finite(ratio := settings["pan_and_scan_min_ratio_to_activate"]):
            raise make_setting_error("pan_and_scan_min_ratio_to_activate", ratio, "it must be a finite number")
        pan_and_scan = PanAndScan(
            parse_count(settings, "pan_and_scan_min_crop_size", MAX_PIXELS),
            parse_count(settings, "pan_and_scan_max_num_crops", MAX_TILES),
            float(ratio),
        )
    return Gemma3Squares(parse_tile_size(settings, "size"), pan_and_scan, resampling)


def _make_gemma4_planner(settings: Mapping[str, Any], resampling: Resampling) -> Gemma4Patches:
    if (token_count := settings["max_soft_tokens"]) not in SOFT_TOKEN_COUNTS:
        raise make_setting_error("max_soft_tokens", token_count, f"it must be one of {SOFT_TOKEN_COUNTS}")
    patch_size = parse_count(settings, "patch_size", MAX_PATCH_SIZE)
    pooling_size = parse_count(settings, "pooling_kernel_size", MAX_POOLING_SIZE)
    return Gemma4Patches(patch_size, pooling_size, int(token_count), resampling)


FAMILIES = {
    "gemma3": Family(
        {"Gemma3ImageProcessor": "gemma3"},
        {
            "resample": "bilinear",
            "do_pan_and_scan": False,
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
        _make_gemma3_planner,
    ),
    "gemma4": Family(
        {"Gemma4ImageProcessor": "gemma4"},
        {"do_normalize": False, "patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280},
        _make_gemma4_planner,
        device_keys=("image_position_ids",),
    ),
}
