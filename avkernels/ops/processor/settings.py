"""Validate settings, which have transformers' names, and reduce them to the kernels' parameters."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from avkernels.kernels.reference.normalize import compute_scale_and_shift
from avkernels.kernels.resize_plan import BICUBIC, BILINEAR, LANCZOS, PILLOW_WEIGHT_SIZE, TORCH_WEIGHT_SIZE, ColorParams
from avkernels.ops.processor.families import anyres, gemma, idefics, minicpm, mllama, qwen
from avkernels.ops.processor.planning import Family, Planner, Resampling
from avkernels.ops.processor.values import is_finite, make_setting_error, parse_channel_values
from avkernels.ops.validation import check_choice

FAMILIES: dict[str, Family] = {
    name: family
    for module in (anyres, qwen, gemma, idefics, minicpm, mllama)
    for name, family in module.FAMILIES.items()
}
FAMILY_OF_CLASS = {
    class_name + suffix: name
    for name, family in FAMILIES.items()
    for class_name in family.host_classes
    for suffix in ("", "Pil")
}
# By Pillow's constant, and by torchvision's name.
_FILTER_RADII = {2: BILINEAR, 3: BICUBIC, 1: LANCZOS, "bilinear": BILINEAR, "bicubic": BICUBIC, "lanczos": LANCZOS}
_COMMON_DEFAULTS = {
    "size": None,
    "image_mean": None,
    "image_std": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "do_convert_rgb": True,
    "input_data_format": None,
    "resize_like": "torchvision",
    "transparency": "ignore",
    "resample": "bicubic",
    "do_resize": True,
    "data_format": None,
    # These do not affect transformers' results.
    "default_to_square": None,
    "disable_grouping": None,
    "image_seq_length": None,
}
DEFAULTS = {name: {**_COMMON_DEFAULTS, **family.defaults} for name, family in FAMILIES.items()}


class ProcessorConfig(NamedTuple):
    """The validated settings. Pickles store the fields by position."""

    planner: Planner
    colors: ColorParams
    convert_rgb: bool
    input_data_format: str | None
    transparency: str


Recipe = ProcessorConfig  # the name in pickles of release 0.1.0


def get_filter_radius(resample: Any) -> int | None:
    value = getattr(resample, "value", resample)
    return _FILTER_RADII.get(value) if isinstance(value, int | str | numbers.Integral) else None


def make_config(
    family: str, overrides: Mapping[str, Any], padding_mean: Any, *, may_reorder: bool = True
) -> ProcessorConfig:
    """`padding_mean` is OneVision's padding colour, which transformers takes from the attribute, never from a call."""
    settings = {**DEFAULTS[family], **overrides}
    for name in overrides.keys() - DEFAULTS[family].keys():
        if overrides[name] is not None and (name not in ("do_pad", "do_center_crop") or overrides[name]):
            raise make_setting_error(name, overrides[name], f"{family} has no such setting")
    if not (settings["do_resize"] or FAMILIES[family].can_skip_resize):
        raise make_setting_error("do_resize", settings["do_resize"], f"{family} always resizes")
    if (filter_radius := get_filter_radius(settings["resample"])) is None:
        raise make_setting_error("resample", settings["resample"], "the filter must be bilinear, bicubic or Lanczos")
    if settings["data_format"] not in (None, "channels_first"):
        raise make_setting_error("data_format", settings["data_format"], "it must be channels_first")
    check_choice("resize_like", settings["resize_like"], ("torchvision", "pillow"))
    check_choice("transparency", settings["transparency"], ("ignore", "white", "white_except_rgb"))
    check_choice("input_data_format", settings["input_data_format"], (None, "channels_first", "channels_last"))
    background = _compute_background(padding_mean) if family == "llava_onevision" else (0, 0, 0)
    is_pillow_exact = settings["resize_like"] == "pillow" and family not in anyres.FAMILIES
    weight_size = PILLOW_WEIGHT_SIZE if is_pillow_exact else TORCH_WEIGHT_SIZE
    resampling = Resampling(filter_radius, weight_size, settings["resize_like"], may_reorder)
    return ProcessorConfig(
        FAMILIES[family].make_planner(settings, resampling),
        ColorParams(*_compute_scales_and_shifts(settings), background),
        bool(settings["do_convert_rgb"]),
        settings["input_data_format"],
        settings["transparency"] if settings["do_convert_rgb"] else "ignore",
    )


def _compute_scales_and_shifts(settings: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if not (settings["do_rescale"] or settings["do_normalize"]):
        raise make_setting_error("do_normalize", False, "with do_rescale=False too, the pixels would be uint8")
    factor = settings["rescale_factor"] if settings["do_rescale"] else 1
    if not is_finite(factor):
        raise make_setting_error("rescale_factor", factor, "it must be a finite number")
    means, stds = [0.0] * 3, [1.0] * 3
    if settings["do_normalize"]:
        means, stds = (parse_channel_values(name, settings[name]) for name in ("image_mean", "image_std"))
    if not all(stds):
        raise make_setting_error("image_std", settings["image_std"], "it must not be zero")
    scales, shifts = zip(*map(compute_scale_and_shift, means, stds), strict=True)
    return tuple(scale * 255 * float(factor) for scale in scales), shifts


def _compute_background(mean: Any) -> tuple[int, ...]:
    """Truncate `mean * 255` in the precision of `mean`, as transformers does."""
    means = parse_channel_values("image_mean", mean)
    if not all(0 <= value <= 1 for value in means):
        raise make_setting_error("image_mean", mean, "it is also the colour of the padding, so it must be from 0 to 1")
    values: list[Any] = [mean] if isinstance(mean, numbers.Real) else list(mean)
    return tuple(int(value * 255) for value in values * (3 // len(values)))
