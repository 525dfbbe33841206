"""Whole encoders, against their real classes."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import GELUActivation

from avkernels import accelerate, restore
from avkernels.integrations import eligibility
from avkernels.integrations.speech import encoder
from avkernels.integrations.speech.encoder_call import get_encoder_call
from avkernels.ops.replay import LaunchRecording
from perf.timing import capture_graph
from tests.asr import models
from tests.asr.fused_encoders import FAMILIES, STACKS, stream_nemo, stream_nemotron
from tests.asr.models import FRAMES, make_features, valid_frames
from tests.assertions import (
    assert_relative_error_within,
    assert_same_bits,
    call_with_poisoned_memory,
    compute_relative_error,
    make_offset_view,
    measure_peak_bytes,
)

pytestmark = pytest.mark.usefixtures("no_grad")
TOLERANCE = 1e-4
KEY_MASK_FAMILIES = ("wav2vec2-bert", "wav2vec2-conformer", "seamless", "seamless-v2")
MASKS = {
    "no mask": None,
    "full": torch.ones_like(valid_frames()),
    "prefix": valid_frames(),
    "suffix": valid_frames().flip(1),
    "holes": torch.arange(FRAMES) % torch.tensor([[2], [3], [7]]) == 1,
}


def compare_with_stock(name, model, mask="prefix", **kwargs):
    def run_encoder():
        torch.manual_seed(0)
        return FAMILIES[name].call(model, make_features(), MASKS[mask], **kwargs)

    expected = run_encoder()
    accelerate(model)
    encoder._mismatched_encoders.add(model)  # so that no layer runs twice
    assert_relative_error_within(run_encoder(), expected, TOLERANCE)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", FAMILIES)
def test_encoder_matches_stock(name, mask, fused_layers):
    compare_with_stock(name, FAMILIES[name].build(), mask)
    assert len(fused_layers) == 2


@pytest.mark.parametrize("name", FAMILIES)
def test_encoder_in_16_bits(name, backend, device, half, fused_layers):
    family = FAMILIES[name]
    model, x = family.build().to(device, half), make_features(device, half)
    valid = valid_frames(device).flip(1) if name in KEY_MASK_FAMILIES else valid_frames(device)
    expected = family.call(copy.deepcopy(model).cpu().double(), x.cpu().double(), valid.cpu()).to(device)
    stock_error = compute_relative_error(family.call(model, x, valid), expected)
    accelerate(model)
    actual = family.call(model, x, valid)
    assert (len(fused_layers), actual.dtype) == (2, half)
    assert compute_relative_error(actual, expected) <= 1.1 * stock_error


@pytest.mark.hopper
@pytest.mark.parametrize("name", FAMILIES)
def test_encoder_in_float32(name, default_backend, device, fused_layers):
    family, (x, valid) = FAMILIES[name], make_long_inputs(device)
    model = family.build(3).to(device)
    expected = family.call(copy.deepcopy(model).cpu().double(), x.cpu().double(), valid.cpu()).to(device)
    stock_error = compute_relative_error(family.call(model, x, valid), expected)
    accelerate(model)
    actual = call_with_poisoned_memory(family.call, model, x, valid)
    assert (len(fused_layers), actual.dtype) == (3, torch.float32)
    assert compute_relative_error(actual, expected) <= 1.25 * stock_error  # both are a few ulps at this width


def make_long_inputs(device="cpu", dtype=torch.float32):
    """Most utterances end far before the batch, so that packing drops frames."""
    x = torch.randn(4, 200, models.WIDTH, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return x, torch.arange(200, device=device) < torch.tensor([[61], [200], [1], [190]], device=device)


@pytest.mark.parametrize("name", STACKS)
def test_packing_keeps_padded_frames_and_isolates_utterances(name, fused_layers):
    family, (x, valid) = FAMILIES[name], make_long_inputs()
    model = family.build(3)
    expected = family.call(model, x, valid)
    accelerate(model)
    assert_relative_error_within(family.call(model, x, valid), expected, TOLERANCE)
    assert fused_layers[1:] == [None, None] and fused_layers[0].offsets[-1] < 0.75 * expected[..., 0].numel()
    x[1] = torch.nan
    assert_relative_error_within(family.call(model, x, valid)[[0, 2, 3]], expected[[0, 2, 3]], TOLERANCE)


def _tie_weights(layer):
    layer.feed_forward2.linear1.weight = layer.feed_forward1.linear1.weight


def _offset_weight(layer):
    layer.norm_out.weight.data = make_offset_view(layer.norm_out.weight.data, 1)


LAYER_DIFFERENCES = {
    "epsilon": lambda layer: setattr(layer.norm_conv, "eps", 0.5),
    "activation": lambda layer: setattr(layer.feed_forward1, "activation", GELUActivation()),
    "absent bias": lambda layer: setattr(layer.self_attn.k_proj, "bias", None),
    "strides": lambda layer: setattr(layer.self_attn.bias_u, "data", layer.self_attn.bias_u.data.T.contiguous().T),
    "kernel size": lambda layer: setattr(layer.conv, "depthwise_conv", nn.Conv1d(64, 64, 13, padding=6, groups=64)),
    "tied weights": _tie_weights,
    "alignment": _offset_weight,
}


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("difference", LAYER_DIFFERENCES)
def test_layers_that_differ_match_stock(difference, index, fused_layers):
    model = FAMILIES["parakeet"].build(3)
    LAYER_DIFFERENCES[difference](model.layers[index])
    (x, valid), call = make_long_inputs(), FAMILIES["parakeet"].call
    expected = call(model, x, valid)
    accelerate(model)
    assert_relative_error_within(call(model, x, valid), expected, TOLERANCE)
    assert len(fused_layers) >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", STACKS)
def test_a_cuda_graph_replays_other_lengths_and_weights(name, device):
    family, (x, valid) = FAMILIES[name], make_long_inputs(device, torch.bfloat16)
    model = family.build().to(device, torch.bfloat16)
    accelerate(model)
    replay_graph = capture_graph(lambda: family.call(model, x, valid))
    valid.copy_(valid.roll(1, 0))
    next(model.layers[1].parameters()).data.mul_(2)
    assert_same_bits(replay_graph(), family.call(model, x, valid))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn, torch.float32], ids=str)
@pytest.mark.parametrize("name", STACKS)
def test_replayed_layers_give_the_bits_of_recorded_ones(name, dtype, device, monkeypatch, fused_layers):
    model_dtype = torch.float32 if dtype == torch.float32 else torch.bfloat16
    family, (x, valid) = FAMILIES[name], make_long_inputs(device, model_dtype)
    model = family.build(4).to(device, model_dtype)
    accelerate(model, dtype=None if dtype == model_dtype else dtype)
    actual = family.call(model, x, valid)
    assert fused_layers[-3:] == [None] * 3
    monkeypatch.setattr(LaunchRecording, "replay_calls", lambda *arguments: None)
    assert_same_bits(actual, family.call(model, x, valid))


@pytest.mark.hopper
def test_an_hour_takes_linear_memory(device):
    def measure_frames(frame_count):
        x = torch.randn(1, 4 * frame_count, models.WIDTH, device=device, dtype=torch.bfloat16)
        return measure_peak_bytes(lambda: model(x, x.new_ones(x.shape[:2], dtype=torch.long)))

    model = FAMILIES["parakeet"].build().to(device, torch.bfloat16)
    accelerate(model)
    measure_frames(100)
    assert measure_frames(45000) < 11 * measure_frames(4500)


@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_nemotron_stream(lookahead, fused_layers):
    model = FAMILIES["nemotron"].build(sliding_window=7)
    expected = stream_nemotron(model, make_features(), lookahead)
    accelerate(model)
    assert_relative_error_within(stream_nemotron(model, make_features(), lookahead), expected, TOLERANCE)
    assert len(fused_layers) == 2 * (expected.shape[1] - 6) // (lookahead + 1)


def test_nemotron_stream_in_16_bits(backend, device, half, fused_layers):
    model, x = FAMILIES["nemotron"].build().to(device, half), make_features(device, half)
    expected = stream_nemotron(copy.deepcopy(model).double(), x.double())
    stock_error = compute_relative_error(stream_nemotron(model, x), expected)
    accelerate(model)
    assert compute_relative_error(stream_nemotron(model, x), expected) <= 1.1 * stock_error and fused_layers


def test_nemo_stream(fused_layers):
    options = {"att_context_size": [4, 1], "att_context_style": "chunked_limited", "conv_context_size": "causal"}
    model = FAMILIES["nemo"].build(subsampling_factor=1, **options)
    expected = stream_nemo(model, make_features())
    accelerate(model)
    assert_relative_error_within(stream_nemo(model, make_features()), expected, TOLERANCE)
    assert len(fused_layers) == 8


@pytest.mark.parametrize("uses_autocast", [False, True], ids=["dtype", "autocast"])
@pytest.mark.parametrize("name", FAMILIES)
def test_lower_precision_keeps_the_original_dtype(name, uses_autocast, device, fused_layers):
    family, x, valid = FAMILIES[name], make_features(device), valid_frames(device)
    model = family.build().to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=uses_autocast):
        expected = family.call(model, x, valid)
        accelerate(model, dtype=None if uses_autocast else torch.bfloat16)
        actual = family.call(model, x, valid)
    assert actual.dtype == expected.dtype
    assert len(fused_layers) == 2 and 1e-4 < compute_relative_error(actual, expected) < 3e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STACKS)
def test_float8_keeps_utterances_independent_and_reads_changed_weights(name, dtype, device):
    family, (x, valid) = FAMILIES[name], make_long_inputs(device, dtype)
    stock, model = (family.build().to(device, dtype) for _ in range(2))
    accelerate(model, dtype=torch.bfloat16)
    unrounded = family.call(model, x, valid)
    accelerate(model, dtype=torch.float8_e4m3fn)
    assert compute_relative_error(family.call(model, x, valid), unrounded) > 5e-3
    for _ in range(2):
        actual, expected = family.call(model, x, valid), family.call(stock, x, valid)
        assert actual.dtype == dtype and compute_relative_error(actual, expected) < 0.1
        for each in (stock, model):
            next(weight for weight in each.layers[0].parameters() if weight.dim() == 2).data.neg_()
    x[1] *= 100
    assert_same_bits(family.call(model, x, valid)[0], family.call(model, make_long_inputs(device, dtype)[0], valid)[0])


def test_float8_needs_a_speech_encoder():
    with pytest.raises(ValueError, match="needs a speech encoder; Linear contains none"):
        accelerate(nn.Linear(2, 2), dtype=torch.float8_e4m3fn)


def test_the_encoder_call_is_thread_local_and_ends_with_an_exception():
    def record_and_raise(*args):
        thread = threading.Thread(target=lambda: calls.append(get_encoder_call()))
        thread.start()
        thread.join()
        calls.append(get_encoder_call())
        raise KeyError

    model, calls = FAMILIES["parakeet"].build(), []
    accelerate(model)
    model.layers[0].register_forward_hook(record_and_raise)
    with pytest.raises(KeyError):
        model(make_features())
    assert [call is None for call in (*calls, get_encoder_call())] == [True, False, True]


@pytest.mark.parametrize(("dtype", "fused_count"), [(torch.float32, 0), (torch.bfloat16, 2)])
def test_without_a_forced_backend_only_16_bit_layers_are_fused(
    dtype, fused_count, default_backend, monkeypatch, fused_layers
):
    monkeypatch.setattr(eligibility, "_has_kernels", lambda device: True)
    model = FAMILIES["parakeet"].build().to(dtype)
    accelerate(model)
    model(make_features(dtype=dtype))
    assert len(fused_layers) == fused_count


class SyncCounter(TorchDispatchMode):
    """Counts the ops that copy a value, or a data-dependent shape, to the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", FAMILIES)
