"""The gradients of norm + SiLU, alone and joined to a conv."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from avkernels import causal_conv3d_norm, norm_causal_conv3d, norm_silu
from tests.assertions import assert_same_bits
from tests.conv3d.calls import OPTION_SETS, SMALL, TOLERANCES, make_call
from tests.conv3d.oracle import compute_expected
from tests.norm.oracle import CHANNELS_LAST, TOLERANCE, compute_expected_norm, make_random_norm, make_video
from tests.training.gradients import check_grads, compute_grads

each_memory_format = pytest.mark.parametrize("layout", [CHANNELS_LAST, torch.contiguous_format], ids=str)


def bind_norm(function, norm):
    """Return `function(x, norm)` as a function of x, and of any vectors that replace those of `norm`."""
    return lambda x, **vectors: function(x, replace(norm, **vectors))


@each_memory_format
@pytest.mark.parametrize(("groups", "channels"), [(0, 96), (4, 24), (8, 160)])
def test_gradients(groups, channels, layout, half, device):
    x, norm = make_video((2, channels, 2, 5, 7), device, half, layout), make_random_norm(groups, channels, device, half)
    tensors = {"x": x, "scale": norm.scale, "shift": norm.shift}
    grads = check_grads(bind_norm(norm_silu, norm), bind_norm(compute_expected_norm, norm), tensors, TOLERANCE[half])
    assert grads["x"].stride() == x.stride()
    for name, grad in compute_grads(bind_norm(norm_silu, norm), tensors).items():
        assert_same_bits(grad, grads[name])


@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("options", [{}, {"scale": None, "shift": None, "silu": False}], ids=["frozen", "bare"])
def test_the_input_gradient_alone(groups, options, half, device):
    x, norm = make_video((1, 8, 3, 20, 21), device, half), make_random_norm(groups, 8, device, half, **options)
    check_grads(bind_norm(norm_silu, norm), bind_norm(compute_expected_norm, norm), {"x": x}, TOLERANCE[half])


@pytest.mark.parametrize("groups", [0, 2])
def test_the_scale_gradient_alone(groups, half, device):
    x, norm = make_video((1, 8, 3, 20, 21), device, half), make_random_norm(groups, 8, device, torch.float32)
    functions = [partial(bind_norm(function, norm), x) for function in (norm_silu, compute_expected_norm)]
    check_grads(*functions, {"scale": norm.scale}, 1e-5)


def test_voxels_below_min_norm_have_a_constant_divisor(half, device):
    x, norm = make_video((1, 8, 2, 3, 5), device, half), make_random_norm(0, 8, device, half, min_norm=4.0)
    x[:, :, 0, 0] = 0
    check_grads(bind_norm(norm_silu, norm), bind_norm(compute_expected_norm, norm), {"x": x}, TOLERANCE[half])


@pytest.mark.gpu
@each_memory_format
@pytest.mark.parametrize("groups", [0, 32])
def test_programs_that_take_several_tiles(groups, layout, device):
    x = make_video((2, 128, 3, 128, 130), device, torch.float32, layout)
    norm = make_random_norm(groups, 128, device, torch.float32)
    tensors = {"x": x, "scale": norm.scale, "shift": norm.shift}
    check_grads(bind_norm(norm_silu, norm), bind_norm(compute_expected_norm, norm), tensors, 1e-5)


def _run_input_norm(norm, is_oracle, x, cache, weight, **options):
    if not is_oracle:
        return norm_causal_conv3d(x, norm, weight, cache=cache, **options)
    return compute_expected(compute_expected_norm(x, norm), weight, cache=compute_expected_norm(cache, norm), **options)


def _run_output_norm(keep_raw, norm, is_oracle, **call):
    if not is_oracle:
        return causal_conv3d_norm(norm=norm, keep_raw=keep_raw, **call)
    raw = compute_expected(**call)
    return compute_expected_norm(raw, norm), raw if keep_raw else None


@pytest.mark.parametrize("frozen", [(), ("x", "cache"), ("weight", "bias", "scale", "shift")], ids=str)
@pytest.mark.parametrize(
    ("run", "groups"),
    [(_run_input_norm, 0), (partial(_run_output_norm, True), 0), (partial(_run_output_norm, False), 4)],
    ids=["input-norm", "output-norm-and-raw", "output-norm"],
)
def test_a_norm_joined_to_a_conv(run, groups, frozen, device):
    norm = make_random_norm(groups, 32, device, torch.bfloat16)
    call = make_call(SMALL, torch.bfloat16, device, **OPTION_SETS["wan-block"])
    call |= {"scale": norm.scale, "shift": norm.shift}

    def run_call(is_oracle, **tensors):
        tensors = call | tensors
        return run(replace(norm, scale=tensors.pop("scale"), shift=tensors.pop("shift")), is_oracle, **tensors)

    tensors = {name: tensor for name, tensor in call.items() if name not in frozen}
    check_grads(partial(run_call, False), partial(run_call, True), tensors, TOLERANCES[torch.bfloat16][0])


@pytest.mark.parametrize("groups", [0, 4])
def test_opcheck_of_the_backward_op(groups, device):
    x, norm = make_video((2, 8, 2, 3, 5), device, torch.bfloat16), make_random_norm(groups, 8, device, torch.bfloat16)
    arguments = x.flip(0), x, norm.scale, None, groups, 1e-6, 0.0, True, True, groups > 0, False
    torch.library.opcheck(torch.ops.avkernels.norm_silu_backward, arguments)
