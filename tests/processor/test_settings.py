"""Settings are honoured as transformers honours them, or raise an error that names them."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from avkernels import AnyResProcessor, explain
from tests.assertions import assert_same_bits
from tests.processor.stock import LIBRARIES, assert_same_outputs, make_noise, make_stock_processor

IMAGES = [Image.fromarray(make_noise(20, 45)), Image.fromarray(make_noise(60, 64))]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("family", "settings", "level"),
    [
        ("llava_next", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.5, 0.5]}, 1 / 127),
        ("llava_next", {"do_normalize": False}, 1 / 255),
        ("llava_next", {"do_rescale": False, "image_std": 2.0}, 0.5),
        ("llava_next", {"rescale_factor": 0.01, "image_std": 1.0}, 0.01),
        ("llava_next", {"image_grid_pinpoints": [[48, 72]]}, 0.015),
        ("llava_onevision", {"image_mean": [0.9, 0.1, 0.5]}, 0.015),
        ("internvl", {"crop_to_patches": False}, 0.015),
        ("internvl", {"min_patches": 3, "max_patches": 4, "size": {"height": 16, "width": 16}}, 0.015),
    ],
)
def test_settings_on_the_processor_and_on_the_call(family, settings, level, library):
    for attributes, kwargs in ((settings, {}), ({}, settings)):
        processor = make_stock_processor(family, library, **attributes)
        expected = processor([IMAGES], return_tensors="pt", **kwargs)["pixel_values"]
        actual = AnyResProcessor.from_processor(processor)([IMAGES], **kwargs)["pixel_values"]
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2.01 * level)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llava_next", "resample", Image.Resampling.NEAREST),
        ("llava_next", "do_resize", False),
        ("llava_next", "crop_size", {"height": 20, "width": 20}),
        ("llava_next", "pad_size", {"height": 20, "width": 20}),
        ("llava_next", "image_grid_pinpoints", [[24, 50]]),
        ("llava_next", "image_grid_pinpoints", []),
        ("llava_next", "data_format", "channels_last"),
        ("llava_next", "input_data_format", "sideways"),
        ("llava_next", "image_std", [1.0, 0.0, 1.0]),
        ("llava_next", "image_mean", [0.5, 0.5]),
        ("llava_next", "size", {"shortest_edge": 24, "longest_edge": 48}),
        ("llava_onevision", "size", {"height": 24, "width": 48}),
        ("internvl", "size", {"shortest_edge": 24}),
        ("internvl", "max_patches", 10**9),
        ("internvl", "min_patches", 13),
        ("internvl", "do_pad", True),
    ],
)
def test_unsupported_settings_raise_with_their_name(family, name, value):
    processor = make_stock_processor(family)
    with pytest.raises(ValueError, match=name):
        AnyResProcessor.from_processor(processor)(IMAGES, **{name: value})
    setattr(processor, name, value)
    with pytest.raises(ValueError, match=name):
        AnyResProcessor.from_processor(processor)


@pytest.mark.parametrize(
    "settings",
    [{"sharpen": True}, {"dtype": torch.int8}, {"return_tensors": "tf"}, {"do_normalize": False, "do_rescale": False}],
)
def test_invalid_call_arguments_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AnyResProcessor.from_processor(make_stock_processor("llava_next"))(IMAGES, **settings)


def test_other_classes_and_overridden_methods_raise():
    class Sharpening(type(make_stock_processor("llava_next"))):
        def resize(self, *args, **kwargs):
            raise AssertionError

    with pytest.raises(ValueError, match="its own resize"):
        AnyResProcessor.from_processor(Sharpening())
    with pytest.raises(TypeError, match="LlavaNextImageProcessor"):
        AnyResProcessor.from_processor(object())


@pytest.mark.parametrize(("family", "settings"), [("llava_onevision", {"do_pad": False}), ("internvl", {})])
def test_list_outputs(family, settings):
    processor = make_stock_processor(family, **settings)
    expected, actual = processor(IMAGES), AnyResProcessor.from_processor(processor)(IMAGES, return_tensors=None)
    for actual_tiles, expected_tiles in zip(actual.pop("pixel_values"), expected.pop("pixel_values"), strict=True):
        torch.testing.assert_close(actual_tiles.cpu(), torch.from_numpy(expected_tiles), rtol=0, atol=0.031)
    assert dict(actual) == dict(expected)


def test_unpadded_tiles_stack_only_when_their_counts_agree():
    processor = make_stock_processor("llava_next", do_pad=False)
    accelerated = AnyResProcessor.from_processor(processor)
    assert_same_outputs(accelerated(IMAGES[:1] * 2), processor(IMAGES[:1] * 2, return_tensors="pt"), processor)
    with pytest.raises(ValueError, match="do_pad"):
        accelerated(IMAGES)


def test_numpy_outputs():
    processor = AnyResProcessor.from_processor(make_stock_processor("llava_next"))
    for array, tensor in zip(processor(IMAGES, return_tensors="np").values(), processor(IMAGES).values(), strict=True):
        assert isinstance(array, np.ndarray) and np.array_equal(array, tensor.cpu())


def test_plain_arguments_and_pickling():
    processor = make_stock_processor("llava_onevision")
    names = ("image_mean", "image_std", "image_grid_pinpoints")
    plain = AnyResProcessor(
        "llava_onevision", size=24, resize_like="pillow", **{n: getattr(processor, n) for n in names}
    )
    expected = AnyResProcessor.from_processor(processor)(IMAGES)["pixel_values"]
    assert_same_bits(pickle.loads(pickle.dumps(plain))(IMAGES)["pixel_values"], expected)


@pytest.mark.parametrize(("target", "backend"), [("H100", "hopper"), ("A100", "triton"), ("T4", "torch")])
def test_explain(target, backend):
    pytest.importorskip("cutlass.cute")
    processor = AnyResProcessor("internvl", size=448, image_mean=0.5, image_std=0.5)
    assert explain(AnyResProcessor, processor, target=target).backend == backend
