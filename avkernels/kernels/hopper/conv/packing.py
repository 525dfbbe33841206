"""The kernel that packs the weights in the order in which the conv loads them, on every call.

The order is [filter tile][pass][stage of input channels][product][tap][column][channel], already swizzled, so a
stage is one bulk copy. Winograd's filter transform and the sums that fold an upsampling happen here, in fp32.
Further blocks of the same launch copy an input that TMA cannot address, and write Winograd's tap balance flags, which
saves the host their launches.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES, get_bits_dtype
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_if, store_vector
from avkernels.kernels.hopper.common.tma import swizzle_offset
from avkernels.kernels.hopper.conv import filter_scales, tap_balance
from avkernels.kernels.hopper.conv.arguments import Addresses, Geometry
from avkernels.kernels.hopper.conv.config import ConvSpec, Vector
from avkernels.kernels.hopper.conv.operands import round_operands
from avkernels.kernels.hopper.layout import realign
from avkernels.kernels.hopper.layout.realign import THREADS
from avkernels.kernels.hopper.norm import scaling
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.scaling import get_radius


@dataclass(frozen=True)
class Packer:
    """A thread takes one vector of input channels of one tap of one filter. Adjacent threads store whole sectors."""

    spec: ConvSpec

    @property
    def vector_length(self) -> int:
        return VECTOR_BYTES // self.spec.tile.element_bytes

    @property
    def blocks_per_stage(self) -> int:
        tile = self.spec.tile
        return ceil_div(
            self.spec.phases * self.spec.taps_per_axis**2 * tile.tile_n * tile.tile_k // self.vector_length, THREADS
        )

    def launch_kernel(
        self, addresses: Addresses, workspace: Int64, flags: Int64, geometry: Geometry, jobs: Any, stream: Any
    ) -> None:
        tile, extents = self.spec.tile, geometry.extents
        stages, tiles = ceil_div(extents.in_channels, tile.tile_k), ceil_div(extents.out_channels, tile.tile_n)
        blocks = self.blocks_per_stage * stages * tiles
        flag_count = tap_balance.count_flags(geometry) if tile.is_winograd else 0
        self.packing_kernel(addresses, workspace, flags, geometry, make_fast_divmod(stages), blocks, jobs).launch(
            grid=(flag_count + blocks + jobs[0].blocks + jobs[1].blocks, 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def packing_kernel(
        self,
        addresses: Addresses,
        workspace: Int64,
        flags: Int64,
        geometry: Geometry,
        stages: Any,
        blocks: Int32,
        jobs: Any,
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        block = cute.arch.block_idx()[0]
        end = blocks + jobs[0].blocks + jobs[1].blocks
        if block >= end:
            if cutlass.const_expr(self.spec.tile.is_winograd):
                tap_balance.write_flag(self.spec.output_dtype, addresses.weight, geometry, flags, block - end)
        elif block < blocks:
            self._pack_block(addresses, workspace, geometry, stages, block)
        else:
            job, index = jobs[0], block - blocks
            if index >= jobs[0].blocks:
                job, index = jobs[1], index - jobs[0].blocks
            realign.copy_block(job, index, get_bits_dtype(self.spec.dtype))

    @cute.jit
    def _pack_block(
        self, addresses: Addresses, workspace: Int64, geometry: Geometry, stages: Any, block: Int32
    ) -> None:
        spec, tile, extents = self.spec, self.spec.tile, geometry.extents
        k_tile, column_tile = delinearize_index(block // self.blocks_per_stage, [stages])
        thread = block % self.blocks_per_stage * THREADS + cute.arch.thread_idx()[0]
        if (k_tile == 0) & (thread < tile.tile_n):
            self._pack_vectors(addresses, workspace, geometry, column_tile * tile.tile_n + thread)
        rest, vector = thread // (tile.tile_k // self.vector_length), thread % (tile.tile_k // self.vector_length)
        rest, tap = rest // spec.taps_per_axis**2, rest % spec.taps_per_axis**2
        column, phase = rest // spec.phases, rest % spec.phases
        if column < tile.channel_count:
            output = column_tile * tile.tile_n + spec.get_column_channel(column)
            channel = k_tile * tile.tile_k + self.vector_length * vector
            filters = self._load_filters(addresses, workspace, geometry, output, channel, phase, tap)
            k_tile_count = stages.divisor
            product_count = spec.count_products(extents.depth, geometry.checks_tap_balance)
            first = (column_tile * spec.phases + phase) * product_count * k_tile_count
            packed = workspace + Int64(spec.count_vector_bytes(extents.out_channels))
            for index in cutlass.range_constexpr(len(filters)):
                position = self._locate_product(index, k_tile, k_tile_count)
                offset = Int64(self._locate_vector(index, tap, column, vector))
                address = packed + Int64(first + position) * (spec.taps * spec.tap_bytes) + offset
                is_used = index < (product_count if tile.is_winograd else extents.depth)
                store_if(is_used, address, filters[index])

    def _locate_product(self, index: int, k_tile: Int32, k_tile_count: Int32) -> Int32:
        """Return the product's index among a filter tile's 2-D filters."""
        tile = self.spec.tile
        if tile.is_stacked:
            return k_tile
        return 2 * k_tile + index if tile.is_winograd and index < 2 else index * k_tile_count + k_tile

    def _locate_vector(self, index: int, tap: Int32, column: Int32, vector: Int32) -> Int32:
        """Return the byte offset in a 2-D filter."""
        tile = self.spec.tile
        if tile.stacks_columns:
            value = 3 * (2 - index) + tap % 3
            tap, column = tap // 3, 8 * (value >> 1) + 2 * column + (value & 1)
        elif tile.is_stacked:
            column += (2 - index) * tile.tile_n
        return tap * self.spec.tap_bytes + swizzle_offset(column * tile.row_bytes + 16 * vector, tile.row_bytes)

    def _pack_vectors(self, addresses: Addresses, workspace: Int64, geometry: Geometry, channel: Int32) -> None:
        spec, rms = self.spec, self.spec.rms

        def load_value(index: int, address: Int64, name: str, default: float) -> Float32:
            if not name:
                return Float32(default)
            dtype, exists = DTYPES[name], (address != 0) & (channel < geometry.extents.out_channels)
            source = address + dtype.width // 8 * geometry.vector_strides[index] * Int64(channel)
            return Float32(load_if(exists, source, dtype)[0])

        values = {Vector.BIAS: load_value(0, addresses.bias, spec.output_dtype, 0) * (1 / spec.output_scale)}
        if rms:
            values[Vector.NORM_SCALE] = scale = load_value(1, addresses.norm_scale, rms.scale, 1)
            shift = load_value(2, addresses.norm_shift, rms.shift, 0)
            values[Vector.NORM_SHIFT] = shift * 0.5 if spec.uses_tanh else shift
            if rms.is_scaled:
                values[Vector.NORM_MULTIPLIER] = scaling.get_channel_multiplier(get_radius(0), scale, shift)
        for vector, value in values.items():
            store_vector(workspace + Int64(spec.get_vector_offset(vector, channel)), [value])

    def _load_filters(
        self,
        addresses: Addresses,
        workspace: Int64,
        geometry: Geometry,
        output: Int32,
        first: Int32,
        phase: Any,
        tap: Any,
    ) -> Any:
        """Return four packed words for each product."""
        spec, extents, strides, weight = self.spec, geometry.extents, geometry.weight, addresses.weight
        if spec.is_scaled:
            address = workspace + Int64(spec.get_vector_offset(Vector.FILTER_SCALE, output))
            multiplier = scaling.invert_multiplier(load_vector(address, Float32)[0])
        channel_count = select_value(output < extents.out_channels, extents.in_channels - first, 0)
        start = weight + spec.output_bytes * (Int64(output) * strides.batch + Int64(first) * strides.channel)
        time_taps = []
        for time in range(3):
            count = select_value(time < extents.depth, channel_count, 0)
            time_taps.append(self._load_tap(start, strides, count, phase, tap))
            start += spec.output_bytes * strides.frame
        channel_filters = []
        for index, g in enumerate(map(list, zip(*time_taps, strict=True))):
            if spec.is_scaled:
                factor = filter_scales.load_input_factor(addresses, geometry, first + index, channel_count > index)
                g = [value * factor * multiplier for value in g]
            if spec.tile.is_winograd:
                direct = [2 * value for value in g]  # without Winograd's halving
                g = [0.5 * g[0] + 0.5 * g[1] + 0.5 * g[2], 0.5 * g[0] - 0.5 * g[1] + 0.5 * g[2], g[0], g[2], *direct]
            channel_filters.append(g)
        return [round_operands(spec, values) for values in zip(*channel_filters, strict=True)]

    def _load_tap(self, start: Int64, strides: Any, count: Int32, phase: Any, tap: Any) -> list[Float32]:
        """Return the scaled weights of a vector's first `count` channels, and then zeros.

        With upsampling, each is the sum of those that multiply the same input pixel.
        """
        spec = self.spec
        rows = self._list_merged_taps(tap // spec.taps_per_axis, phase >> 1)
        columns = self._list_merged_taps(tap % spec.taps_per_axis, phase & 1)
        totals, step = [Float32(0.0)] * self.vector_length, spec.output_bytes * strides.channel
        for (row, has_row), (column, has_column) in itertools.product(rows, columns):
            loaded_count = select_value(has_row & has_column, count, 0)
            address = start + spec.output_bytes * (Int64(row) * strides.row + Int64(column) * strides.column)
            for index in range(self.vector_length):
                (value,) = load_if(loaded_count > index, address, DTYPES[spec.output_dtype])
                totals[index], address = totals[index] + Float32(value) * spec.weight_scale, address + step
        return totals

    def _list_merged_taps(self, tap: Any, phase: Any) -> list[tuple[Any, Any]]:
        """Along one axis, phase 0 has taps (k0, k1 + k2) and phase 1 has (k0 + k1, k2)."""
        return [(2 * tap, True), (1, tap != phase)] if self.spec.upsample else [(tap, True)]
