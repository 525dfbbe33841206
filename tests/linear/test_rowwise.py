"""The row-wise steps and the local attention on every backend, against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from avkernels.ops.local_attention import attend_locally
from avkernels.ops.rowwise import transform_rows
from tests.assertions import VIEWS, assert_relative_error_within, assert_same_bits, call_with_poisoned_memory

TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 2e-3, torch.float32: 2e-6}


@pytest.fixture(params=["16 bits", "float32"])
def make_tensor(request, half, device):
    generator, dtype = torch.Generator().manual_seed(0), torch.float32 if request.param == "float32" else half
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.mark.parametrize("shape", [(3, 7, 40), (1, 2, 1536), (0, 3, 8)], ids=str)
def test_gate_convolution_and_norm(shape, make_tensor):
    width, (low, high, limit) = shape[2], make_tensor(3).new_tensor([-1.5, 1.25, 0.75])
    x, taps, weight, residual = (
        make_tensor(*shape[:2], 2 * width),
        make_tensor(5, width),
        make_tensor(width),
        make_tensor(*shape),
    )
    steps = {"input_limits": (low, high), "gate": "sigmoid", "taps": taps, "max_magnitude": limit, "weight": weight}
    steps |= {"eps": 0.1, "activation": "silu", "output_limits": (None, high), "scale": 0.5, "residual": residual}
    h = F.pad(F.glu(x.double().clamp(-1.5, 1.25)), (0, 0, 4, 0)).unfold(1, 5, 1).mul(taps.T).sum(3).clamp(-0.75, 0.75)
    expected = F.silu(F.rms_norm(h, (width,), weight.double(), 0.1)).clamp(max=1.25) * 0.5 + residual
    actual = call_with_poisoned_memory(transform_rows, x, **steps)
    assert_relative_error_within(actual, expected, TOLERANCES[x.dtype])
    x[:1, -1] = torch.nan  # reaches neither earlier frames nor the next utterance
    changed = transform_rows(x, **steps)
    assert_same_bits(changed[:, :-1], actual[:, :-1])
    assert changed[:1, -1].isnan().all()


@pytest.mark.parametrize("view", VIEWS)
def test_layer_norm_of_views(view, make_tensor):
    x, weight = make_tensor(2, 33, 24) + 10, make_tensor(24)
    actual = transform_rows(VIEWS[view](x), weight=VIEWS[view](weight), is_centred=True, eps=1e-5, activation="relu")
    assert_relative_error_within(
        actual, F.layer_norm(x.double(), (24,), weight.double()).relu(), 2 * TOLERANCES[x.dtype]
    )


def compute_attention(query, key, value, positions, scales, softcap, is_visible, is_padding, block_size, left):
    """One query at a time, with a query scale of 0.3, a key scale of 1.5, and values clamped from -1."""
    query, key, value = (
        query.double() * F.softplus(scales.double()) * 0.3,
        key.double() * 1.5,
        value.double().clamp(min=-1),
    )
    output, context_size, frame_count = torch.zeros_like(query), is_visible.shape[3], query.shape[1]
    for utterance, frame in itertools.product(range(len(query)), range(frame_count)):
        (block, offset), scores, values = divmod(frame, block_size), [], []
        for column, source in enumerate(range(block * block_size - left, block * block_size - left + context_size)):
            is_inside = 0 <= source < frame_count
            factors = key[utterance, source % frame_count] + (
                positions[column - offset] if 0 <= column - offset < len(positions) else 0
            )
            score = ((query[utterance, frame] * factors).sum(1) / softcap).tanh() * softcap
            is_seen = is_inside and is_visible[utterance, block, offset, column] and not is_padding[utterance, source]
            scores.append(score if is_seen else torch.full_like(score, -1e9))
            values.append(value[utterance, source % frame_count] * is_inside)
        output[utterance, frame] = (torch.stack(scores).softmax(0)[..., None] * torch.stack(values)).sum(0)
    return output


@pytest.mark.parametrize(("frame_count", "head_size", "view"), [(29, 72, "cropped"), (1, 16, "transposed")])
def test_local_attention(frame_count, head_size, view, make_tensor, device):
    tensors = *make_tensor(3, 2, frame_count, 2, head_size), make_tensor(13, 2, head_size), make_tensor(head_size)
    softcap, low = tensors[0].new_tensor([5, -1])
    is_visible = make_tensor(2, (frame_count + 11) // 12, 12, 24) > -1
    is_padding = torch.arange(frame_count, device=device) >= torch.tensor([[frame_count], [5]], device=device)
    arguments = *map(VIEWS[view], tensors), softcap, None, is_visible, is_padding, *[None] * 4, low, None
    actual = call_with_poisoned_memory(attend_locally, arguments, (12, 24, 12, 0.3, 1.5, -1e9))
    expected = compute_attention(*[each.cpu() for each in (*tensors, softcap, is_visible, is_padding)], 12, 12)
    assert_relative_error_within(actual, expected, TOLERANCES[actual.dtype])
    assert_same_bits(attend_locally(arguments, (12, 24, 12, 0.3, 1.5, -1e9)), actual)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"gate": "tanh"}, "gate must be one of"),
        ({"gate": "silu"}, "gate requires an even C"),
        ({"taps": torch.ones(3, 4)}, "taps must have shape"),
        ({"taps": torch.ones(0, 5)}, "at least one row"),
        ({"max_magnitude": torch.ones(1)}, "magnitude_limit must have shape"),
    ],
)
def test_wrong_arguments(steps, message):
    with pytest.raises(ValueError, match=message):
        transform_rows(torch.ones(1, 2, 5), **steps)


def test_a_context_must_hold_its_block():
    tensors = *torch.ones(3, 1, 4, 1, 8), torch.ones(2, 1, 8), torch.ones(8), torch.ones(()), *[None] * 9
    with pytest.raises(ValueError, match="a context must hold its block"):
        attend_locally(tensors, (4, 5, 2, 1.0, 1.0, 0.0))