def test_no_host_sync_is_added(name, fused_layers):
    def count_syncs():
        with SyncCounter() as counter:
            FAMILIES[name].call(model, make_features(), valid_frames())
        return counter.count

    model = FAMILIES[name].build()
    expected = count_syncs()
    accelerate(model)
    assert (count_syncs(), len(fused_layers)) == (0 if name in ("parakeet", "wav2vec2-bert") else expected, 2)


def test_hooks_left_by_a_request_for_hidden_states_cost_nothing(fused_layers):
    model = FAMILIES["parakeet"].build()
    model(make_features(), output_hidden_states=True)
    compare_with_stock("parakeet", model)
    assert fused_layers[0].offsets is not None and fused_layers[1:] == [None]


def _save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _save_and_load])
@pytest.mark.parametrize("name", ["parakeet", "wav2vec2-bert", "nemo"])
def test_a_copy_stays_fused_until_it_is_restored(name, duplicate, fused_layers):
    family = FAMILIES[name]
    model = family.build()
    expected = family.call(model, make_features(), valid_frames())
    accelerate(model)
    model_copy = duplicate(model)
    assert_relative_error_within(family.call(model_copy, make_features(), valid_frames()), expected, TOLERANCE)
    restore(model_copy)
    assert_same_bits(family.call(model_copy, make_features(), valid_frames()), expected)
    assert len(fused_layers) == 2
