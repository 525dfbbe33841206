"""Argument checks, and the split under autograd, autocast and torch.compile."""

import pytest
import torch

from avkernels import any_res_image_split
from tests.anyres.test_results import MEAN, STD, assert_rounded_once, make_pixels


def make_image(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pixels": make_image(1, 673, 672, 3)}, ValueError, "pixels must be gh . P high.*673 x 672 for a 2 x 2 grid"),
        ({"pixels": make_image(1, 8, 12, 3)}, ValueError, "one tile size P"),
        ({"pixels": make_image(1, 8, 8, 4)}, ValueError, r"pixels must have shape \(B, H, W, 3\)"),
        ({"pixels": make_image(1, 3, 8, 8)}, ValueError, r"pixels must have shape \(B, H, W, 3\)"),
        ({"pixels": make_image(8, 8, 3)}, ValueError, r"pixels must have shape \(B, H, W, 3\)"),
        ({"pixels": make_image(1, 8, 8, 3, dtype=torch.float32)}, TypeError, "pixels must have dtype torch.uint8"),
        ({"mean": torch.zeros(3, device="meta")}, ValueError, "mean must be on cpu"),
        ({"mean": torch.zeros(4)}, ValueError, r"mean must have shape \(3\)"),
        ({"mean": 0.5}, TypeError, "mean must be a tensor or a sequence"),
        ({"mean": [0.5, 0.5]}, ValueError, "mean must hold three finite numbers"),
        ({"std": [1, float("nan"), 1]}, ValueError, "std must hold three finite numbers"),
        ({"std": [1, 0, 1]}, ValueError, "std must not be zero"),
        ({"gh": 0}, ValueError, "gh must be at least 1"),
        ({"gw": 2.0}, TypeError, "gw must be an int"),
        ({"dtype": torch.int8}, ValueError, "dtype must be one of"),
    ],
)
def test_invalid_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        any_res_image_split(**{"pixels": make_image(1, 8, 8, 3), "mean": MEAN, "std": STD, "gh": 2, "gw": 2} | changes)


def test_gradients_of_mean_and_std(backend, device):
    pixels = make_pixels((2, 2, 3, 4), device)
    mean, std = (torch.tensor(values, device=device, requires_grad=True) for values in (MEAN, STD))
    tiles, thumbnail = any_res_image_split(pixels, mean, std, 2, 3, dtype=torch.float32)
    actual = torch.autograd.grad(tiles.sum() + 6 * thumbnail.sum(), (mean, std))
    expected = torch.autograd.grad(2 * ((pixels / 255 - mean) / std).sum(), (mean, std))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-2)


def test_autocast_and_inference_mode_change_nothing(backend, device):
    pixels = make_pixels((1, 2, 3, 8), device)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        results = any_res_image_split(pixels, MEAN, STD, 2, 3, dtype=torch.float32)
    assert_rounded_once(results, pixels, 2, 3, torch.float32)


def test_opcheck(device):
    mean = torch.tensor(MEAN, device=device, requires_grad=True)
    arguments = make_pixels((2, 2, 3, 8), device), mean, None, 0.0, 0.0, 0.0, *STD, 2, 3, torch.float32
    torch.library.opcheck(torch.ops.avkernels.any_res_image_split, arguments)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_compile(device, as_tensors):
    mean, std = (torch.tensor(values, device=device) if as_tensors else values for values in (MEAN, STD))
    torch._dynamo.reset()
    compiled = torch.compile(any_res_image_split, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 2, 3, 5), (4, 3, 2, 9), (3, 2, 2, 16)):
        pixels = make_pixels(shape, device)
        assert_rounded_once(compiled(pixels, mean, std, *shape[1:3]), pixels, *shape[1:3], torch.bfloat16)
