"""Up to three linear layers on the same rows, with the bias, the activation and a scaled residual in the epilogue."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.activations import apply_activation
from avkernels.kernels.hopper.common.arithmetic import get_warp_index, multiply_add, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, unpack_pair
from avkernels.kernels.hopper.common.copies import load_half_if, load_row_count, load_vector, make_pointer
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_strided_tensor, make_fake_workspace
from avkernels.kernels.hopper.common.tile_scheduler import count_persistent_ctas, get_work_range
from avkernels.kernels.hopper.gemm.config import B_OFFSET, ROW_BYTES, TILE_M
from avkernels.kernels.hopper.gemm.kernel import PRODUCER_WARP, launch_gemm, run_gemm
from avkernels.kernels.hopper.gemm.mainloop import Mainloop, TileCopy
from avkernels.kernels.hopper.gemm.staged_output import StagedOutput, Staging
from avkernels.kernels.hopper.linear.config import CLUSTER_SIZE, Addresses, Geometry, LinearSpec, SplitLinearSpec
from avkernels.kernels.hopper.linear.layer_norm import launch_row_kernel
from avkernels.kernels.hopper.linear.quantization import get_row_address, get_terms_address, quantization_kernel
from avkernels.kernels.hopper.linear.split_k import launch_split_linear
from avkernels.kernels.integers import ceil_div


def make_entry(spec: LinearSpec | SplitLinearSpec) -> tuple[Callable[..., None], tuple[Any, ...]]:
    launch_kernel: Any = _launch_kernels if isinstance(spec, LinearSpec) else launch_split_linear

    @cute.jit
    def launch_linear(
        buffer: cute.Tensor, addresses: Addresses, geometry: Geometry, scale: Float32, eps: Float32, stream: Any
    ) -> None:
        launch_kernel(spec, buffer.iterator.toint(), addresses, geometry, scale, eps, stream)

    has_workspace = isinstance(spec, LinearSpec) and spec.uses_float8  # otherwise the buffer is the output
    buffer = make_fake_workspace() if has_workspace else make_fake_strided_tensor(spec.dtype, 3)
    fields = make_fake_fields(Addresses, Int64), make_fake_fields(Geometry, Int32)
    return launch_linear, (buffer, *fields, Float32(0), Float32(0))


def _launch_kernels(
    spec: LinearSpec, workspace: Int64, addresses: Addresses, geometry: Geometry, scale: Any, eps: Any, stream: Any
) -> None:
    def make_tensor_map(address: Int64, dtype: Any, sizes: Any, strides: Any, rows: int) -> Any:
        base = make_pointer(select_value(address != 0, address, addresses.y, Int64), dtype, 16)  # not read if absent
        return tma.make_tensor_map(base, sizes, strides, (8 * ROW_BYTES // dtype.width, rows, 1), ROW_BYTES)

    rows, inputs, outputs, weight_count, multiprocessors = geometry
    dtype, operand_dtype, operands = DTYPES[spec.dtype], DTYPES[spec.dtype], addresses[:4]
    if spec.uses_float8:
        quantization = quantization_kernel(spec, workspace, addresses, geometry, eps)
        launch_row_kernel(quantization, geometry.weight_rows + rows, stream)
        first_rows = geometry.weight_rows, 0, outputs, 2 * outputs
        operand_dtype, operands = cutlass.Uint8, tuple(get_row_address(workspace, geometry, row) for row in first_rows)
    x = make_tensor_map(operands[0], operand_dtype, (inputs, rows, 1), (inputs, inputs), spec.tile_rows // CLUSTER_SIZE)
    weights = [make_tensor_map(w, operand_dtype, (inputs, outputs, 1), (inputs, inputs), TILE_M) for w in operands[1:]]
    residual, output = (
        make_tensor_map(each, dtype, (outputs, rows, weight_count), (outputs * weight_count, outputs), spec.tile_rows)
        for each in (addresses.residual, addresses.y)
    )
    pair_count = ceil_div(rows, spec.tile_rows) * geometry.pairs_per_row_tile
    kernel = linear_kernel(spec, x, *weights, residual, output, workspace, addresses, geometry, scale)
    launch_gemm(kernel, count_persistent_ctas(pair_count, multiprocessors, CLUSTER_SIZE), CLUSTER_SIZE, stream)


@cute.kernel
def linear_kernel(
    spec: cutlass.Constexpr,
    x: tma.TensorMap,
    weight0: tma.TensorMap,
    weight1: tma.TensorMap,
    weight2: tma.TensorMap,
    residual: tma.TensorMap,
    output: tma.TensorMap,
    workspace: Int64,
    addresses: Addresses,
    geometry: Geometry,
    scale: Float32,
) -> None:
    smem = cutlass.memory.SmemAllocator()
    staging = Staging.allocate_buffers(smem, spec.gemm, spec.dtype, residual, output, Int32(addresses.residual != 0))
    mainloop = Mainloop.allocate_stages(smem, spec.gemm, geometry.in_channels)
    plugin = Linear(staging, spec, x, (weight0, weight1, weight2), workspace, addresses, geometry, scale)
    if get_warp_index() == PRODUCER_WARP:
        plugin.prefetch_first_tile()
    run_gemm(mainloop, plugin, get_warp_index())


@dataclass(frozen=True)
class RowMajorSchedule:
    """Clusters take pairs of channel tiles in turn, so that each row of x leaves HBM once."""

    tile_rows: int
    geometry: Geometry
    step_count: Int32

    def get_tile(self, step: Int32) -> tuple[Int32, Int32, Int32]:
        """Return this CTA's first channel, its first row and the index of its weight."""
        first, _, stride = get_work_range(0, CLUSTER_SIZE)
        pair, pairs, tiles = first + step * stride, self.geometry.pairs_per_row_tile, self.geometry.tiles_per_weight
        column = pair % pairs * CLUSTER_SIZE + cute.arch.block_idx()[0] % CLUSTER_SIZE
        index = Int32(column >= tiles) + Int32(column >= 2 * tiles) + Int32(column >= 3 * tiles)
        return (column - index * tiles) * TILE_M, pair // pairs * self.tile_rows, index


