"""The steps of a recording as a program over numbered values, and the layout of the buffers that its replays share."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.kernels.integers import round_up

NONE_INDEX, ZERO_INDEX, FIRST_INPUT_INDEX = range(3)  # the inputs are followed by their addresses, and then by results
_BUFFER_ALIGNMENT_BYTES = 512  # that of PyTorch's allocator
_MAX_WORKSPACE_BYTES = 2**26  # it raises the peak memory a little, and larger calls are not bound by host time


class Step(NamedTuple):
    """`values[index] = function(*values[arguments])`. It also accesses the memory of the values in `bases`.

    A pure step computes a view or an address, so it has the same result whenever it has the same arguments.
    """

    index: int  # type: ignore[assignment]
    function: Callable[..., Any]
    arguments: Sequence[int]
    bases: Sequence[int] = ()
    is_pure: bool = False


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    nbytes: int


class Program:
    """`shared_buffers` lie in a workspace, so their steps do not run, and their views and addresses are computed once.

    Two of them overlap there only if their lifetimes do not. Any other value is released after its last use.
    """

    def __init__(self, steps: Sequence[Step], shared_buffers: Mapping[int, Buffer]) -> None:
        last_uses = {index: step.index for step in steps for index in (step.index, *step.arguments, *step.bases)}
        self._offsets, self._workspace_bytes = _plan_offsets(shared_buffers, last_uses)
        shared_buffers = shared_buffers if self._workspace_bytes <= _MAX_WORKSPACE_BYTES else {}
        self._buffers, self._value_count = shared_buffers, steps[-1].index + 1
        constants = {NONE_INDEX, ZERO_INDEX, *shared_buffers}
        self._setup_steps, self._steps = [], []
        for step in steps:
            get_arguments = _make_getter(step.arguments)
            if step.is_pure and constants.issuperset(step.arguments):
                self._setup_steps.append((step.index, step.function, get_arguments))
                constants.add(step.index)
            elif step.index not in shared_buffers:
                used = {step.index, *step.arguments, *step.bases} - constants - {steps[-1].index}
                released = [index for index in used if last_uses[index] == step.index]
                self._steps.append((step.index, step.function, get_arguments, released))

    def allocate_workspace(self) -> list[Any]:
        """Return the values that every run starts from. Runs that share them must be on one stream."""
        values: list[Any] = [None] * self._value_count
        values[ZERO_INDEX] = 0
        by_dtype: dict[torch.dtype, Tensor] = {}
        for index, (shape, strides, dtype, device, _) in self._buffers.items():
            if not by_dtype:
                by_dtype[torch.uint8] = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=device)
            if dtype not in by_dtype:
                by_dtype[dtype] = by_dtype[torch.uint8].view(dtype)
            values[index] = by_dtype[dtype].as_strided(shape, strides, self._offsets[index] // dtype.itemsize)
        for index, function, get_arguments in self._setup_steps:
            values[index] = function(*get_arguments(values))
        return values

    def run_steps(self, workspace: list[Any], inputs: Sequence[Tensor], addresses: Sequence[int]) -> Any:
        """Return the last step's result."""
        values = workspace.copy()
        values[FIRST_INPUT_INDEX : FIRST_INPUT_INDEX + 2 * len(inputs)] = *inputs, *addresses
        for index, function, get_arguments, released_indices in self._steps:
            values[index] = function(*get_arguments(values))
            for index in released_indices:
                values[index] = None
        return values[-1]


def _make_getter(indices: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _plan_offsets(buffers: Mapping[int, Buffer], last_uses: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Return each buffer's byte offset, and the total size. The largest buffers choose first, each the lowest gap."""
    ranges: dict[int, tuple[int, int]] = {}
    for index in sorted(buffers, key=lambda index: -buffers[index].nbytes):
        start, size = 0, round_up(buffers[index].nbytes, _BUFFER_ALIGNMENT_BYTES)
        live = [span for other, span in ranges.items() if other <= last_uses[index] and index <= last_uses[other]]
        for other_start, other_end in sorted(live):
            if start + size <= other_start:
                break
            start = max(start, other_end)
        ranges[index] = start, start + size
    return {index: start for index, (start, _) in ranges.items()}, max((end for _, end in ranges.values()), default=0)
