"""Assertions on results, and views with poisoned surroundings."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

from avkernels.ops.tracing import TracedRecording


def compute_relative_error(actual, expected):
    expected = expected.double()
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def assert_relative_error_within(actual, expected, tolerance, axes=None):
    """Assert that the relative error is within `tolerance` for the whole tensor and each index along `axes` (or all).

    So one wrong frame, border row, channel or last tile fails, however large the rest is. A slice with a norm below
    the average is measured against the average. A tolerance of 0 requires equal values.
    """
    assert actual.shape == expected.shape, f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    if not expected.numel():
        return
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    assert actual.isfinite().all(), f"{(~actual.isfinite()).sum()} of {actual.numel()} values are not finite"
    squared_error, squared_expected = (actual - expected).square(), expected.square()
    total_error = compute_relative_error(actual, expected)
    assert total_error <= tolerance, f"relative error {total_error:.3g} > {tolerance}"
    for axis in range(actual.dim()) if axes is None else axes:
        slice_error, slice_mean_square = (
            t.movedim(axis, 0).reshape(t.shape[axis], -1).mean(1) for t in (squared_error, squared_expected)
        )
        max_error, index = (
            (slice_error / slice_mean_square.clamp_min(squared_expected.mean()).clamp_min(1e-300)).sqrt().max(0)
        )
        assert max_error <= tolerance, f"relative error {max_error:.3g} > {tolerance} at index {index} of axis {axis}"


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    integer_dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    mismatch_count = (actual.detach().view(integer_dtype) != expected.detach().view(integer_dtype)).sum().item()
    assert not mismatch_count, f"{mismatch_count} of {actual.numel()} values differ"


@contextlib.contextmanager
def poison_memory():
    """Every `torch.empty` in the block, output or workspace, starts as NaN (or as the largest integer)."""
    # Filling is a side effect of PyTorch's deterministic mode. This call skips the public one's import of Inductor.
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def call_with_poisoned_memory(op, *args, **kwargs):
    """`op(*args, **kwargs)` on poisoned memory, checking that it leaves its inputs as they were."""
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    copies = [tensor.clone() for tensor in inputs]
    with poison_memory():
        result = op(*args, **kwargs)
    for tensor, copy in zip(inputs, copies, strict=True):
        assert_same_bits(tensor, copy)
    return result


def call_and_replay(op, *args):
    """`call_with_poisoned_memory`, which also asserts that the replay of a recorded call gives the same bits."""
    result = call_with_poisoned_memory(op, *args)
    tensors = list({id(arg): arg for arg in args if isinstance(arg, torch.Tensor)}.values())
    recording = TracedRecording(tensors)
    recording.record_calls(lambda: op(*args))
    with poison_memory():
        assert_same_bits(recording.replay_calls(tensors), result)
    return result


def _make_poisoned_tensor(tensor, shape):
    return tensor.new_full(shape, torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


def make_offset_view(tensor, elements):
    """The same values and strides, starting `elements` into a poisoned buffer. `tensor` must be dense."""
    buffer = _make_poisoned_tensor(tensor, (tensor.numel() + 2 * elements,))
    return buffer.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def make_cropped_view(tensor, axes=None):
    """The same values, as a crop along `axes` (by default, along every axis) of a larger, poisoned tensor."""
    margins = [int(axes is None or axis in axes) for axis in range(tensor.dim())]
    padded = _make_poisoned_tensor(
        tensor, [size + 3 * margin for size, margin in zip(tensor.shape, margins, strict=True)]
    )
    crop = tuple(slice(margin, margin + size) for size, margin in zip(tensor.shape, margins, strict=True))
    return padded[crop].copy_(tensor)


def make_transposed_view(tensor):
    """The same values, stored with the last two axes swapped."""
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else torch.stack([tensor, tensor], 1)[:, 0]


VIEWS = {
    "offset-1": lambda tensor: make_offset_view(tensor, 1),
    "offset-8": lambda tensor: make_offset_view(tensor, 8),
    "cropped": make_cropped_view,
    "transposed": make_transposed_view,
}


def require_gpu_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def measure_peak_bytes(call):
    """Return the peak GPU memory that `call()` allocates, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
