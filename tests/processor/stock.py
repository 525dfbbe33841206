"""transformers' processors, test images, and comparisons in uint8 levels."""

import importlib
import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

FAMILIES = ("llava_next", "llava_onevision", "internvl")
_MODELS = {
    "llava_next": ("llava_next", "LlavaNext"),
    "llava_onevision": ("llava_onevision", "LlavaOnevision"),
    "internvl": ("got_ocr2", "GotOcr2"),
    "qwen2_vl": ("qwen2_vl", "Qwen2VL"),
    "gemma3": ("gemma3", "Gemma3"),
    "gemma4": ("gemma4", "Gemma4"),
    "idefics3": ("idefics3", "Idefics3"),
    "smolvlm": ("smolvlm", "SmolVLM"),
    "minicpm_v": ("minicpmv4_6", "MiniCPMV4_6"),
    "mllama": ("mllama", "Mllama"),
}
ALL_MODELS = tuple(_MODELS)
OTHER_MODELS = ALL_MODELS[len(FAMILIES) :]
DEVICE_KEYS = ("image_position_ids", "pixel_attention_mask", "aspect_ratio_ids", "aspect_ratio_mask")
NEEDS_TORCHVISION = pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
LIBRARIES = ("pil", pytest.param("torchvision", marks=NEEDS_TORCHVISION))


def get_stock_class(model, library):
    pytest.importorskip("transformers")
    package, name = _MODELS[model]
    prefix, suffix = ("pil_", "Pil") if library == "pil" else ("", "")
    module = importlib.import_module(f"transformers.models.{package}.image_processing_{prefix}{package}")
    return getattr(module, f"{name}ImageProcessor{suffix}")


def make_stock_processor(model, library="pil", tile=24, **settings):
    """Return the model's processor, with tiles small enough for Triton's interpreter unless `tile` says otherwise."""
    square = {"height": tile, "width": tile}
    grids = [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]
    if model == "llava_next":
        grids = [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]
    pinpoints = [[rows * tile, columns * tile] for rows, columns in grids]
    idefics = {
        "size": {"longest_edge": 2 * tile},
        "max_image_size": {"longest_edge": tile},
        "return_row_col_info": True,
    }
    defaults = {
        "llava_next": {"size": {"shortest_edge": tile}, "crop_size": square, "image_grid_pinpoints": pinpoints},
        "llava_onevision": {"size": square, "image_grid_pinpoints": pinpoints},
        "internvl": {"size": square, "crop_to_patches": True},
        "qwen2_vl": {"size": {"shortest_edge": tile**2, "longest_edge": 3 * tile**2}, "patch_size": tile // 4},
        "gemma3": {
            "size": square,
            "do_pan_and_scan": True,
            "pan_and_scan_min_crop_size": tile // 2,
            "pan_and_scan_max_num_crops": 3,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
        "gemma4": {"patch_size": tile // 6, "pooling_kernel_size": 1, "max_soft_tokens": 70},
        "idefics3": idefics,
        "smolvlm": idefics,
        "minicpm_v": {"scale_resolution": tile, "patch_size": max(tile // 12, 1), "max_slice_nums": 4},
        "mllama": {"size": square},
    }
    return get_stock_class(model, library)(**(defaults[model] | settings))


def make_noise(height, width, seed=0):
    return np.random.default_rng([seed, height, width]).integers(0, 256, (height, width, 3), dtype=np.uint8)


def make_photo(height, width):
    """Return smooth colour gradients with added noise."""
    colors = Image.fromarray(make_noise(6, 7)).resize((width, height), Image.Resampling.BICUBIC)
    return (np.asarray(colors, np.int16) + make_noise(height, width) // 16 - 8).clip(0, 255).astype(np.uint8)


def make_text_page(height, width):
    """Return black text on white, where the filter overshoots and the clamp between the passes has an effect."""
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    draw.fontmode = "1"
    draw.multiline_text(
        (1, 0), ("Sphinx of black quartz, judge my vow. " * (width // 150 + 1) + "\n") * (height // 10 + 1), "black"
    )
    return np.array(image)


def get_level_tolerance(processor):
    """The arithmetic is reproduced exactly, except that the AnyRes families have fewer bits than Pillow's weights."""
    is_anyres = type(processor).__name__.startswith(tuple(_MODELS[family][1] for family in FAMILIES))
    return 2 if is_anyres and processor.backend == "pil" else 0


def measure_level_error(actual, expected, std=(0.26862954, 0.26130258, 0.27577711)):
    assert actual.shape == expected.shape
    levels = 255 * torch.tensor(std, device=actual.device)[:, None, None]
    return ((actual.float() - expected.to(actual.device)) * levels).abs().max().nan_to_num(float("inf")).item()


def assert_same_outputs(actual, expected, processor):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        if not isinstance(value, torch.Tensor):
            assert actual[key] == value, key
            continue
        assert actual[key].dtype == value.dtype, key
        if key.startswith("pixel_values"):
            std = processor.image_std if value.shape[-3:-2] == (3,) else [max(processor.image_std)]
            assert measure_level_error(actual[key], value, std) < get_level_tolerance(processor) + 1e-3
        else:
            assert torch.equal(actual[key].cpu(), value), key
            assert actual[key].is_cpu or key in DEVICE_KEYS
