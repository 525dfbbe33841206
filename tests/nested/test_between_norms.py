"""norm_conv3d_norm: GroupNorm statistics from the producer, filters of depth 1 and non-causal padding."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avkernels import GroupNorm, explain
from avkernels.dispatch.conv import nested
from avkernels.kernels.reference.norm import apply_coefficients, compute_coefficients
from avkernels.ops.norm_conv3d_norm import norm_conv3d_norm
from avkernels.ops.operator import override_config
from tests.assertions import assert_relative_error_within, assert_same_bits, call_with_poisoned_memory
from tests.conv3d.calls import assert_close
from tests.conv3d.oracle import compute_expected as compute_expected_conv
from tests.nested.calls import RAGGED, compute_expected, make_call
from tests.norm.oracle import TOLERANCE, compute_expected_norm, make_random_norm, make_video

each_depth = pytest.mark.parametrize("depth", [1, 3])


def make_group_call(shape=RAGGED, device="cuda", dtype=torch.bfloat16, **options):
    batch, channels, _, *size = shape
    x, norm = make_video((batch, channels, *size), device, dtype), make_random_norm(4, channels, device, dtype)
    return make_call(shape, device, dtype, **{"residual": True} | options) | {"x": x, "norm": norm}


def run_call(call, output_groups=2, **options):
    """Check the second result against the first, and return both."""
    call, weight = call | {"algorithm": "nested"} | options, call["weight"]
    output_norm = make_random_norm(output_groups, weight.shape[0], weight.device, weight.dtype)
    call["input_norm"], call["output_norm"] = call.pop("norm"), output_norm
    if weight.is_cuda and call["algorithm"] == "nested":
        assert explain(norm_conv3d_norm, **call).algorithm == "nested"
    y, second = call_with_poisoned_memory(norm_conv3d_norm, **call)
    if options.get("output_part") == "all":
        assert_relative_error_within(second, compute_expected_norm(y, output_norm), TOLERANCE[torch.bfloat16])
    else:
        activated = apply_coefficients(y.double(), second.double(), True)
        assert_relative_error_within(activated, compute_expected_norm(y, output_norm), 1e-4)
    return y, second


def check_call(call, **options):
    assert_close(run_call(call, **options)[0], compute_expected(**call))


@pytest.mark.parametrize("output_part", ["coefficients", "all"])
@pytest.mark.parametrize("has_coefficients", [False, True])
@pytest.mark.parametrize("algorithm", ["nested", "direct"])
def test_each_part_of_the_norms(algorithm, has_coefficients, output_part, device):
    call = make_group_call(device=device)
    coefficients = compute_coefficients(call["x"], call["norm"]) if has_coefficients else None
    check_call(call, algorithm=algorithm, coefficients=coefficients, output_part=output_part)


@pytest.mark.hopper
@each_depth
@given(
    size=st.tuples(st.integers(1, 5), st.integers(2, 60), st.integers(2, 60)),
    time_pad=st.sampled_from(["zeros", "replicate"]),
    space_pad=st.sampled_from(["zeros", "replicate", "reflect"]),
    causal=st.booleans(),
)
def test_random_shapes_and_options(depth, size, **options):
    check_call(make_group_call((2, 72, 40, *size), depth=depth, **options))


@pytest.mark.hopper
@each_depth
@pytest.mark.parametrize("swaps_axes", [False, True])
@pytest.mark.parametrize("segments", [1, 7])
def test_slabs_that_end_within_a_line(depth, swaps_axes, segments):
    def select_slabs(layer, forced):
        return next(nested.list_candidates(layer))._replace(swaps_axes=swaps_axes, segments=segments)

    with override_config(nested.select_slabs, select_slabs):
        check_call(make_group_call((2, 72, 40, 9, 13, 251), depth=depth))
        check_call(make_call((2, 72, 40, 9, 13, 251), depth=depth, cached=1, residual=True))


@pytest.mark.hopper
@pytest.mark.parametrize("batch", [1, 2])
def test_output_channels_in_parts_within_a_workspace_limit(batch):
    call, limit = make_group_call((batch, 72, 512, 3, 13, 17)), 2**23
    options = {"algorithm": "nested", "max_workspace_bytes": limit}
    assert "parts" in explain(norm_conv3d_norm, call["x"], call["norm"], call["weight"], **options).config
    check_call(call, **options)


def test_an_input_that_a_group_norm_has_activated_frame_by_frame(device):
    call = make_group_call(device=device)
    norm, frames = call.pop("norm"), call["x"].split(1, 2)
    x = torch.cat([compute_expected_norm(frame, norm) for frame in frames], 2)
    call["x"] = x.to(torch.bfloat16, memory_format=torch.channels_last_3d)
    y, _ = call_with_poisoned_memory(norm_conv3d_norm, **call, input_norm=norm, is_activated=True, algorithm="nested")
    assert_close(y, compute_expected_conv(**call))


@pytest.mark.hopper
@each_depth
@pytest.mark.parametrize("shape", [(1, 512, 512, 2, 40, 64), (3, 256, 128, 1, 93, 125)], ids=str)
def test_wide_layers(shape, depth):
    call = make_group_call(shape, depth=depth)
    check_call(call | {"norm": dataclasses.replace(call["norm"], groups=32)}, output_groups=32)


@pytest.mark.hopper
@pytest.mark.parametrize(("depth", "causal"), [(1, True), (3, False)])
@pytest.mark.parametrize("time_pad", ["zeros", "replicate"])
@pytest.mark.parametrize("frames", [1, 4, 5])
def test_rms_norm(frames, time_pad, depth, causal):
    options = {"depth": depth, "causal": causal, "time_pad": time_pad, "space_pad": "reflect", "residual": True}
    check_call(make_call((2, 72, 40, frames, 13, 17), **options))


@pytest.mark.hopper
def test_output_groups_that_split_a_run_of_channels():
    check_call(make_group_call(), output_groups=20)


@pytest.mark.hopper
@each_depth
def test_input_and_output_with_a_large_mean(depth):
    call = make_group_call(depth=depth)
    check_call(call | {"x": call["x"] + 100, "bias": call["bias"] + 50})


@pytest.mark.hopper
@each_depth
@pytest.mark.parametrize("channels", [slice(1), slice(None)], ids=["one-channel", "all-channels"])
def test_one_voxel_with_all_the_variance_does_not_overflow(channels, depth):
    call = make_group_call((1, 72, 40, 2, 300, 300), depth=depth, space_pad="replicate", time_pad="replicate")
    call["x"].zero_()[:, channels, 0, 0, 0] = 1
    call["weight"].zero_()[:, channels] = 1
    call["norm"] = GroupNorm(4, call["norm"].scale.fill_(1), call["norm"].shift.fill_(0.1), eps=1e-20)
    y, expected = run_call(call)[0], compute_expected(**call)
    assert (y - expected).abs().max() <= 1e-2 * expected.abs().max()


@pytest.mark.hopper
@each_depth
@pytest.mark.parametrize("shift", [-14, -30])
def test_recomputed_outputs_enter_the_statistics(shift, depth):
    call = make_group_call(depth=depth, bias=False)
    call["residual"].zero_()
    call["norm"].shift.fill_(shift)
    call["norm"].scale.mul_(0.3)
    call["weight"].mul_(2.0**-shift)
    check_call(call)


@pytest.mark.hopper
@each_depth
def test_other_clips_keep_their_bits(depth):
    call = make_group_call(depth=depth) | {"algorithm": "nested", "output_norm": GroupNorm(2)}
    call["input_norm"] = call.pop("norm")
    before = norm_conv3d_norm(**call)
    call["x"][0] = torch.nan
    for actual, expected in zip(norm_conv3d_norm(**call), before, strict=True):
        assert_same_bits(actual[1], expected[1])


def test_gradients_pass_through_the_coefficients():
    call = make_group_call((1, 4, 4, 2, 4, 5), "cpu", torch.float64)
    x, norm, weight = call["x"].requires_grad_(), call["norm"], call["weight"]
    y, coefficients = norm_conv3d_norm(x, None, weight, output_norm=norm)
    actual = norm_conv3d_norm(y, norm, weight, coefficients=coefficients)[0]
    gradients = [
        torch.autograd.grad(z.square().sum(), x, retain_graph=True)[0]
        for z in (actual, compute_expected(y, norm, weight))
    ]
    assert_relative_error_within(*gradients, 1e-5)


def test_bad_arguments_are_named():
    call = make_group_call(device="cpu")
    call["input_norm"], coefficients = call.pop("norm"), torch.ones(2, 3, 72)
    for name, change in [
        ("cache", {"cache": call["x"][:, :, :2]}),
        ("coefficients", {"coefficients": coefficients[:1]}),
        ("coefficients", {"coefficients": coefficients.mT.contiguous().mT}),
        ("coefficients", {"coefficients": coefficients, "input_norm": None}),
        ("output_part", {"output_part": "apply", "output_norm": GroupNorm(2)}),
        ("norm.groups", {"output_norm": GroupNorm(7)}),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            norm_conv3d_norm(**call | change)
