"""Every backend against transformers' own processors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from avkernels import AnyResProcessor, use_backend
from avkernels.ops.processor import planning
from tests.assertions import assert_same_bits, make_cropped_view, make_offset_view, make_transposed_view, poison_memory
from tests.processor.stock import (
    FAMILIES,
    LIBRARIES,
    assert_same_outputs,
    make_noise,
    make_photo,
    make_stock_processor,
    make_text_page,
    measure_level_error,
)


def assert_matches_stock(processor, images):
    with poison_memory():
        actual = AnyResProcessor.from_processor(processor)(images)
    assert_same_outputs(actual, processor(images, return_tensors="pt"), processor)
    return actual


def make_pillow_images(*arrays):
    return [Image.fromarray(array) for array in arrays]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_batch(backend, device, family, library):
    outputs = assert_matches_stock(
        make_stock_processor(family, library),
        make_pillow_images(make_noise(41, 50), make_text_page(70, 25), make_photo(9, 13)),
    )
    assert outputs["pixel_values"].device.type == device.type


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_released_tile_sizes(family, library):
    astronaut = pytest.importorskip("skimage.data").astronaut()
    size = {"llava_next": 336, "llava_onevision": 384, "internvl": 448}[family]
    images = make_pillow_images(
        astronaut,
        astronaut[:150, 100:330],
        make_text_page(1100, 850),
        make_text_page(200, 90),
        make_noise(700, 1250),
        make_noise(97, 64),
    )
    assert_matches_stock(make_stock_processor(family, library, size), images)


@pytest.mark.parametrize("library", LIBRARIES)
def test_thin_images(backend, library):
    assert_matches_stock(
        make_stock_processor("llava_next", library),
        make_pillow_images(make_noise(1, 1), make_noise(1, 300), make_noise(300, 1), make_noise(230, 2)),
    )


@pytest.mark.parametrize("size", [1, 17, 34])
def test_odd_tile_sizes(backend, size):
    assert_matches_stock(
        make_stock_processor("internvl", tile=size, max_patches=2),
        make_pillow_images(make_noise(30, 67), make_noise(90, 40)),
    )


@pytest.mark.parametrize("library", LIBRARIES)
def test_onevision_pads_the_images_of_a_shared_sample_to_squares(backend, library):
    wide, tall, square, tiny, alone = make_pillow_images(
        make_noise(20, 75), make_text_page(90, 31), make_noise(30, 30), make_noise(2, 5), make_photo(20, 20)
    )
    assert_matches_stock(make_stock_processor("llava_onevision", library), [[wide, tall], [], [alone], [square, tiny]])


@given(st.sampled_from(FAMILIES), st.integers(2, 400), st.integers(2, 400))
def test_any_size(family, height, width):
    assert_matches_stock(make_stock_processor(family), make_pillow_images(make_noise(height, width)))


def test_views_give_the_same_bits(backend, device):
    processor = AnyResProcessor.from_processor(make_stock_processor("internvl", crop_to_patches=False))
    last = torch.from_numpy(make_noise(21, 45)).to(device)
    first = last.permute(2, 0, 1).contiguous()
    views = [make_offset_view(image, elements) for image in (first, last) for elements in (1, 6)]
    views += [
        make_cropped_view(first),
        make_cropped_view(last),
        make_cropped_view(last, (0, 1)),
        make_transposed_view(first),
    ]
    views += [torch.cat([last, last[..., :1]], 2)[..., :3], first.repeat_interleave(2, 2)[..., ::2]]
    with use_backend("torch"):
        expected = processor(first)["pixel_values"]
    assert measure_level_error(processor(views)["pixel_values"], expected.cpu().expand(len(views), -1, -1, -1)) < 1e-3


def test_half_outputs_are_rounded_once(backend, half):
    processor = AnyResProcessor.from_processor(make_stock_processor("llava_next"))
    images = [make_noise(20, 45), make_noise(40, 45)]
    for dtype in {half, torch.float16}:
        actual = processor(images, dtype=dtype)["pixel_values"]
        assert_same_bits(actual, processor(images)["pixel_values"].to(dtype))


@given(st.integers(1, 300), st.integers(1, 300), st.integers(2, 64))
def test_pillow_is_matched_within_two_levels_on_binary_noise(height, width, tile):
    """Pixels of 0 and 255 maximise the effect of the weights' rounding."""
    image = make_noise(height, width) // 128 * 255
    assert_matches_stock(make_stock_processor("internvl", tile=tile, max_patches=2), make_pillow_images(image))


