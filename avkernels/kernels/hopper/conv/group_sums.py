"""GroupNorm statistics from the conv's epilogue: a sum and a sum of squares for every run of 4 channels.

They are those of the rounded outputs, which the norm then reads. A warp sums distances from its first output in fp32
and only then widens to plain fp64 sums, so a large mean does not cancel.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import convert_to_plain_sums, select_value, sum_over_lanes
from avkernels.kernels.hopper.common.conversions import convert_to_float32
from avkernels.kernels.hopper.common.copies import store_if
from avkernels.kernels.hopper.conv.config import CONSUMER_WARPS
from avkernels.kernels.hopper.conv.partition import Pixel, ThreadPartition
from avkernels.kernels.hopper.conv.registers import round_values
from avkernels.kernels.hopper.norm.config import CHANNELS_PER_SUM

_LANE_GROUPS = 8  # lanes that hold the same channels of different pixels


class GroupSums:
    """One thread's sums over one tile. The first pixel added must be in bounds if any of the warp's is."""

    def __init__(self, partition: ThreadPartition) -> None:
        self.partition = partition
        self.moments: dict[int, list[Float32]] = {}  # the pivot and the two sums, by the run's first value

    def add_values(self, pixel: Pixel, fragment: range, values: list[Float32]) -> None:
        partition = self.partition
        rounded = convert_to_float32(round_values(values, partition.dtype), partition.dtype)
        is_in_bounds = partition.is_in_bounds(pixel)
        for index, value in zip(fragment, rounded, strict=True):
            first = index - index % CHANNELS_PER_SUM
            if first not in self.moments:
                pivot = Float32(cute.arch.shuffle_sync(value, partition.lane & 3))
                self.moments[first] = [pivot, Float32(0), Float32(0)]
            pivot, total, squares = self.moments[first]
            distance = select_value(is_in_bounds, value - pivot, 0.0, Float32)
            self.moments[first] = [pivot, total + distance, squares + distance * distance]

    def store_partials(self, partials: Int64) -> None:
        """Write into fp64 (B, Cout / 4, partial, 2), with one partial for each warp of each tile and phase."""
        partition, schedule, tile = self.partition, self.partition.schedule, self.partition.tile
        phases, lane_group = schedule.spec.phases, partition.lane >> 2
        partial = (Int64(tile.tile_index) * phases + (tile.filter_index & phases - 1)) * CONSUMER_WARPS + partition.warp
        partial_count = Int64(schedule.work.tiles_per_clip) * (phases * CONSUMER_WARPS)
        pixel_count = sum(Int32(partition.is_in_bounds(pixel)) for pixel in partition.pixels)
        count = CHANNELS_PER_SUM * _sum_over_pixels(pixel_count)
        runs = [(pivot, *map(_sum_over_pixels, sums)) for pivot, *sums in self.moments.values()]
        # Each group of lanes widens and stores a different run.
        for first in range(0, len(runs), _LANE_GROUPS):
            own = runs[first]
            for group, run in enumerate(runs[first + 1 : first + _LANE_GROUPS], 1):
                own = tuple(select_value(lane_group == group, *pair, Float32) for pair in zip(run, own, strict=True))
            index = first + lane_group
            offset = 16 * index if schedule.spec.channels_per_thread == 4 else 32 * (index >> 1) + 4 * (index & 1)
            channel = partition.first_channel + offset
            clip_channel = Int64(tile.batch) * schedule.extents.out_channels + channel
            address = partials + 16 // CHANNELS_PER_SUM * clip_channel * partial_count + 16 * partial
            exists = (index < len(runs)) & (channel < schedule.extents.out_channels)
            store_if(exists, address, convert_to_plain_sums(own[0], own[1], own[2], count))


def _sum_over_pixels(value: Float32 | Int32) -> Float32 | Int32:
    return sum_over_lanes(value, _LANE_GROUPS, spacing=4)
