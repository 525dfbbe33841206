"""Grids and sizes against transformers' own planning, on far more sizes than could be resized."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch

from avkernels import AnyResProcessor
from avkernels.ops.processor.planning import plan_batch
from tests.processor.stock import NEEDS_TORCHVISION, get_stock_class, make_stock_processor

_RANDOM = random.Random(0)
_TIES = [1, 3, 168, 224, 335, 336, 337, 384, 448, 672, 768, 896, 1008, 1344, 2304, 10_000]
SIZES = [*itertools.product(_TIES, _TIES), *((_RANDOM.randint(1, 3000), _RANDOM.randint(1, 3000)) for _ in range(3000))]


def plan_sizes(processor, sizes=SIZES):
    return plan_batch(
        AnyResProcessor.from_processor(processor)._config.planner, tuple(itertools.chain(*sizes)), (1,) * len(sizes)
    )


def list_job_sizes(processor, field, sizes=SIZES, stage=-1):
    return list(map(tuple, plan_sizes(processor, sizes).stages[stage].jobs[field].tolist()))


def make_empty_batch(size):
    """transformers' resize methods give its new size without computing anything."""
    return torch.empty(0, 3, *size, dtype=torch.uint8)


@pytest.mark.parametrize(("family", "tile"), [("llava_next", 336), ("llava_onevision", 384)])
def test_llava(family, tile):
    processor = make_stock_processor(family, tile=tile)
    from transformers.image_processing_utils import get_patch_output_size, select_best_resolution

    for size, job in zip(SIZES, plan_sizes(processor).stages[0].jobs[1::2], strict=True):
        canvas = select_best_resolution(size, processor.image_grid_pinpoints)
        assert tuple(job["canvas_size"]) == canvas
        image = np.broadcast_to(0, (3, *size))
        assert tuple(job["resized_size"]) == get_patch_output_size(image, canvas, "channels_first")


@pytest.mark.parametrize(("min_patches", "max_patches"), [(1, 12), (4, 6), (1, 1)])
def test_internvl(min_patches, max_patches):
    processor = make_stock_processor("internvl", tile=448, min_patches=min_patches, max_patches=max_patches)
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

    jobs = plan_sizes(processor).stages[0].jobs.reshape(-1, 2)
    for size, grids in zip(SIZES, jobs["canvas_size"] // 448, strict=True):
        assert tuple(grids[0, ::-1]) == get_optimal_tiled_canvas(size, (448, 448), min_patches, max_patches)
        assert grids.prod(1).sum() == processor.get_number_of_image_patches(*size)


@pytest.mark.parametrize(
    ("patch_size", "bounds"), [(14, (3136, 1003520)), (16, (65536, 16777216)), (14, (200704,) * 2)]
)
def test_qwen(patch_size, bounds):
    processor = make_stock_processor("qwen2_vl", patch_size=patch_size, min_pixels=bounds[0], max_pixels=bounds[1])
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    sizes = [size for size in SIZES if max(size) <= 200 * min(size)]
    expected = [smart_resize(*size, 2 * patch_size, *bounds) for size in sizes]
    assert list_job_sizes(processor, "canvas_size", sizes) == expected


@pytest.mark.parametrize(("min_size", "max_count", "min_ratio"), [(256, 4, 1.2), (100, 7, 1.0), (336, 1, 2.0)])
def test_gemma3(min_size, max_count, min_ratio):
    settings = {
        "pan_and_scan_min_crop_size": min_size,
        "pan_and_scan_max_num_crops": max_count,
        "pan_and_scan_min_ratio_to_activate": min_ratio,
    }
    processor, expected = make_stock_processor("gemma3", **settings), []
    for size in SIZES:
        crops = processor.pan_and_scan(np.broadcast_to(0, (3, *size)), **settings)
        expected += [size, *(crop.shape[1:] for crop in crops)]
    assert list_job_sizes(processor, "padded_size") == expected


@pytest.mark.parametrize("token_count", [70, 280, 1120])
def test_gemma4(token_count):
    processor = get_stock_class("gemma4", "pil")(max_soft_tokens=token_count)
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    expected = [get_aspect_ratio_preserving_size(*size, 16, 9 * token_count, 3) for size in SIZES]
    assert list_job_sizes(processor, "canvas_size") == expected


@NEEDS_TORCHVISION
@pytest.mark.parametrize(("edge", "tile"), [(1456, 364), (1536, 384), (1001, 512)])
def test_idefics3(edge, tile):
    settings = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": tile}}
    processor = make_stock_processor("idefics3", "torchvision", **settings)
    scaled = [processor.resize(make_empty_batch(size), processor.size) for size in SIZES]
    assert list_job_sizes(processor, "resized_size", stage=0) == [batch.shape[2:] for batch in scaled]
    expected = [processor.resize_for_vision_encoder(batch, tile).shape[2:] for batch in scaled]
    assert list_job_sizes(processor, "resized_size", stage=1) == expected


@pytest.mark.parametrize(("max_count", "mode"), [(9, "16x"), (36, "4x"), (2, "16x")])
def test_minicpm(max_count, mode):
    processor, expected = get_stock_class("minicpm_v", "pil")(max_slice_nums=max_count, downsample_mode=mode), []
    takes_mode = "downsample_mode" in inspect.signature(processor.find_best_resize).parameters
    arguments = (448, 14, mode) if takes_mode else (448, 14)
    sizes = SIZES[:600]  # one call's strip of patches is limited to 2**31 elements a channel
    for size in sizes:
        grid = processor.get_sliced_grid(size, max_count, 448)
        expected.append(processor.find_best_resize(size, *arguments, allow_upscale=grid is None))
        expected.append(processor.get_refine_size(size, grid, *arguments, allow_upscale=True) if grid else (0, 0))
    assert list_job_sizes(processor, "canvas_size", sizes) == expected


@pytest.mark.parametrize(("tile", "max_count"), [(560, 4), (448, 9)])
def test_mllama(tile, max_count):
    processor = make_stock_processor("mllama", tile=tile, max_image_tiles=max_count)
    from transformers.models.mllama import image_processing_pil_mllama as stock

    canvases = [stock.get_optimal_tiled_canvas(*size, max_count, tile) for size in SIZES]
    assert list_job_sizes(processor, "canvas_size") == canvases
    fitted_sizes = [
        stock.get_image_size_fit_to_canvas(*size, *canvas, tile) for size, canvas in zip(SIZES, canvases, strict=True)
    ]
    assert list_job_sizes(processor, "resized_size") == fitted_sizes
