import pytest
import torch
import torch.nn.functional as F

from avkernels import GroupNorm
from avkernels.kernels.reference import vae_layers as reference
from avkernels.ops.group_norm_parts import apply_coefficients, compute_coefficients
from avkernels.ops.vae_layers import frame_attention, spread_channels
from tests.assertions import assert_relative_error_within, assert_same_bits, call_with_poisoned_memory


def check_attention(shape, frame_size, device, dtype, gain=1.0, tolerance=6e-3, query_step=1):
    torch.manual_seed(0)
    query, key, value = (torch.randn(*shape[:2], 3 * shape[2]) * gain).to(device, dtype).chunk(3, -1)
    frame = torch.arange(shape[1], device=device) // frame_size
    query = query[:, ::query_step]
    scores = query.double() @ key.double().mT / shape[2] ** 0.5
    expected = scores.masked_fill(frame[::query_step, None] < frame, -torch.inf).softmax(-1) @ value.double()
    assert_relative_error_within(
        call_with_poisoned_memory(frame_attention, query, key, value, frame_size), expected, tolerance
    )


@pytest.mark.parametrize(("shape", "frame_size"), [((3, 15, 24), 15), ((2, 35, 16), 7), ((1, 1, 8), 1)])
@pytest.mark.parametrize("gain", [1.0, 8.0])
def test_attention_also_with_scores_too_large_for_16_bits(backend, device, half, shape, frame_size, gain):
    check_attention(shape, frame_size, device, half, gain)


def test_attention_in_float32(backend, device):
    check_attention((2, 35, 16), 7, device, torch.float32, tolerance=1e-5)


@pytest.mark.parametrize("max_scores", [300, 2500])
def test_attention_in_blocks(backend, device, half, max_scores, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("avkernels.kernels.triton.frame_attention"), "MAX_SCORES", max_scores)
    monkeypatch.setattr(reference, "MAX_MASKED_QUERIES", 15)
    check_attention((3, 35, 16), 7, device, half)
    check_attention((3, 30, 16), 6, device, half, query_step=3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_with_long_rows(device, dtype):
    check_attention((1, 9 * 1023, 384), 1023, device, dtype)


@pytest.mark.parametrize(("source", "channels", "frames"), [(40, 40, 2), (640, 320, 1), (16, 8, 2), (8, 16, 1)])
def test_spread_channels(backend, device, half, source, channels, frames):
    stock = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan").DupUp3D(source, channels, frames, 2)
    x = torch.randn(2, source, 2, 3, 5).to(device, half)
    assert_same_bits(
        call_with_poisoned_memory(spread_channels, x.movedim(1, -1), channels, frames), stock(x).movedim(1, -1)
    )


@pytest.mark.parametrize("shape", [(2, 3, 5, 7, 32), (1, 1, 1, 1, 32)])
def test_group_norm_in_two_parts(backend, device, half, shape):
    x, norm = (torch.randn(shape) + 3).to(device, half).movedim(-1, 1), GroupNorm(4, eps=0.1)
    coefficients = call_with_poisoned_memory(compute_coefficients, x, norm)
    coefficients[:, 1] *= 2
    coefficients[:, 2] += 0.5
    expected = F.silu(2 * F.group_norm(x.double(), 4, eps=0.1) + 0.5)
    assert_relative_error_within(call_with_poisoned_memory(apply_coefficients, x, norm, coefficients), expected, 4e-3)
