"""Nested Winograd against fp64, on every option and at the ends of bfloat16's range."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avkernels import RMSNorm, norm_causal_conv3d
from avkernels.dispatch.conv import nested
from avkernels.kernels.hopper.nested import winograd
from avkernels.ops.operator import override_config
from tests.assertions import VIEWS, assert_same_bits
from tests.conv3d.calls import assert_close
from tests.nested.calls import RAGGED, check_nested, compute_expected, each_transform, make_call, run_nested  # noqa: F401

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("each_transform")]
WAN = {"shift": None}


@pytest.mark.parametrize("frames", [1, 2, 3, 6])
@pytest.mark.parametrize("cached", [0, 1, 2])
@pytest.mark.parametrize("time_pad", ["zeros", "replicate"])
def test_every_frame_and_cache_count(frames, cached, time_pad):
    check_nested(make_call((2, 72, 40, frames, 13, 17), cached=cached, time_pad=time_pad, residual=True))


@pytest.mark.parametrize("size", [(2, 2), (5, 300), (300, 5), (6, 12), (7, 11), (48, 61), (61, 48)], ids=str)
@pytest.mark.parametrize("space_pad", ["zeros", "replicate", "reflect"])
def test_borders_and_slabs(size, space_pad):
    check_nested(make_call((1, 72, 40, 2, *size), cached=2, space_pad=space_pad, bias=False))


@pytest.mark.parametrize(
    "shape", [(1, 192, 192, 4, 60, 104), (1, 512, 264, 3, 30, 50), (1, 2048, 8, 2, 12, 9)], ids=str
)
def test_wide_layers(shape):
    check_nested(make_call(shape, cached=2, residual=True, norm=WAN))


@given(
    size=st.tuples(st.integers(1, 5), st.integers(2, 60), st.integers(2, 60)),
    cached=st.integers(0, 2),
    time_pad=st.sampled_from(["zeros", "replicate"]),
    space_pad=st.sampled_from(["zeros", "replicate", "reflect"]),
    residual=st.booleans(),
)
def test_random_shapes_and_options(size, **options):
    check_nested(make_call((2, 72, 40, *size), **options))


def test_a_norm_with_no_vectors_and_no_silu():
    check_nested(make_call() | {"norm": RMSNorm(eps=0.5, silu=False)})


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["x", "cache", "residual", "weight", "bias", "scale", "shift"])
@pytest.mark.filterwarnings("ignore:avkernels is using")
def test_views(name, view):
    call = make_call(cached=2, residual=True)
    if name in call:
        call[name] = VIEWS[view](call[name])
    else:
        call["norm"] = dataclasses.replace(call["norm"], **{name: VIEWS[view](getattr(call["norm"], name))})
    assert_close(norm_causal_conv3d(**call, algorithm="nested"), compute_expected(**call))


def test_a_cache_that_is_the_end_of_a_longer_chunk():
    call = make_call(cached=2)
    check_nested(call | {"cache": make_call(RAGGED)["x"].neg()[:, :, -2:]})


def test_smooth_activations_with_a_large_mean():
    call = make_call(cached=2)
    for name in ("x", "cache"):
        call[name] = call[name] * 0.05 + call["norm"].shift[:, None, None, None]
    check_nested(call | {"norm": dataclasses.replace(call["norm"], shift=call["norm"].shift.abs() + 3)})


@pytest.mark.parametrize(
    ("x", "norm", "weight"),
    [(1e15, 1, 1), (1e-15, 1, 1), (1, 1e30, 1), (1, 1e-30, 1), (1, 1, 1e30), (1, 1, 1e-30), (1, 1e-30, 1e30)],
)
def test_magnitudes(x, norm, weight):
    call = make_call(cached=2, bias=False)
    for tensor, factor in ((call["x"], x), (call["cache"], x), (call["weight"], weight)):
        tensor.mul_(factor)
    call["norm"] = RMSNorm(call["norm"].scale * norm, call["norm"].shift * norm, eps=0.0, min_norm=1e-12)
    check_nested(call)


def test_unbalanced_and_zero_channels():
    call = make_call(cached=2, bias=False)
    per_input, per_output = (2.0 ** torch.linspace(-40, 40, size, device="cuda").round() for size in RAGGED[1:3])
    per_output = per_output[:, None, None, None]
    call["weight"].mul_(per_output[..., None] / per_input[:, None, None, None])[3] = 0
    for vector in (call["norm"].scale, call["norm"].shift):
        vector.mul_(per_input)[5] = 0
    y = run_nested(call)
    assert_close((y / per_output).to(y.dtype), compute_expected(**call) / per_output)
    assert not y[:, 3].any()


@pytest.mark.parametrize("point", range(winograd.ROWS + 2))
@pytest.mark.parametrize("channels", [1, RAGGED[1]], ids=["one-channel", "all-channels"])
def test_the_worst_input_for_a_point_does_not_overflow(point, channels):
    """Every term of that point's sums has the same sign, along either axis."""
    call = make_call((1, 72, 40, 2, 18, 18), cached=2, bias=False) | {"norm": RMSNorm(eps=0.5**40, silu=False)}
    row = winograd.transform_inputs(torch.eye(winograd.ROWS + 2, device="cuda").unbind())[point]
    signs = torch.ones(18, device="cuda")
    signs[5:13] = torch.where(row < 0, -1, 1)
    for name in ("x", "cache"):
        call[name].zero_()[:, :channels] = signs[:, None] * signs
    call["weight"].zero_()[:, :channels] = 1
    y, expected = run_nested(call), compute_expected(**call)
    assert (y - expected).abs().max() <= 1e-2 * expected.abs().max()


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38, 7.0])
@pytest.mark.parametrize("frames", [4, 5])
def test_earlier_frames_and_other_clips_keep_their_bits(frames, value):
    call = make_call((2, 72, 40, frames, 13, 17), cached=1)
    before = run_nested(call)
    for frame in reversed(range(frames)):
        call["x"][0, :, frame] = value
        after = run_nested(call)
        assert_same_bits(after[0, :, :frame], before[0, :, :frame])
        assert_same_bits(after[1], before[1])


@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_an_outlier_stays_local(value):
    call = make_call((1, 72, 40, 2, 40, 40), cached=2)
    before = run_nested(call)
    call["x"][0, 3, 0, 20, 20] = value
    after = run_nested(call)
    assert after[0, :, :, 19:22, 19:22].isnan().all() == math.isnan(value)
    after[..., 12:30, 12:30] = before[..., 12:30, 12:30]
    assert_same_bits(after, before)


@pytest.mark.parametrize("segments", [1, 7])
@pytest.mark.parametrize("swaps_axes", [False, True])
def test_slabs_that_end_within_a_line(segments, swaps_axes):
    select_slabs, change = nested.select_slabs.current, {"segments": segments, "swaps_axes": swaps_axes}
    with override_config(nested.select_slabs, lambda *args: select_slabs(*args)._replace(**change)):
        check_nested(make_call((2, 72, 40, 5, 13, 251), cached=1, residual=True))


def test_a_graph_replays_on_new_input_and_weights():
    call = make_call(cached=2) | {"algorithm": "nested"}
    norm_causal_conv3d(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = norm_causal_conv3d(**call)
    for tensor in (call["x"], call["weight"], call["norm"].scale):
        tensor.mul_(-3)
    graph.replay()
    assert_same_bits(captured, norm_causal_conv3d(**call))