@dataclass(frozen=True)
class Linear(StagedOutput):
    spec: LinearSpec
    x: Any
    weights: tuple[Any, ...]
    workspace: Int64
    addresses: Addresses
    geometry: Geometry
    scale: Float32

    consumer_registers: ClassVar[int] = 240

    def make_schedule(self) -> RowMajorSchedule:
        row_tiles = ceil_div(load_row_count(self.addresses.row_count, self.geometry.rows), self.spec.tile_rows)
        first, stop, stride = get_work_range(row_tiles * self.geometry.pairs_per_row_tile, CLUSTER_SIZE)
        return RowMajorSchedule(self.spec.tile_rows, self.geometry, ceil_div(stop - first, stride))

    @cute.jit
    def prefetch_first_tile(self) -> None:
        """While the previous kernel runs: fetch the descriptors, and the first stages into L2, which is coherent."""
        channel, row, index = RowMajorSchedule(self.spec.tile_rows, self.geometry, Int32(1)).get_tile(Int32(0))
        with cute.arch.elect_one():
            tma.prefetch_box(self.x, (0, row, 0))
            for stage in cutlass.range_constexpr(self.spec.gemm.stages):
                tma.prefetch_box(tma.TensorMapChoice(self.weights, index), (stage * self.spec.gemm.tile_k, channel, 0))

    def begin_load(self, schedule: RowMajorSchedule, step: Int32) -> list[TileCopy]:
        channel, row, index = schedule.get_tile(step)
        own = cute.arch.block_idx()[0] % CLUSTER_SIZE * (self.spec.tile_rows // CLUSTER_SIZE)
        is_idle = index >= self.geometry.weight_count  # then the box lies outside the tensor, and reads as zeros
        return [
            TileCopy(self.x, (0, row + own, 0), B_OFFSET + own * ROW_BYTES, is_multicast=True),
            TileCopy(tma.TensorMapChoice(self.weights, index), (0, channel, Int32(is_idle)), 0),
        ]

    def list_boxes(self, tile: Any) -> list[tuple[int, tuple[Any, Any]]]:
        return [(0, tile[1:])]

    def load_channel_terms(self, tile: Any, channel: Int32) -> tuple[Any, Float32]:
        """Return the channel's scale and bias. Before an activation both are halved, as `apply_activation` expects."""
        addresses, geometry, index, half = (
            self.addresses,
            self.geometry,
            tile[2],
            1.0 if self.spec.activation == "none" else 0.5,
        )
        base = select_value(index == 1, addresses.bias1, addresses.bias2, Int64)
        base = select_value(index == 0, addresses.bias0, base, Int64)
        word = load_half_if((base != 0) & (channel < geometry.out_channels), base + 2 * Int64(channel))
        bias = unpack_pair(word, DTYPES[self.spec.dtype])[0]
        if not self.spec.uses_float8:
            return half, bias * half
        scale, product = self._load_terms(index * geometry.out_channels + channel)
        return scale * half, (bias + product) * half

    def load_row_scales(self, tile: Any) -> list[Float32]:
        first, starts = self.geometry.weight_rows + tile[1] + cute.arch.lane_idx(), range(0, self.spec.tile_rows, 32)
        return [self._load_terms(first + start)[0] for start in starts] if self.spec.uses_float8 else []

    def _load_terms(self, row: Int32) -> list[Float32]:
        row = cutlass.min(row, self.geometry.weight_rows + self.geometry.rows - 1)
        return load_vector(get_terms_address(self.workspace, self.geometry, row), Float32, 2)

    def compute_output(self, product: Float32, channel_terms: Any, residual: Float32) -> Float32:
        if self.spec.activation == "none":
            return multiply_add(multiply_add(product, *channel_terms), self.scale, residual)
        return apply_activation(multiply_add(product, *channel_terms), self.spec.activation)
