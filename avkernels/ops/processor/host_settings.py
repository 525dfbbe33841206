"""Read the settings of a transformers processor, with those that describe the installed release's behaviour."""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from avkernels.kernels.resize_plan import LANCZOS
from avkernels.ops.processor.families.idefics import MAX_LONGEST_EDGE
from avkernels.ops.processor.settings import FAMILY_OF_CLASS, get_filter_radius


def read_settings(processor: Any) -> tuple[str, dict[str, Any]]:
    """Return the family and the settings of a transformers image processor."""
    classes = type(processor).__mro__
    host_classes = [
        cls for cls in classes if cls.__module__.startswith("transformers.") and cls.__name__ in FAMILY_OF_CLASS
    ]
    if not host_classes or not hasattr(processor, "backend"):
        hint = "; pass its image_processor" if hasattr(processor, "image_processor") else ""
        raise TypeError(
            f"processor must be one of {', '.join(FAMILY_OF_CLASS)} from transformers 5; "
            f"got {type(processor).__name__}{hint}"
        )
    for owner in (*classes[: classes.index(host_classes[0])], processor):
        for name, value in vars(owner).items():
            if callable(value) and name not in ("__init__", "valid_kwargs") and hasattr(host_classes[0], name):
                raise ValueError(f"processor has its own {name}, which AnyResProcessor would not run")
    family, settings = FAMILY_OF_CLASS[host_classes[0].__name__], get_host_settings(processor)
    if family == "qwen2_vl":  # releases differ in how min_pixels and max_pixels change size
        settings = processor._standardize_kwargs(**settings)
    settings.pop("return_tensors", None)  # an argument of each call
    settings = translate_settings(host_classes[-1], processor.backend, settings)
    return family, settings | detect_release_settings(host_classes[-1])


def get_host_settings(processor: Any) -> dict[str, Any]:
    """Return the attributes that a transformers processor uses as defaults for its keyword arguments."""
    return {name: getattr(processor, name, None) for name in processor.valid_kwargs.__annotations__}


def get_size_limit(host_class: Any) -> Any:
    return vars(sys.modules[host_class.__module__]).get("MAX_IMAGE_SIZE", MAX_LONGEST_EDGE)


def translate_settings(host_class: Any, backend: str, host_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that give what `host_class` computes on a CPU for `host_settings`."""
    settings = {**host_settings, "resize_like": "pillow" if backend == "pil" else "torchvision"}
    if backend != "pil" and get_filter_radius(settings.get("resample")) == LANCZOS and not _has_lanczos():
        settings["resample"] = 3
    if settings.get("downsample_mode") == "4x" and not _uses_downsample_mode(host_class):
        settings["downsample_mode"] = "16x"
    if (limit := get_size_limit(host_class)) != MAX_LONGEST_EDGE:
        raise ValueError(f"{host_class.__module__}.MAX_IMAGE_SIZE must be {MAX_LONGEST_EDGE}; got {limit!r}")
    return settings


@functools.cache
def detect_release_settings(host_class: Any) -> dict[str, Any]:
    """Return the settings that differ between releases of transformers, by processing tiny images."""
    from PIL import Image

    processor, keyed_image = host_class(), Image.new("RGB", (2, 2))
    keyed_image.info["transparency"] = (0, 0, 0)
    whitens_alpha, whitens_key = (
        processor.process_image(image, do_convert_rgb=True).any() for image in (Image.new("RGBA", (2, 2)), keyed_image)
    )
    settings: dict[str, Any] = {
        "transparency": "white" if whitens_key else "white_except_rgb" if whitens_alpha else "ignore"
    }
    if FAMILY_OF_CLASS[host_class.__name__] == "idefics3":
        edge = {"longest_edge": 2}
        outputs = processor(keyed_image, size=edge, max_image_size=edge, resample=Image.Resampling.BICUBIC)
        settings["mask_dtype"] = torch.as_tensor(outputs["pixel_attention_mask"]).dtype
    return settings


@functools.cache
def _has_lanczos() -> bool:
    """With an older torchvision, transformers substitutes bicubic."""
    import torchvision

    return tuple(map(int, torchvision.__version__.split(".")[:2])) >= (0, 27)


@functools.cache
def _uses_downsample_mode(host_class: Any) -> bool:
    """In transformers 5.17, MiniCPM-V's mode does not change the sizes."""
    return "downsample_mode" in inspect.signature(host_class.find_best_resize).parameters
