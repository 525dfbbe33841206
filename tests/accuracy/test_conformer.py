"""Inputs on which applying the first LayerNorm after the GEMM could lose accuracy."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import ConformerOptions, conformer_conv_module
from tests.accuracy.comparison import assert_near_eager_error
from tests.assertions import call_with_poisoned_memory
from tests.conformer.oracle import compute_expected, make_inputs

TAPS = 7
NO_RESIDUAL = ConformerOptions(residual=False)


def run_eager(x, ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2, lengths=None):
    h = F.glu(F.linear(F.layer_norm(x, ln_w.shape, ln_w, ln_b), w1, b1))
    if lengths is not None:
        h = h * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]
    h = F.conv1d(h.mT, dw[:, None], padding=TAPS // 2, groups=len(dw)).mT
    return F.linear(F.silu(torch.addcmul(bn_b, h, bn_w)), w2, b2)


def make_half_inputs(dtype, device, width=None):
    frames, width = (300, width or 1024) if device.type == "cuda" else (20, width or 128)
    return {name: tensor.to(dtype) for name, tensor in make_inputs(3, frames, width, TAPS, dtype, device).items()}


def check_each_utterance(inputs):
    actual = call_with_poisoned_memory(conformer_conv_module, **inputs, options=NO_RESIDUAL)
    assert_near_eager_error(actual, run_eager(**inputs), compute_expected(**inputs, options=NO_RESIDUAL), axes=(0,))


@pytest.mark.parametrize(
    "factors",
    [
        {"ln_w": 1e-4, "ln_b": 1e-4, "b1": 1e-4, "dw": 5000},
        {"w1": 1e-4, "b1": 1e-4, "dw": 5000},
        {"w1": 1e-4, "ln_w": 3e3},  # from 1e4 on, the eager norm overflows
        {"w1": 1e4, "ln_w": 1e-4, "ln_b": 1e-4},
    ],
    ids=str,
)
def test_tiny_and_huge_float16_weights(factors, backend, device):
    inputs = make_half_inputs(torch.float16, device)
    check_each_utterance(inputs | {name: inputs[name] * factor for name, factor in factors.items()})


def test_tiny_float16_value_rows_beside_usual_gate_rows(backend, device):
    inputs = make_half_inputs(torch.float16, device)
    inner = len(inputs["dw"])
    for name in ("w1", "b1"):
        inputs[name][:inner:2] *= 1e-4
    inputs["dw"][::2] *= 5000
    check_each_utterance(inputs)


def test_folded_float16_weights_that_would_overflow(backend, device):
    inputs = make_half_inputs(torch.float16, device)
    inputs["x"] = inputs["x"] * 1e-6  # far below sqrt(eps), so the normalised rows are small
    factors = {"ln_w": 1e3, "w1": 3e3, "dw": 1e-3}
    check_each_utterance(inputs | {name: inputs[name] * factor for name, factor in factors.items()})


@pytest.mark.parametrize("width", [None, 100])
@pytest.mark.parametrize("channel", [0, 5])
@pytest.mark.parametrize("step", [4, 32, 100, 120, 140, 1000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rows_with_a_mean_far_above_their_deviation(dtype, step, channel, width, backend, half, device):
    if backend != "hopper" and (step != 4 or (dtype == torch.bfloat16 and half != dtype)):
        pytest.skip("only the Hopper kernels have a threshold; Triton's interpreter has no working bfloat16")
    inputs = make_half_inputs(dtype, device, width)
    x, frames = inputs["x"], inputs["x"].shape[1]
    for rows in (x[0], x[1, ::3]):
        rows.fill_(1000)[:, channel] += step
    check_each_utterance(inputs | {"lengths": torch.tensor([frames - 5, frames, frames], device=device)})


@pytest.mark.parametrize("width", [None, 100])
def test_rows_with_moderate_means_are_accurate_and_independent(width, backend, half, device):
    inputs = make_half_inputs(half, device, width)
    inputs["w1"] += 0.05
    for means in ([0.2, 0.3, 0.45], [0.55, -3, 20]):
        check_each_utterance(inputs | {"x": inputs["x"] + torch.tensor(means).to(inputs["x"])[:, None, None]})
    expected = conformer_conv_module(**inputs)
    inputs["x"][1] += 3
    assert torch.equal(conformer_conv_module(**inputs)[::2], expected[::2])


@pytest.mark.parametrize("offset", [-4, -8])
def test_nearly_closed_gates(offset, half, device):
    inputs = make_half_inputs(half, device)
    inputs["b1"][len(inputs["dw"]) :] += offset
    check_each_utterance(inputs | {"dw": inputs["dw"] * 2.7**-offset})
