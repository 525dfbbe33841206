"""Gradients, batch statistics and dropout."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import ConformerOptions, conformer_conv_module, use_backend
from avkernels.kernels.problems.conformer_call import ConformerCall
from avkernels.ops.conformer import run_conformer
from avkernels.ops.conformer_stages import StageOptions
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory, compute_relative_error
from tests.conformer.oracle import TOLERANCE, compute_expected, make_inputs

HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16  # the interpreter's bfloat16 is wrong
GRAD_TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1.2e-3}
CASES = {
    "default": ({}, {}),
    "batch-norm": ({"pre_norm": "none", "residual": False}, {"bn_momentum": 0.1}),
    "causal-layer": ({"padding": "causal", "mid_norm": "layer", "activation": "gelu", "residual": False}, {}),
    "rms": ({"pre_norm": "rms", "padding": (1, 3), "mid_norm": "rms", "activation": "swoosh_r"}, {}),
    "no-norms": ({"pre_norm": "none", "mid_norm": "none"}, {"gate": "silu", "has_activation": False}),
}


@pytest.fixture(autouse=True)
def force_kernels():
    with use_backend("triton"):
        yield


def make_leaves(device, options=None, shape=(2, 37, 24, 5), dtype=HALF, inner=40):
    options, inputs = options or ConformerOptions(), make_inputs(*shape, dtype, device, inner=inner)
    inputs["dw_bias"] = inputs["bn_b"].flip(0)
    absent = ("ln_w", "ln_b") * (options.pre_norm == "none") + ("bn_w", "bn_b") * (options.mid_norm == "none")
    return {name: None if name in absent else tensor.requires_grad_() for name, tensor in inputs.items()}


def run_op(options=None, stages=None, **tensors):
    tensors["bn_mean"], tensors["bn_var"] = tensors.pop("bn_stats", (None, None))
    values = ConformerCall._make(map(tensors.get, ConformerCall._fields)).tensors
    return run_conformer(values, 1e-5, options or ConformerOptions(), stages)


def compute_grads(function, inputs, **keywords):
    """Return the output and the gradients by name."""
    leaves = {name: tensor for name, tensor in inputs.items() if tensor is not None and tensor.requires_grad}
    y, generator = function(**inputs, **keywords), torch.Generator(inputs["x"].device).manual_seed(1)
    grad = torch.randn(y.shape, device=y.device, generator=generator).to(inputs["w1"].dtype).to(y.dtype)
    return {"y": y.detach()} | dict(zip(leaves, torch.autograd.grad(y, [*leaves.values()], grad), strict=True))


def check_grads(inputs, tolerance=None, **keywords):
    actual = call_with_poisoned_memory(compute_grads, run_op, inputs, **keywords)
    expected = compute_grads(compute_expected, inputs, **keywords)
    tolerance = tolerance or GRAD_TOLERANCE[inputs["w1"].dtype]
    if keywords.get("stages", StageOptions()).bn_momentum is not None:  # the batch mean removes the bias
        assert expected.pop("dw_bias").abs().max() < 1e-6 and not actual["dw_bias"].any()
    for name, value in expected.items():
        assert_relative_error_within(actual[name], value, tolerance, axes=())
    for name, axes in (("y", None), ("x", None), ("dw", (1,))):  # each utterance, frame, channel and tap
        if name in expected:
            assert_relative_error_within(actual[name], expected[name], 4 * tolerance, axes=axes)
    return actual


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_float64(case, device):
    options, stages = ConformerOptions(**CASES[case][0]), StageOptions(**CASES[case][1])
    check_grads(make_leaves(device, options), options=options, stages=stages, lengths=torch.tensor([37, 9]).to(device))


def run_eager(x, ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2, dw_bias, stages):
    h = F.glu(F.linear(F.layer_norm(x.float(), ln_w.shape, ln_w, ln_b).to(x.dtype), w1, b1)).mT
    h = F.conv1d(h, dw[:, None], dw_bias.to(x.dtype), padding="same", groups=len(dw))
    return x + F.linear(F.silu(F.batch_norm(h, None, None, bn_w, bn_b, training=True)).mT, w2, b2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape, dtype", [((7, 1501, 512, 31), torch.bfloat16), ((300, 3, 144, 3), torch.float16)])
def test_large_gradients_are_repeatable_and_as_accurate_as_eager(shape, dtype, device):
    inputs = make_leaves(device, shape=shape, dtype=dtype, inner=None)
    first, second, eager, exact = (
        compute_grads(function, inputs, stages=StageOptions(0.1))
        for function in (run_op, run_op, run_eager, compute_expected)
    )
    for name in first.keys() - {"dw_bias"}:
        assert torch.equal(first[name], second[name])
        bound = 1.5 * compute_relative_error(eager[name], exact[name])
        assert_relative_error_within(first[name], exact[name], bound, axes=())
        assert_relative_error_within(first[name], exact[name], 4 * bound, axes=range(first[name].dim() - 1))


def test_clamps(device):
    """Rounding moves some values across a limit, where the derivative is discontinuous."""
    stages = StageOptions(limits=torch.tensor([-1.5, 2, -1, 1.25, -0.125, 0.5], device=device))
    actual = check_grads(make_leaves(device), 10 * GRAD_TOLERANCE[HALF], stages=stages)
    assert_relative_error_within(actual["y"], compute_expected(**make_leaves(device), stages=stages), TOLERANCE[HALF])


@pytest.mark.parametrize("names", ["x", "ln_b", "w1", "b1", "dw", "bn_w", "w2", "b2", "w1 w2 b2"])
def test_only_the_requested_gradients_are_computed(names, device):
    inputs = {name: leaf.requires_grad_(name in names.split()) for name, leaf in make_leaves(device).items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compute_grads(run_op, inputs)
    backward_products = {"x": 2, "ln_b": 2, "w1": 2, "b2": 0, "w1 w2 b2": 3}.get(names, 1)
    assert sum(event.name == "aten::mm" for event in profile.events()) == backward_products
    check_grads(inputs)


def test_strided_input_mask_and_running_statistics(device):
    inputs = make_leaves(device)
    inputs["x"] = inputs["x"].detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    mask = torch.arange(74, device=device).view(2, 37) % 5 != 1
    check_grads(inputs, mask=mask, bn_stats=(inputs["bn_b"].detach(), inputs["bn_w"].detach() / 4))


def test_saves_three_activations(device):
    inputs, saved = make_leaves(device, inner=None), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        conformer_conv_module(**inputs)
    assert (
        sum(tensor.nbytes for tensor in saved) - sum(leaf.nbytes for leaf in inputs.values()) == 3 * inputs["x"].nbytes
    )


def test_running_averages_and_dropout_match_pytorch(device):
    inputs = make_leaves(device)
    inputs["dw_bias"] = inputs["dw_bias"] + 2
    norm = torch.nn.BatchNorm1d(40, momentum=0.25, device=device, dtype=torch.float64)
    stats = norm.running_mean.float(), norm.running_var.float()
    torch.manual_seed(0)
    y = conformer_conv_module(**inputs, bn_stats=stats, bn_momentum=0.25, dropout_p=0.5)
    torch.manual_seed(0)
    factors = F.dropout(y.new_ones(2, 24, 37), 0.5).mT
    options = ConformerOptions(residual=False)
    branch = compute_expected(**inputs, options=options, stages=StageOptions(0.25))
    assert_relative_error_within(y, branch * factors + inputs["x"], 2 * TOLERANCE[HALF])
    identity = {"bn_w": None, "bn_b": None, "w2": torch.eye(40, device=device), "b2": None}
    norm(compute_expected(**inputs | identity, options=options, stages=StageOptions(has_activation=False)).mT)
    for actual, expected in zip(stats, (norm.running_mean, norm.running_var), strict=True):
        assert_relative_error_within(actual, expected, 5e-4 if torch.float16 == HALF else 2e-3, axes=())


@pytest.mark.parametrize("residual", [True, False])
def test_autocast(residual, device):
    inputs, options = make_leaves(device, dtype=torch.float32), ConformerOptions(residual=residual)
    inputs["x"] = (inputs["x"].detach() + 100).requires_grad_()
    with torch.autocast(device.type, HALF):
        actual = compute_grads(run_op, inputs, options=options)
    assert actual["y"].dtype == (torch.float32 if residual else HALF)
    for name, expected in compute_grads(compute_expected, inputs, options=options).items():
        assert_relative_error_within(actual[name], expected, 1.5 * GRAD_TOLERANCE[HALF], axes=())


def test_second_derivative(device):
    def compute_penalty_grad(function):
        inputs = make_leaves(device)
        y = function(**inputs, stages=StageOptions(0.1))
        (grad,) = torch.autograd.grad(y.float().square().mean(2).sum(), inputs["x"], create_graph=True)
        return torch.autograd.grad(grad.float().square().sum(), inputs["w1"])[0]

    assert_relative_error_within(
        *map(compute_penalty_grad, (run_op, compute_expected)), 3 * GRAD_TOLERANCE[HALF], axes=()
    )


def test_compiled_training_step_equals_eager(device):
    def run_step(function):
        stats = torch.zeros(40, device=device), torch.ones(40, device=device)
        return *compute_grads(function, make_leaves(device), bn_stats=stats, bn_momentum=0.5).values(), *stats

    compiled = torch.compile(conformer_conv_module, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, run_step(compiled), run_step(conformer_conv_module)))


def test_single_pass_op_recomputes_the_stages(device):
    def run_single_pass(**tensors):
        values = ConformerCall._make(map(tensors.get, ConformerCall._fields)).tensors
        return torch.ops.avkernels.conformer_conv_module(*values, 1e-5, 1e-5, 2, "layer", "affine", "silu", True)

    actual, expected = (compute_grads(function, make_leaves(device)) for function in (run_single_pass, run_op))
    assert all(torch.equal(actual[name], expected[name]) for name in expected if name != "y")


@pytest.mark.parametrize("backend_name", ["triton", "torch"])
def test_opcheck(backend_name, device):
    x, ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2, dw_bias = make_leaves(device, shape=(2, 5, 24, 5)).values()
    keep_mask = (x.detach().mT > 0).contiguous()
    tensors = x, ln_w, ln_b, w1, b1, dw, dw_bias, bn_w, bn_b, w2, b2, None, None, None, None, keep_mask
    settings = 1e-5, 1e-5, 2, "layer", "batch", "silu", "sigmoid", True, 2.0
    # A compiled backward pass runs in autograd's GPU thread, which does not inherit the forced backend.
    with use_backend(backend_name), torch.autograd.set_multithreading_enabled(False):
        torch.library.opcheck(torch.ops.avkernels.conformer_stages.default, (*tensors, *settings))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"bn_momentum": 1.5}, "bn_momentum must be at most 1; got 1.5"),
        ({"dropout_p": -0.1}, "dropout_p must not be negative"),
        ({"bn_momentum": 0.1, "options": ConformerOptions(mid_norm="layer")}, "requires mid_norm 'affine'"),
        ({"bn_momentum": 0.1, "x": torch.ones(1, 1, 24)}, "more than one frame"),
        ({"dropout_p": 0.1, "cache": torch.ones(2, 4, 40), "options": ConformerOptions(padding="causal")}, "cache"),
    ],
)
def test_invalid_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        conformer_conv_module(**make_leaves(torch.device("cpu"), dtype=torch.float32) | change)
