"""The store modes that pass through a staging buffer in shared memory. partition.py has those from registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import make_opaque_address, read_lane_id_volatile, select_value
from avkernels.kernels.hopper.common.copies import load_vector, store_if, store_matrices
from avkernels.kernels.hopper.common.named_barriers import sync_warps
from avkernels.kernels.hopper.common.pipeline import fence_async_proxy
from avkernels.kernels.hopper.conv.arguments import Axes
from avkernels.kernels.hopper.conv.config import LINE_PITCH, STRIP_WIDTH, NamedBarrier, StoreMode
from avkernels.kernels.hopper.conv.partition import Pixel, ThreadPartition
from avkernels.kernels.hopper.conv.registers import round_values
from avkernels.kernels.hopper.conv.schedule import Schedule

ComputeResults = Callable[[list[tuple[Pixel, range]]], Iterator[list[Float32]]]  # yields them in the given order

_CHANNELS_PER_STEP = 16  # a multiple of the period of the staging buffer's swizzle


class PendingRow(NamedTuple):
    """One register tensor of one element for each variable of a thread's unfinished stores."""

    source: cute.Tensor
    target: cute.Tensor
    channel_count: cute.Tensor
    step_count: cute.Tensor

    @staticmethod
    def make_finished() -> "PendingRow":
        row = PendingRow(*(cute.make_rmem_tensor(1, dtype) for dtype in (Int32, Int64, Int32, Int32)))
        for variable in row:
            variable.fill(0)
        return row


