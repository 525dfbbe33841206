"""Gradients of an op and of its float64 oracle, for one seeded output gradient."""

import torch
from torch.utils._pytree import tree_leaves

from tests.assertions import assert_relative_error_within, poison_memory


def compute_grads(function, tensors, dtype=None):
    """Return the gradients of `function(**tensors)` by name. Output gradients are exact in every dtype."""
    leaves = {name: tensor.detach().to(dtype or tensor.dtype).requires_grad_() for name, tensor in tensors.items()}
    outputs = [output for output in tree_leaves(function(**leaves)) if output is not None]
    generator = torch.Generator().manual_seed(0)
    upstream = [
        torch.empty_like(y).copy_((16 * torch.randn(y.shape, generator=generator)).round() / 16) for y in outputs
    ]
    return dict(zip(leaves, torch.autograd.grad(outputs, [*leaves.values()], upstream), strict=True))


def split_call(call):
    """Return a call's tensors and its other keyword arguments."""
    tensors = {name: value for name, value in call.items() if isinstance(value, torch.Tensor)}
    return tensors, {name: value for name, value in call.items() if name not in tensors}


def check_grads(function, oracle, tensors, tolerance):
    """Check each gradient as a whole, and for every frame, border, channel and tap."""
    with poison_memory():
        grads = compute_grads(function, tensors)
    expected = compute_grads(oracle, tensors, torch.float64)
    for name, grad in grads.items():
        assert grad.dtype == tensors[name].dtype
        try:
            assert_relative_error_within(grad, expected[name], tolerance, axes=() if grad.dim() == 1 else None)
        except AssertionError as error:
            error.add_note(f"in the gradient of {name}")
            raise
    return grads
