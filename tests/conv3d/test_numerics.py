"""Range, causality and isolation, under each algorithm."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import causal_conv3d
from tests.assertions import assert_same_bits
from tests.conv3d.calls import OPTION_SETS, assert_close, check_conv, each_algorithm, each_layout, make_call
from tests.conv3d.oracle import compute_expected

pytestmark = each_algorithm
SHAPE = (1, 32, 32, 5, 9, 11)


@pytest.fixture
def bfloat16(half):
    if half != torch.bfloat16:
        pytest.skip("Triton's interpreter has no working bfloat16")
    return half


@each_layout
@pytest.mark.parametrize("value", [3.0, torch.nan, torch.inf])
def test_changing_a_frame_does_not_change_earlier_outputs(value, channels_last, algorithm, half, device):
    call = make_call(SHAPE, half, device, channels_last=channels_last, algorithm=algorithm)
    before = causal_conv3d(**call)
    for frame in range(1, SHAPE[3]):
        changed = call["x"].clone()
        changed[:, :, frame] = value
        after = causal_conv3d(**call | {"x": changed})
        assert_same_bits(after[:, :, :frame], before[:, :, :frame])
        assert not torch.equal(after[:, :, frame], before[:, :, frame])


@pytest.mark.parametrize("name", ["plain", "wan-block"])
def test_changing_a_clip_does_not_change_other_clips(name, algorithm, half, device):
    call = make_call((3, 32, 32, 3, 5, 7), half, device, **OPTION_SETS[name], algorithm=algorithm)
    before = causal_conv3d(**call)
    for argument in {"x", "cache", "residual"} & call.keys():
        call[argument][1] = torch.nan
    after = causal_conv3d(**call)
    assert_same_bits(after[::2], before[::2])
    assert after[1].isnan().all()


@each_layout
def test_smooth_activations_with_a_large_mean(channels_last, algorithm, half, device):
    call = make_call(SHAPE, half, device, channels_last=channels_last)
    coarse = call["x"][:, :, :2, :3, :3].float()
    call["x"].copy_(F.silu(8 + F.interpolate(coarse, SHAPE[3:], mode="trilinear")))
    check_conv(call, algorithm)


@pytest.mark.parametrize("scale", [1e5, 1e-6, 1e30, 1e-30])
def test_bfloat16_range(scale, algorithm, bfloat16, device):
    call = make_call(SHAPE, bfloat16, device)
    check_conv(call | {"x": call["x"] * scale, "bias": call["bias"] * scale}, algorithm)


def test_bfloat16_near_its_maximum(algorithm, bfloat16, device):
    call = make_call(SHAPE, bfloat16, device)
    check_conv(call | {"x": call["x"].sign() * 3e38, "weight": call["weight"] / 64}, algorithm)


def test_float16_near_its_maximum(algorithm, backend, device):
    call = make_call(SHAPE, torch.float16, device)
    check_conv(call | {"x": call["x"].sign() * 65000, "weight": call["weight"] / 8}, algorithm)
    check_conv(call | {"x": call["x"] / 256, "weight": call["weight"].sign() * 65000}, algorithm)


def test_outlier_affects_only_its_neighborhood(algorithm, half, device):
    call = make_call(SHAPE, half, device)
    call["x"][0, 5, 1, 4, 5] = torch.finfo(half).max / 4
    y, expected = check_conv(call, algorithm), compute_expected(**call)
    near = torch.zeros_like(y, dtype=torch.bool)
    near[:, :, 1:4, 3:6, 4:7] = True
    assert_close(y.masked_fill(near, 0), expected.masked_fill(near, 0))
