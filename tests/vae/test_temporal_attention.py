"""Attention along time, against its definition frame by frame in float64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from avkernels.ops.vae_layers import temporal_attention
from tests.assertions import (
    VIEWS,
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    require_gpu_memory,
)
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches

MIN_NORM, TOLERANCE = 1e-12, 4e-3


def make_qkv(batch, frames, pixels, heads, head_dim, device, dtype):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(batch, frames, pixels, 3 * heads * head_dim, generator=generator).to(device, dtype)


def compute_expected(qkv, heads, min_norm=MIN_NORM):
    query, key, value = (part.unflatten(3, (heads, -1)) for part in qkv.double().chunk(3, 3))
    query, key = (part / part.square().sum(4, keepdim=True).sqrt().clamp_min(min_norm) for part in (query, key))
    outputs = []
    for end in range(1, qkv.shape[1] + 1):
        weights = ((query[:, end - 1 : end] * key[:, :end]).sum(4, keepdim=True) / query.shape[4] ** 0.5).exp()
        outputs.append((weights * value[:, :end]).sum(1) / weights.sum(1))
    return torch.stack(outputs, 1).flatten(3)


def check_attention(qkv, heads, tolerance=TOLERANCE, min_norm=MIN_NORM):
    actual = call_with_poisoned_memory(temporal_attention, qkv, heads, min_norm)
    assert actual.is_contiguous() and actual.dtype == qkv.dtype
    assert_relative_error_within(actual, compute_expected(qkv, heads, min_norm), tolerance)


@pytest.mark.parametrize("frames", [1, 2, 7, 33, 64, 65, 130])
def test_any_frame_count(backend, device, half, frames):
    check_attention(make_qkv(2, frames, 3, 3, 32, device, half), 3)


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 1), (3, 24), (1, 80)])
def test_any_head_size(backend, device, half, heads, head_dim):
    check_attention(make_qkv(1, 5, 3, heads, head_dim, device, half), heads)


def test_float32_has_float32_accuracy(backend, device):
    check_attention(make_qkv(1, 70, 3, 3, 32, device, torch.float32), 3, 2e-6)


@pytest.mark.parametrize("shape", [(0, 3, 2), (1, 0, 2), (1, 3, 0)], ids=str)
def test_empty_clips(backend, device, half, shape):
    assert temporal_attention(make_qkv(*shape, 3, 32, device, half), 3, MIN_NORM).shape == (*shape, 96)


@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, device, half, view):
    check_attention(VIEWS[view](make_qkv(2, 3, 3, 3, 32, device, half)), 3)


def test_lengths_below_min_norm(backend, device, half):
    qkv = make_qkv(1, 5, 3, 3, 32, device, half)
    qkv[:, 1, :, :192] = 0
    check_attention(qkv, 3)
    check_attention(qkv, 3, min_norm=6.0)


@pytest.mark.parametrize("gain", [1e5, 1e-6])
def test_range(backend, device, half, gain):
    dtype = torch.float32 if half == torch.float16 else half
    check_attention(make_qkv(1, 5, 3, 3, 32, device, dtype) * gain, 3)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("frames", [7, 70])
@pytest.mark.parametrize("channel", [96, 192], ids=["key", "value"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_input_reaches_only_later_frames_of_its_head(backend, device, half, frames, channel, value):
    qkv = make_qkv(1, frames, 2, 3, 32, device, half)
    expected = temporal_attention(qkv, 3, MIN_NORM)
    qkv[0, 4, 0, channel + 40] = value
    actual = temporal_attention(qkv, 3, MIN_NORM)
    assert not actual[0, 4:, 0, 40].isfinite().any()
    actual[0, 4:, 0, 32:64] = expected[0, 4:, 0, 32:64]
    assert_same_bits(actual, expected)


def test_gradient(backend, device):
    qkv = make_qkv(1, 5, 3, 3, 32, device, torch.float32).requires_grad_()
    outputs = temporal_attention(qkv, 3, MIN_NORM), compute_expected(qkv, 3)
    assert_relative_error_within(*(torch.autograd.grad(y.sin().sum(), qkv)[0] for y in outputs), 1e-5)


def test_one_dynamic_graph_serves_every_frame_count(device):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        temporal_attention, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for frames in (5, 9, 17):
        qkv = make_qkv(2, frames, 4, 3, 32, device, torch.float32)
        assert_same_bits(compiled(qkv, 3, MIN_NORM), temporal_attention(qkv, 3, MIN_NORM))
    assert len(graphs) == 1
    torch.library.opcheck(torch.ops.avkernels.temporal_attention.default, (qkv.requires_grad_(), 3, MIN_NORM))


def test_wrong_arguments():
    with pytest.raises(ValueError, match=r"multiple of 3 \* heads=6 channels; got 9"):
        temporal_attention(torch.zeros(1, 2, 3, 9), 2, MIN_NORM)
    with pytest.raises(ValueError, match="qkv must have shape"):
        temporal_attention(torch.zeros(2, 3, 9), 1, MIN_NORM)
    with pytest.raises(TypeError, match="qkv must have dtype"):
        temporal_attention(torch.zeros(1, 2, 3, 9, dtype=torch.int32), 1, MIN_NORM)


@pytest.mark.gpu
def test_over_2_to_the_31_elements(device):
    require_gpu_memory(8)
    qkv = make_qkv(1, 7, 1000, 3, 32, device, torch.bfloat16).repeat(1, 1, 1250, 1)
    assert qkv[:, :-1].numel() > 2**31
    y = temporal_attention(qkv, 3, MIN_NORM)
    assert_relative_error_within(y[:, :, -1000:], compute_expected(qkv[:, :, :1000], 3), TOLERANCE)


@pytest.mark.gpu
def test_new_thread_and_cuda_graph(device):
    qkv = make_qkv(2, 7, 11, 3, 32, device, torch.bfloat16)
    expected = temporal_attention(qkv, 3, MIN_NORM)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(temporal_attention, qkv, 3, MIN_NORM).result(), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = temporal_attention(qkv, 3, MIN_NORM)
    qkv.copy_(qkv.flip(0))
    graph.replay()
    assert_same_bits(captured, expected.flip(0))


def launch_many_sizes(architecture):
    from avkernels.kernels.triton import temporal_attention as kernel

    for dtype, head_dim in ((torch.bfloat16, 32), (torch.float32, 64)):
        for frames, pixels in ((1, 1), (7, 16), (64, 5)):
            kernel.temporal_attention(make_qkv(1, frames, pixels, 2, head_dim, "cpu", dtype), 2, MIN_NORM)


@pytest.mark.parametrize("architecture", SHARED_MEMORY_BYTES)
def test_one_kernel_serves_all_sizes_and_fits_shared_memory(architecture):
    pytest.importorskip("triton")
    launches = compile_launches(launch_many_sizes, architecture)
    assert len({launch.ptx for launch in launches}) == 2
    assert all(launch.shared <= SHARED_MEMORY_BYTES[architecture] for launch in launches)
