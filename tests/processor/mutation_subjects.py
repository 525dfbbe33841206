"""The processors that tests/integrations/test_mutations.py changes."""

import functools

from PIL import Image
from transformers import BaseImageProcessor

from tests.integrations.subject import Subject
from tests.processor.stock import ALL_MODELS, FAMILIES, make_noise, make_stock_processor
from tests.processor.test_accelerate import make_combined_processor
from tests.processor.test_videos import VIDEO_MODELS, make_video, make_video_processor

_IMAGES = [Image.fromarray(make_noise(9, 20)), Image.fromarray(make_noise(30, 14)).convert("L"), make_noise(17, 16)]


def run_image_processor(processor):
    return dict(processor([_IMAGES[:1], _IMAGES[1:]], return_tensors="pt"))


def run_past_preprocess(processor):
    """As a subclass with its own `preprocess` does."""
    outputs = BaseImageProcessor.preprocess(processor, [_IMAGES[:1], _IMAGES[1:]], return_tensors="pt")
    return run_image_processor(processor) | {"inner": outputs["pixel_values"]}


def run_video_processor(processor):
    return dict(processor([make_video(5, 9, 20), make_video(2, 30, 14)], return_tensors="pt"))


def run_internvl_processor(processor):
    return dict(processor(**make_combined_processor("internvl", "torchvision")[1]))


SUBJECTS = {
    f"{family}-{library}": Subject(
        functools.partial(make_stock_processor, family, library, 8),
        run_image_processor if family == "llava_onevision" else run_past_preprocess,
        tolerance,
    )
    for family in ALL_MODELS
    for library, tolerance in (("torchvision", 1e-5), ("pil", 0.016 if family in FAMILIES else 1e-5))  # 2 levels
}
SUBJECTS["internvl-combined"] = Subject(
    lambda: make_combined_processor("internvl", "torchvision")[0], run_internvl_processor
)
SUBJECTS |= {
    f"{model}-video": Subject(functools.partial(make_video_processor, model), run_video_processor, 1e-5)
    for model in VIDEO_MODELS
}
