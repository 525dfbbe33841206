"""Filters with unbalanced time taps on frames of very different sizes, where Winograd cancels large terms."""

import pytest
import torch

from avkernels import causal_conv3d, explain, use_backend
from tests.accuracy.comparison import assert_near_eager_error
from tests.assertions import assert_same_bits, call_with_poisoned_memory
from tests.conv3d.calls import OPTION_SETS, each_layout, make_call
from tests.conv3d.oracle import compute_expected

pytestmark = pytest.mark.hopper
SHAPE = (1, 128, 128, 6, 64, 64)
FRAME_AXIS, CHANNEL_AXIS = 2, 1
TAP_SCALES = [(0, 0, 1), (1, 0, 0), (0, 1, 0), (1, 0, 1), (0.1, 0.3, 1), (0.72, 1, 1), (1, 0.6, 1), (1, 1, 1)]
TAP_SCALES += [(1, 2.05, 1), (1, 0.8, 1), (1, 1, 1.5)]  # just past the limit of the balance test, and within it
FRAME_SCALES = [(1, 1, 1, 0.01, 0.01, 0.01), (0.01, 0.01, 0.01, 1, 1, 1), (0.01, 0.01, 1, 0.01, 0.01, 0.01)]


def scale_time_axis(tensor, scales):
    tensor.mul_(tensor.new_tensor(scales)[: tensor.shape[2], None, None])


def check_each_frame(call, axes=(FRAME_AXIS,)):
    assert explain(causal_conv3d, **call, algorithm="winograd").algorithm == "winograd"
    with use_backend("torch"):
        eager = causal_conv3d(**call)
    for algorithm in ("auto", "winograd"):
        assert_near_eager_error(
            call_with_poisoned_memory(causal_conv3d, **call, algorithm=algorithm), eager, compute_expected(**call), axes
        )


@each_layout
@pytest.mark.parametrize("frame_scales", FRAME_SCALES, ids=str)
@pytest.mark.parametrize("tap_scales", TAP_SCALES, ids=str)
def test_each_frame_is_accurate(tap_scales, frame_scales, channels_last):
    call = make_call(SHAPE, torch.bfloat16, "cuda", channels_last=channels_last, bias=False)
    scale_time_axis(call["weight"], tap_scales)
    scale_time_axis(call["x"], frame_scales)
    check_each_frame(call)


@pytest.mark.parametrize("frames", [1, 2, 5])
@pytest.mark.parametrize("name", [name for name, options in OPTION_SETS.items() if "depth" not in options])
def test_inflated_filter_with_every_option(name, frames):
    call = make_call((2, 32, 32, frames, 19, 24), torch.bfloat16, "cuda", **OPTION_SETS[name])
    scale_time_axis(call["weight"], (0, 0, 1))
    scale_time_axis(call["x"], FRAME_SCALES[0])
    check_each_frame(call)


def test_one_unbalanced_output_channel():
    call = make_call(SHAPE, torch.bfloat16, "cuda", bias=False)
    call["weight"][77, :, :2] = 0
    scale_time_axis(call["x"], FRAME_SCALES[0])
    check_each_frame(call, axes=(CHANNEL_AXIS, FRAME_AXIS))


def test_one_unbalanced_input_channel():
    call = make_call(SHAPE, torch.bfloat16, "cuda", bias=False)
    call["weight"][:, 127, :2] = 0
    call["x"][:, :127] = 0
    scale_time_axis(call["x"], FRAME_SCALES[0])
    check_each_frame(call)


def test_subnormal_float16_weights():
    call = make_call(SHAPE, torch.float16, "cuda", bias=False)
    check_each_frame(call | {"weight": call["weight"] * 1e-4, "x": call["x"] * 1e3})


@each_layout
def test_direct_passes_are_causal(channels_last):
    call = make_call(SHAPE, torch.bfloat16, "cuda", channels_last=channels_last)
    scale_time_axis(call["weight"], (0.1, 0.3, 1))
    before = causal_conv3d(**call)
    for frame in reversed(range(SHAPE[3])):
        call["x"][:, :, frame] = torch.nan
        assert_same_bits(causal_conv3d(**call)[:, :, :frame], before[:, :, :frame])


def test_balanced_filter_keeps_winograd_and_normalized_input_skips_the_check():
    call = make_call(SHAPE, torch.bfloat16, "cuda")
    assert_same_bits(causal_conv3d(**call), causal_conv3d(**call, normalized_input=True))
    scale_time_axis(call["weight"], (0, 0, 1))
    unchecked = causal_conv3d(**call, normalized_input=True)
    assert not torch.equal(causal_conv3d(**call), unchecked)
    with use_backend("torch"):
        assert_near_eager_error(unchecked, causal_conv3d(**call), compute_expected(**call), (FRAME_AXIS,))


def test_graph_replay_follows_a_changed_filter():
    call = make_call(SHAPE, torch.bfloat16, "cuda")
    causal_conv3d(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = causal_conv3d(**call)
    scale_time_axis(call["weight"], (0, 0, 1))
    graph.replay()
    assert_same_bits(captured, causal_conv3d(**call))
