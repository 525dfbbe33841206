"""AnyRes tiles and thumbnail from one pass over the pixels.

A CTA owns a strip: a multiple of gh whole rows of one image, which are contiguous and hold whole thumbnail boxes.

    load       one bulk copy brings the strip into shared memory, at the alignment that it has in global memory
    tiles      by one of the methods in tiles.py
    thumbnail  each thread sums one box, in thumbnail.py

Several CTAs share a multiprocessor, so one's load overlaps another's stores.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.experimental import primitives

from avkernels.kernels.hopper.anyres.config import MARGIN_BYTES, AnyResSplit, Strip, count_row_vectors
from avkernels.kernels.hopper.anyres.context import Geometry, StripContext
from avkernels.kernels.hopper.anyres.thumbnail import ThumbnailWriter
from avkernels.kernels.hopper.anyres.tiles import TileWriter
from avkernels.kernels.hopper.common import tma
from avkernels.kernels.hopper.common.arithmetic import delinearize_index, make_fast_divmod, select_value
from avkernels.kernels.hopper.common.conversions import DTYPES
from avkernels.kernels.hopper.common.copies import load_vector, make_pointer, store_vector
from avkernels.kernels.hopper.common.placeholders import make_fake_5d_tensor, make_fake_fields
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import ceil_div

_AFFINE_OFFSET = 16  # the front margin holds the barrier, then each channel's (scale, shift)


class _Statistic(NamedTuple):
    """Three floats at a device address, or by value where the address is 0."""

    address: Int64
    red: Float32
    green: Float32
    blue: Float32


class SplitKernel:
    def __init__(self, spec: AnyResSplit) -> None:
        self.spec = spec
        self.dtype = DTYPES[spec.dtype]
        self.element_bytes = self.dtype.width // 8

    @cute.jit
    def launch_kernel(
        self, tiles: cute.Tensor, thumbnail: Int64, pixels: Int64,
        mean: Int64, mean_r: Float32, mean_g: Float32, mean_b: Float32,
        std: Int64, std_r: Float32, std_g: Float32, std_b: Float32,
        gh: Int32, gw: Int32, strip: Strip, stream: Any,
    ) -> None:  # fmt: skip
        batch, tile_size = Int32(tiles.shape[0]), Int32(tiles.shape[4])
        strips_per_image = ceil_div(tile_size, strip.thumbnail_rows)
        vectors = count_row_vectors(self.spec.method, tile_size, VECTOR_BYTES // self.element_bytes)
        geometry = Geometry(
            gh, make_fast_divmod(gw), make_fast_divmod(tile_size), make_fast_divmod(strips_per_image),
            (make_fast_divmod(vectors), make_fast_divmod(strip.thumbnail_rows * gh)),
            Int64(tile_size) * tile_size * self.element_bytes, 1.0 / Float32(gh * gw),
        )  # fmt: skip
        pixel_bytes = Int64(batch) * tile_size * tile_size * (3 * gh * gw)
        self.run_cta(
            tiles.iterator.toint(), thumbnail, pixels, pixels + pixel_bytes, tma.get_read_policy(pixel_bytes),
            _Statistic(mean, mean_r, mean_g, mean_b), _Statistic(std, std_r, std_g, std_b), geometry, strip,
        ).launch(
            grid=(batch * strips_per_image, 1, 1), block=(strip.threads, 1, 1), max_number_threads=(1024, 1, 1),
            smem=strip.shared_bytes, stream=stream,
        )  # fmt: skip

    @cute.kernel
    def run_cta(
        self, tiles: Int64, thumbnail: Int64, pixels: Int64, pixels_end: Int64, policy: Int64, mean: _Statistic,
        std: _Statistic, geometry: Geometry, strip: Strip,
    ) -> None:  # fmt: skip
        barrier = cute.arch.get_dyn_smem(Int64, MARGIN_BYTES)
        shared = Int32(barrier.toint())
        gh, gw, tile_size = geometry.gh, geometry.gw, geometry.tile_size.divisor
        strip_index, image = delinearize_index(cute.arch.block_idx()[0], (geometry.strips_per_image,))
        first_row = strip_index * strip.thumbnail_rows
        rows = min(strip.thumbnail_rows, tile_size - first_row)
        source_row_bytes = 3 * gh * gw * tile_size  # per thumbnail row
        source = pixels + (Int64(image) * tile_size + first_row) * source_row_bytes
        shared_pixels = shared + MARGIN_BYTES + (Int32(source) & (VECTOR_BYTES - 1))

        _start_load(shared_pixels, source, rows * source_row_bytes, pixels_end, policy, barrier)
        _prefetch_strip(source + strip.prefetch_distance, rows * source_row_bytes, pixels_end, policy, strip)
        table = shared + _AFFINE_OFFSET
        _store_affine_table(table, mean, std)
        cute.arch.sync_threads()
        affine = tuple([tuple(load_vector(table + 8 * channel, Float32, 2)) for channel in range(3)])
        context = StripContext(self.dtype, geometry, image, first_row, rows, shared_pixels, affine)
        cute.arch.mbarrier_wait(barrier, 0)

        TileWriter(self.spec, context, tiles, thumbnail).write_tiles()
        if cutlass.const_expr(not self.spec.is_single_tile):
            ThumbnailWriter(context, thumbnail, shared + strip.staging_start, strip.staging_pitch).write_thumbnail()


@cute.jit
def _start_load(
    shared_pixels: Int32, source: Int64, size: Int32, end: Int64, policy: Int64, barrier: cute.Pointer
) -> None:
    """Copy the aligned vectors that cover the strip. A vector that would cross `end` is copied byte by byte."""
    thread = cute.arch.thread_idx()[0]
    misalignment = shared_pixels & (VECTOR_BYTES - 1)
    covered_bytes = (misalignment + size + VECTOR_BYTES - 1) & -VECTOR_BYTES
    bulk_bytes = select_value(source - misalignment + covered_bytes > end, covered_bytes - VECTOR_BYTES, covered_bytes)
    if thread == 0:
        cute.arch.mbarrier_init(barrier, 1)
        cute.arch.mbarrier_init_fence()
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, bulk_bytes)
        if bulk_bytes > 0:
            pointers = [make_pointer(base - misalignment, Int32, VECTOR_BYTES) for base in (shared_pixels, source)]
            target, start, barrier_pointer = map(tma.get_raw_pointer, (*pointers, barrier))
            primitives.cp_async_bulk_shared_cluster_global(
                target, start, barrier_pointer, bulk_bytes, l2_cache_hint=policy
            )
    offset = bulk_bytes - misalignment + thread
    if offset < size:
        store_vector(shared_pixels + offset, load_vector(source + offset, cutlass.Int8))


@cute.jit
def _prefetch_strip(source: Int64, size: Int32, end: Int64, policy: Int64, strip: Strip) -> None:
    """Bring a later CTA's pixels into L2, so that its load has L2's latency."""
    if (cute.arch.thread_idx()[0] == 64) & (strip.prefetch_distance > 0) & (source + size <= end):
        cute.arch.inline_ptx(
            "cp.async.bulk.prefetch.L2.global.L2::cache_hint [{$r0}], {$r1}, {$r2};",
            read_only_args=[source & -VECTOR_BYTES, size & -VECTOR_BYTES, policy],
        )


@cute.jit
def _store_affine_table(table: Int32, mean: _Statistic, std: _Statistic) -> None:
    channel = cute.arch.thread_idx()[0] - 32  # not the warp that starts the load
    if (channel >= 0) & (channel < 3):
        channel_mean, channel_std = _read_statistic(mean, channel), _read_statistic(std, channel)
        store_vector(table + 8 * channel, [1.0 / (255.0 * channel_std), -channel_mean / channel_std])


@cute.jit
def _read_statistic(statistic: _Statistic, channel: Int32) -> Float32:
    value = select_value(
        channel == 0, statistic.red, select_value(channel == 1, statistic.green, statistic.blue, Float32), Float32
    )
    if statistic.address != 0:
        value = load_vector(statistic.address + 4 * channel, Float32)[0]
    return value


def make_entry(spec: AnyResSplit) -> tuple[Any, tuple[Any, ...]]:
    statistic_types = (Int64, Float32, Float32, Float32)
    scalars = (dtype(0) for dtype in (Int64, Int64, *statistic_types, *statistic_types, Int32, Int32))
    return SplitKernel(spec).launch_kernel, (make_fake_5d_tensor(spec.dtype), *scalars, make_fake_fields(Strip, Int32))
