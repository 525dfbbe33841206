"""GroupNorm + SiLU in one launch, for groups that are small enough for one warp or one block each.

The threads read their group three times, for the mean, the variance and the result. A cache serves all but the first.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.copies import load_vector, store_if
from avkernels.kernels.hopper.common.placeholders import make_fake_5d_tensor
from avkernels.kernels.hopper.norm import elements
from avkernels.kernels.hopper.norm.config import THREADS, NormSpec
from avkernels.kernels.integers import ceil_div

_WARPS = THREADS // 32


class _Group(NamedTuple):
    """`start` is the index of its first value in x, and `voxels` a fast divisor."""

    start: Int64
    first_channel: Int32
    voxels: Any


class _Value(NamedTuple):
    exists: Any
    offset: Int64
    channel: Int32
    value: Float32


def make_entry(spec: NormSpec) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch_kernel(
        x: cute.Tensor, y: Int64, scale: Int64, shift: Int64, voxels: Int32, eps: Float32, stream: Any
    ) -> None:
        groups = x.shape[0] * spec.groups
        kernel = group_norm(spec, x.iterator.toint(), y, scale, shift, groups, make_fast_divmod(voxels), eps)
        blocks = ceil_div(groups, THREADS // spec.threads_per_group)
        kernel.launch(grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream)

    return launch_kernel, (make_fake_5d_tensor(spec.dtype), *[Int64(0)] * 3, Int32(0), Float32(0))


@cute.kernel
def group_norm(
    spec: cutlass.Constexpr, x: Int64, y: Int64, scale: Int64, shift: Int64, groups: Int64, voxels: Any, eps: Float32
) -> None:
    thread = cute.arch.thread_idx()[0]
    group_index = Int64(cute.arch.block_idx()[0]) * (THREADS // spec.threads_per_group)
    group_index += Int64(thread >> spec.threads_per_group.bit_length() - 1)
    shared = Int32(cute.arch.alloc_smem(Float32, 2 * _WARPS).toint())
    if group_index < groups:
        group = _locate_group(spec, group_index, voxels)
        count, thread_in_group = spec.group_size * Int32(voxels.divisor), thread & (spec.threads_per_group - 1)
        pivot = elements.load_floats(x, group.start, spec.dtype, 1)[0]  # so that a large mean costs the sum no bits
        distances, squares, step = Float32(0), Float32(0), _count_loads(spec) * spec.threads_per_group
        for first in cutlass.range(thread_in_group, count, step, unroll=1):
            distances += _sum_powers(_load_values(spec, x, group, first, count), pivot, 1)
        mean = pivot + _sum_over_group(spec, distances, shared) / Float32(count)
        for first in cutlass.range(thread_in_group, count, step, unroll=1):
            squares += _sum_powers(_load_values(spec, x, group, first, count), mean, 2)
        factor = cute.math.rsqrt(_sum_over_group(spec, squares, shared + 4 * _WARPS) / Float32(count) + eps)
        for first in cutlass.range(thread_in_group, count, step, unroll=1):
            _store_results(spec, y, scale, shift, _load_values(spec, x, group, first, count), mean, factor)


def _count_loads(spec: NormSpec) -> int:
    """Return the loads in flight per thread. A warp's groups may be so small that more would be wasted."""
    return 2 if spec.threads_per_group == 32 else 4


def _load_values(spec: NormSpec, x: Int64, group: _Group, first: Int32, count: Int32) -> list[_Value]:
    """Past the group's end, its last value is read again."""
    values = []
    for index in (first + step * spec.threads_per_group for step in range(_count_loads(spec))):
        offset, channel = _locate_value(spec, group, cutlass.min(index, count - 1))
        values.append(_Value(index < count, offset, channel, elements.load_floats(x, offset, spec.dtype, 1)[0]))
    return values


def _sum_powers(values: list[_Value], centre: Float32, power: int) -> Float32:
    distances = [select_value(each.exists, each.value - centre, 0.0, Float32) for each in values]
    return sum((each * each if power == 2 else each for each in distances), Float32(0))


def _store_results(
    spec: NormSpec, y: Int64, scale: Int64, shift: Int64, values: list[_Value], mean: Float32, factor: Float32
) -> None:
    results = []
    for each in values:
        (channel_scale,) = elements.load_optional(scale, each.channel, spec.scale, 1, 1.0)
        (channel_shift,) = elements.load_optional(shift, each.channel, spec.shift, 1, 0.0)
        results.append((each.value - mean) * (factor * channel_scale) + channel_shift)
    for each, result in zip(values, results, strict=True):
        address = y + spec.element_bytes * each.offset
        store_if(each.exists, address, elements.round_activated(spec, [result]))


def _sum_over_group(spec: NormSpec, value: Float32, shared: Int32) -> Float32:
    """`shared` has room for a float from each warp."""
    value = sum_over_lanes(value, 32)
    if spec.threads_per_group == 32:
        return value
    store_if(cute.arch.lane_idx() == 0, shared + 4 * (cute.arch.thread_idx()[0] >> 5), [value])
    cute.arch.sync_threads()
    (warp_sum,) = load_vector(shared + 4 * (cute.arch.lane_idx() & (_WARPS - 1)), Float32)
    return sum_over_lanes(warp_sum, _WARPS)


def _locate_group(spec: NormSpec, group_index: Int64, voxels: Any) -> _Group:
    clip, first_channel = group_index // spec.groups, Int32(group_index % spec.groups) * spec.group_size
    length = Int64(Int32(voxels.divisor))
    start = clip * spec.channels * length + Int64(first_channel) * (length if spec.ncdhw_width else 1)
    return _Group(start, first_channel, voxels)


def _locate_value(spec: NormSpec, group: _Group, index: Int32) -> tuple[Int64, Int32]:
    """Return the index in x of one of a group's values, and its channel."""
    if spec.ncdhw_width:
        return group.start + index, group.first_channel + delinearize_index(index, (group.voxels,))[1]
    voxel = Int32(cutlass.Uint32(index) // spec.group_size)
    channel = index - voxel * spec.group_size
    return group.start + (voxel * spec.channels + channel), group.first_channel + channel