@dataclass(frozen=True)
class StagedOutput:
    schedule: Schedule
    staging: cute.Pointer
    y: Int64
    strides: Axes
    y_map: Any
    lane: Int32
    pending_row: PendingRow

    @property
    def defers_stores(self) -> bool:
        """Beside a residual's loads, no registers are free for the pending row."""
        return self.schedule.spec.store_mode == StoreMode.NCDHW_UNALIGNED and not self.schedule.spec.residual

    def wait_for_stores(self) -> None:
        """Return once this thread has no more use for the staging buffer."""
        if self.schedule.spec.store_mode == StoreMode.NCDHW_TMA:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        elif self.defers_stores:
            self._finish_row()

    @cute.jit
    def _finish_row(self) -> None:
        for _ in cutlass.range(self.pending_row.step_count[0], unroll=1):
            self._store_channels()

    def store_ndhwc(self, partition: ThreadPartition, compute_results: ComputeResults) -> None:
        """A warp transposes each fragment of a strip, so that a store covers adjacent channels, in few sectors."""
        spec, extents, strides, lane = self.schedule.spec, self.schedule.extents, self.strides, partition.lane
        order, first = partition.pixel_major_order, replace(partition, lane=Int32(0))
        buffer = Int32(self.staging.toint()) + partition.warp * spec.staging_bytes
        for (pixel, fragment), values in zip(order, compute_results(order), strict=True):
            words = round_values(values, partition.dtype)
            cute.arch.sync_warp()
            store_matrices(buffer + LINE_PITCH * (lane & 7) + 2 * (lane & 24), words)
            cute.arch.sync_warp()
            channels = select_value(first.is_in_bounds(pixel), extents.out_channels - first.first_channel, 0)
            exists = (lane < 4 * len(fragment)) & (channels - lane > first.get_channel_offset(fragment[0]))
            columns = select_value(exists, extents.width - first.first_column, 0)
            address = first.get_address(self.y + spec.output_bytes * Int64(lane), strides, pixel, fragment[0])
            for across in range(STRIP_WIDTH):
                value = load_vector(buffer + LINE_PITCH * across + 2 * lane, cutlass.Int16)
                store_if(columns > pixel.across + across, address, value)
                address = make_opaque_address(address) + spec.upsample_factor * spec.output_bytes * strides.column

    def store_ncdhw(self, partition: ThreadPartition, compute_results: ComputeResults) -> None:
        """The warps that hold one row of the tile transpose it to [channel][pixel], and TMA or they store it."""
        spec, config, lane, tile = self.schedule.spec, self.schedule.spec.tile, self.lane, partition.tile
        pixel_pairs = list(zip(partition.pixels[::2], partition.pixels[1::2], strict=True))
        results = compute_results(
            [(pixel, fragment) for pair in pixel_pairs for fragment in partition.fragments for pixel in pair]
        )
        warps, row_bytes = config.strips // 2, spec.output_bytes * config.width
        row_index, warp_in_row = partition.warp >> warps - 1, partition.warp & warps - 1
        channel = 8 * (lane >> 4) + (lane & 7)
        lane_offset = tma.swizzle_offset(row_bytes * channel + 32 * warp_in_row + 2 * (lane & 8), row_bytes)

        def sync_row_warps() -> None:
            if warps == 1:
                cute.arch.sync_warp()
            else:
                sync_warps(NamedBarrier.STAGED_ROW.value + row_index, warps)

        buffer = self.staging + row_index * (warps * spec.staging_bytes)
        for pixel, _ in pixel_pairs:
            self.wait_for_stores()
            sync_row_warps()
            for fragment in partition.fragments:
                left, right = (round_values(next(results), partition.dtype) for _ in range(2))
                words = [word for pair in zip(left, right, strict=True) for word in pair]
                for first in range(0, len(words), 4):
                    channel = partition.get_channel_offset(fragment[first])
                    address = Int32(buffer.toint()) + lane_offset + row_bytes * channel
                    store_matrices(address, words[first : first + 4], transpose=True)
            if spec.store_mode == StoreMode.NCDHW_TMA:
                fence_async_proxy()
            sync_row_warps()
            frame, row = tile.frame + pixel.frame, partition.first_row + pixel.down
            origin = Axes(tile.batch, self.schedule.get_first_channel(tile), frame, row, tile.left)
            if spec.store_mode == StoreMode.NCDHW_UNALIGNED:
                self._start_unaligned_row(origin, Int32(buffer.toint()), 32 * warp_in_row + read_lane_id_volatile())
                if not self.defers_stores:
                    self._finish_row()
            else:
                corner = origin.column, origin.channel, row, frame, origin.batch
                _store_box_if((frame >= 0) & (warp_in_row == 0), self.y_map, corner, buffer)
                cute.arch.cp_async_bulk_commit_group()

    def _start_unaligned_row(self, origin: Axes, buffer: Int32, thread: Int32) -> None:
        """A thread takes every other channel of one pixel. Partial-sector writes occur only at the ends of a row."""
        config, extents, size = self.schedule.spec.tile, self.schedule.extents, self.schedule.spec.output_bytes
        odd, across = thread >> config.width.bit_length() - 1, thread & config.width - 1
        exists = (origin.frame >= 0) & (origin.row < extents.height) & (origin.column + across < extents.width)
        position = origin.batch, origin.channel + odd, origin.frame, origin.row, origin.column + across
        row = self.pending_row
        row.target[0] = self.y + size * sum(Int64(position[axis]) * self.strides[axis] for axis in range(5))
        row.source[0] = buffer + size * thread
        row.channel_count[0] = select_value(exists, extents.out_channels - origin.channel - odd, 0)
        row.step_count[0] = Int32(config.tile_n // _CHANNELS_PER_STEP)

    @cute.jit
    def continue_stores(self) -> None:
        """After each batch of wgmmas, which then overlap the slow stores of an unaligned row."""
        if cutlass.const_expr(self.defers_stores):  # noqa: SIM102
            if self.pending_row.step_count[0] > 0:
                self._store_channels()

    def _store_channels(self) -> None:
        row, size = self.pending_row, self.schedule.spec.output_bytes
        source, target, channel_count = row.source[0], row.target[0], row.channel_count[0]
        channels, row_bytes = range(0, _CHANNELS_PER_STEP, 2), size * self.schedule.spec.tile.width
        offsets = [row_bytes * channel for channel in channels]
        sources = [(source ^ tma.swizzle_offset(offset, row_bytes) ^ offset) + offset for offset in offsets]
        for channel, value in zip(channels, [load_vector(each, cutlass.Int16) for each in sources], strict=True):
            store_if(channel_count > channel, target, value)
            target = make_opaque_address(target) + 2 * size * self.strides.channel
        row.source[0], row.target[0] = source + _CHANNELS_PER_STEP * row_bytes, target
        row.channel_count[0], row.step_count[0] = channel_count - _CHANNELS_PER_STEP, row.step_count[0] - 1


@cute.jit
def _store_box_if(condition: Any, target: Any, origin: Any, buffer: cute.Pointer) -> None:
    if condition:
        with cute.arch.elect_one():
            tma.store_box(target, origin, buffer)
