"""The coordinates and input frames of each work tile. Every warp role follows this schedule.

A tile is computed in passes, and a pass goes over the input channels one stage at a time. With d0, d1, ... the
frames that the tile reads and g0, g1, g2 the filter's time taps:

    method     pass  operand          filter               adds to
    direct     i     di               gi                   y
    Winograd   0     d1 + d2          (g0 + g1 + g2) / 2   m
                     d2 - d1          (g0 - g1 + g2) / 2   n, and then y0 = m + n, y1 = m - n
               1     d0 - d2          g0                   y0
               2     d3 - d1          g2                   y1
    or, if the filter's taps are unbalanced (tap_balance.py):
               i     di, d(i + 1)     gi                   y0, y1
    stacked    i     di               g2, g1, g0 along N   y(i - 2), y(i - 1), y(i), and y(i - 2) is then stored

So y0 never reads d3. A pass is skipped if it reads only padding zeros or its output does not exist. Pairs of frames
are counted from the end: a clip of odd length starts with an unpaired y1, which without a cache takes pass 2 alone.
Stacking is for few output channels, where a wgmma costs what reading its pixels costs: each frame is read once.
With `stacks_columns` the taps along W lie in N too, and the 8 columns of a strip give 6 of the output.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.tile_scheduler import TileSchedulerParams, make_scheduler_params
from avkernels.kernels.hopper.conv.arguments import Extents
from avkernels.kernels.hopper.conv.config import STACKED_FRAMES, ConvSpec, StoreMode
from avkernels.kernels.integers import ceil_div


class ScheduleParams(NamedTuple):
    """Counts and divisors. A clip's first frames skip passes, so their partial tiles fill the last wave."""

    scheduler_params: TileSchedulerParams
    partial_groups: Int32
    frame_groups: Int32
    k_tile_count: Int32
    filter_tiles: Any
    full_group_divisor: Any
    partial_group_divisor: Any
    clusters_per_frame: Any
    tiles_per_row: Any
    tiles_per_clip: Int32


class WorkTile(NamedTuple):
    batch: Int32
    frame: Int32
    top: Int32
    left: Int32
    filter_index: Int32  # the upsampling phase in the low bits, and the tile of output channels above them
    tile_index: Int32  # among a clip's tiles of pixels and frames


class SourceFrame(NamedTuple):
    """The location of an input frame. Padding zeros are frame -1 of x, which TMA fills in."""

    exists: Boolean
    cached: Boolean
    frame: Int32


def make_schedule_params(spec: ConvSpec, extents: Extents) -> ScheduleParams:
    """In the launcher."""
    tile = spec.tile
    tiles_per_row = ceil_div(extents.width, tile.width)
    clusters_per_frame = ceil_div(tiles_per_row * ceil_div(extents.height, tile.height), tile.cluster_size)
    filter_tiles = spec.phases * ceil_div(extents.out_channels, tile.tile_n)
    frame_groups = ceil_div(extents.frames, tile.group_frames)
    zero_frames = cutlass.max(extents.history - extents.cached, 0) * (1 - extents.replicates_time)
    partial_groups = cutlass.min(zero_frames if tile.method == "direct" else extents.frames % tile.frames, frame_groups)
    partials_per_full = select_value(zero_frames == 2, 3 if tile.is_winograd else 2, 1)
    per_group = extents.batch * clusters_per_frame * filter_tiles
    clusters = extents.multiprocessors // tile.cluster_size
    return ScheduleParams(
        scheduler_params=make_scheduler_params(
            per_group * (frame_groups - partial_groups), per_group * partial_groups, partials_per_full, clusters
        ),
        partial_groups=partial_groups,
        frame_groups=frame_groups,
        k_tile_count=ceil_div(extents.in_channels, tile.tile_k),
        filter_tiles=make_fast_divmod(filter_tiles),
        full_group_divisor=make_fast_divmod(cutlass.max(frame_groups - partial_groups, 1)),
        partial_group_divisor=make_fast_divmod(cutlass.max(partial_groups, 1)),
        clusters_per_frame=make_fast_divmod(clusters_per_frame),
        tiles_per_row=make_fast_divmod(tiles_per_row),
        tiles_per_clip=clusters_per_frame * tile.cluster_size * frame_groups,
    )


