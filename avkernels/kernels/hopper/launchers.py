"""What the launchers that pass their tensors as addresses have in common. Imports without the DSL."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from avkernels.kernels.hopper.spec import VECTOR_BYTES, Kernel
from avkernels.kernels.recording import active_recording


def bind_kernel(kernel: Kernel, *constants: Any, offsets: Sequence[int] = ()) -> Callable[..., None]:
    """Return a function of a buffer and tensors that calls `kernel(buffer, addresses, *constants)`, and reports that.

    An absent tensor's address is 0. `offsets` are added to the addresses.
    """
    from tvm_ffi import convert

    constants = tuple([convert(each) if isinstance(each, tuple) else each for each in constants])

    def launch_on_addresses(buffer: Tensor, *addresses: int) -> None:
        kernel(buffer, addresses, *constants)

    def launch_on_tensors(buffer: Tensor, *tensors: Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        kernel(buffer, tuple(map(operator.add, addresses, offsets) if offsets else addresses), *constants)
        if (recording := active_recording.get()) is not None:
            recording.add_kernel_call(launch_on_addresses, (buffer,), tensors, offsets or itertools.repeat(0))

    return launch_on_tensors


def add_copies(launch: Callable[..., Tensor], tensors: Sequence[Any]) -> Callable[..., Tensor]:
    """Return `launch`, preceded by a copy of each of its first `tensors` that is not contiguous and aligned."""
    indices = [
        index
        for index, tensor in enumerate(tensors)
        if tensor is not None and (not tensor.is_contiguous() or tensor.data_ptr() % VECTOR_BYTES)
    ]

    def launch_with_copies(*arguments: Any) -> Tensor:
        copies = {index: arguments[index].clone(memory_format=torch.contiguous_format) for index in indices}
        return launch(*[copies.get(index, tensor) for index, tensor in enumerate(arguments)])

    return launch_with_copies if indices else launch
