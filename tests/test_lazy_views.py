"""Tensors whose memory does not hold their values give the same result as materialized ones."""

import pytest
import torch

import avkernels
from avkernels.ops.operator import clear_launcher_cache
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.op_calls import OP_CALLS


def get_op_call(name, backend):
    if name.startswith("scaled_") and backend == "triton":
        pytest.skip("the op has no Triton kernel")
    return OP_CALLS[name]


@pytest.mark.usefixtures("allow_tf32")
@pytest.mark.parametrize("name", OP_CALLS)
def test_negative_view_in_each_argument(name, backend, half, device):
    """The view has the shape and strides of the plain tensor, so only its negative bit tells them apart."""
    call = get_op_call(name, backend)
    inputs = call.make_inputs(half, device)
    views = [torch._neg_view(-tensor) for tensor in inputs]
    clear_launcher_cache()
    cold_outputs, expected = call.run_op(*views), call.run_op(*inputs)
    warm_outputs = [call.run_op(*inputs[:index], view, *inputs[index + 1 :]) for index, view in enumerate(views)]
    for outputs in (cold_outputs, *warm_outputs):
        for pair in zip(outputs, expected, strict=True):
            assert_same_bits(*pair)


@pytest.mark.usefixtures("allow_tf32")
@pytest.mark.parametrize("name", OP_CALLS)
def test_zero_tensor_in_each_argument(name, backend, half, device):
    call = get_op_call(name, backend)
    inputs = call.make_inputs(half, device)
    clear_launcher_cache()
    for parity in (0,) if name == "any_res_image_split" else (0, 1):  # std must not be zero
        expected, actual = (
            call.run_op(
                *[
                    make_zeros(t.shape, dtype=half, device=t.device) if i % 2 == parity else t
                    for i, t in enumerate(inputs)
                ]
            )
            for make_zeros in (torch.zeros, torch._efficientzerotensor)
        )
        for pair in zip(actual, expected, strict=True):
            assert_relative_error_within(
                *pair, 1e-2
            )  # PyTorch materializes it with zero strides, which can select another kernel


@pytest.mark.parametrize("mode", ["eager", "inference", "compiled", "requires_grad"])
def test_imaginary_part_of_a_conjugate(mode, backend, device):
    torch.compiler.reset()
    z = torch.randn(1, 8, 2, 4, 8, dtype=torch.complex64, device=device, requires_grad=mode == "requires_grad")
    to_ndhwc = avkernels.to_ndhwc
    if mode == "compiled":
        to_ndhwc = torch.compile(to_ndhwc, fullgraph=True, backend="aot_eager")
    with torch.inference_mode(mode == "inference"):
        expected = -to_ndhwc(z.imag)
        assert_same_bits(to_ndhwc(z.conj().imag), expected)
