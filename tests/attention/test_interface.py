"""Argument errors, derivatives, autocast, compilation and plans."""

import pytest
import torch

from avkernels import explain, relative_position_attention, use_backend
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.attention.oracle import compute_expected, make_inputs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(2, 5, 16)}, r"query must have shape \(B, T, heads, D\); got \(2, 5, 16\)"),
        ({"key": torch.ones(2, 6, 2, 8)}, r"key must have shape \(2, 5, 2, 8\); got \(2, 6, 2, 8\)"),
        ({"value": torch.ones(2, 5, 2, 8).half()}, "value must have dtype torch.float32; got torch.float16"),
        ({"positions": torch.ones(5, 2, 8)}, r"positions must have shape \(9, 2, 8\); got \(5, 2, 8\)"),
        ({"content_bias": torch.ones(16)}, r"content_bias must have shape \(2, 8\); got \(16,\)"),
        ({"lengths": torch.ones(2)}, "lengths must have dtype torch.int64 or torch.int32"),
        ({"lengths": torch.ones(2, dtype=torch.int64, device="meta")}, "lengths must be on cpu"),
        ({"context": 3}, r"context must be a pair \(left, right\); got 3"),
        ({"context": (-1, 0)}, r"context\[0\] must be at least 0; got -1"),
        ({"chunk_size": 0}, "chunk_size must be at least 1; got 0"),
        ({"chunk_size": 1.0}, "chunk_size must be an integer; got 1.0"),
        ({"center": 9}, "center must be a row of positions, below 9; got 9"),
        ({"scale": 0}, "scale must be positive and finite; got 0"),
        ({"scale": float("nan")}, "scale must be positive and finite; got nan"),
    ],
)
def test_invalid_argument_raises(changes, message):
    call = make_inputs(2, 5, 2, 8, torch.float32, "cpu")
    relative_position_attention(**call)  # a cached launcher must not skip the checks
    with pytest.raises(ValueError, match=message):
        relative_position_attention(**call | changes)


def test_gradients_match_finite_differences_and_ignore_nan_in_padding(device):
    call, lengths = make_inputs(2, 6, 1, 3, torch.float64, device), torch.tensor([6, 2], device=device)

    def run_attention(*tensors):
        return relative_position_attention(**dict(zip(call, tensors, strict=True)), lengths=lengths, context=(2, 1))

    tensors = [tensor.requires_grad_() for tensor in call.values()]
    assert torch.autograd.gradcheck(run_attention, tensors, nondet_tol=1e-12)
    expected = torch.autograd.grad(run_attention(*tensors).square().sum(), tensors)
    for tensor in tensors[:3]:
        tensor.data[1, 2:] = torch.nan
    torch.testing.assert_close(torch.autograd.grad(run_attention(*tensors).square().sum(), tensors), expected)


def test_float32_keeps_its_precision(device):
    call = make_inputs(2, 50, 2, 36, torch.float32, device)
    assert_relative_error_within(relative_position_attention(**call), compute_expected(**call), 1e-6)


def test_autocast_casts_every_float_argument(device):
    call = make_inputs(2, 9, 2, 64, torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = relative_position_attention(**call)
    assert_same_bits(actual, relative_position_attention(**{name: t.bfloat16() for name, t in call.items()}))


def test_one_dynamic_graph_serves_every_length(device):
    torch.compiler.reset()
    compiled = torch.compile(relative_position_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for frame_count in (5, 9, 17):
        call = make_inputs(2, frame_count, 3, 64, torch.bfloat16, device)
        with torch.compiler.set_stance("default" if frame_count == 5 else "fail_on_recompile"):
            assert_same_bits(
                compiled(**call, context=(3, None)), relative_position_attention(**call, context=(3, None))
            )


def test_one_hopper_kernel_serves_every_size_and_explain_names_the_copies():
    pytest.importorskip("cutlass.cute")

    def explain_call(*shape, position_count=None, **options):
        call = make_inputs(*shape, torch.bfloat16, "meta", position_count)
        with use_backend("hopper"):
            return explain(relative_position_attention, **call, **options, target="H100")

    plain, clipped = explain_call(2, 9, 8, 64), explain_call(1, 300, 3, 64, position_count=73, center=64)
    assert plain.kernels == explain_call(1, 300, 3, 64).kernels and len(plain.kernels) == 1
    assert [spec.is_clipped for spec in clipped.kernels] == [True]
    assert (plain.config, clipped.config) == ("128x64", "128x64, positions copied")
    assert explain_call(1, 300, 3, 64, position_count=73, center=64, context=(64, 8)).config == "128x64"
    with pytest.raises(RuntimeError, match="at most 128 channels per head; got 136"):
        explain_call(1, 4, 1, 136)
    assert explain_call(1, 4, 1, 192).config == "Triton"
