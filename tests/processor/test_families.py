"""Qwen2-VL, Gemma, Idefics3, MiniCPM-V and Mllama on every backend, against transformers' own processors."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from avkernels import AnyResProcessor, explain, use_backend
from avkernels.kernels.reference import resize as reference
from tests.assertions import assert_same_bits, poison_memory
from tests.processor.stock import (
    LIBRARIES,
    NEEDS_TORCHVISION,
    OTHER_MODELS,
    assert_same_outputs,
    get_stock_class,
    make_noise,
    make_photo,
    make_stock_processor,
    make_text_page,
)
from tests.processor.test_fallback import make_image_in_mode
from tests.processor.test_pixels import assert_matches_stock, make_pillow_images

PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
RELEASED_SETTINGS = {
    "qwen2_vl": {},
    "gemma3": {"size": {"height": 896, "width": 896}, "do_pan_and_scan": True, **PAN_AND_SCAN},
    "gemma4": {},
    "idefics3": {},
    "smolvlm": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    "minicpm_v": {},
    "mllama": {"size": {"height": 560, "width": 560}},
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("model", OTHER_MODELS)
def test_ragged_samples(backend, device, model, library):
    wide, tall, tiny = make_pillow_images(make_noise(41, 59), make_text_page(70, 25), make_photo(9, 13))
    outputs = assert_matches_stock(make_stock_processor(model, library), [[wide], [tall, tiny]])
    assert outputs["pixel_values"].device.type == device.type


@pytest.mark.gpu
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("model", OTHER_MODELS)
def test_released_settings(model, library):
    stock = get_stock_class(model, library)(**RELEASED_SETTINGS[model])
    arrays = [
        make_noise(700, 1250),
        make_text_page(1900, 850),
        make_photo(97, 64),
        make_noise(1001, 999),
        make_noise(9, 900),
    ]
    images = [make_pillow_images(*arrays[:2]), make_pillow_images(*arrays[2:])]
    planar = [
        [torch.from_numpy(np.array(image)).cuda().permute(2, 0, 1).contiguous() for image in sample]
        for sample in images
    ]
    processor, expected = AnyResProcessor.from_processor(stock), stock(images, return_tensors="pt")
    for name in ["triton"] + ["hopper"] * (torch.cuda.get_device_capability() == (9, 0)):
        with use_backend(name), poison_memory():
            actual = processor(images)
            assert_same_outputs(actual, expected, stock)
            assert_same_bits(processor(planar)["pixel_values"], actual["pixel_values"])
            assert_same_bits(processor(planar, dtype=torch.bfloat16)["pixel_values"], actual["pixel_values"].bfloat16())


@NEEDS_TORCHVISION
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen2_vl", {"patch_size": 4, "merge_size": 3, "temporal_patch_size": 1}),
        ("qwen2_vl", {"patch_size": 14, "merge_size": 1}),
        ("qwen2_vl", {"patch_size": 5, "merge_size": 1, "temporal_patch_size": 3}),
        ("gemma3", {"do_pan_and_scan": False, "size": {"height": 18, "width": 18}}),
        ("gemma4", {"patch_size": 3, "pooling_kernel_size": 2}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False, "max_image_size": {"longest_edge": 17}}),
        ("minicpm_v", {"patch_size": 3, "downsample_mode": "4x"}),
        ("minicpm_v", {"slice_mode": False}),
        ("mllama", {"max_image_tiles": 3}),
    ],
)
def test_other_layouts(backend, model, settings):
    images = make_pillow_images(make_noise(30, 47), make_noise(15, 11))
    assert_matches_stock(make_stock_processor(model, "torchvision", **settings), images)


@pytest.mark.parametrize("resize_like", ["torchvision", "pillow"])
@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
def test_filters_give_the_levels_of_the_cpu(backend, device, resample, resize_like):
    processor = AnyResProcessor(
        "gemma3", size=28, image_mean=0.5, image_std=0.5, resample=resample, resize_like=resize_like
    )
    sizes = [(28, 28), (1, 1), (5, 56), (90, 14)]
    if device.type == "cuda":
        sizes += np.exp(np.random.default_rng(0).uniform(0, 7, (200, 2))).astype(int).tolist()
    images = [Image.fromarray(make_noise(*size)) for size in sizes]
    with use_backend("torch"):
        expected = processor(images, device="cpu")["pixel_values"]
    torch.testing.assert_close(processor(images)["pixel_values"].cpu(), expected, rtol=0, atol=1e-5)


@pytest.mark.skipif(not reference._HAS_LANCZOS, reason="needs PyTorch's Lanczos filter")
def test_lanczos_for_older_pytorch_equals_pytorch(monkeypatch):
    processor = AnyResProcessor("gemma3", size=28, image_mean=0.5, image_std=0.5, resample="lanczos", device="cpu")
    images = [make_noise(*size) for size in ((28, 28), (2, 2), (5, 56), (190, 14), (31, 27))]
    expected = processor(images)["pixel_values"]
    monkeypatch.setattr(reference, "_HAS_LANCZOS", False)
    assert_same_bits(processor(images)["pixel_values"], expected)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("model", ["qwen2_vl", "idefics3", "mllama"])
def test_every_pillow_mode_in_a_flat_list(model, library):
    stock = make_stock_processor(model, library)
    images = [make_image_in_mode(mode) for mode in Image.MODES if mode not in ("La", "LAB", "RGBa")]
    images += [make_image_in_mode("P", transparency=3), make_image_in_mode("L", transparency=3)]
    images += [make_image_in_mode("RGB", transparency=make_image_in_mode("RGB").getpixel((0, 0)))]
    assert_matches_stock(stock, images)


@pytest.mark.parametrize("model", ["idefics3", "mllama"])
def test_empty_samples_are_padding(backend, model):
    assert_matches_stock(make_stock_processor(model), [[], make_pillow_images(make_noise(20, 30)), []])


@NEEDS_TORCHVISION
@pytest.mark.parametrize("model", ["qwen2_vl", "gemma3", "gemma4", "minicpm_v", "mllama"])
def test_constructor_defaults_are_those_of_transformers(model):
    stock, images = get_stock_class(model, "torchvision")(), make_pillow_images(make_noise(50, 70))
    processor = AnyResProcessor(model, size=stock.size, image_mean=stock.image_mean, image_std=stock.image_std)
    assert_same_outputs(pickle.loads(pickle.dumps(processor))(images), stock(images, return_tensors="pt"), stock)


@pytest.mark.parametrize(
    ("model", "settings", "size", "message"),
    [
        ("qwen2_vl", {}, (2, 401), r"images\[1\] has size 2 x 401; its aspect ratio"),
        ("qwen2_vl", {"do_resize": False}, (24, 25), r"images\[1\] .* multiples of patch_size \* merge_size, 12"),
        ("qwen2_vl", {"size": {"height": 8, "width": 8}}, (9, 9), "shortest_edge and longest_edge"),
        ("qwen2_vl", {"min_pixels": 1 << 32, "max_pixels": 1 << 32}, (9, 9), "exceeds the limit of 2,147,483,647"),
        ("qwen2_vl", {"merge_size": 0}, (9, 9), "merge_size=0"),
        ("gemma3", {"pan_and_scan_min_ratio_to_activate": None}, (9, 9), "pan_and_scan_min_ratio_to_activate"),
        ("gemma4", {"max_soft_tokens": 71}, (9, 9), "max_soft_tokens=71"),
        ("idefics3", {"do_pad": False}, (9, 9), "do_pad"),
        ("idefics3", {"size": {"longest_edge": 4097}}, (9, 9), "longest_edge, from 1 to 4096"),
        ("minicpm_v", {"downsample_mode": "2x"}, (9, 9), "downsample_mode"),
        ("mllama", {"do_resize": False}, (9, 9), "do_resize"),
    ],
)
def test_invalid_calls_raise_before_any_launch(model, settings, size, message, resize_calls):
    processor = AnyResProcessor.from_processor(make_stock_processor(model))
    with pytest.raises(ValueError, match=message):
        processor([make_noise(12, 12), make_noise(*size)], **settings)
    assert not resize_calls


def test_explain_lists_the_kernel_of_idefics3_intermediates():
    pytest.importorskip("cutlass.cute")
    processor = AnyResProcessor.from_processor(make_stock_processor("idefics3"))
    kernels = explain(AnyResProcessor, processor, target="H100").kernels
    assert [(spec.dtype, spec.weight_size) for spec in kernels] == [("float32", 4), ("uint8", 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["qwen2_vl", "gemma4", "idefics3", "mllama"])
def test_cuda_graph_replays_on_new_pixels(model):
    processor = AnyResProcessor.from_processor(make_stock_processor(model))
    image, other = (torch.from_numpy(make_noise(40, 70, seed)).cuda() for seed in range(2))
    expected, graph = processor(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = processor(image)
    processor(image[:30, :20])
    image.copy_(other)
    graph.replay()
    assert all(torch.equal(actual[key], value) for key, value in expected.items() if torch.is_tensor(value))
