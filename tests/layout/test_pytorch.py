"""Argument checks, and the layout ops under autograd, autocast and torch.compile."""

import pytest
import torch

from avkernels import conv3d_layout_transform, to_ncdhw, to_ndhwc

X, G = torch.zeros(2, 5, 3, 4, 6), torch.zeros(2, 3, 4, 6, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: to_ndhwc(X[0]), ValueError, r"x must have shape \(B, C, T, H, W\)"),
        (lambda: to_ndhwc(X.long()), TypeError, "x must have dtype"),
        (lambda: to_ndhwc(X.numpy()), TypeError, "x must be a torch.Tensor"),
        (lambda: to_ncdhw(G, 9), ValueError, "channels must be from 0 to 8"),
        (lambda: to_ncdhw(G, -1), ValueError, "channels must be from 0 to 8"),
        (lambda: to_ncdhw(G, 5.0), TypeError, "channels must be an int"),
        (lambda: conv3d_layout_transform(X, G[..., :5]), ValueError, r"g must have shape \(2, 3, 4, 6, 8\)"),
        (lambda: conv3d_layout_transform(X, G.half()), TypeError, "g must have dtype torch.float32"),
        (lambda: conv3d_layout_transform(X, G.to("meta")), ValueError, "g must be on cpu"),
    ],
)
def test_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_gradients(backend, device):
    x, g = (torch.randn_like(t, device=device, requires_grad=True) for t in (X, G))
    weights = torch.randn_like(g), torch.randn_like(x)
    x_grad, g_grad = torch.autograd.grad(conv3d_layout_transform(x, g), (x, g), weights)
    assert torch.equal(x_grad, weights[0].permute(0, 4, 1, 2, 3)[:, :5])
    assert torch.equal(g_grad[..., :5], weights[1].permute(0, 2, 3, 4, 1)) and not g_grad[..., 5:].any()
    assert torch.equal(torch.autograd.grad(to_ncdhw(to_ndhwc(x), 5), x, weights[1])[0], weights[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_and_inference_mode_do_not_change_values(backend, device, dtype):
    x = torch.randn_like(X, device=device, dtype=dtype)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        x_ncdhw = to_ncdhw(to_ndhwc(x), 5)
    assert x_ncdhw.dtype == dtype and torch.equal(x_ncdhw, x)


def test_opcheck(device):
    x, g = (torch.randn_like(t, device=device, requires_grad=True) for t in (X, G))
    torch.library.opcheck(torch.ops.avkernels.to_ndhwc, (x,))
    torch.library.opcheck(torch.ops.avkernels.to_ncdhw, (g, 5))
    torch.library.opcheck(torch.ops.avkernels.conv3d_layout_transform, (x, g))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_compile(device, memory_format):
    def run_round_trip(x):
        g = to_ndhwc(x)
        return g, to_ncdhw(g, x.shape[1]), *conv3d_layout_transform(x, g)

    torch._dynamo.reset()
    compiled = torch.compile(run_round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for frames in (5, 9, 17):
        x = torch.randn(2, 12, frames, 4, 6, device=device).contiguous(memory_format=memory_format)
        for actual, expected in zip(compiled(x), run_round_trip(x), strict=True):
            assert torch.equal(actual, expected) and actual.stride() == expected.stride()
