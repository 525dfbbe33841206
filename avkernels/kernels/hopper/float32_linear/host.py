"""The host side of a float32 call. Imports without the DSL."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from avkernels.kernels.hopper.float32_linear.config import Float32LinearSpec, RowTerm
from avkernels.kernels.hopper.gemm.config import TILE_M
from avkernels.kernels.hopper.launchers import add_copies, bind_kernel
from avkernels.kernels.hopper.linear.config import CLUSTER_SIZE, Addresses, Geometry
from avkernels.kernels.hopper.memory import make_tensor_desc
from avkernels.kernels.hopper.spec import Kernel
from avkernels.kernels.integers import round_up
from avkernels.kernels.problems.linear import LinearCall
from avkernels.kernels.recording import allocate_buffer, mark_direct_launcher


def _get_slab_rows(geometry: Geometry) -> int:
    """The workspace of a layer that narrows its rows would be the peak of a model's memory, so it runs in slabs.

    A slab fills whole waves of clusters, and has far more rows than the weights, which it splits again.
    """
    if geometry.in_channels <= geometry.weight_rows:
        return geometry.rows
    return round_up(4 * geometry.weight_rows, TILE_M * (geometry.multiprocessors // CLUSTER_SIZE))


def make_launcher(call: LinearCall, spec: Float32LinearSpec, geometry: Geometry, kernel: Kernel) -> Callable[..., Any]:
    """Return a function of the tensors, which must have the same layouts as those of `call`."""
    y_desc = make_tensor_desc(call.get_output_shape(), torch.float32)
    slab_rows = min(geometry.rows, _get_slab_rows(geometry)) if call.row_count is None else geometry.rows
    workspace_bytes = spec.get_term_offset(geometry._replace(rows=slab_rows), len(RowTerm))
    workspace_desc = make_tensor_desc((workspace_bytes,), torch.uint8)
    output_bytes = 4 * geometry.weight_rows
    row_bytes = {
        "x": 4 * geometry.in_channels,
        "residual": output_bytes * (call.residual is not None),
        "y": output_bytes,
    }
    launches = [
        bind_kernel(
            kernel,
            geometry._replace(rows=min(slab_rows, geometry.rows - first_row)),
            call.scale,
            offsets=[first_row * row_bytes.get(name, 0) for name in Addresses._fields] if first_row else (),
        )
        for first_row in range(0, geometry.rows, slab_rows)
    ]

    def launch_kernels(*tensors: Any) -> Tensor:
        y, workspace = allocate_buffer(*y_desc), allocate_buffer(*workspace_desc)
        for launch in launches:
            launch(workspace, *tensors, y)
        return y

    return add_copies(mark_direct_launcher(launch_kernels), call[: call._fields.index("row_count")])
