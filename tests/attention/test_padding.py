"""Key masks, packed utterances and the outputs of padded queries, on every backend."""

import pytest
import torch

from avkernels.ops.attention import run_attention
from tests.assertions import assert_relative_error_within, call_with_poisoned_memory
from tests.attention.oracle import compute_expected, make_inputs
from tests.attention.test_results import TOLERANCES, check_attention

FRAMES, FRAME_NAMES = 140, ("query", "key", "value")


def make_key_mask(device):
    frames = torch.arange(FRAMES, device=device)
    return torch.stack([frames >= 0, frames % 7 == 3, frames > 100, (frames < 30) & (frames != 9), frames < 0])


@pytest.mark.parametrize("context", [(None, None), (5, 2)], ids=str)
def test_key_mask(context, half, device):
    check_attention(**make_inputs(5, FRAMES, 1, 64, half, device), key_mask=make_key_mask(device), context=context)


def run_with_all_tensors(call, offsets=None, padding_weights=None):
    tensors = (*map(call.get, (*FRAME_NAMES, "positions", "content_bias", "position_bias", "lengths", "key_mask")),)
    settings = FRAMES, None, None, 1, None, None
    return call_with_poisoned_memory(run_attention, (*tensors, offsets, padding_weights), settings)


@pytest.mark.parametrize("head_size", [44, 128])
@pytest.mark.parametrize("is_packed", [False, True])
def test_padded_queries_get_the_weighted_sum_of_the_values(is_packed, head_size, half, device):
    call = make_inputs(3, FRAMES, 2, head_size, half, device) | {
        "lengths": torch.tensor([131, 0, FRAMES], device=device)
    }
    weights = torch.rand(3, FRAMES, generator=torch.Generator().manual_seed(0)).to(device) / 8
    sums = (call["value"].double() * weights[..., None, None]).sum(1, keepdim=True)
    is_padding = torch.arange(FRAMES, device=device) >= call["lengths"][:, None]
    expected = torch.where(is_padding[..., None, None], sums, compute_expected(**call))
    if is_packed:
        offsets = torch.arange(4, dtype=torch.int32, device=device) * FRAMES
        call |= {name: call[name].flatten(0, 1)[None] for name in FRAME_NAMES}
        actual = run_with_all_tensors(call, offsets, weights.view(1, -1)).reshape(expected.shape)
    else:
        actual = run_with_all_tensors(call, None, weights)
    assert_relative_error_within(actual, expected, 2 * TOLERANCES[half])


def test_packed_utterances_match_padded_ones_and_read_no_other_row(half, device):
    lengths, gap = [FRAMES, 1, 129, 64, 0], 3
    call = make_inputs(5, FRAMES, 2, 64, half, device) | {"lengths": torch.tensor(lengths, device=device)}
    call["key_mask"] = make_key_mask(device).roll(1, 0).logical_not()
    expected, offsets = compute_expected(**call), torch.tensor([0, *lengths]).cumsum(0) + gap * torch.arange(6)
    for name in (*FRAME_NAMES, "key_mask"):
        filler = torch.full_like(call[name][0, :gap], True if name == "key_mask" else torch.nan)
        call[name] = torch.cat([part for x, n in zip(call[name], lengths, strict=True) for part in (x[:n], filler)])[
            None
        ]
    actual = run_with_all_tensors(call, offsets.to(device, torch.int32))[0]
    for index, length in enumerate(lengths):
        assert_relative_error_within(actual[offsets[index] :][:length], expected[index, :length], 2 * TOLERANCES[half])
