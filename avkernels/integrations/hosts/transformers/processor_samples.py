"""The samples on which fused processors are compared with a release of transformers that was never tested."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from avkernels.integrations.registry import Sample
from avkernels.ops.processor.host_settings import get_host_settings
from avkernels.ops.processor.settings import FAMILIES, FAMILY_OF_CLASS

_SQUARE = {"height": 8, "width": 8}
_LLAVA_SETTINGS = {"size": _SQUARE, "crop_size": _SQUARE, "image_grid_pinpoints": [[8, 16], [16, 16], [24, 8]]}
_IDEFICS_SETTINGS = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 8}, "return_row_col_info": True}
_MINICPM_SETTINGS = {"scale_resolution": 12, "patch_size": 1}
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 5,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_SETTINGS: dict[str, tuple[dict[str, Any], ...]] = {
    "llava_next": (_LLAVA_SETTINGS,),
    "llava_onevision": (_LLAVA_SETTINGS,),
    "internvl": ({"size": _SQUARE, "crop_to_patches": True, "max_patches": 4},),
    "qwen2_vl": ({"size": {"shortest_edge": 60, "longest_edge": 200}, "patch_size": 2},),
    "gemma3": ({"size": _SQUARE}, {"size": _SQUARE, "do_pan_and_scan": True, **_PAN_AND_SCAN}),
    "gemma4": ({"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},),
    "idefics3": (_IDEFICS_SETTINGS, {**_IDEFICS_SETTINGS, "do_image_splitting": False}),
    "minicpm_v": (_MINICPM_SETTINGS, {**_MINICPM_SETTINGS, "downsample_mode": "4x", "max_slice_nums": 2}),
    "mllama": ({"size": _SQUARE},),
}


def build_image_samples(host_class: Any, passes_settings: bool = True) -> Iterator[Sample]:
    """Wide, tall and transparent Pillow images and an array, in samples of one image and of two; then tensors."""
    from PIL import Image

    family, rng = FAMILY_OF_CLASS[host_class.__name__], np.random.default_rng(0)
    arrays = [
        rng.integers(0, 256, shape, np.uint8) for shape in ((7, 30, 3), (50, 9, 3), (13, 12, 4), (5, 6), (9, 8, 3))
    ]
    images = [*map(Image.fromarray, arrays[:-1]), arrays[-1]]
    args: tuple[Any, ...] = (images, [1, 1, 1, 2]) if family == "llava_onevision" else (images,)
    if FAMILIES[family].is_nested:
        args = ([images[:2], images[2:3], images[3:]],)
    tensors = [torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1]).permute(2, 0, 1)]
    for settings in _SETTINGS[family]:
        processor = host_class(**settings)
        for each in (args, (tensors, [1, 1])[: len(args)]):
            yield _make_sample(processor, each, get_host_settings(processor) if passes_settings else {})


def build_video_samples(host_class: Any) -> Iterator[Sample]:
    """Even and odd frame counts in both formats, with and without sampling and the cap on each frame's pixels."""
    rng, size = np.random.default_rng(0), {"shortest_edge": 32, "longest_edge": 600}
    arrays = [rng.integers(0, 256, shape, np.uint8) for shape in ((8, 9, 30, 3), (7, 21, 14, 3))]
    tensors = [torch.from_numpy(array).permute(0, 3, 1, 2) for array in arrays]
    sampling = {"fps": 2, "video_metadata": [{"total_num_frames": len(array), "fps": 3.0} for array in arrays]}
    for videos, is_capped in ((arrays, False), (tensors, True)):
        processor = host_class(size=size, patch_size=2, max_video_tokens=8, cap_pixels_per_frame=is_capped)
        yield _make_sample(processor, (videos,), {"do_sample_frames": is_capped, **(sampling if is_capped else {})})


def _make_sample(processor: Any, args: tuple[Any, ...], settings: dict[str, Any]) -> Sample:
    return Sample(processor, lambda method: method(*args, **settings | {"device": "cpu", "return_tensors": "pt"}))
