"""The host side of a Hopper call: tensors become addresses. Imports without the DSL."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from avkernels.kernels.hopper.launchers import add_copies
from avkernels.kernels.hopper.memory import allocate, make_tensor_desc
from avkernels.kernels.hopper.spec import Kernel
from avkernels.kernels.hopper.subsampling.config import Geometry
from avkernels.kernels.problems.subsampling import SubsamplingCall


def make_launcher(call: SubsamplingCall, kernel: Kernel, multiprocessors: int) -> Callable[..., Tensor]:
    """Return a function of the tensors, which must have the same layouts as those of `call`."""
    y_desc, sizes = (
        make_tensor_desc(call.get_output_shape(), call.x.dtype),
        (*call.x.shape[1:3], *call.get_hidden_size()),
    )
    geometry = tuple(Geometry._make((*y_desc.shape, *sizes, call.padding, multiprocessors)))

    def launch_kernel(*tensors: Any) -> Tensor:
        y, arguments = allocate(*y_desc), (*tensors[:-1], None if tensors[-1] is None else tensors[-1].long())
        kernel(y, tuple([0 if tensor is None else tensor.data_ptr() for tensor in arguments]), geometry)
        return y

    return add_copies(launch_kernel, call[: call._fields.index("padding")])
