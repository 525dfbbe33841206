"""A recording of ops and of the PyTorch calls between them."""

import weakref

import pytest
import torch

from avkernels import RMSNorm, norm_silu, use_backend
from avkernels.ops.tracing import TracedRecording

UNKNOWN_TENSOR = torch.ones(())


@pytest.fixture(autouse=True)
def force_torch_backend():
    with use_backend("torch"):
        yield


def make_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(1, 4, 2, 3, 3, generator=generator), torch.randn(4, 1, generator=generator)]


def record_function(function, inputs):
    recording = TracedRecording(inputs)
    return recording, recording.record_calls(lambda: function(*inputs))


def run_mixed_calls(x, gamma):
    first, second = norm_silu(x.contiguous(), RMSNorm(2 * gamma.flatten())).chunk(2, 1)
    y = x.new_zeros(x.shape)
    y[:, :2] = second
    torch.add(first, torch.arange(x.shape[-1]), out=y[:, 2:])
    return torch.cat([y.clamp_(-1, 1), x], dim=2), {"frames": first, "absent": None}


def test_a_replay_computes_new_results_from_other_inputs():
    recording, recorded = record_function(run_mixed_calls, make_inputs(0))
    replayed = recording.replay_calls(make_inputs(1))
    for seed, result in enumerate((recorded, replayed)):
        torch.testing.assert_close(result, run_mixed_calls(*make_inputs(seed)), rtol=0, atol=0)


def test_views_follow_their_base_and_its_offset():
    def write_through_views(x, gamma):
        y = x.clone()
        rows = y.movedim(1, -1)[:, 1:].flatten(1, 2)
        y.add_(1)
        rows[:, 1:].mul_(gamma.view(4))
        return y, rows.transpose(0, 1), x[:, 2:].reshape(-1), x.transpose(3, 4).reshape(-1), x.view(torch.int32)

    recording, _ = record_function(write_through_views, make_inputs(0))
    x, gamma = make_inputs(1)
    inputs = [torch.cat([x] * 9)[8:], gamma]
    torch.testing.assert_close(recording.replay_calls(inputs), write_through_views(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gamma: x * gamma.sum().item(),
        lambda x, gamma: x if gamma.sum() > 0 else -x,
        lambda x, gamma: x + x.data_ptr() % 7,
        lambda x, gamma: x[0][gamma.argmax()][1:] + 1,
        lambda x, gamma: x * UNKNOWN_TENSOR,
        lambda x, gamma: x * UNKNOWN_TENSOR.view(1),
        lambda x, gamma: UNKNOWN_TENSOR,
        lambda x, gamma: x + torch.randn(3, generator=torch.Generator()),
        lambda x, gamma: torch.autocast("cpu")(torch.matmul)(x, x),
        lambda x, gamma: NotImplemented,
    ],
    ids=[
        "item",
        "bool",
        "address",
        "view at an index tensor",
        "unknown argument",
        "unknown view",
        "unknown result",
        "generator",
        "autocast",
        "object",
    ],
)
def test_a_function_that_cannot_be_repeated_is_not_replayed(function):
    recording, _ = record_function(function, make_inputs(0))
    assert not recording.is_complete and recording.replay_calls(make_inputs(1)) is None


def test_a_replay_suspends_autocast_where_the_function_did():
    def multiply_twice(x, gamma):
        with torch.autocast("cpu", enabled=False):
            product = x @ x
        return product, x @ x

    with torch.autocast("cpu"):
        recording, _ = record_function(multiply_twice, make_inputs(0))
        inputs = make_inputs(1)
        torch.testing.assert_close(recording.replay_calls(inputs), multiply_twice(*inputs), rtol=0, atol=0)


def test_a_replay_stops_at_a_result_with_other_metadata():
    recording, _ = record_function(lambda x, gamma: x[x > 0] + 1, [torch.ones(3), torch.ones(1)])
    assert recording.replay_calls([torch.full((3,), 2.0), torch.ones(1)]).tolist() == [3, 3, 3]
    assert recording.replay_calls([torch.tensor([1.0, -1.0, 1.0]), torch.ones(1)]) is None


def test_a_replay_stops_at_another_storage_offset():
    recording, _ = record_function(lambda x: x + x.storage_offset(), [torch.zeros(4)])
    assert recording.replay_calls([torch.ones(4)]).tolist() == [1] * 4
    assert recording.replay_calls([torch.ones(68)[64:]]) is None


def test_each_intermediate_is_freed_after_its_last_use():
    references, live_counts = [], []

    def launch_kernel(x):
        live_counts.append(sum(reference() is not None for reference in references))
        outputs = x + 1, x + 2
        references.extend(weakref.ref(output.untyped_storage()) for output in outputs)
        return outputs

    def run_launchers():
        x = inputs[0]
        for _ in range(3):
            x = recording.wrap_launcher(launch_kernel)(x)[0][None].flatten()
        return x.sum()

    recording = TracedRecording(inputs := [torch.zeros(2)])
    assert recording.record_calls(run_launchers) == recording.replay_calls(inputs) == 6
    assert live_counts == [0, 1, 1] * 2
