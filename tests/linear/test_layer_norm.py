"""LayerNorm on every backend, against float64."""

import pytest
import torch

from avkernels.ops.linear import apply_layer_norm
from tests.assertions import VIEWS, assert_relative_error_within, call_with_poisoned_memory
from tests.linear.test_linear import TOLERANCES


def make_tensors(width, dtype, device):
    generator = torch.Generator().manual_seed(width)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in ((2, 7, width), (width,), (width,))]


def check_layer_norm(x, weight, bias, dtype, count=14):
    row_count = None if count == 14 else torch.tensor(count, dtype=torch.int32, device=x.device)
    actual = call_with_poisoned_memory(apply_layer_norm, x, weight, bias, 1e-3, dtype, row_count)
    centred = x.double() - x.double().mean(-1, keepdim=True)
    expected = centred / (centred.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight.double() + bias.double()
    assert actual.dtype == dtype and actual.is_contiguous()
    rows = [tensor.flatten(0, 1)[:count] for tensor in (actual, expected)]
    assert_relative_error_within(*rows, TOLERANCES.get(dtype, 1e-6), axes=(0,))


@pytest.mark.parametrize("width", [8, 144, 1024, 4096])
def test_widths(width, half, device):
    check_layer_norm(*make_tensors(width, half, device), half)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_float32_input(dtype, backend, device):
    check_layer_norm(*make_tensors(144, torch.float32, device), dtype)


def test_constant_rows_and_rows_with_a_large_mean(half, device):
    x, weight, bias = make_tensors(1024, half, device)
    x.fill_(1000)[0, :, 5] = 1004
    check_layer_norm(x, weight, bias, half)


def test_row_count(half, device):
    check_layer_norm(*make_tensors(144, half, device), half, count=5)


@pytest.mark.parametrize("view", VIEWS)
def test_views(view, half, device):
    check_layer_norm(*map(VIEWS[view], make_tensors(144, half, device)), half)
