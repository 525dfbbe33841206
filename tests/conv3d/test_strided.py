"""The encoders' strided conv equals every second output of the stride-1 conv."""

import pytest
import torch

from avkernels import explain
from avkernels.kernels.reference import conv3d as reference
from avkernels.ops.strided_conv3d import strided_conv3d
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory
from tests.conv3d.calls import CHANNELS_LAST, SMALL, STRIDED_OPTIONS, assert_close, make_call
from tests.conv3d.oracle import compute_expected_strided

each_option_set = pytest.mark.parametrize("options", STRIDED_OPTIONS.values(), ids=STRIDED_OPTIONS)


@each_option_set
@pytest.mark.parametrize("size", [(4, 6, 7), (3, 5, 4), (1, 2, 2)], ids=str)
def test_matches_at_odd_and_even_sizes(backend, device, half, options, size):
    call = make_call((2, 16, 16, *size), half, device, channels_last=size[0] > 1, **options)
    y = call_with_poisoned_memory(strided_conv3d, **call)
    assert y.is_contiguous(memory_format=CHANNELS_LAST)
    assert_close(y, compute_expected_strided(**call))


@pytest.mark.hopper
@pytest.mark.parametrize("size", [(31, 15), (32, 16), (33, 17), (65, 34), (16, 97)], ids=str)
def test_a_border_at_each_position_in_a_tile(size):
    call = make_call((1, 16, 16, 3, *size), torch.bfloat16, "cuda", channels_last=True, **STRIDED_OPTIONS["hunyuan"])
    assert_close(call_with_poisoned_memory(strided_conv3d, **call), compute_expected_strided(**call))


@pytest.mark.hopper
def test_float32_runs_in_tf32():
    call = make_call((1, 40, 40, 3, 37, 50), torch.float32, "cuda", channels_last=True, **STRIDED_OPTIONS["wan"])
    with torch.backends.cudnn.flags(True, allow_tf32=True):
        assert explain(strided_conv3d, **call).backend == "hopper"
        assert_relative_error_within(strided_conv3d(**call), compute_expected_strided(**call), 1e-3)


@each_option_set
@pytest.mark.parametrize("max_elements", [1, 25_000])
def test_the_reference_splits_long_clips_at_whole_strides(options, max_elements, monkeypatch):
    monkeypatch.setattr(reference, "MAX_ELEMENTS", max_elements)
    call = make_call((1, 32, 32, 13, 7, 9), torch.float64, "cpu", **options)
    assert_close(strided_conv3d(**call), compute_expected_strided(**call))


def test_the_registered_op_is_consistent():
    call = make_call(SMALL, torch.float32, "cpu")
    tensors = [call[name].requires_grad_() for name in ("x", "weight", "bias")]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(
        torch.ops.avkernels.strided_conv3d, (*tensors, "zeros", "zeros", True, 2, 0), test_utils=checks
    )


@pytest.mark.parametrize(
    ("options", "name"),
    [({"time_stride": 3}, "time_stride"), ({"leading_padding": 0, "space_pad": "reflect"}, "leading_padding")],
)
def test_invalid_options_are_named(options, name):
    with pytest.raises(ValueError, match=name):
        strided_conv3d(**make_call(SMALL, torch.float32, "cpu", **options))
