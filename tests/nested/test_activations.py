"""norm_conv3d_norm between RMS norms: an input that is already activated, and an output pass that activates."""

import pytest
import torch

from avkernels import RMSNorm, norm_silu
from avkernels.ops.norm_conv3d_norm import norm_conv3d_norm
from tests.assertions import assert_relative_error_within, assert_same_bits, call_with_poisoned_memory
from tests.conv3d.calls import assert_close
from tests.nested.calls import compute_expected, each_transform, make_call  # noqa: F401
from tests.norm.oracle import TOLERANCE, compute_expected_norm, make_random_norm

pytestmark = pytest.mark.usefixtures("each_transform")


def check_call(call, output_norm=None, algorithm="nested"):
    weight, expected, norm = call["weight"], compute_expected(**call), call.pop("norm")
    output_norm = output_norm or make_random_norm(0, weight.shape[0], weight.device, weight.dtype)
    call |= {name: norm_silu(call[name], norm) for name in ("x", "cache") if call.get(name) is not None}
    call |= {"input_norm": norm, "is_activated": True, "output_norm": output_norm, "output_part": "all"}
    y, activated = call_with_poisoned_memory(norm_conv3d_norm, **call, algorithm=algorithm)
    assert_close(y, expected)
    assert_relative_error_within(activated, compute_expected_norm(y, output_norm), TOLERANCE[torch.bfloat16])
    absent, alone = norm_conv3d_norm(**call, algorithm=algorithm, keep_raw=False)
    assert absent is None
    assert_same_bits(alone, activated)
    return y, expected


@pytest.mark.parametrize("algorithm", ["nested", "direct"])
@pytest.mark.parametrize("frames", [3, 4])
def test_matches_the_norms_around_a_conv(device, frames, algorithm):
    check_call(make_call((2, 72, 40, frames, 13, 17), device, cached=1, residual=True), algorithm=algorithm)


@pytest.mark.hopper
@pytest.mark.parametrize("out_channels", [8, 136, 1024, 1032])
def test_each_block_size(out_channels):
    check_call(make_call((1, 72, out_channels, 2, 9, 22), cached=2, residual=True))


@pytest.mark.hopper
def test_an_output_norm_with_no_vectors_and_no_silu():
    check_call(make_call(residual=True), RMSNorm(eps=0.5, silu=False))


@pytest.mark.hopper
def test_recomputed_outputs_enter_the_norm():
    call = make_call(residual=True, bias=False, norm={"shift": None})
    call["residual"].zero_()
    call["x"][:, :, 2] = 0
    call["weight"][:, :, 1:] = 0
    call["weight"][:, :, 1] = call["weight"][:, :, 0]
    call["weight"][:, :, 0] *= 2.0**-16
    y, expected = check_call(call)
    assert_close(y[:, :, 3], expected[:, :, 3])
