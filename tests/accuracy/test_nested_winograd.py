"""Activations far below the range that the norm proves, and dark frames beside bright ones."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import RMSNorm, causal_conv3d, use_backend
from tests.accuracy.comparison import assert_near_eager_error
from tests.assertions import assert_same_bits
from tests.nested.calls import compute_expected, each_transform, make_call, run_nested  # noqa: F401

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("each_transform")]
each_orientation = pytest.mark.parametrize("size", [(5, 40), (40, 5), (48, 61)], ids=str)


def run_eager(x, norm, cache=None, **options):
    def activate_tensor(tensor):
        return F.silu(F.rms_norm(tensor.movedim(1, -1), norm.scale.shape, norm.scale, norm.eps) + norm.shift).movedim(
            -1, 1
        )

    with use_backend("torch"):
        return causal_conv3d(activate_tensor(x), cache=None if cache is None else activate_tensor(cache), **options)


def make_unshifted_call(frames, size, **options):
    call = make_call((2, 72, 40, frames, *size), bias=False, **options)
    return call | {"norm": RMSNorm(call["norm"].scale, torch.zeros_like(call["norm"].shift), eps=1e-6)}


def check_each_frame(call):
    assert_near_eager_error(run_nested(call), run_eager(**call), compute_expected(**call), axes=(0, 2))


@each_orientation
@pytest.mark.parametrize("magnitude", [1e-5, 1e-6, 1e-7, 1e-8, 1e-10, 1e-25])
def test_input_far_below_the_epsilon(magnitude, size):
    call = make_unshifted_call(3, size, cached=1, space_pad="reflect", time_pad="replicate", residual=True)
    for name in ("x", "cache", "residual"):
        call[name][0] *= magnitude
    check_each_frame(call)


@pytest.mark.parametrize("shift", [-8, -14, -30])
def test_shift_that_saturates_silu(shift):
    call = make_unshifted_call(4, (13, 17), cached=2)
    call["norm"].shift.fill_(shift)
    check_each_frame(call)


@each_orientation
@pytest.mark.parametrize("dark_magnitude", [3e-4, 1e-4, 1e-5])
@pytest.mark.parametrize("tap", range(3))
def test_single_tap_filter_on_dark_frames(tap, dark_magnitude, size):
    call = make_unshifted_call(6, size)
    call["weight"][:, :, torch.arange(3) != tap] = 0
    call["x"][:, :, 3:] *= dark_magnitude
    check_each_frame(call)


def test_recomputed_frames_are_causal():
    call = make_unshifted_call(5, (13, 17), cached=2)
    for name in ("x", "cache"):
        call[name] *= 1e-10
    before = run_nested(call)
    for frame in reversed(range(5)):
        call["x"][:, :, frame] *= 1e10
        assert_same_bits(run_nested(call)[:, :, :frame], before[:, :, :frame])
