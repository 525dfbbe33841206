"""Norms on inputs with a large mean, and at the ends of the range of their float32 squares."""

import pytest
import torch
import torch.nn.functional as F

from avkernels import GroupNorm, RMSNorm, causal_conv3d_norm, explain, norm_silu
from tests.accuracy.comparison import assert_near_eager_error
from tests.assertions import call_with_poisoned_memory
from tests.conv3d.calls import each_algorithm, make_call


@each_algorithm
@pytest.mark.parametrize("source", ["bias", "residual"])
@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float16, 3000), (torch.bfloat16, 300), (torch.bfloat16, 0)], ids=str
)
def test_fused_group_norm_with_a_large_mean(dtype, mean, source, algorithm, backend, half, device):
    if dtype == torch.bfloat16 and half != dtype:
        pytest.skip("Triton's interpreter has no working bfloat16")
    volume = (3, 75, 91) if device.type == "cuda" else (3, 5, 7)
    call = make_call((2, 32, 128, *volume), dtype, device, channels_last=True, residual=True)
    call[source] += mean
    call |= {"norm": GroupNorm(32), "keep_raw": True, "algorithm": algorithm}
    assert backend != "hopper" or "group sums" in explain(causal_conv3d_norm, **call).config
    activated, raw = call_with_poisoned_memory(causal_conv3d_norm, **call)
    exact = F.silu(F.group_norm(raw.double(), 32))
    assert_near_eager_error(activated, exact.to(dtype), exact, axes=(0, 2))


@pytest.mark.parametrize("magnitude", [1e-17, 1e17, 1e18, 1e20, 1e30])
def test_rms_norm_has_the_range_of_pytorch(magnitude, half, device):
    if half != torch.bfloat16:
        pytest.skip("Triton's interpreter has no working bfloat16")
    x = (torch.randn(2, 3, 5, 7, 96, generator=torch.Generator().manual_seed(0)) * magnitude).to(device, half)
    eager, exact = (F.silu(F.rms_norm(each, (96,), eps=0.0)).movedim(-1, 1) for each in (x, x.double()))
    assert_near_eager_error(norm_silu(x.movedim(-1, 1), RMSNorm(eps=0.0)), eager, exact, axes=(0, 2))
