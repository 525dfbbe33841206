"""Repeat a sequence of op calls on other tensors, without validation, planning or the code between the calls.

That code must only pass tensors on, or views of them. If it computes one outside `call_step`, the recording is
incomplete and is not used. A direct launcher (`kernels/recording.py`) is recorded as its kernel calls.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.cuda_context import make_context_current, thread_state
from avkernels.dispatch.plan import Launcher
from avkernels.kernels.problems.tensor import ALIGNMENT_BYTES
from avkernels.kernels.recording import active_recording
from avkernels.kernels.torch_compat import allocate_cuda, is_lazy, make_tensor_guard
from avkernels.ops.replay_program import FIRST_INPUT_INDEX, NONE_INDEX, ZERO_INDEX, Buffer, Program, Step

type Scope = Literal["function", "direct launcher", "unrecorded"]


class _Base(NamedTuple):
    """A value of which other tensors may be views. A view keeps the storage alive, and not always the tensor."""

    index: int  # type: ignore[assignment]
    storage: weakref.ref[Any]
    storage_offsets: range
    dtype: torch.dtype


class LaunchRecording:
    """It references no tensor, also while it records, so it takes no memory and may outlive the call.

    With `shares_buffers`, the direct launchers' intermediates lie in a workspace, which a caller may reuse.
    """

    def __init__(self, inputs: Sequence[Tensor], shares_buffers: bool = True) -> None:
        self._guard, self._first_guard = make_tensor_guard(*inputs), make_tensor_guard(inputs[0])
        self._alignments = _list_alignments(_list_addresses(inputs))
        self._input_count, self._value_count = len(inputs), FIRST_INPUT_INDEX + 2 * len(inputs)
        self._shares_buffers, self._context_device = shares_buffers, -1
        self._scope: Scope = "function"
        self._steps: list[Step] = []
        self._shared_buffers: dict[int, Buffer] = {}
        # Both by `id`, which may be that of an object that has been freed.
        self._tensors: dict[int, tuple[int, weakref.ref[Tensor]]] = {}
        self._bases: dict[int, list[_Base]] = {}
        for index, tensor in enumerate(inputs, FIRST_INPUT_INDEX):
            self._register_tensor(index, tensor)
        self.is_complete = len(self._tensors) == len(inputs)

    def record_calls(self, function: Callable[[], Any]) -> Any:
        """Return `function()`."""
        token = active_recording.set(self)
        try:
            result = self._call_function(function)
        finally:
            active_recording.reset(token)
        collect_result, tensors = self._split_result(result)
        self._add_call(collect_result, tensors, None)
        for index in self._steps[-1].bases if self.is_complete else ():
            self._shared_buffers.pop(index, None)
        if self.is_complete:
            self._program = Program(self._steps, self._shared_buffers)
        if any(tensor.get_device() == thread_state.device_index for tensor in tensors):
            self._context_device = thread_state.device_index  # a replay may be in a thread that has no CUDA context
        self._steps, self._tensors, self._bases = [], {}, {}
        return result

    def allocate_workspace(self) -> list[Any]:
        return self._program.allocate_workspace()

    def replay_calls(
        self, inputs: Sequence[Tensor], workspace: list[Any] | None = None, has_equal_weights: bool = False
    ) -> Any:
        """Return a new result, or None if the metadata of `inputs` differ from the recorded ones.

        `has_equal_weights` says that those after the first are known to differ only in their addresses.
        """
        addresses = _list_addresses(inputs)
        if not self.is_complete or _list_alignments(addresses) != self._alignments:
            return None
        if not (self._first_guard(inputs[0]) if has_equal_weights else self._guard(*inputs)):
            return None
        if self._context_device >= 0:
            make_context_current(self._context_device)
        return self._program.run_steps(workspace or self.allocate_workspace(), inputs, addresses)

    def call_unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, whose calls are no part of the recording."""
        return self._call_in_scope("unrecorded", function, *args)

    def wrap_launcher(self, launcher: Launcher) -> Launcher:
        def launch_and_record(*tensors: Any) -> Any:
            return self._add_call(launcher, tensors, launcher(*tensors))

        if self._scope == "unrecorded":  # another launcher calls this one
            return launcher
        if self._scope == "function" and self.is_complete and getattr(launcher, "is_direct", False):
            return functools.partial(self._call_in_scope, "direct launcher", self._record_kernel_calls, launcher)
        return functools.partial(self.call_unrecorded, launch_and_record)

    def add_buffer(self, buffer: Tensor) -> None:
        """Record that a direct launcher has allocated `buffer`."""
        if self._scope == "direct launcher":
            layout = tuple(buffer.shape), buffer.stride(), buffer.dtype
            allocate: Any = allocate_cuda if buffer.is_cuda else _allocate_on_cpu
            self._register_tensor(index := self._add_step(functools.partial(allocate, *layout), ()), buffer)
            if self._shares_buffers:
                self._shared_buffers[index] = Buffer(*layout, buffer.device, buffer.nbytes)

    def add_kernel_call(
        self, launch: Callable[..., Any], tensors: Sequence[Any], addressed: Sequence[Any], offsets: Any = None
    ) -> None:
        """Record that a direct launcher has called `launch(*tensors, *addresses)`, with the addresses of `addressed`.

        With `offsets`, each is added to an address, and an absent tensor's address is 0 instead of None.
        """
        if self._scope == "direct launcher":
            operands = [
                *map(self._find_tensor, tensors),
                *map(self._find_address, addressed, repeat(None) if offsets is None else offsets),
            ]
            self._add_step(launch, [index for index, _ in operands], [base for _, base in operands])

    def _call_function(self, function: Callable[[], Any]) -> Any:
        return function()

    def _split_result(self, result: Any) -> tuple[Callable[..., Any], list[Tensor]]:
        """Return a function that builds the result from its tensors, and those."""
        return lambda tensor: tensor, [result]

    def _call_in_scope(self, scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
        previous, self._scope = self._scope, scope
        try:
            return function(*args)
        finally:
            self._scope = previous

    def _record_kernel_calls(self, launcher: Launcher, *tensors: Any) -> Any:
        step_count, value_count = len(self._steps), self._value_count
        result = launcher(*tensors)
        for tensor in result if type(result) is tuple else (result,):
            self._locate_tensor(tensor)
        if self.is_complete and len(self._steps) > step_count:
            return result
        del self._steps[step_count:]
        self._shared_buffers = {index: each for index, each in self._shared_buffers.items() if index < value_count}
        self._tensors = {key: entry for key, entry in self._tensors.items() if entry[0] < value_count}
        self._bases = {key: [base for base in bases if base.index < value_count] for key, bases in self._bases.items()}
        self.is_complete = True
        return self._add_call(launcher, tensors, result)

    def _add_call(self, call: Callable[..., Any], tensors: Sequence[Any], result: Any) -> Any:
        if self.is_complete:
            operands = list(map(self._find_tensor, tensors))
            index = self._add_step(call, [index for index, _ in operands], [base for _, base in operands])
            for position, item in enumerate(result if type(result) is tuple else ()):
                if item is not None:
                    self._register_tensor(self._add_step(operator.itemgetter(position), [index]), item)
            if isinstance(result, Tensor):
                self._register_tensor(index, result)
        return result

    def _add_step(
        self, function: Callable[..., Any], arguments: Sequence[int], bases: Sequence[int] = (), is_pure: bool = False
    ) -> int:
        self._steps.append(Step(self._value_count, function, arguments, bases, is_pure))
        self._value_count += 1
        return self._value_count - 1

    def _register_tensor(self, index: int, tensor: Tensor) -> None:
        storage, start = tensor.untyped_storage(), tensor.storage_offset()
        bases = [base for base in self._bases.get(id(storage), ()) if base.storage() is storage]
        for base in bases:  # the new value is an alias, whose uses the workspace would not know of
            self._shared_buffers.pop(base.index, None)
        offsets = range(start, start + _count_spanned_elements(tensor))  # type: ignore[operator, call-overload]
        self._bases[id(storage)] = [*bases, _Base(index, weakref.ref(storage), offsets, tensor.dtype)]
        self._tensors[id(tensor)] = index, weakref.ref(tensor)

    def _locate_tensor(self, tensor: Tensor | None) -> tuple[int, int | None]:
        """Return the index of a value, and None if `tensor` is that value, or else its offset in elements as a view."""
        if tensor is None:
            return NONE_INDEX, None
        if (entry := self._tensors.get(id(tensor))) and entry[1]() is tensor:
            return entry[0], None
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        bases = [
            base
            for base in self._bases.get(id(storage), ())
            if base.storage() is storage and base.dtype == tensor.dtype
            if offset in base.storage_offsets or not tensor.numel()
        ]
        # Two inputs that overlap here need not overlap in a replay.
        if not bases or (len(bases) > 1 and self._is_input(bases[1].index) and tensor.numel()) or is_lazy(tensor):
            self.is_complete = False
            return NONE_INDEX, None
        return bases[0].index, offset - bases[0].storage_offsets.start if tensor.numel() else 0  # type: ignore[return-value]

    def _find_tensor(self, tensor: Any) -> tuple[int, int]:
        """Return the indices of `tensor` and of the value that owns its memory."""
        base, offset = self._locate_tensor(tensor)
        return (base if offset is None else self._add_step(_bind_view(tensor, offset), [base], (), True)), base

    def _find_address(self, tensor: Any, byte_offset: int | None) -> tuple[int, int]:
        """The same for its address plus `byte_offset`."""
        base, offset = self._locate_tensor(tensor)
        if base == NONE_INDEX or not tensor.numel():
            index = NONE_INDEX if tensor is None and byte_offset is None else ZERO_INDEX
        elif self._is_input(base):
            index = base + self._input_count
        else:
            index = self._add_step(Tensor.data_ptr, [base], (), True)
        if total := (byte_offset or 0) + (offset * tensor.itemsize if offset else 0):
            index = self._add_step(total.__add__, [index], (), True)
        return index, base

    def _is_input(self, index: int) -> bool:
        return index < FIRST_INPUT_INDEX + self._input_count


def _list_addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _list_alignments(addresses: list[int]) -> list[int]:
    return [address % ALIGNMENT_BYTES for address in addresses]


def _count_spanned_elements(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])


def _allocate_on_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _bind_view(view: Tensor, offset: int) -> Callable[[Tensor], Tensor]:
    """Return a function of the base. Most views start where it does, and then need no Python frame."""
    shape, strides = tuple(view.shape), view.stride()
    if not offset:
        return operator.methodcaller("as_strided", shape, strides)
    return lambda base: base.as_strided(shape, strides, base.storage_offset() + offset)
