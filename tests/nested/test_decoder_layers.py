"""Layers of a decoder's size, with the algorithm that dispatch selects."""

import pytest

from avkernels import explain, norm_causal_conv3d
from tests.assertions import measure_peak_bytes
from tests.conv3d.calls import assert_close
from tests.nested.calls import compute_expected, make_call

pytestmark = pytest.mark.hopper
WAN = {"shift": None}


@pytest.mark.parametrize("residual", [False, True])
def test_a_large_first_frame_takes_only_the_last_time_tap(residual):
    call = make_call((1, 512, 512, 1, 176, 320), residual=residual, norm=WAN)
    assert explain(norm_causal_conv3d, **call).executed_flops < 0.5 * 18 * 512 * call["x"].numel()
    assert_close(norm_causal_conv3d(**call), compute_expected(**call))


@pytest.mark.parametrize(("channels", "transform", "taps"), [(256, "F(6,3)", 96), (512, "F(4x4,3x3)", 144)])
def test_nested_winograd_stays_within_the_workspace_limit(channels, transform, taps):
    call = make_call((1, channels, channels, 4, 176, 320), cached=2, norm=WAN)
    assert transform in explain(norm_causal_conv3d, **call).config
    y = norm_causal_conv3d(**call)
    assert_close(y, compute_expected(**call))
    input_bytes = call["x"].nbytes + call["cache"].nbytes
    activated_bytes = input_bytes if taps == 144 else 0
    allowed = y.nbytes + min(2 * input_bytes, 2**29) + activated_bytes + call["weight"].nbytes * taps // 27
    assert measure_peak_bytes(lambda: norm_causal_conv3d(**call)) <= allowed + 2**23  # the allocator rounds up
