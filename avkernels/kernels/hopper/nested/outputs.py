"""The spatial output transform, scale, bias and residual, with one rounding. A thread takes 8 channels of 6 rows.

For a GroupNorm of y, each block also writes the sums that norm/group.py takes from a producer.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Float64, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import (
    convert_to_plain_sums,
    delinearize_index,
    make_fast_divmod,
    read_lane_id_volatile,
    select_value,
)
from avkernels.kernels.hopper.common.conversions import convert_to_float32, pack_pair, unpack_pair
from avkernels.kernels.hopper.common.copies import load_if, load_vector, store_if, store_vector
from avkernels.kernels.hopper.common.placeholders import make_fake_fields, make_fake_workspace
from avkernels.kernels.hopper.nested import config, staging, voxels, winograd
from avkernels.kernels.hopper.nested.config import (
    ELEMENT_BYTES,
    INPUT_VECTORS,
    POINTS,
    Addresses,
    OutputSpec,
    Slab,
    Strides,
)
from avkernels.kernels.hopper.nested.recompute import Recompute, has_dark_frame
from avkernels.kernels.hopper.norm import elements
from avkernels.kernels.hopper.norm.config import CHANNELS_PER_SUM

_MAX_THREADS = config.MAX_CHANNELS // 8
_SUMS_PER_THREAD = 2 * 8 // CHANNELS_PER_SUM


def make_entry(spec: OutputSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(workspace: cute.Tensor, slab: Slab, addresses: Addresses, stream: Any) -> None:
        sizes, vectors = slab.sizes, Int64(workspace.iterator.toint())
        blocks = config.count_output_blocks(spec, sizes.out_channels, sizes.columns)
        divisors = make_fast_divmod(blocks), voxels.make_segment_divisors(sizes)
        nested_outputs(spec, slab, divisors, blocks, vectors, addresses).launch(
            grid=(blocks * sizes.segments, 1, 1),
            block=(*config.get_output_block_shape(sizes.out_channels), 1),
            max_number_threads=(_MAX_THREADS, 1, 1),
            min_blocks_per_mp=2 if spec.group_sums else 0,  # with more registers, all loads are in flight at once
            preferred_smem_carveout=20,  # if omitted, the DSL queries a GPU while compiling
            use_pdl=True,
            stream=stream,
        )

    return launch_kernel, (make_fake_workspace(), voxels.make_fake_slab(), make_fake_fields(Addresses, Int64))


@cute.kernel
def nested_outputs(
    spec: cutlass.Constexpr, slab: Slab, divisors: Any, blocks: Int32, workspace: Int64, addresses: Addresses
) -> None:
    sizes, totals = slab.sizes, [Float64(0)] * _SUMS_PER_THREAD
    cute.arch.griddepcontrol_wait()
    for step in cutlass.range(config.GROUP_SUM_STEPS if spec.group_sums else 1, unroll=1):
        outputs = _locate_outputs(spec, slab, divisors, workspace, addresses, step, 0)
        if (outputs.column < sizes.columns) & (outputs.frame >= 0):
            peaks = outputs.load_peaks()
            sums = _sum_rows(outputs, _transform_vector(outputs))
            if has_dark_frame(peaks):
                # Located again, since registers held for the cold path would be spilled.
                again = _locate_outputs(spec, slab, divisors, workspace, addresses, step, read_lane_id_volatile() >> 5)
                again.replace_inaccurate_outputs(peaks)
                if cutlass.const_expr(spec.group_sums):
                    sums = _sum_rows(again, _load_rows(again, addresses.y, slab.y))
            totals = _add_sums(totals, sums)
    if cutlass.const_expr(spec.group_sums):
        per_clip = sizes.lines * sizes.frame_groups * blocks
        block = sizes.first_segment * blocks + cute.arch.block_idx()[0]
        _store_partials(sizes.out_channels, addresses.partials, block // per_clip, block % per_clip, per_clip, totals)


def _locate_outputs(
    spec: OutputSpec, slab: Slab, divisors: Any, workspace: Int64, addresses: Addresses, step: Int32, zero: Any
) -> Recompute:
    """The compiler cannot derive the result from an earlier one if `zero` is a run-time value."""
    sizes, (vector, voxel, _) = slab.sizes, cute.arch.thread_idx()
    block, index = delinearize_index(cute.arch.block_idx()[0] + zero, divisors[:1])
    segment = voxels.get_segment(sizes, divisors[1], spec.depth, index)
    item = (block * (config.GROUP_SUM_STEPS if spec.group_sums else 1) + step) * cute.arch.block_dim()[1] + voxel
    later = Int32(item >= sizes.columns) if spec.depth == 3 else 0
    position = segment.frame + later, item - later * sizes.columns, 8 * (vector + zero)
    return Recompute(spec, slab, addresses, workspace, segment, *position)


def _add_sums(totals: list[Float64], sums: list[Float64]) -> list[Float64]:
    return [total + value for total, value in zip(totals, sums, strict=True)]


def _list_row_accesses(outputs: Recompute, base: Int64, strides: Strides) -> list[tuple[Any, Int64]]:
    """Return whether each row exists, and its address."""
    top = outputs.segment.line * winograd.ROWS
    first = base + voxels.get_voxel_offset(strides, outputs.segment.batch, outputs.frame, top, outputs.column)
    first += Int64(ELEMENT_BYTES * outputs.channel)
    rows = range(winograd.ROWS)
    return [(top + row < outputs.slab.sizes.rows, first + ELEMENT_BYTES * row * strides.row) for row in rows]


def _load_rows(outputs: Recompute, base: Int64, strides: Strides) -> list[list[Int32]]:
    return [load_if(*access, Int32, 4) for access in _list_row_accesses(outputs, base, strides)]


def _transform_vector(outputs: Recompute) -> list[list[Int32]]:
    """Store the rows, and return them."""
    spec, slab, addresses, workspace = outputs.spec, outputs.slab, outputs.addresses, outputs.workspace
    sizes, segment = slab.sizes, outputs.segment
    position_bytes = Int64(ELEMENT_BYTES * sizes.out_channels)
    position = (outputs.frame - segment.frame) * sizes.positions + segment.index * (sizes.columns + 2) + outputs.column
    source = addresses.sums + Int64(position) * position_bytes + Int64(ELEMENT_BYTES * outputs.channel)
    point_bytes = Int64(config.count_group_frames(spec.depth) * sizes.positions) * position_bytes
    points = [load_vector(source + point * point_bytes, Int32, 4) for point in range(POINTS)]
    if spec.residual:
        residuals = _load_rows(outputs, addresses.residual, slab.residual)
    first = INPUT_VECTORS * sizes.in_channels + outputs.channel
    scales, biases = (elements.load_floats(workspace, at, "float32", 8) for at in (first, first + sizes.out_channels))
    results: list[list[Int32]] = [[] for _ in range(winograd.ROWS)]
    for word in range(4):
        halves = zip(*(unpack_pair(point[word], cutlass.Float16) for point in points), strict=True)
        channels = [
            [value * scales[channel] + biases[channel] for value in winograd.transform_outputs(half)]
            for channel, half in enumerate(halves, 2 * word)
        ]
        for row, pair in enumerate(zip(*channels, strict=True)):
            if spec.residual:
                extra = unpack_pair(residuals[row][word], cutlass.BFloat16)
                pair = pair[0] + extra[0], pair[1] + extra[1]
            results[row].append(pack_pair(pair[0], pair[1], cutlass.BFloat16))
    for access, words in zip(_list_row_accesses(outputs, addresses.y, slab.y), results, strict=True):
        store_if(*access, words)
    return results


def _sum_rows(outputs: Recompute, rows: list[list[Int32]]) -> list[Float64]:
    """Return the sum and the sum of squares of each run of channels. Distances from a pivot keep them accurate."""
    if not outputs.spec.group_sums:
        return [Float64(0)] * _SUMS_PER_THREAD
    row_count = cutlass.min(outputs.slab.sizes.rows - outputs.segment.line * winograd.ROWS, winograd.ROWS)
    values = [convert_to_float32(words, cutlass.BFloat16) for words in rows]
    sums: list[Float64] = []
    for first in range(0, 8, CHANNELS_PER_SUM):
        pivot, total, squares = values[0][first], Float32(0), Float32(0)
        for index, row in enumerate(values):
            distances = [value - pivot for value in row[first : first + CHANNELS_PER_SUM]]
            total = select_value(index < row_count, sum(distances, total), total, Float32)
            squares = select_value(index < row_count, sum((d * d for d in distances), squares), squares, Float32)
        sums += convert_to_plain_sums(pivot, total, squares, CHANNELS_PER_SUM * row_count)
    return sums


@cute.jit
def _store_partials(
    channels: Int32, partials: Int64, batch: Int32, partial: Int32, partial_count: Int32, totals: list[Float64]
) -> None:
    """Add the totals of the block's threads that have the same channels, in a fixed order."""
    (vectors, voxel_count, _), (vector, voxel, _) = cute.arch.block_dim(), cute.arch.thread_idx()
    (shared,), thread = staging.allocate_shared(8 * _SUMS_PER_THREAD * _MAX_THREADS), voxel * vectors + vector
    for index in cutlass.range_constexpr(0, _SUMS_PER_THREAD, 2):
        store_vector(shared + 8 * (_SUMS_PER_THREAD * thread + index), totals[index : index + 2])
    cute.arch.sync_threads()
    sum_count = _SUMS_PER_THREAD * vectors
    for output in cutlass.range(thread, sum_count, vectors * voxel_count, unroll=1):
        total = Float64(0)
        for other in cutlass.range(voxel_count, unroll=1):
            total += load_vector(shared + 8 * (other * sum_count + output), Float64)[0]
        run = Int64(batch) * (channels // CHANNELS_PER_SUM) + Int64(output >> 1)
        store_vector(partials + 16 * (run * partial_count + partial) + Int64(8 * (output & 1)), [total])
