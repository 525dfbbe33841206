"""Add the partial sums of each tile's CTAs in a fixed order, and round once. A thread sums one row of three taps."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from avkernels.kernels.hopper.common.arithmetic import select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import load_if, store_if
from avkernels.kernels.hopper.weight_grad.config import (
    ELEMENT_BYTES,
    TILE_M,
    Addresses,
    Geometry,
    TapGroup,
    WeightGradSpec,
)
from avkernels.kernels.integers import ceil_div

_SPLITS_IN_FLIGHT = 6


def select_group(groups: Sequence[TapGroup], field: str, value: Int32) -> TapGroup:
    """Return the last group whose `field` is at most `value`."""
    selected = groups[0]
    for group in groups[1:]:
        is_reached = getattr(group, field) <= value
        selected = TapGroup._make(select_value(is_reached, *pair) for pair in zip(group, selected, strict=True))
    return selected


def launch_kernel(spec: WeightGradSpec, geometry: Geometry, partials: Int64, addresses: Addresses, stream: Any) -> None:
    extents = geometry.extents
    reduce_weight_grad(spec, geometry, partials, addresses).launch(
        grid=(extents.out_channels, ceil_div(extents.in_channels, 32), extents.depth),
        block=(32, 3, 1),
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def reduce_weight_grad(spec: cutlass.Constexpr, geometry: Geometry, partials: Int64, addresses: Addresses) -> None:
    extents, strides = geometry.extents, geometry.result
    (lane, tap_row, _), (out_channel, channel_block, time_tap) = cute.arch.thread_idx(), cute.arch.block_idx()
    in_channel = channel_block * 32 + lane
    row = Uint32(time_tap * extents.blocks_per_tap * spec.dy_block + out_channel)
    row_tile, column_tile = Int32(row // TILE_M), Int32(Uint32(in_channel) // spec.tile_n)
    group = select_group(geometry.groups, "first_row_tile", row_tile)
    cta = group.first_cta + (row_tile - group.first_row_tile) * extents.column_tile_count + column_tile
    offset = (3 * tap_row * TILE_M + Int32(row % TILE_M) - column_tile) * spec.tile_n + in_channel
    start = partials + Int64(cta) * spec.partial_bytes + Int64(4 * offset)
    sums = [Float32(0)] * 3
    cute.arch.griddepcontrol_wait()
    for split in cutlass.range(0, group.split_count, _SPLITS_IN_FLIGHT, unroll=1):
        sums = _add_partials(spec, sums, start, group, split)
    target = out_channel * strides[0] + in_channel * strides[1] + time_tap * strides[2] + tap_row * strides[3]
    for column in cutlass.range_constexpr(3):
        address = addresses.result + ELEMENT_BYTES * (target + column * strides[4])
        store_if(in_channel < extents.in_channels, address, [sums[column].to(DTYPES[spec.dtype])])
    # The tap of an output's own frame meets every frame of dy.
    if (addresses.bias_grad != 0) & (time_tap == extents.history) & (channel_block == 0) & (tap_row == 0):
        row_sum, total = partials + Int64(cta) * spec.partial_bytes + Int64(4 * (row % TILE_M)), Float32(0)
        for split in cutlass.range(lane, group.split_count, 32, unroll=1):
            split_offset = Int64(split * group.tile_count) * spec.partial_bytes + spec.row_sums_offset
            total += load_if(True, row_sum + split_offset, Float32)[0]
        bias_grad = sum_over_lanes(total, 32).to(DTYPES[spec.dtype])
        store_if(lane == 0, addresses.bias_grad + ELEMENT_BYTES * out_channel, [bias_grad])


def _add_partials(spec: WeightGradSpec, sums: Any, start: Int64, group: TapGroup, first_split: Int32) -> list[Float32]:
    loaded = []
    for split in (first_split + step for step in range(_SPLITS_IN_FLIGHT)):
        address = start + Int64(split * group.tile_count) * spec.partial_bytes
        addresses = [address + 4 * column * TILE_M * spec.tile_n for column in range(3)]
        loaded.append([load_if(split < group.split_count, each, Float32)[0] for each in addresses])
    return [sum((values[column] for values in loaded), sums[column]) for column in range(3)]
