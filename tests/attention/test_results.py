"""Results on every backend. The tolerance is that of the whole tensor; single frames and channels get twice that."""

import pytest
import torch

from avkernels import relative_position_attention, use_backend
from tests.assertions import (
    VIEWS,
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    measure_peak_bytes,
    require_gpu_memory,
)
from tests.attention.oracle import compute_expected, make_inputs

TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 7e-4, torch.float32: 1e-6}


def check_attention(**call):
    actual, expected = call_with_poisoned_memory(relative_position_attention, **call), compute_expected(**call)
    assert actual.is_contiguous() and actual.dtype == call["query"].dtype
    assert_relative_error_within(actual, expected, TOLERANCES[actual.dtype], axes=())
    assert_relative_error_within(actual, expected, 2 * TOLERANCES[actual.dtype])
    return actual


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "position_count"), [(128, None), (64, None), (64, 73), (128, 73)])
def test_many_work_tiles_of_every_length_on_each_multiprocessor(head_size, position_count, half, device):
    call = make_inputs(41, 700, 4, head_size, half, device, position_count) | {"center": position_count and 64}
    call["lengths"] = torch.arange(41, device=device) * 523 % 701
    call["key_mask"] = position_count and torch.arange(41 * 700, device=device).view(41, 700) % 301 > 0
    actual = call_with_poisoned_memory(relative_position_attention, **call)
    with use_backend("torch"):
        assert_relative_error_within(actual, relative_position_attention(**call), 2 * TOLERANCES[half])
    assert_same_bits(relative_position_attention(**call), actual)


@pytest.mark.parametrize("frame_count", [1, 2, 63, 64, 65, 128, 129, 375, 600])
def test_frame_counts(frame_count, half, device):
    check_attention(**make_inputs(1 if frame_count > 200 else 2, frame_count, 2, 64, half, device))


@pytest.mark.parametrize("head_size", [12, 20, 32, 36, 44, 72, 128, 192])
def test_head_sizes(head_size, half, device):
    check_attention(**make_inputs(2, 70, 3, head_size, half, device))


def test_float16(backend, device):
    check_attention(**make_inputs(1, 140, 2, 128, torch.float16, device))


@pytest.mark.hopper
@pytest.mark.parametrize(("head_size", "position_count"), [(128, None), (64, 73), (192, None)])
def test_float32(head_size, position_count, device):
    call = make_inputs(3, 161, 1, head_size, torch.float32, device, position_count) | {"center": position_count and 64}
    call["lengths"] = torch.tensor([161, 70, 0], device=device)
    with use_backend("hopper"):
        check_attention(**call)
        check_attention(
            **call | {"value": call["value"] * 1e30, "query": call["query"] * 1e-20, "key": call["key"] * 1e20}
        )


@pytest.mark.parametrize("shape", [(0, 5, 2, 64), (2, 0, 2, 64), (2, 5, 0, 64)], ids=str)
def test_empty_input(shape, half, device):
    assert relative_position_attention(**make_inputs(*shape, half, device)).shape == shape


@pytest.mark.parametrize("absent", [("content_bias",), ("position_bias",), ("content_bias", "position_bias")], ids=str)
def test_absent_biases_and_a_given_scale(absent, half, device):
    check_attention(**make_inputs(1, 40, 2, 64, half, device) | dict.fromkeys(absent), scale=0.05)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_padding_reaches_no_valid_frame_and_gives_zeros(dtype, half, device):
    call, large = make_inputs(7, 137, 1, 64, half, device), torch.iinfo(dtype).max
    call["lengths"] = torch.tensor([137, 129, 40, 1, 0, -large, large], dtype=dtype, device=device)
    is_padding = torch.arange(137, device=device) >= call["lengths"][:, None]
    clean = check_attention(**call)
    assert not clean[is_padding].any()
    for name in ("query", "key", "value"):
        call[name][is_padding] = torch.nan
    assert_same_bits(relative_position_attention(**call), clean)


@pytest.mark.parametrize(
    ("context", "chunk_size"),
    [((0, 0), 1), ((70, 13), 1), ((None, 0), 1), ((3, None), 1), ((5, 0), 14), ((0, 1), 100), ((2**40, 0), 2**40)],
    ids=str,
)
def test_limited_and_chunked_context(context, chunk_size, half, device):
    lengths = torch.tensor([270, 131], device=device)
    check_attention(**make_inputs(2, 270, 1, 64, half, device), lengths=lengths, context=context, chunk_size=chunk_size)


@pytest.mark.parametrize(
    ("frame_count", "context"), [(5, (None, None)), (150, (None, None)), (150, (64, 8)), (577, (None, None))], ids=str
)
def test_clipped_distances_shared_by_the_heads(frame_count, context, half, device):
    call = make_inputs(2, frame_count, 2, 64, half, device, position_count=73)
    check_attention(**call | {"positions": call["positions"][:, :1].expand(-1, 2, -1)}, center=64, context=context)


@pytest.mark.gpu
@pytest.mark.parametrize(("center", "position_count"), [(0, 1), (0, 700), (699, 700), (130, 200)])
def test_clipped_distances_at_every_alignment_of_the_band(center, position_count, half, device):
    call, lengths = make_inputs(6, 700, 1, 64, half, device, position_count), [700, 641, 640, 513, 450, 129]
    check_attention(**call, center=center, lengths=torch.tensor(lengths, device=device))


@pytest.mark.parametrize("view", VIEWS)
def test_views(view, half, device):
    call = make_inputs(2, 37, 2, 64, half, device) | {"lengths": torch.tensor([37, 9], device=device)}
    check_attention(**{name: VIEWS[view](tensor) for name, tensor in call.items()})


def test_one_projection_for_query_key_and_value_and_head_major_storage(half, device):
    call = make_inputs(2, 37, 2, 64, half, device)
    names, expected = ("query", "key", "value"), check_attention(**call)
    packed = torch.stack([call[name] for name in names], 2).unbind(2)
    head_major = [call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in names]
    for tensors in (packed, head_major):
        assert_same_bits(relative_position_attention(**call | dict(zip(names, tensors, strict=True))), expected)


def test_scores_past_the_range_of_float16(backend, device):
    call = make_inputs(1, 100, 1, 64, torch.float16, device) | {"content_bias": None, "position_bias": None}
    check_attention(**call | {name: call[name].round() * 64 for name in ("query", "key", "positions")})


@pytest.mark.gpu
def test_an_hour_with_limited_context_takes_linear_memory(half, device):
    call = make_inputs(1, 45000, 2, 128, half, device, position_count=257) | {"center": 128, "context": (128, 128)}
    assert measure_peak_bytes(lambda: relative_position_attention(**call)) < 24 * call["query"].nbytes
    tail = {name: call[name][:, -300:] for name in ("query", "key", "value")}
    actual, expected = relative_position_attention(**call)[:, -150:], compute_expected(**call | tail)[:, -150:]
    assert_relative_error_within(actual, expected, TOLERANCES[half], axes=())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "triton"], indirect=True)
def test_past_two_billion_elements(half, device):
    require_gpu_memory(10)
    call = make_inputs(1, 70, 8, 128, half, device)
    frames = call["query"].new_zeros(30000, 70, 8, 128)
    frames[-1] = call["query"][0]
    actual = relative_position_attention(**call | dict.fromkeys(("query", "key", "value"), frames))[-1:]
    expected = compute_expected(**call | dict.fromkeys(("key", "value"), call["query"]))
    assert_relative_error_within(actual, expected, TOLERANCES[half], axes=())
