"""The host side of the Hopper calls: tensors become addresses. Imports without the DSL."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from avkernels.kernels.hopper.launchers import add_copies, bind_kernel
from avkernels.kernels.hopper.linear.config import ROW_TERM_BYTES, Geometry
from avkernels.kernels.hopper.memory import make_tensor_desc
from avkernels.kernels.hopper.spec import Kernel
from avkernels.kernels.problems.linear import LayerNormCall, LinearCall
from avkernels.kernels.recording import allocate_buffer, mark_direct_launcher


def make_linear_launcher(call: LinearCall, geometry: Geometry, kernel: Kernel) -> Callable[..., Tensor]:
    """Return a function of the tensors, which must have the same layouts as those of `call`."""
    y_desc = make_tensor_desc(call.get_output_shape(), call.x.dtype)
    launch = bind_kernel(kernel, geometry, call.scale, call.eps)
    workspace_bytes = (geometry.weight_rows + geometry.rows) * (geometry.in_channels + ROW_TERM_BYTES)
    workspace_desc = make_tensor_desc((workspace_bytes,), torch.uint8) if call.uses_float8 else None

    def launch_kernel(*tensors: Any) -> Tensor:
        y = allocate_buffer(*y_desc)
        launch(y if workspace_desc is None else allocate_buffer(*workspace_desc), *tensors, y)
        return y

    return add_copies(mark_direct_launcher(launch_kernel), call[: call._fields.index("row_count")])


def make_layer_norm_launcher(call: LayerNormCall, kernel: Kernel) -> Callable[..., Tensor]:
    y_desc = make_tensor_desc(call.x.shape, call.dtype)
    launch = bind_kernel(kernel, call.x.shape[0] * call.x.shape[1], call.eps)

    def launch_kernel(*tensors: Any) -> Tensor:
        y = allocate_buffer(*y_desc)
        launch(y, *tensors)
        return y

    return add_copies(mark_direct_launcher(launch_kernel), call[:3])
