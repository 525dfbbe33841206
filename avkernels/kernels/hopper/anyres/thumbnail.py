"""A strip's rows of the thumbnail: summed as integers, staged in shared memory, and stored by bulk copies."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.anyres.context import StripContext
from avkernels.kernels.hopper.common import pipeline, tma
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, select_value
from avkernels.kernels.hopper.common.copies import load_vector, make_pointer, store_vector
from avkernels.kernels.hopper.common.pixel_normalization import store_normalized
from avkernels.kernels.hopper.spec import VECTOR_BYTES


@dataclass(frozen=True)
class ThumbnailWriter:
    context: StripContext
    thumbnail: Int64
    staging: Int32
    pitch: Int32

    @cute.jit
    def write_thumbnail(self) -> None:
        context, tile_size, plane_bytes = self.context, self.context.tile_size, self.context.geometry.plane_bytes
        image = self.thumbnail + Int64(context.image) * 3 * plane_bytes
        target = image + Int64(context.first_row) * (tile_size * context.element_bytes)
        staged = self.staging + (Int32(target) & (VECTOR_BYTES - 1))
        self._stage_rows(staged)
        pipeline.fence_async_proxy()
        cute.arch.sync_threads()
        size = context.rows * tile_size * context.element_bytes
        for channel in cutlass.range(cute.arch.thread_idx()[0] >> 5, 3, cute.arch.block_dim()[0] >> 5, unroll=1):
            self._store_run(target + channel * plane_bytes, staged + channel * self.pitch, size)

    @cute.jit
    def _stage_rows(self, staged: Int32) -> None:
        context, geometry = self.context, self.context.geometry
        gh, gw = geometry.gh, geometry.gw
        row_bytes = 3 * gw * context.tile_size
        scales = [scale * geometry.inverse_box_area for scale, _ in context.affine]
        for pixel in cutlass.range(
            cute.arch.thread_idx()[0], context.rows * context.tile_size, cute.arch.block_dim()[0], unroll=1
        ):
            column, row = delinearize_index(pixel, (geometry.tile_size,))
            sums = _sum_box(context.pixels + row * gh * row_bytes + column * 3 * gw, gh, 3 * gw, row_bytes)
            address = staged + pixel * context.element_bytes
            for c in cutlass.range_constexpr(3):
                store_normalized(
                    address + c * self.pitch, [Float32(sums[c])], scales[c], context.affine[c][1], context.dtype
                )

    @cute.jit
    def _store_run(self, target: Int64, staged: Int32, size: Int32) -> None:
        """One warp stores `size` contiguous bytes: the aligned middle by a bulk copy, and both ends by element."""
        lane = cute.arch.lane_idx()
        head = min(-staged & (VECTOR_BYTES - 1), size)
        middle = (size - head) & -VECTOR_BYTES
        offset = lane * self.context.element_bytes
        if offset < size - middle:
            offset += select_value(offset < head, 0, middle)
            store_vector(target + offset, load_vector(staged + offset, self.context.dtype))
        if (lane == 0) & (middle > 0):
            target_pointer, source = [make_pointer(base + head, Int32, VECTOR_BYTES) for base in (target, staged)]
            tma.store_bulk(target_pointer, source, middle)
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def _sum_box(box_address: Int32, rows: Int32, width_bytes: Int32, row_bytes: Int32) -> tuple[Int32, Int32, Int32]:
    """Return each channel's sum over a box at any alignment, reading four pixels (three words) at a time."""
    red, green, blue = Int32(0), Int32(0), Int32(0)
    for offset in cutlass.range(0, width_bytes, 12, unroll=1):
        masks = [
            cute.arch.shf(Int32(-1), Int32(0), 8 * max(width_bytes - offset - 4 * i, 0), "clamp_left") for i in range(3)
        ]
        for row in cutlass.range(rows, unroll=1):
            start = box_address + offset + row * row_bytes
            aligned_words = [load_vector((start & -4) + 4 * i)[0] for i in range(4)]
            words = [cute.arch.shf(aligned_words[i], aligned_words[i + 1], 8 * start, "r") & masks[i] for i in range(3)]
            red, green, blue = _add_channel(red, words, 0), _add_channel(green, words, 1), _add_channel(blue, words, 2)
    return red, green, blue


def _add_channel(total: Int32, words: list[Int32], channel: int) -> Int32:
    for index, word in enumerate(words):
        weights = sum(1 << 8 * byte for byte in range(4) if (4 * index + byte) % 3 == channel)
        total = cute.arch.inline_ptx(
            "dp4a.u32.u32 {$w0}, {$r0}, {$r1}, {$r2};",
            write_only_types=[Int32],
            read_only_args=[word, Int32(weights), total],
        )
    return total
