"""The conv with a ReLU or a SiLU after its residual."""

import pytest
import torch

from avkernels.ops.conv3d_relu import conv3d_relu, conv3d_silu
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory
from tests.conv3d.calls import assert_close, make_call
from tests.conv3d.oracle import compute_expected


@pytest.mark.parametrize(("channels_last", "width"), [(True, 19), (False, 16), (False, 19)])
def test_matches_and_keeps_nan(backend, device, half, channels_last, width):
    call = make_call((2, 32, 32, 3, 9, width), half, device, channels_last=channels_last, residual=True)
    assert_close(call_with_poisoned_memory(conv3d_relu, **call), compute_expected(**call).relu())
    call["residual"][1, 2, 0, 3, 4] = torch.nan
    assert conv3d_relu(**call).isnan().nonzero().tolist() == [[1, 2, 0, 3, 4]]


@pytest.mark.parametrize(("channels_last", "width"), [(True, 19), (False, 19)])
def test_silu_matches_and_keeps_nan(backend, device, half, channels_last, width):
    call = make_call((2, 32, 32, 3, 9, width), half, device, channels_last=channels_last, residual=True)
    assert_close(call_with_poisoned_memory(conv3d_silu, **call), torch.nn.functional.silu(compute_expected(**call)))
    call["residual"][1, 2, 0, 3, 4] = torch.nan
    assert conv3d_silu(**call).isnan().nonzero().tolist() == [[1, 2, 0, 3, 4]]


def test_gradients_match_the_oracle():
    call = make_call((2, 8, 8, 3, 5, 6), torch.float64, "cpu", residual=True)
    inputs = [call[name].requires_grad_() for name in ("x", "weight", "bias", "residual")]
    results = conv3d_relu(**call), compute_expected(**call).relu()
    actual, expected = (torch.autograd.grad((y + 1).square().sum(), inputs) for y in results)
    for grad, expected_grad in zip(actual, expected, strict=True):
        assert_relative_error_within(grad, expected_grad, 1e-12)
