"""The compiled entry point: it describes the tensors to TMA and launches the kernels back to back."""

from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import make_pointer
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.conformer import config
from avkernels.kernels.hopper.conformer.config import (
    BLOCK_FRAMES,
    CHANNELS,
    ROW_BYTES,
    Addresses,
    ConformerSpec,
    Geometry,
)
from avkernels.kernels.hopper.conformer.expand import launch_expand
from avkernels.kernels.hopper.conformer.prepare import Prepare
from avkernels.kernels.hopper.conformer.project import launch_project
from avkernels.kernels.hopper.conformer.row_norm import RowNorm
from avkernels.kernels.integers import ceil_div


def make_entry(spec: ConformerSpec) -> tuple[Callable[..., None], tuple[Any, ...]]:
    @cute.jit
    def launch_conformer(
        workspace_buffer: cute.Tensor,
        addresses: Addresses,
        geometry: Geometry,
        eps: Float32,
        mid_eps: Float32,
        stream: Any,
    ) -> None:
        _launch_kernels(spec, workspace_buffer.iterator.toint(), addresses, geometry, eps, mid_eps, stream)

    workspace_buffer = make_fake_workspace(256)
    addresses, geometry = make_fake_fields(Addresses, Int64), make_fake_fields(Geometry, Int32)
    return launch_conformer, (workspace_buffer, addresses, geometry, Float32(0), Float32(0))


def _launch_kernels(
    spec: ConformerSpec,
    workspace_buffer: Int64,
    addresses: Addresses,
    geometry: Geometry,
    eps: Any,
    mid_eps: Any,
    stream: Any,
) -> None:
    def make_tensor_map(address: Int64, sizes: tuple[Any, ...], strides: tuple[Any, Any], rows: int) -> Any:
        base = make_pointer(address, DTYPES[spec.dtype], 16)
        return tma.make_tensor_map(base, sizes, strides, (CHANNELS, rows, 1), ROW_BYTES)

    rows, width, inner = geometry.batch * geometry.pitch, spec.width_pitch, spec.inner_pitch
    workspace = spec.get_workspace(workspace_buffer, Int64(rows), Int64(geometry.batch))
    sizes = (width, geometry.frames, geometry.batch) if spec.strided else (width, rows, 1)
    x = make_tensor_map(addresses.x, sizes, (addresses.frame_stride, addresses.batch_stride), spec.box_frames)
    y = make_tensor_map(addresses.y, sizes, (width, Int64(geometry.frames) * width), spec.box_frames)
    blocks, block_size = ceil_div(rows, BLOCK_FRAMES), spec.table_channels * BLOCK_FRAMES
    hidden = make_tensor_map(
        workspace.hidden, (BLOCK_FRAMES, spec.inner, blocks), (BLOCK_FRAMES, block_size), spec.hidden_box_channels
    )
    w1_address = select_value(geometry.pre_norm == config.NO_NORM, addresses.w1, workspace.w1, Int64)
    w1 = make_tensor_map(w1_address, (width, spec.inner, 2), (width, spec.inner * width), CHANNELS)
    w2 = make_tensor_map(addresses.w2, (inner, spec.width, 1), (inner, inner), CHANNELS)

    Prepare(spec).launch_kernel(addresses, geometry, workspace, eps, mid_eps, stream)
    launch_expand(spec, x, w1, addresses, geometry, workspace, eps, stream)
    if spec.row_norm:
        RowNorm(spec).launch_kernel(addresses, geometry, workspace, mid_eps, stream)
    launch_project(spec, hidden, w2, x, y, addresses, geometry, workspace, stream)
