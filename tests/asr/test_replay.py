"""The replay of direct launchers, with a kernel that runs on the CPU and takes addresses."""

import ctypes
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avkernels.kernels.hopper.launchers import bind_kernel
from avkernels.kernels.recording import active_recording, call_step, mark_direct_launcher
from avkernels.kernels.triton.launch import make_empty
from avkernels.ops.replay import LaunchRecording

TAG = 1 << 60


def add_vectors(output, addresses, count):
    """The second address has a tag, and may be absent. Elements are written first, so an overlap shows."""
    first, second = ((ctypes.c_float * count).from_address(a) if a else [0] * count for a in untag_addresses(addresses))
    output.fill_(float("nan"))
    output.copy_(torch.tensor([a + b for a, b in zip(first, second, strict=True)]))


def untag_addresses(addresses):
    assert addresses[1] & TAG
    return addresses[0], addresses[1] - TAG


def add(x, y, calls=None):
    @mark_direct_launcher
    def launch_kernel(x, y):
        if calls is not None:
            calls.append(len(x))
        output = make_empty(x)
        bind_kernel(add_vectors, len(x), offsets=(0, TAG))(output, x.contiguous(), y)
        return output

    recording = active_recording.get()
    return (launch_kernel if recording is None else recording.wrap_launcher(launch_kernel))(x, y)


def make_inputs(seed):
    return list(torch.randn(2, 512, generator=torch.Generator().manual_seed(seed)).unbind())


def record_function(function, inputs):
    recording = LaunchRecording(inputs)
    recording.record_calls(lambda: function(*inputs))
    return recording


def assert_replays_equal_calls(recording, function):
    workspace = recording.allocate_workspace()
    results = [recording.replay_calls(make_inputs(seed), workspace) for seed in (1, 2)]
    torch.testing.assert_close(results, [function(*make_inputs(seed)) for seed in (1, 2)], rtol=0, atol=0)


def test_a_replay_relocates_inputs_and_views_without_calling_a_direct_launcher():
    def run_calls(x, weight, calls=None):
        return add(add(add(x, weight, calls)[4:8], weight[12:], calls), None, calls)[1:]

    calls = []
    recording = record_function(lambda *inputs: run_calls(*inputs, calls), make_inputs(0))
    assert_replays_equal_calls(recording, run_calls)
    assert calls == [512, 4, 4]
    assert recording.replay_calls([torch.empty(512), torch.empty(513)]) is None


def test_a_direct_launcher_that_copies_a_tensor_is_called_again():
    def run_calls(x, weight, calls=None):
        return add(add(add(x, weight, calls)[::2], weight, calls), weight, calls)

    calls = []
    recording = record_function(lambda *inputs: run_calls(*inputs, calls), make_inputs(0))
    assert_replays_equal_calls(recording, run_calls)
    assert calls == [512, 256, 256] + [256] * 2


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.sampled_from("+-=/")), min_size=1, max_size=14))
def test_shared_buffers_overlap_no_live_value(steps):
    def run_calls(*inputs):
        values = list(inputs)
        for first, second, kind in steps:
            x, y = sorted((values[index % len(values)] for index in (first, second)), key=len)
            function = {"+": add, "-": lambda x, y: call_step(torch.neg, x), "/": lambda x, y: x[len(x) // 2 :]}
            values.append(function.get(kind, lambda x, y: call_step(torch.detach, x))(x, y))
        result = values[0]
        for value in values[-3:]:
            result = add(*sorted((result, value), key=len))
        return result

    assert_replays_equal_calls(record_function(run_calls, make_inputs(0)), run_calls)


def test_a_chain_of_calls_shares_two_buffers():
    def run_calls(x, weight):
        for _ in range(9):
            x = add(x, weight)
        return x

    workspace = record_function(run_calls, inputs := make_inputs(0)).allocate_workspace()
    buffers = [value for value in workspace if isinstance(value, torch.Tensor)]
    assert {buffer.untyped_storage().nbytes() for buffer in buffers} == {2 * inputs[0].nbytes}


def test_a_recording_keeps_no_tensor_alive():
    def run_steps():
        hidden = add(x, None)
        storages.append(weakref.ref(hidden.untyped_storage()))
        hidden = call_step(torch.exp, hidden[1:])
        assert storages[0]() is None
        return call_step(torch.neg, hidden)

    with torch.inference_mode():  # where a view does not reference its base
        x, storages = torch.ones(3), []
        recording = LaunchRecording([x])
        storages += [weakref.ref(each.untyped_storage()) for each in (recording.record_calls(run_steps), x)]
        x = torch.tensor([5.0, 0.0, 0.0])
        assert [storage() for storage in storages] == [None] * 3
        assert recording.replay_calls([x]).tolist() == [-1, -1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: call_step(torch.neg, call_step(torch.neg, x).exp().neg()),  # at a freed address
        lambda x, y: add(x.exp(), None),
        lambda x, y: add(x[6:], None),
        lambda x, y: call_step(torch.neg, torch._neg_view(x)),
    ],
    ids=["computed between steps", "computed before a direct launcher", "view of overlapping inputs", "lazy view"],
)
def test_a_tensor_of_unknown_origin_leaves_the_recording_incomplete(function):
    inputs = [values := torch.ones(8), values[4:]]
    assert record_function(function, inputs).replay_calls(inputs) is None
