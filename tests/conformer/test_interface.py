"""Errors, precision modes, gradients and tracing."""

import pytest
import torch

from avkernels import ConformerOptions, conformer_conv_module
from tests.assertions import assert_relative_error_within
from tests.conformer.oracle import assert_close, check_conformer, compute_expected, make_inputs

CAUSAL = ConformerOptions(padding="causal")


def make_small_inputs(dtype=torch.float32, device="cpu", frames=9):
    return make_inputs(2, frames, 128, 7, dtype, torch.device(device))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": torch.ones(9, 128)}, ValueError, "x must have shape"),
        ({"x": torch.ones(2, 9, 128, dtype=torch.int32)}, TypeError, "x must have dtype"),
        ({"w1": torch.ones(128, 256)}, ValueError, r"w1 must have shape \(256, 128\)"),
        ({"w1": None}, TypeError, "w1 must be a torch.Tensor"),
        ({"w2": torch.ones(128, 128).half()}, TypeError, "w2 must have dtype"),
        ({"w2": torch.ones(128, 128, device="meta")}, ValueError, "w2 must be on cpu"),
        ({"dw": torch.ones(128, 2, 7)}, ValueError, "dw must have shape"),
        ({"dw": torch.ones(128, 8)}, ValueError, "even number of taps"),
        ({"b1": torch.ones(128)}, ValueError, r"b1 must have shape \(256\)"),
        ({"b2": torch.ones(128, device="meta")}, ValueError, "b2 must be on cpu"),
        ({"ln_w": [1.0] * 128}, TypeError, "ln_w must be a torch.Tensor"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"lengths": torch.ones(2)}, TypeError, "lengths must have dtype"),
        ({"mask": torch.ones(2, 8, dtype=torch.bool)}, ValueError, "mask must have shape"),
        (
            {"mask": torch.ones(2, 9).bool(), "lengths": torch.ones(2).long()},
            ValueError,
            "lengths and mask are mutually exclusive",
        ),
        ({"cache": torch.ones(2, 6, 128)}, ValueError, "cache requires options.padding='causal'"),
        ({"cache": torch.ones(2, 5, 128), "options": CAUSAL}, ValueError, "cache must have shape"),
        ({"bn_stats": torch.ones(2, 128)}, TypeError, "bn_stats must be a pair"),
        ({"bn_stats": (torch.ones(128), None)}, ValueError, "bn_stats must hold both"),
        ({"options": {"residual": False}}, TypeError, "options must be a ConformerOptions"),
        ({"options": ConformerOptions(padding=(3, 4))}, ValueError, "adding up to 6"),
        ({"options": ConformerOptions(activation="relu")}, ValueError, "activation must be one of"),
        ({"options": ConformerOptions(pre_norm="none")}, ValueError, "ln_w and ln_b must be None"),
    ],
)
def test_invalid_arguments(change, error, message):
    with pytest.raises(error, match=message):
        conformer_conv_module(**make_small_inputs() | change)


@pytest.mark.filterwarnings("ignore:avkernels is using its slower")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float32_and_float64_keep_their_precision(dtype, device):
    with torch.inference_mode():
        check_conformer(make_small_inputs(dtype, device))


@pytest.mark.parametrize("residual", [True, False])
def test_autocast_normalises_before_it_rounds(residual, half, device):
    inputs, options = make_small_inputs(device=device), ConformerOptions(residual=residual)
    inputs["x"] += 100
    with torch.autocast(device.type, half):
        y = conformer_conv_module(**inputs, options=options)
    assert y.dtype == (torch.float32 if residual else half)
    branch = compute_expected(**inputs, options=options._replace(residual=False))
    assert_relative_error_within(y - inputs["x"] if residual else y, branch, 1e-2, axes=())


def test_gradients(half, device):
    inputs = {name: tensor.requires_grad_() for name, tensor in make_small_inputs(half, device).items()}
    lengths, grad_output = torch.tensor([9, 4], device=device), make_small_inputs(half, device)["x"].flip(2)
    actual, expected = (
        torch.autograd.grad((op(**inputs, lengths=lengths) * grad_output).sum(), list(inputs.values()))
        for op in (conformer_conv_module, compute_expected)
    )
    for pair in zip(actual, expected, strict=True):
        assert_relative_error_within(*pair, 1e-2, axes=())


def test_gradients_flow_through_the_cache():
    inputs = make_small_inputs(torch.float64)
    x = inputs["x"].requires_grad_()
    _, cache = conformer_conv_module(**inputs | {"x": x[:, :4]}, cache=x.new_zeros(2, 6, 128), options=CAUSAL)
    y, _ = conformer_conv_module(**inputs | {"x": x[:, 4:]}, cache=cache, options=CAUSAL)
    offline_output = compute_expected(**inputs, options=CAUSAL)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(offline_output[:, 4:].sum(), x)[0])


@pytest.mark.parametrize("streaming", [False, True])
def test_opcheck(streaming, device):
    x, ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2 = make_small_inputs(torch.bfloat16, device).values()
    cache = x[:, :6].clone() if streaming else None
    tensors = (x.requires_grad_(), ln_w, ln_b, w1, b1, dw, None, bn_w, bn_b, None, None, w2, b2, None, None, cache)
    op = torch.ops.avkernels.conformer_conv_module_streaming if streaming else torch.ops.avkernels.conformer_conv_module
    torch.library.opcheck(op.default, (*tensors, None, 1e-5, 1e-5, 6, "layer", "affine", "silu", True))


def test_dynamic_graph_does_not_recompile_for_new_lengths(device):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(conformer_conv_module, backend=record_graph, fullgraph=True, dynamic=True)
    for frames in 5, 9, 17:
        inputs = make_small_inputs(torch.bfloat16, device, frames) | {
            "lengths": torch.tensor([frames, 3], device=device)
        }
        y, eager = compiled(**inputs), conformer_conv_module(**inputs)
        assert torch.equal(y, eager) and y.stride() == eager.stride()
    assert len(graphs) == 1
