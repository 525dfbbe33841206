"""Gradients of tensors past 2**31 elements. Only the output's end has a gradient, so a crop gives the reference."""

import pytest
import torch

from avkernels import RMSNorm, conformer_conv_module, norm_causal_conv3d
from tests.assertions import assert_relative_error_within, require_gpu_memory
from tests.conformer import oracle as conformer
from tests.conv3d.calls import make_call
from tests.conv3d.oracle import compute_expected
from tests.norm.oracle import compute_expected_norm

pytestmark = pytest.mark.gpu


def check_last_slices(run, oracle, tensors, axis, grad_length, crop_length):
    """The first tensor is the input, of which the last `grad_length` outputs along `axis` read `crop_length`."""

    def get_end(tensor, length):
        return tensor.narrow(axis, tensor.shape[axis] - length, length)

    def compute_grads(function, leaves):
        y = function(*[leaf.requires_grad_() for leaf in leaves])
        dy = y.detach().zero_()
        end = get_end(dy, grad_length)
        end.copy_(torch.randn(end.shape, generator=torch.Generator().manual_seed(0)).bfloat16())
        return torch.autograd.grad(y, leaves, dy)

    expected = compute_grads(oracle, [each.double() for each in (get_end(tensors[0], crop_length), *tensors[1:])])
    dx, *grads = compute_grads(run, tensors)
    assert not dx.narrow(axis, 0, dx.shape[axis] - crop_length).any()
    for grad, expected_grad in zip((get_end(dx, crop_length), *grads), expected, strict=True):
        assert_relative_error_within(grad, expected_grad, 1e-2, axes=())


@pytest.mark.parametrize(("channels_last", "pad"), [(False, "zeros"), (True, "reflect")])
def test_a_norm_and_a_conv_over_two_billion_elements(channels_last, pad, device):
    require_gpu_memory(30)
    call = make_call((1, 64, 32, 362, 370, 251), torch.bfloat16, device, channels_last=channels_last)
    check_last_slices(
        lambda x, scale, *weights: norm_causal_conv3d(x, RMSNorm(scale), *weights, space_pad=pad),
        lambda x, scale, *weights: compute_expected(compute_expected_norm(x, RMSNorm(scale)), *weights, space_pad=pad),
        [call["x"], torch.rand(64, device=device) + 0.5, call["weight"], call["bias"]],
        *(2, 1, 3),
    )


@pytest.mark.parametrize("shape", [(1400, 1500, 1024, 64), (720, 1500, 64, 1024), (65537, 2, 64, 64)], ids=str)
def test_a_conformer_module_over_two_billion_elements_or_grid_limits(shape, device):
    require_gpu_memory(30)
    tensors = list(conformer.make_inputs(*shape[:3], 3, torch.bfloat16, device, inner=shape[3]).values())
    check_last_slices(conformer_conv_module, conformer.compute_expected, tensors, 0, 2, 2)