@dataclass(frozen=True)
class Schedule:
    spec: ConvSpec
    extents: Extents
    work: ScheduleParams
    takes_direct_passes: Int32  # 1 or 0, for a Winograd tile

    def has_work_tile(self, iteration: Int32) -> Boolean:
        """A loop bound would take one of the consumers' few free registers."""
        is_full, work_index = self.work.scheduler_params.get_work_tile(iteration, self.spec.tile.cluster_size)
        return is_full | (work_index < self.work.scheduler_params.partial_tile_count)

    def get_work_tile(self, iteration: Int32) -> WorkTile:
        """Filters change fastest, then frames, so tiles that read the same pixels run together and hit in L2.

        With partial-sector stores it matters more that the tiles which share the output's cache lines run together.
        """
        tile, work = self.spec.tile, self.work
        is_full, work_index = work.scheduler_params.get_work_tile(iteration, tile.cluster_size)
        filter_index, rest = delinearize_index(work_index, [work.filter_tiles])
        frames_last = self.spec.store_mode in (StoreMode.NCDHW_UNALIGNED, StoreMode.SCALAR)
        if frames_last:
            cluster, rest = delinearize_index(rest, [work.clusters_per_frame])
        full_group, full_rest = delinearize_index(rest, [work.full_group_divisor])
        partial_group, partial_rest = delinearize_index(rest, [work.partial_group_divisor])
        group = select_value(is_full, full_group + work.partial_groups, partial_group)
        batch = select_value(is_full, full_rest, partial_rest)
        if not frames_last:
            cluster, batch = delinearize_index(batch, [work.clusters_per_frame])
        spatial_index = cluster * tile.cluster_size + self.get_cta_rank()
        across, down = delinearize_index(spatial_index, [work.tiles_per_row])
        frame = 2 * group - (self.extents.frames & 1) if tile.frames == 2 else group * tile.group_frames
        top, left = down * tile.height, across * tile.width
        return WorkTile(batch, frame, top, left, filter_index, spatial_index * work.frame_groups + group)

    def get_cta_rank(self) -> Any:
        return cute.arch.block_idx()[0] & (self.spec.tile.cluster_size - 1)

    def get_phase(self, tile: WorkTile) -> tuple[Any, Any]:
        """Return the tile's row and column within each 2x2 block of an upsampled output."""
        return (tile.filter_index >> 1 & 1, tile.filter_index & 1) if self.spec.upsample else (0, 0)

    def get_input_size(self) -> tuple[Int32, Int32]:
        extents = self.extents
        if self.spec.tile.stride == 2:
            return extents.stored_height, extents.stored_width
        return extents.height, extents.width

    def get_first_channel(self, tile: WorkTile) -> Int32:
        return (tile.filter_index >> (2 if self.spec.upsample else 0)) * self.spec.tile.tile_n

    def count_passes(self, tile: WorkTile) -> Any:
        if self.spec.tile.is_stacked:
            return cutlass.min(self.extents.frames - tile.frame, STACKED_FRAMES) + 2
        return 3 if self.spec.tile.is_winograd else self.extents.depth

    def list_source_frames(self, tile: WorkTile, index: Any) -> list[SourceFrame]:
        """Return a pass's frames. For Winograd they are a and b, whose operands are a + b and b - a."""
        if self.spec.tile.stride == 2:
            return [self._locate_frame(tile.frame * self.extents.time_stride + index)] * 2
        if not self.spec.tile.is_winograd:
            return [self._locate_frame(tile.frame + index)]
        winograd = select_value(index == 1, 2, 1), select_value(index == 0, 2, select_value(index == 1, 0, 3))
        taps = [select_value(self.takes_direct_passes != 0, index + slot, winograd[slot]) for slot in range(2)]
        return [self._locate_frame(tile.frame + tap) for tap in taps]

    def is_pass_active(self, tile: WorkTile, index: Any) -> Boolean:
        sources = self.list_source_frames(tile, index)
        if not self.spec.tile.is_winograd:
            return sources[0].exists
        has_input = sources[0].exists | sources[1].exists
        return has_input & ((tile.frame >= 0) | (index != 1) | (self.takes_direct_passes != 0))

    def get_filter_range(self, index: Any) -> tuple[Any, Any]:
        """Return a pass's first packed filter and its products per K tile. A direct pass uses one filter twice."""
        if not self.spec.tile.is_winograd:
            return 0 if self.spec.tile.is_stacked else index, 1
        is_direct = self.takes_direct_passes != 0
        first = select_value(is_direct, 4 + index, select_value(index == 0, 0, index + 1))
        return first, select_value(is_direct | (index == 0), 2, 1)

    def _locate_frame(self, position: Int32) -> SourceFrame:
        extents = self.extents
        requested = position - extents.history
        frames = extents.stored_frames if self.spec.tile.stride == 2 else extents.frames
        nearest = cutlass.min(cutlass.max(requested, -extents.cached), frames - 1)
        exists = (nearest == requested) | (extents.replicates_time != 0)
        stored = select_value(
            nearest < 0, nearest + extents.cached, (nearest + extents.doubles_frames) >> extents.doubles_frames
        )
        return SourceFrame(exists, exists & (nearest < 0), select_value(exists, stored, -1))
