"""norm_causal_conv3d on every backend, and under autograd and torch.compile."""

import dataclasses

import pytest
import torch

from avkernels import GroupNorm, causal_conv3d, norm_causal_conv3d, norm_silu
from tests.assertions import assert_relative_error_within, assert_same_bits, call_with_poisoned_memory
from tests.conv3d.calls import SMALL, assert_close, each_layout
from tests.nested.calls import compute_expected, make_call


@each_layout
@pytest.mark.parametrize("options", [{}, {"cached": 2, "residual": True}], ids=["start", "stream"])
def test_narrow_layer_equals_norm_then_conv(options, channels_last, half, device):
    call = make_call(SMALL, device, half, channels_last=channels_last, **options)
    y = call_with_poisoned_memory(norm_causal_conv3d, **call)
    assert_close(y, compute_expected(**call))
    norm = call.pop("norm")
    composed = causal_conv3d(**call | {name: norm_silu(call[name], norm) for name in ("x", "cache") if name in call})
    assert_same_bits(y, composed)
    assert y.stride() == composed.stride()


@pytest.mark.parametrize("shape", [(0, 8, 8, 2, 4, 4), (1, 8, 8, 0, 4, 4), (1, 8, 0, 2, 4, 4)], ids=str)
def test_empty_tensors(shape, device):
    y = norm_causal_conv3d(**make_call(shape, device), algorithm="nested")
    assert y.shape == (shape[0], *shape[2:])


def test_gradients_reach_every_tensor():
    call = make_call((1, 4, 3, 3, 4, 5), "cpu", torch.float64, cached=2, residual=True, space_pad="reflect")
    tensors = [value for value in (*call.values(), *vars(call["norm"]).values()) if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        tensor.requires_grad_()
    actual, expected = (
        torch.autograd.grad(op(**call).square().sum(), tensors) for op in (norm_causal_conv3d, compute_expected)
    )
    assert len(actual) == 7
    for pair in zip(actual, expected, strict=True):
        assert_relative_error_within(*pair, 1e-12)


def test_opcheck(device):
    call = make_call(device=device, cached=2, residual=True)
    tensors = [call[name].requires_grad_() for name in ("x", "weight", "bias", "cache", "residual")]
    arguments = (*tensors, call["norm"].scale, call["norm"].shift, "zeros", "zeros", "nested", 0, 0.0, 1e-12, True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(torch.ops.avkernels.norm_causal_conv3d, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_into_one_graph(device):
    call = make_call(device=device, cached=1) | {"algorithm": "nested"}
    compiled = torch.compile(norm_causal_conv3d, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(**call), norm_causal_conv3d(**call))


def test_bad_arguments_are_named():
    call = make_call(SMALL, "cpu")
    for error, name, change in [
        (TypeError, "norm", {"norm": GroupNorm(4)}),
        (ValueError, "norm.scale", {"norm": dataclasses.replace(call["norm"], scale=torch.ones(3))}),
        (ValueError, "algorithm", {"algorithm": "fast"}),
        (ValueError, "cache", {"cache": call["x"]}),
    ]:
        with pytest.raises(error, match=f"^{name} must"):
            norm_causal_conv3d(**call | change)
