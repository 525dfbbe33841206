"""accelerate() on the combined processors."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from avkernels import AnyResProcessor, accelerate, restore
from avkernels.ops.processor.processor import select_device
from tests.processor.stock import LIBRARIES, NEEDS_TORCHVISION, assert_same_outputs, make_noise, make_stock_processor

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("resize_calls")

IMAGES = [Image.fromarray(make_noise(20, 45)), Image.fromarray(make_noise(70, 64))]
_TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
}


def make_tokenizer(**extra_tokens):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"<unk>": 0, "<pad>": 1, "<imgpad>": 2}, unk_token="<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", extra_special_tokens=_TOKENS | extra_tokens
    )
    tokenizer.add_tokens(["<imgpad>"], special_tokens=True)
    return tokenizer


def make_combined_processor(model, library="pil"):
    """Return a processor and the keyword arguments of a call to it."""
    call = {"images": IMAGES, "text": ["<image> a", "<image> b"], "padding": True, "return_tensors": "pt"}
    if model == "llava_next":
        return transformers.LlavaNextProcessor(
            make_stock_processor(model, library), make_tokenizer(), patch_size=4
        ), call
    if model == "got_ocr2":
        processor = transformers.GotOcr2Processor(make_stock_processor("internvl", library), make_tokenizer())
        return processor, call | {"text": None, "crop_to_patches": True, "num_image_tokens": 2}
    if model == "llava_onevision":
        videos = transformers.LlavaOnevisionVideoProcessor()
        return transformers.LlavaOnevisionProcessor(
            make_stock_processor(model, library), make_tokenizer(), videos, 36
        ), call
    videos = transformers.InternVLVideoProcessor(size={"height": 24, "width": 24})
    processor = transformers.InternVLProcessor(
        make_stock_processor(model, library), make_tokenizer(), videos, image_seq_length=2
    )
    clip = np.stack([make_noise(30, 30, frame) for frame in range(2)])
    return processor, call | {"text": ["<IMG_CONTEXT> <video>", "<IMG_CONTEXT> b"], "videos": [clip]}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "model",
    [
        "llava_next",
        "got_ocr2",
        *(pytest.param(name, marks=NEEDS_TORCHVISION) for name in ("llava_onevision", "internvl")),
    ],
)
def test_combined_processors(model, library, device, resize_calls):
    processor, call = make_combined_processor(model, library)
    expected = processor(**call)
    report = accelerate(processor)
    assert "image_processor" in [entry.path for entry in report.replaced] and not report.left
    actual = processor(**call)
    assert actual["pixel_values"].device.type == device.type and len(resize_calls) == 1
    assert_same_outputs(actual, expected, processor.image_processor)

    accelerate(processor, dtype=torch.bfloat16)
    assert copy.deepcopy(processor)(**call)["pixel_values"].dtype == torch.bfloat16
    restore(processor)
    assert torch.equal(processor(**call)["pixel_values"], expected["pixel_values"])


def test_saved_files_are_unchanged(tmp_path):
    processor = make_combined_processor("llava_next")[0]
    processor.save_pretrained(tmp_path / "before")
    accelerate(processor)
    processor.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()


def test_later_changes_to_settings_take_effect():
    stock, accelerated = make_stock_processor("internvl"), make_stock_processor("internvl")
    accelerate(accelerated)
    for processor in (stock, accelerated):
        processor.max_patches, processor.image_mean = 2, (0.1, 0.2, 0.3)
    expected = stock(IMAGES, return_tensors="pt")
    assert_same_outputs(accelerated(IMAGES, return_tensors="pt"), expected, stock)
    assert_same_outputs(AnyResProcessor.from_processor(accelerated)(IMAGES), expected, stock)


def test_unsupported_attribute_is_reported_and_runs_original_code():
    processor = make_stock_processor("llava_next", resample=Image.Resampling.NEAREST)
    expected = processor(IMAGES, return_tensors="pt")["pixel_values"]
    with pytest.warns(UserWarning, match="resample"):
        report = accelerate(processor)
    assert "resample" in report.left[0].reason
    assert torch.equal(processor(IMAGES, return_tensors="pt")["pixel_values"], expected)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"images": [np.float32(image) for image in IMAGES]},
        {"images": None, "text": ["<video>"]},
        {"images_kwargs": {"do_resize": False}},
        {"images_kwargs": {"device": "cpu"}},
        {"videos_kwargs": {"device": "cpu"}},
    ],
    ids=["fused", "float_images", "no_images", "unsupported_keyword", "images_device", "videos_device"],
)
def test_internvl_concatenates_frames_and_tiles(changes, dtype, device):
    processor, call = make_combined_processor("internvl", "torchvision")
    expected = processor(**copy.deepcopy(call | changes))["pixel_values"]
    accelerate(processor, dtype=dtype)
    actual = processor(**copy.deepcopy(call | changes))["pixel_values"]
    assert actual.device.type == changes.get("images_kwargs", {}).get("device", device.type)
    torch.testing.assert_close(actual.cpu(), expected.to(dtype))


def test_internvl_with_a_replaced_image_processor_method():
    processor, call = make_combined_processor("internvl", "torchvision")
    processor.image_processor.rescale_and_normalize = lambda images, *args: images.float()
    expected = processor(**call)["pixel_values"]
    accelerate(processor)
    assert torch.equal(processor(**call)["pixel_values"].cpu(), expected)


def test_default_device_is_the_cpu_if_cuda_cannot_initialize(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", Mock(side_effect=RuntimeError("forked subprocess")))
    assert select_device(None) == torch.device("cpu")


@NEEDS_TORCHVISION
def test_cached_arguments_follow_changes_and_invalid_ones_still_raise(resize_calls):
    processor = make_stock_processor("gemma3", "torchvision", do_pan_and_scan=False)
    accelerate(processor)
    for side in (24, 16, 24):
        processor.size.height = processor.size.width = side
        assert processor(IMAGES, return_tensors="pt")["pixel_values"].shape[-1] == side
        with pytest.raises(TypeError, match="unknown_setting"):
            processor(IMAGES, return_tensors="pt", unknown_setting=1)
    assert len(resize_calls) == 3
