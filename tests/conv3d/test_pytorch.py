"""The conv with PyTorch's dtypes, autocast, gradients, torch.compile and changing weights."""

import pytest
import torch

from avkernels import causal_conv3d, explain
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.conv3d.calls import OPTION_SETS, SMALL, TOLERANCES, assert_close, check_conv, each_layout, make_call
from tests.conv3d.oracle import compute_expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.filterwarnings("ignore:avkernels is using")
def test_float64_and_float32_without_tf32_keep_their_precision(dtype, device):
    call = make_call((1, 32, 32, 3, 16, 16), dtype, device, **OPTION_SETS["wan-block"])
    assert explain(causal_conv3d, **call).backend == "torch"
    check_conv(call)


def test_float16(backend, device):
    check_conv(make_call(SMALL, torch.float16, device))


def test_autocast(half, device):
    call = make_call(SMALL, torch.float32, device, **OPTION_SETS["wan-block"])
    with torch.autocast(device.type, half):
        y = causal_conv3d(**call)
    assert_same_bits(y, check_conv({name: tensor.to(half) for name, tensor in call.items()}))


def test_inference_mode(half, device):
    with torch.inference_mode():
        check_conv(make_call(SMALL, half, device))


@pytest.mark.parametrize("name", ["wan-block", "ltx", "hunyuan-upsampler"])
def test_gradients(name, half, device):
    call = make_call(SMALL, half, device, **OPTION_SETS[name])
    tensors = {key: value.requires_grad_() for key, value in call.items() if isinstance(value, torch.Tensor)}
    wide = {key: value.detach().double().requires_grad_() for key, value in tensors.items()}
    y = causal_conv3d(**call)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    y.backward(upstream)
    compute_expected(**call | wide).backward(upstream.double())
    for key, tensor in tensors.items():
        assert tensor.grad.dtype == half
        assert_relative_error_within(tensor.grad, wide[key].grad, TOLERANCES[half][0], axes=())


def test_second_derivatives_and_tangents():
    call = make_call((1, 2, 2, 2, 2, 2), torch.float64, "cpu", cached=1)
    tensors = [tensor.requires_grad_() for tensor in call.values()]

    def run_conv(*values):
        return causal_conv3d(**dict(zip(call, values, strict=True)))

    assert torch.autograd.gradcheck(run_conv, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run_conv, tensors, fast_mode=True)


@torch.no_grad()
def test_changed_weights_are_used(half, device):
    call = make_call(SMALL, half, device)
    layer = torch.nn.Conv3d(32, 32, 3, dtype=half, device=device)
    state = {name: call[name] for name in ("weight", "bias")}
    for change in (
        lambda: None,
        lambda: layer.weight.data.mul_(2),
        lambda: layer.load_state_dict(state),
        lambda: layer.to("cpu").apply(lambda module: module.weight.data.neg_()).to(device),
    ):
        change()
        check_conv(call | {"weight": layer.weight, "bias": layer.bias})


@each_layout
def test_opcheck(channels_last, device):
    call = make_call(SMALL, torch.bfloat16, device, channels_last=channels_last, cached=2, residual=True)
    tensors = [call[name].requires_grad_() for name in ("x", "weight", "bias", "cache", "residual")]
    results = torch.library.opcheck(
        torch.ops.avkernels.causal_conv3d, (*tensors, "zeros", "zeros", True, None, "auto", False)
    )
    assert set(results.values()) == {"SUCCESS"}


@each_layout
def test_one_dynamic_graph_serves_every_length(channels_last, device):
    torch.compiler.reset()
    compiled = torch.compile(causal_conv3d, fullgraph=True, dynamic=True)
    for frames in (5, 9, 17):
        call = make_call((1, 32, 32, frames, 6, 7), torch.bfloat16, device, channels_last=channels_last)
        with torch.compiler.set_stance("default" if frames == 5 else "fail_on_recompile"):
            y = compiled(**call)
        eager = causal_conv3d(**call)
        assert y.stride() == eager.stride()
        assert_same_bits(y, eager)
        assert_close(y, compute_expected(**call))


def test_a_backward_inside_autocast_keeps_float32_gradients(device):
    call = make_call(SMALL, torch.float32, device)
    y = causal_conv3d(**call | {"x": call["x"].requires_grad_()})
    (outside,) = torch.autograd.grad(y.sum(), call["x"], retain_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        (inside,) = torch.autograd.grad(y.sum(), call["x"])
    torch.testing.assert_close(inside, outside)


def test_a_cache_that_is_never_read_gets_no_gradient(device):
    call = make_call(SMALL, torch.float32, device, depth=1, cached=1)
    call["cache"].requires_grad_()
    causal_conv3d(**call).sum().backward()
    assert call["cache"].grad is None
