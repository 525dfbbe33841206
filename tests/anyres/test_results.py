"""Tiles and thumbnail against an fp64 oracle, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from avkernels import any_res_image_split, explain
from perf.alternatives import CONFIG_SPACES
from tests.assertions import VIEWS, assert_same_bits, call_with_poisoned_memory, poison_memory, require_gpu_memory

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# (B, gh, gw, P)
SMALL_SHAPES = [(3, 2, 3, 37), (7, 3, 2, 49), (2, 4, 4, 16), (1, 6, 6, 24), (2, 5, 9, 12)]
EDGE_SHAPES = [(1, 1, 1, 1), (1, 1, 7, 3), (3, 7, 1, 2), (2, 3, 2, 7), (2, 3, 5, 8), (2, 11, 2, 9)]
LARGE_SHAPES = [(5, 1, 1, 336), (2, 4, 4, 336), (2, 2, 3, 337), (2, 6, 6, 384), (1, 6, 6, 1023), (70000, 2, 1, 4)]
BATCHES = [(96, 4, 4, 336), (128, 3, 4, 336), (64, 5, 5, 336), (256, 2, 3, 336), (48, 4, 4, 448), (397, 4, 4, 336)]


def make_pixels(shape, device):
    batch, gh, gw, tile_size = shape
    generator = torch.Generator(device).manual_seed(sum(shape))
    size = (batch, gh * tile_size, gw * tile_size, 3)
    return torch.randint(0, 256, size, dtype=torch.uint8, device=device, generator=generator)


def compute_expected(pixels, gh, gw):
    mean, std = (torch.tensor(values, dtype=torch.float64, device=pixels.device) for values in (MEAN, STD))
    image = ((pixels.double() / 255 - mean) / std).permute(0, 3, 1, 2)
    tiles = [tile for row in image.tensor_split(gh, 2) for tile in row.tensor_split(gw, 3)]
    return torch.stack(tiles, 1), F.avg_pool2d(image.contiguous(), (gh, gw))


def assert_rounded_once(results, pixels, gh, gw, dtype):
    """Each value is within half a unit in the last place, plus fp32's own error."""
    truncates = not pixels.is_cuda and dtype == torch.bfloat16  # as Triton's interpreter does
    for actual, expected in zip(results, compute_expected(pixels, gh, gw), strict=True):
        assert actual.dtype == dtype and actual.is_contiguous()
        torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / (2 - truncates), atol=1e-6)


def check_split(pixels, gh, gw, dtype):
    results = call_with_poisoned_memory(any_res_image_split, pixels, MEAN, STD, gh, gw, dtype=dtype)
    assert_rounded_once(results, pixels, gh, gw, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SMALL_SHAPES + EDGE_SHAPES, ids=str)
def test_shapes(backend, device, shape, dtype):
    check_split(make_pixels(shape, device), *shape[1:3], dtype)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(gh=st.integers(1, 6), gw=st.integers(1, 6), tile_size=st.integers(1, 40))
def test_any_grid(backend, device, half, gh, gw, tile_size):
    check_split(make_pixels((2, gh, gw, tile_size), device), gh, gw, half)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (2501, 2, 2, 14),
        (1003, 1, 3, 16),
        (9001, 3, 1, 3),
        (4001, 1, 1, 9),
        (77, 1, 1, 48),
        (999, 1, 1, 1),
        (3001, 2, 3, 5),
        (2001, 2, 1, 7),
        (67, 5, 6, 27),
        (70001, 1, 2, 1),
        (5003, 1, 5, 5),
        (701, 2, 37, 3),
        (3, 6, 6, 6),
    ],
    ids=str,
)
def test_every_strip_size_on_small_tiles(device, shape, dtype):
    pixels, grid, config_space = make_pixels(shape, device), shape[1:3], CONFIG_SPACES["anyres"]
    for config in config_space.list_configs(
        lambda: explain(any_res_image_split, pixels, MEAN, STD, *grid, dtype=dtype)
    ):
        with config_space.force_config(config):
            check_split(pixels, *grid, dtype)


def test_default_dtype_is_bfloat16(device):
    results = any_res_image_split(make_pixels((1, 2, 2, 8), device), MEAN, STD, 2, 2)
    assert [result.dtype for result in results] == [torch.bfloat16] * 2


@pytest.mark.parametrize("intensity", [0, 255])
def test_constant_image_has_a_constant_thumbnail(backend, device, intensity):
    pixels = torch.full((1, 20 * 4, 20 * 4, 3), intensity, dtype=torch.uint8, device=device)
    check_split(pixels, 20, 20, torch.float32)


@pytest.mark.parametrize("tile_size", [16, 11])
@pytest.mark.parametrize("view", [*VIEWS, "planar", "expanded"])
def test_views_of_pixels(backend, device, half, view, tile_size):
    views = VIEWS | {
        "planar": lambda tensor: tensor.movedim(3, 1).contiguous().movedim(1, 3),
        "expanded": lambda tensor: tensor[..., :1].expand_as(tensor),
    }
    check_split(views[view](make_pixels((2, 2, 3, tile_size), device)), 2, 3, half)


@pytest.mark.parametrize("form", [*VIEWS, "float64", "numpy", "list"])
def test_forms_of_mean_and_std(backend, device, form):
    forms = VIEWS | {"float64": torch.Tensor.double, "numpy": lambda t: t.cpu().numpy(), "list": torch.Tensor.tolist}
    pixels = make_pixels((1, 2, 2, 8), device)
    mean, std = (forms[form](torch.tensor(values, device=device)) for values in (MEAN, STD))
    expected = any_res_image_split(pixels, MEAN, STD, 2, 2, dtype=torch.float32)
    for statistics in ((mean, std), (mean, STD), (MEAN, std)):
        results = call_with_poisoned_memory(any_res_image_split, pixels, *statistics, 2, 2, dtype=torch.float32)
        for actual, expected_values in zip(results, expected, strict=True):
            assert_same_bits(actual, expected_values)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 2, 3, 0)], ids=str)
def test_empty_input_followed_by_nonempty_input(backend, device, half, shape):
    tiles, thumbnail = any_res_image_split(make_pixels(shape, device), MEAN, STD, 2, 3)
    assert tiles.shape == (shape[0], 6, 3, shape[3], shape[3]) and thumbnail.shape == tiles[:, 0].shape
    check_split(make_pixels((1, 2, 3, 8), device), 2, 3, half)


@pytest.mark.gpu
def test_no_host_synchronization(backend, device):
    pixels, std = make_pixels((1, 2, 2, 8), device), torch.tensor(STD, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = any_res_image_split(pixels, MEAN, std, 2, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_rounded_once(results, pixels, 2, 2, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
def test_large_images(backend, device, shape):
    check_split(make_pixels(shape, device), *shape[1:3], torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [*BATCHES, (397, 4, 4, 337)], ids=str)
def test_large_batches(backend, device, shape):
    """The last two hold more than 2^31 values."""
    if backend == "torch":
        pytest.skip("tests the kernels' index arithmetic")
    require_gpu_memory(10)
    batch, gh, gw, _ = shape
    pixels = make_pixels(shape, device)
    with poison_memory():
        results = any_res_image_split(pixels, MEAN, STD, gh, gw)
    image_indices = [0, batch // 2, batch - 2, batch - 1]
    assert_rounded_once([result[image_indices] for result in results], pixels[image_indices], gh, gw, torch.bfloat16)
    assert all(result.amax().isfinite() for result in results)
