"""Both passes of the resize, the canvas padding, the tiling and the normalisation, with no intermediate in memory.

A pass is a product with a banded matrix of weights. "Columns" lie along the axis of the first pass (x) and "lines"
along that of the second (y), whichever of them is horizontal. Warps are independent. Each computes 16 columns of one
canvas, and iterates over a band of its lines, 16 at a time:

    for each step of 32 source lines that these 16 output lines read:
        first pass    on each new chunk of 16 lines, 32 pixels a step, from shared memory; rounded to bytes
        second pass   each lane has computed the bytes of its own operand, and caches those of the last few chunks
    round, normalise and store

A segment of a chunk is copied to one of two stages while the segment before it is multiplied.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from avkernels.kernels.hopper.common.arithmetic import select_value
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import load_vector, store_vector
from avkernels.kernels.hopper.resize import mma, readers, weights
from avkernels.kernels.hopper.resize.config import BLOCK, MAX_BAND_BLOCKS, WARPS, ResizeSpec
from avkernels.kernels.hopper.resize.table import (
    MATRIX_HEADER_BYTES,
    PLANE_BYTES,
    Job,
    MatrixHeader,
    ResizePass,
    RowHeader,
    count_planes,
    load_planes,
)
from avkernels.kernels.hopper.resize.target import (
    OFFSETS_BYTES,
    Format,
    OutputStrip,
    PerChannel,
    select_vector_width,
    store_zeros,
)
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.resize_plan import JOB_WORDS, STEP

CACHED_CHUNK_COUNT = 4
# A warp's shared memory: two stages, the strip's target offsets, the band's headers and the first segment's weights.
_HEADERS_OFFSET = 2 * readers.STAGE_BYTES + OFFSETS_BYTES
_PLANES_OFFSET = _HEADERS_OFFSET + MAX_BAND_BLOCKS * MATRIX_HEADER_BYTES


def _get_chunk_line(half: int) -> Int32:
    """Return the source line, of 16, for this lane's MMA column in `half`. It makes a lane's 4 sums consecutive."""
    group_id = cute.arch.lane_idx() // 4
    return 4 * (group_id // 2) + 2 * half + group_id % 2


def _make_accumulators(rows: Sequence[RowHeader], background: Int32) -> cute.Tensor:
    """Return the initial sums, indexed by [MMA accumulator, half, channel]."""
    sums = cute.make_rmem_tensor((4, 2, 3), Int32)
    for index, half, channel in itertools.product(range(4), range(2), range(3)):
        sums[index, half, channel] = rows[index // 2].compute_addend(background, channel)
    return sums


def _accumulate_step(sums: cute.Tensor, planes: mma.Planes, levels: Sequence[readers.Levels]) -> None:
    for half, channel in itertools.product(range(2), range(3)):
        mma.accumulate_product(sums[None, half, channel], planes, levels[half][channel])


def _get_levels(sums: cute.Tensor, rows: Sequence[RowHeader], row: int, channel: int) -> list[Int32]:
    """Return the lane's four levels in `row`, rounded but not clamped."""
    return [rows[row].shift_to_level(sums[2 * row + odd, half, channel]) for half in range(2) for odd in range(2)]


