import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avkernels.nn import CausalConv3d, GroupNormSiLU, RMSNormSiLU
from tests.assertions import assert_relative_error_within


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 8, 9, 5, 7)


def test_conv_loads_and_shares_a_conv3ds_weights(x):
    plain = nn.Conv3d(8, 6, 3)
    loaded, shared = CausalConv3d(8, 6), CausalConv3d.from_conv3d(plain)
    loaded.load_state_dict(plain.state_dict())
    for module in (loaded, shared):
        assert_relative_error_within(module(x), plain(F.pad(x, (1, 1, 1, 1, 2, 0))), 1e-5)
    shared(x).sum().backward()
    assert plain.weight.grad is not None


@pytest.mark.parametrize("time_pad", ["zeros", "replicate"])
@pytest.mark.parametrize("lengths", [[1, 4, 4], [1, 1, 0, 7], [1] * 9])
def test_conv_streams_even_through_a_reused_buffer(x, lengths, time_pad):
    conv, cache, pieces = CausalConv3d(8, 6, bias=False, time_pad=time_pad), None, []
    with torch.no_grad():
        for chunk in x.clone().split(lengths, 2):
            y, cache = conv.stream(chunk, cache)
            pieces.append(y)
            chunk.fill_(torch.nan)
    assert_relative_error_within(torch.cat(pieces, 2), conv(x), 1e-5)


def test_conv_refuses_what_it_cannot_do(x):
    with pytest.raises(ValueError, match="stride 1"):
        CausalConv3d.from_conv3d(nn.Conv3d(8, 8, 3, stride=2))
    with pytest.raises(ValueError, match="weight norm"):
        CausalConv3d.from_conv3d(nn.utils.parametrizations.weight_norm(nn.Conv3d(8, 8, 3)))
    with pytest.raises(ValueError, match="kernel_size"):
        CausalConv3d(8, 8, 5)
    with pytest.raises(ValueError, match="causal=True"):
        CausalConv3d(8, 8, causal=False).stream(x)


def test_norms_load_pytorchs_weights(x):
    for plain, module, axis in (
        (nn.GroupNorm(2, 8), GroupNormSiLU(2, 8), 1),
        (nn.RMSNorm(8, 1e-6), RMSNormSiLU(8), -1),
    ):
        for weight in plain.parameters():
            nn.init.normal_(weight)
        module.load_state_dict(plain.state_dict())
        assert_relative_error_within(module(x), F.silu(plain(x.movedim(1, axis))).movedim(axis, 1), 1e-5)
