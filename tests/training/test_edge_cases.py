"""The ops with backward kernels on views, empty tensors and single inputs, and under PyTorch's other mechanisms."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from avkernels import ConformerOptions, conformer_conv_module, use_backend
from tests.assertions import VIEWS, assert_relative_error_within, assert_same_bits, poison_memory
from tests.conformer.oracle import make_inputs
from tests.op_calls import OP_CALLS

HAS_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if HAS_GPU else torch.float16  # the interpreter's bfloat16 is wrong
_BRANCH = ConformerOptions(residual=False)


def run_conformer(*tensors):
    return conformer_conv_module(*tensors, options=_BRANCH, bn_momentum=0.1)


_NAMES = "causal_conv3d", "norm_causal_conv3d", "causal_conv3d_norm", "strided_conv3d", "norm_silu"
each_op = pytest.mark.parametrize("name", [*_NAMES, "frame_attention", "conformer"])


def make_call(name, device):
    """Return a function of tensors that gives one tensor, and its arguments."""
    if name == "conformer":
        return run_conformer, list(make_inputs(2, 9, 16, 3, HALF, device).values())
    run, generator = OP_CALLS[name].function, torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).mul(0.3).to(device, HALF) for shape in OP_CALLS[name].shapes]
    return lambda *tensors: torch.utils._pytree.tree_leaves(run(*tensors))[0], tensors


def compute_grads(run, tensors, indices=None):
    indices = range(len(tensors)) if indices is None else indices
    leaves = [tensor.detach().requires_grad_(index in indices) for index, tensor in enumerate(tensors)]
    y = run(*leaves)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).square().remainder(17).sub(8).to(y.dtype)
    return torch.autograd.grad(y, [leaves[index] for index in indices], dy)


def assert_grads_match(actual, expected):
    for grad, expected_grad in zip(actual, expected, strict=True):
        assert_relative_error_within(grad, expected_grad, 2e-2, axes=())


@each_op
def test_each_input_alone_gets_the_same_gradient(name, device):
    run, tensors = make_call(name, device)
    with poison_memory():
        alone = [compute_grads(run, tensors, [index])[0] for index in range(len(tensors))]
    assert_grads_match(alone, compute_grads(run, [tensor.double() for tensor in tensors]))


@pytest.mark.parametrize("view", VIEWS)
@each_op
def test_views_of_every_input(name, view, device):
    run, tensors = make_call(name, device)
    assert_grads_match(compute_grads(run, list(map(VIEWS[view], tensors))), compute_grads(run, tensors))


@each_op
def test_the_output_may_be_changed_in_place(name, device):
    run, tensors = make_call(name, device)
    with use_backend("triton") if name == "conformer" else poison_memory():
        actual = compute_grads(lambda *leaves: run(*leaves).mul_(2), tensors)
        assert_grads_match(actual, [2 * grad for grad in compute_grads(run, tensors)])


@each_op
def test_a_weight_that_changes_before_the_backward_pass_raises(name, device):
    run, tensors = make_call(name, device)
    y = run(tensors[0].requires_grad_(), *tensors[1:])
    tensors[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", [*_NAMES, "conformer"])  # PyTorch's attention has no forward mode
def test_a_tangent_agrees_with_the_gradient(name, device):
    run, tensors = make_call(name, device)
    direction = compute_grads(run, tensors, [0])[0].sign()
    _, tangent = torch.func.jvp(lambda x: run(x, *tensors[1:]), (tensors[0],), (direction,))
    dy = compute_grads(torch.clone, [tangent])[0]
    expected = compute_grads(run, tensors, [0])[0].double().abs().sum()
    assert_relative_error_within((tangent.double() * dy).sum(), expected, 2e-2)


@pytest.mark.gpu
@each_op
def test_a_step_in_a_new_thread_and_in_a_cuda_graph(name, device):
    run, tensors = make_call(name, device)
    with ThreadPoolExecutor(1) as pool, torch.autograd.set_multithreading_enabled(False):
        pool.submit(compute_grads, run, tensors).result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = compute_grads(run, tensors)
    tensors[0].neg_()
    graph.replay()
    for grad, expected in zip(captured, compute_grads(run, tensors), strict=True):
        assert_same_bits(grad, expected)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_an_empty_batch_leaves_the_running_averages_and_has_zero_gradients(shape, device):
    tensors, averages = list(make_inputs(*shape, 16, 3, HALF, device).values()), torch.ones(2, 16, device=device)
    options = {"bn_stats": tuple(averages), "bn_momentum": 0.1, "dropout_p": 0.5}
    grads = compute_grads(lambda *leaves: conformer_conv_module(*leaves, **options), tensors)
    assert not any(grad.any() for grad in grads) and averages.eq(1).all()


@pytest.mark.parametrize("probability", [0.3, 1.0])
def test_the_gradients_of_dropout(probability, device):
    def run_with_dropout(*tensors):
        torch.manual_seed(0)
        return conformer_conv_module(*tensors, dropout_p=probability)

    def run_with_factors(*tensors):
        torch.manual_seed(0)
        factors = torch.nn.functional.dropout(torch.ones(2, 72, 5, dtype=HALF, device=device), probability).mT
        return conformer_conv_module(*tensors, options=_BRANCH) * factors + tensors[0]

    tensors = list(make_inputs(2, 5, 72, 3, HALF, device, inner=8).values())
    with use_backend("triton"):
        actual = compute_grads(run_with_dropout, tensors)
    assert_grads_match(actual, compute_grads(run_with_factors, [tensor.double() for tensor in tensors]))