@dataclass(frozen=True)
class FirstPass:
    """The first pass for a warp's 16 columns, whose weights are at `matrix`. It alternates between two stages."""

    address: Int64
    x_axis: ResizePass
    y_axis: ResizePass
    matrix: Int64
    header: MatrixHeader
    stages: Int32
    background: Int32
    weight_size: int

    @cute.jit
    def stage_segment(self, reader: readers.Reader, stage: Int32, chunk: Int32, offset: Int32) -> None:
        """Start to copy the segment that is `offset` pixels after the first one that the columns read."""
        first, last_line = self.header.start + offset, self.y_axis.source_size - 1
        lines = [cutlass.min(chunk * BLOCK + _get_chunk_line(half), last_line) for half in range(2)]
        addresses = [self.address + Int64(Uint32(line)) * self.y_axis.source_stride for line in lines]
        cute.arch.sync_warp()
        reader.stage_segment(stage, addresses, first, cutlass.min(self.header.end - first, readers.SEGMENT))
        cute.arch.cp_async_commit_group()

    def _get_cached_addresses(self, step: int) -> list[Int32]:
        plane_count = count_planes(self.weight_size)
        first = self.stages + _PLANES_OFFSET + 16 * cute.arch.lane_idx() + step * (plane_count * PLANE_BYTES)
        return [first + plane * PLANE_BYTES for plane in range(plane_count)]

    @cute.jit
    def cache_planes(self) -> None:
        """Keep the weights of the first segment, which is usually the only one, in shared memory."""
        for step in cutlass.range_constexpr(2):
            if (step == 0) | (self.header.end - self.header.start > STEP):
                planes = load_planes(self.matrix, Int32(step), self.weight_size)
                addresses = self._get_cached_addresses(step)
                for plane in cutlass.range_constexpr(len(planes)):
                    store_vector(addresses[plane], planes[plane])

    @cute.jit
    def _load_planes(self, offset: Int32, step: cutlass.Constexpr) -> mma.Planes:
        planes = [load_vector(address, Int32, 4) for address in self._get_cached_addresses(step)]
        if offset > 0:
            planes = load_planes(self.matrix, Int32(Uint32(offset) // STEP) + step, self.weight_size)
        return planes

    def _read_levels(self, reader: readers.Reader, stage: Int32, step: int) -> list[readers.Levels]:
        """A line has the same alignment in each chunk and segment. Lines past the image have zero weights."""
        first = self.address + Int64(self.header.start) * self.x_axis.source_stride
        lines = [first + Int64(_get_chunk_line(half)) * self.y_axis.source_stride for half in range(2)]
        return [reader.read_levels(stage, lines[half], half, step) for half in range(2)]

    @cute.jit
    def filter_chunk(self, reader: readers.Reader, stage: Int32, chunk: Int32, result: cute.Tensor) -> Int32:
        """The copy of the chunk's first segment to `stage` has started. Return the stage of the next chunk's.

        `result[half, channel]` is a word of 4 lines of one column.
        """
        sums = _make_accumulators(self.header.rows, self.background)
        span = self.header.end - self.header.start
        for offset in cutlass.range(0, cutlass.max(span, 1), readers.SEGMENT, unroll=1):
            planes = self._load_planes(offset, 0)
            next_stage, is_last = 2 * self.stages + readers.STAGE_BYTES - stage, offset + readers.SEGMENT >= span
            next_offset = select_value(is_last, 0, offset + readers.SEGMENT)
            self.stage_segment(reader, next_stage, chunk + Int32(is_last), next_offset)
            cute.arch.cp_async_wait_group(1)
            cute.arch.sync_warp()
            _accumulate_step(sums, planes, self._read_levels(reader, stage, 0))
            if offset + STEP < span:
                later_planes = self._load_planes(offset, 1)
                _accumulate_step(sums, later_planes, self._read_levels(reader, stage, 1))
            stage = next_stage
        for channel in cutlass.range_constexpr(3):
            for row in cutlass.range_constexpr(2):
                result[row, channel] = mma.pack_levels(_get_levels(sums, self.header.rows, row, channel))
        return stage


@dataclass(frozen=True)
class SecondPass:
    """The groups of 16 lines from `top` to `bottom` of a canvas."""

    first_pass: FirstPass
    target: OutputStrip
    top: Int32
    bottom: Int32

    @cute.jit
    def compute_band(self, chunk_cache: cute.Tensor, channel_stride: Int64, image_end: Int64) -> None:
        lane, pixel_stride = cute.arch.lane_idx(), self.first_pass.x_axis.source_stride
        self.first_pass.cache_planes()
        vector_count = MATRIX_HEADER_BYTES // 16
        for index in cutlass.range(lane, (self.bottom - self.top) * vector_count, 32):
            matrix = self.first_pass.y_axis.get_matrix_address(self.top + index // vector_count)
            vector = load_vector(matrix + 16 * (index % vector_count), Int32, 4)
            store_vector(self.first_pass.stages + _HEADERS_OFFSET + 16 * index, vector)
        cute.arch.sync_warp()
        if pixel_stride == 1:
            self._run_mainloop(chunk_cache, readers.PackedReader(1, channel_stride, image_end))
        elif (pixel_stride == 3) & (channel_stride == 1):
            self._run_mainloop(chunk_cache, readers.PackedReader(3, channel_stride, image_end))
        else:
            self._run_mainloop(chunk_cache, readers.StridedReader(pixel_stride, channel_stride))

    @cute.jit
    def _run_mainloop(self, chunk_cache: cute.Tensor, reader: readers.Reader) -> None:
        """The first source line of a group never decreases, except to 0 for the padding after the image."""
        first_pass, stage, next_chunk = self.first_pass, self.first_pass.stages, Int32(-1)
        planes = load_planes(first_pass.y_axis.get_matrix_address(self.top), Int32(0), first_pass.weight_size)
        for group in cutlass.range(self.top, self.bottom, unroll=1):
            header = MatrixHeader.load_record(
                first_pass.stages + _HEADERS_OFFSET + (group - self.top) * MATRIX_HEADER_BYTES
            )
            start, end, rows = header.start, header.end, header.rows
            if Uint32(next_chunk - (start >> 4)) > CACHED_CHUNK_COUNT:  # neither cached nor the next
                next_chunk = start >> 4
                cute.arch.cp_async_wait_group(0)
                first_pass.stage_segment(reader, stage, next_chunk, Int32(0))
            sums = _make_accumulators(rows, first_pass.background)
            for step in cutlass.range(cutlass.max((end - start + STEP - 1) >> 5, 1), unroll=1):
                line = start + step * STEP
                matrix = first_pass.y_axis.get_matrix_address(group)
                while next_chunk * BLOCK < cutlass.min(line + STEP, end):
                    slot = chunk_cache[None, None, next_chunk & (CACHED_CHUNK_COUNT - 1)]
                    stage = first_pass.filter_chunk(reader, stage, next_chunk, slot)
                    next_chunk += 1
                if cutlass.const_expr(len(planes) > 2):  # three do not fit in registers during the first pass
                    planes = load_planes(matrix, step, first_pass.weight_size)
                _accumulate_step(sums, planes, _load_cached_levels(chunk_cache, line))
                is_last = line + STEP >= end  # load the next step's weights ahead of the stores and the first pass
                matrix = first_pass.y_axis.get_matrix_address(cutlass.min(group + Int32(is_last), self.bottom - 1))
                planes = load_planes(matrix, select_value(is_last, 0, step + 1), first_pass.weight_size)
            for row in cutlass.range_constexpr(2):
                levels = [_get_levels(sums, rows, row, channel) for channel in range(3)]
                self.target.store_line(rows[row].target_offset, levels)
        cute.arch.cp_async_wait_group(0)


def _load_cached_levels(chunk_cache: cute.Tensor, line: Int32) -> list[readers.Levels]:
    """Return this lane's words among the 32 lines from `line`, a multiple of 4."""
    chunk = (line + 12 - 4 * (cute.arch.lane_idx() & 3)) >> 4
    slots = [(chunk + index) & (CACHED_CHUNK_COUNT - 1) for index in range(2)]
    return [[[chunk_cache[half, channel, slot] for slot in slots] for channel in range(3)] for half in range(2)]


def make_fake_arguments(spec: ResizeSpec) -> tuple[Any, ...]:
    make_fake_tensor, dtype = cute.runtime.make_fake_compact_tensor, {**DTYPES, "uint8": cutlass.Uint8}[spec.dtype]
    table = make_fake_tensor(Int64, (cute.sym_int(),), assumed_align=8)
    workspace = make_fake_tensor(cutlass.Uint8, (cute.sym_int64(),), assumed_align=16)
    target = make_fake_tensor(dtype, (cute.sym_int64(),), assumed_align=16)
    target_format, colors = (Int64(0), *(Int32(0),) * 5), ((Float32(0),) * 3, (Float32(0),) * 3, Int32(0))
    return table, workspace, target, Int64(0), Int32(0), Int32(0), Int32(0), target_format, *colors


@dataclass(frozen=True)
class ResizeKernel:
    weight_size: int

    @cute.jit
    def launch_kernel(
        self,
        table: cute.Tensor,
        workspace: cute.Tensor,
        target: cute.Tensor,
        weight_bytes: Int64,
        block_count: Int32,
        band_height: Int32,
        filter_radius: Int32,
        target_format: Format,
        scale: PerChannel,
        shift: PerChannel,
        background: Int32,
        stream: Any,
    ) -> None:
        """A warp computes one block: 16 columns by `band_height` lines, a multiple of 16.

        `workspace` holds the weights, then an int32 job index for each block. `background` has a byte for each channel.
        """
        addresses = (workspace.iterator.toint(), workspace.iterator.toint() + weight_bytes)
        weights.compute_weights(table, *addresses, filter_radius, target_format, self.weight_size).launch(
            grid=(2 * (table.shape[0] // JOB_WORDS), 1, 1), block=(weights.THREADS, 1, 1), stream=stream
        )
        arguments = (target.iterator, block_count, band_height, target_format, scale, shift, background)
        self.resize_blocks(table, *addresses, *arguments).launch(
            grid=(ceil_div(block_count, WARPS), 1, 1),
            block=(32 * WARPS, 1, 1),
            min_blocks_per_mp=3,
            preferred_smem_carveout=85,  # 196 KiB, which leaves the rest to L1
            stream=stream,
        )

    @cute.kernel
    def resize_blocks(
        self,
        table: cute.Tensor,
        workspace: Int64,
        block_jobs: Int64,
        target: cute.Pointer,
        block_count: Int32,
        band_height: Int32,
        target_format: Format,
        scale: PerChannel,
        shift: PerChannel,
        background: Int32,
    ) -> None:
        smem, local_warp = cutlass.memory.SmemAllocator(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        chunk_cache = smem.allocate_tensor(
            Int32, cute.make_ordered_layout((2, 3, CACHED_CHUNK_COUNT, 32 * WARPS), (1, 2, 3, 0)), 16
        )
        warp_bytes = _PLANES_OFFSET + 2 * count_planes(self.weight_size) * PLANE_BYTES
        stages = Int32(smem.allocate(WARPS * warp_bytes, 16).toint()) + local_warp * warp_bytes
        channel_stride, _, copy_count, copy_stride, group_length, strip_width = target_format
        block = cute.arch.block_idx()[0] * WARPS + local_warp
        if block < block_count:
            job_index = load_vector(block_jobs + 4 * Int64(block))[0]
            job = Job.load_record(table, job_index)
            x_axis, y_axis = (
                ResizePass.load_record(table, workspace, job_index, job.first_axis ^ pass_index)
                for pass_index in range(2)
            )
            strip_count, block_in_job = ceil_div(x_axis.canvas_size, strip_width), block - job.first_block
            frame_blocks = strip_count * ceil_div(y_axis.canvas_size, band_height)
            frame_elements = Int64(3 * copy_count * x_axis.canvas_size) * Int64(y_axis.canvas_size)
            zero_block = block_in_job - frame_blocks * job.frame_count
            if zero_block >= 0:
                block_elements = Int64(3 * strip_width * band_height)
                start = Int64(zero_block) * block_elements
                job_end = job.target_offset + frame_elements
                store_zeros(target + (job_end + start), Int32(cutlass.min(job.zero_count - start, block_elements)))
            else:
                frame, block_in_frame = block_in_job // frame_blocks, block_in_job % frame_blocks
                position = frame % group_length
                frame_offset = Int64(frame - position) * frame_elements + Int64(position * copy_stride)
                address = job.address + Int64(cutlass.min(frame, job.last_source_frame)) * job.frame_stride
                last_pixel = (
                    Int64(x_axis.source_size - 1) * x_axis.source_stride
                    + Int64(y_axis.source_size - 1) * y_axis.source_stride
                )
                matrix = x_axis.get_matrix_address(block_in_frame % strip_count)
                header = MatrixHeader.load_record(matrix)
                vector_width = select_vector_width(target_format, job.first_axis)
                offsets = stages + 2 * readers.STAGE_BYTES
                strip = OutputStrip(
                    target, offsets, channel_stride, vector_width, copy_count, copy_stride, scale, shift
                )
                strip.store_offsets(job.target_offset + frame_offset, [row.target_offset for row in header.rows])
                first_pass = FirstPass(address, x_axis, y_axis, matrix, header, stages, background, self.weight_size)
                top = block_in_frame // strip_count * (band_height >> 4)
                bottom = cutlass.min(top + (band_height >> 4), ceil_div(y_axis.canvas_size, BLOCK))
                SecondPass(first_pass, strip, top, bottom).compute_band(
                    chunk_cache[None, None, None, cute.arch.thread_idx()[0]],
                    job.channel_stride,
                    address + last_pixel + 2 * job.channel_stride + 1,
                )


def make_entry(spec: ResizeSpec) -> tuple[Any, tuple[Any, ...]]:
    return ResizeKernel(spec.weight_size).launch_kernel, make_fake_arguments(spec)