@pytest.mark.parametrize("make_image", [make_noise, make_photo, make_text_page])
def test_reversed_pass_order_is_within_three_times_the_stock_error(make_image, monkeypatch):
    """Above MAX_INTERMEDIATE_PIXELS the vertical pass runs first. The oracle does not round between the passes."""
    monkeypatch.setattr(planning, "MAX_INTERMEDIATE_PIXELS", 1000)
    monkeypatch.setattr("avkernels.ops.processor.processor.plan_batch", planning.plan_batch.__wrapped__)
    image = torch.from_numpy(make_image(5000, 20)).permute(2, 0, 1)
    stock = make_stock_processor("internvl", "torchvision", 48, crop_to_patches=False, do_normalize=False)
    oracle = F.interpolate(image[None].double(), (48, 48), mode="bicubic", antialias=True).clamp(0, 255) / 255
    expected = stock(image, return_tensors="pt")["pixel_values"]
    actual = AnyResProcessor.from_processor(stock)(image)["pixel_values"].cpu()
    assert (actual - expected).abs().max() > 1e-3
    assert (actual - oracle).abs().max() <= 3 * (expected - oracle).abs().max()


def test_image_above_the_intermediate_pixel_limit():
    stripes = np.repeat(make_noise(1, 5).transpose(1, 0, 2), 1_000_000, axis=0)
    assert_matches_stock(make_stock_processor("llava_next", tile=336), make_pillow_images(stripes))


def assert_kernels_match_cpu(processor, *forms):
    """Compare each form of the same images, on each kernel backend of this GPU, with the CPU."""
    with use_backend("torch"):
        expected = processor(forms[0], device="cpu")["pixel_values"].cuda()
    for name in ["triton"] + ["hopper"] * (torch.cuda.get_device_capability() == (9, 0)):
        with use_backend(name), poison_memory():
            assert max(measure_level_error(processor(images)["pixel_values"], expected) for images in forms) < 1e-3, (
                name
            )


@pytest.mark.gpu
@pytest.mark.parametrize("resize_like", ["torchvision", "pillow"])
@pytest.mark.parametrize(("family", "tile"), [("llava_next", 336), ("llava_onevision", 100), ("internvl", 224)])
def test_kernels_give_the_grey_levels_of_the_cpu(family, tile, resize_like):
    processor = AnyResProcessor.from_processor(make_stock_processor(family, tile=tile), resize_like=resize_like)
    sizes = np.exp(np.random.default_rng(0).uniform(1.5, 8, (12, 2))).astype(int).tolist()
    arrays = [make_noise(*size) for size in (*sizes, (2 * tile, 4 * tile), (tile, tile), (3000, 9))]
    planar = [torch.from_numpy(array).cuda().permute(2, 0, 1).contiguous() for array in arrays]
    assert_kernels_match_cpu(processor, arrays, planar, make_pillow_images(*arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(10_000, 10_000), (100, 1_000_000), (250_000, 400)])
def test_a_hundred_megapixels(shape):
    blocks = torch.from_numpy(make_noise(50, 50)).cuda()
    image = blocks.repeat_interleave(shape[0] // 50, 0).repeat_interleave(shape[1] // 50, 1)
    planar = image.permute(2, 0, 1).contiguous()
    assert_kernels_match_cpu(
        AnyResProcessor.from_processor(make_stock_processor("llava_next", tile=336)), image, planar
    )


@pytest.mark.hopper
def test_more_than_two_billion_outputs():
    processor = AnyResProcessor.from_processor(make_stock_processor("llava_next", tile=336), dtype=torch.bfloat16)
    image = torch.from_numpy(make_noise(400, 400)).cuda()
    outputs = processor([image] * 1300)["pixel_values"]
    assert outputs.numel() > 2**31
    assert_same_bits(outputs[-1:], processor(image)["pixel_values"])
