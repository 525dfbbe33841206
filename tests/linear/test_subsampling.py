"""A subsampling stage on every backend, against a sum over the taps in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from avkernels import use_backend
from avkernels.ops.subsampling import subsample_frames
from tests.assertions import VIEWS, assert_relative_error_within, call_with_poisoned_memory, make_cropped_view
from tests.linear.test_linear import TOLERANCES


def apply_strided_conv(x, weight, bias, padding):
    padded = F.pad(x.double(), (0, 0, padding, 1, padding, 1))
    frames, bins = (size - 2 for size in padded.shape[1:3])
    taps = itertools.product(range(3), repeat=2)
    return sum(padded[:, i : i + frames : 2, j : j + bins : 2] * weight[:, 0, i, j].double() for i, j in taps) + bias


@pytest.mark.parametrize("padding", [1, 2])
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("frames", "bins", "channels"), [(1, 1, 8), (30, 23, 136), pytest.param(3000, 80, 264, marks=pytest.mark.gpu)]
)
def test_stage(frames, bins, channels, is_fused, padding, half, device):
    check_stage(frames, bins, channels, is_fused, padding, half, device)


def test_silu(half, device):
    check_stage(30, 23, 136, True, 1, half, device, "silu")


@pytest.mark.hopper
@pytest.mark.parametrize("is_fused", [False, True])
def test_float32(is_fused, device):
    with use_backend("hopper"):
        check_stage(301, 80, 136, is_fused, 1, torch.float32, device)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("batch", [2, pytest.param(65537, marks=pytest.mark.gpu)])
def test_views_and_batch_sizes(batch, view, half, device):
    generator, shapes = torch.Generator().manual_seed(0), [(batch, 5, 6, 1), *[(8, 1, 3, 3), (8,)] * 2]
    x, weight, bias, *first = tensors = [torch.randn(shape, generator=generator).to(device, half) for shape in shapes]
    expected = apply_strided_conv(apply_strided_conv(x, *first, 1).relu(), weight, bias, 1)
    actual = call_with_poisoned_memory(subsample_frames, *map(VIEWS[view], tensors))
    assert_relative_error_within(actual, expected, 2 * TOLERANCES[half], axes=(1, 2, 3))


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="must not be empty"):
        subsample_frames(torch.ones(0, 5, 6, 8), torch.ones(8, 1, 3, 3), torch.ones(8))


def check_stage(frames, bins, channels, is_fused, padding, dtype, device, activation="relu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, frames, bins, 1 if is_fused else channels), *[(channels, 1, 3, 3), (channels,)] * (1 + is_fused)]
    x, weight, bias, *first = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    lengths = torch.tensor([frames, 6, 0], device=device)
    hidden = getattr(F, activation)(apply_strided_conv(x, *first, padding)) if is_fused else x
    is_valid = torch.arange(hidden.shape[1], device=device) < lengths[:, None]
    expected = apply_strided_conv(hidden * is_valid[..., None, None], weight, bias, padding)
    x[1, 14:] = torch.nan
    actual = call_with_poisoned_memory(
        subsample_frames,
        make_cropped_view(x),
        weight,
        bias,
        *first,
        lengths=lengths,
        padding=padding,
        activation=activation,
    )
    assert_relative_error_within(actual, expected, 2 * TOLERANCES[dtype])
