"""The first kernel: parameters of any float type become float32 tables, and each row gets its norm's statistics.

The first norm is applied after the GEMM:
    norm(x) @ W.T + b = scale * (x @ V.T) - scale * mean * V.sum(1) + W @ ln_b + b,
where V = W * ln_w. The sums are those of the rounded V, so that a large mean cancels.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.arithmetic import (
    get_max_magnitude,
    is_in_bounds,
    max_over_warp,
    select_value,
    sum_over_lanes,
)
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, unpack_pair
from avkernels.kernels.hopper.common.copies import load_eight_floats, load_half_if, load_vector, store_vector
from avkernels.kernels.hopper.conformer import config, folded_norm
from avkernels.kernels.hopper.conformer.config import (
    CHANNELS,
    STATISTICS_LOOKAHEAD_TILES,
    Addresses,
    ConformerSpec,
    Geometry,
    Workspace,
)
from avkernels.kernels.hopper.conformer.packed_rows import limit_rows
from avkernels.kernels.hopper.conformer.row_moments import (
    count_lanes_per_row,
)
from avkernels.kernels.hopper.conformer.row_statistics import PADDING, PENDING, RowStatistics
from avkernels.kernels.hopper.conformer.tagged_vectors import load_tagged_element, split_tag
from avkernels.kernels.integers import ceil_div

THREADS = 256


@dataclass(frozen=True)
class Prepare:
    spec: ConformerSpec

    @property
    def dtype(self) -> Any:
        return DTYPES[self.spec.dtype]

    @property
    def weight_blocks(self) -> int:
        return 2 * self.spec.table_channels // (THREADS // 32)

    @property
    def table_blocks(self) -> int:
        return ceil_div(max(self.spec.table_channels, self.spec.width_tiles * 2 * CHANNELS), THREADS)

    @property
    def tap_blocks(self) -> int:
        return self.spec.table_channels * self.spec.tap_bytes // 4 // THREADS

    def count_early_rows(self, geometry: Geometry) -> Int32:
        """Return the number of deferred rows whose statistics this kernel computes."""
        return (
            ceil_div(geometry.deferred_rows, self.spec.get_range_stride(geometry.range_tiles))
            * STATISTICS_LOOKAHEAD_TILES
            * self.spec.tile_frames
        )

    def count_statistics_blocks(self, geometry: Geometry) -> Int32:
        rows = self.count_early_rows(geometry) + geometry.batch * geometry.pitch - geometry.deferred_rows
        blocks = ceil_div(rows, THREADS // count_lanes_per_row(self.spec.width))
        return select_value(geometry.pre_norm == config.NO_NORM, 0, blocks)

    def launch_kernel(
        self, addresses: Addresses, geometry: Geometry, workspace: Workspace, eps: Any, mid_eps: Any, stream: Any
    ) -> None:
        marked = select_value(
            geometry.pre_norm == config.NO_NORM, geometry.batch * geometry.pitch, geometry.deferred_rows
        )
        blocks = self.table_blocks + self.weight_blocks + self.tap_blocks
        blocks += self.count_statistics_blocks(geometry) + ceil_div(marked, THREADS)
        self.prepare_kernel(addresses, geometry, workspace, eps, mid_eps).launch(
            grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def prepare_kernel(
        self, addresses: Addresses, geometry: Geometry, workspace: Workspace, eps: Float32, mid_eps: Float32
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        affine = cutlass.memory.SmemAllocator().allocate(8 * self.spec.width_pitch, 16).toint()
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        statistics = RowStatistics(self.spec, addresses, limit_rows(self.spec, addresses, geometry), workspace, eps)
        tap_block = block - self.table_blocks - self.weight_blocks
        statistics_block = tap_block - self.tap_blocks
        if block < self.table_blocks:
            self.write_tables(addresses, workspace, mid_eps, block * THREADS + thread)
        elif tap_block < 0:
            self.fold_weights(
                addresses, geometry, workspace, affine, ((block - self.table_blocks) * THREADS + thread) // 32
            )
        elif statistics_block < 0:
            self.write_tap_pair(addresses, geometry, workspace, tap_block * THREADS + thread)
        elif statistics_block < self.count_statistics_blocks(geometry):
            self.compute_row_statistics(
                statistics, statistics_block * (THREADS // statistics.lanes) + thread // statistics.lanes
            )
        else:
            self.mark_pending_row(
                statistics, (statistics_block - self.count_statistics_blocks(geometry)) * THREADS + thread
            )

    @cute.jit
    def write_tables(self, addresses: Addresses, workspace: Workspace, mid_eps: Float32, channel: Int32) -> None:
        """The activation's input is halved, as `apply_activation` expects."""
        spec = self.spec
        is_real = channel < spec.inner
        b2 = load_tagged_element(addresses.b2, channel, channel < spec.width, 0)
        scale, shift = (
            load_tagged_element(addresses.bn_w, channel, is_real, 1) * 0.5,
            load_tagged_element(addresses.bn_b, channel, is_real, 0) * 0.5,
        )
        bias = load_tagged_element(addresses.dw_bias, channel, is_real, 0) - load_tagged_element(
            addresses.bn_mean, channel, is_real, 0
        )
        inverse_deviation = cute.math.rsqrt(load_tagged_element(addresses.bn_var, channel, is_real, 1) + mid_eps)
        gain, offset = scale * select_value(addresses.bn_var != 0, inverse_deviation, 1, Float32), shift
        if cutlass.const_expr(spec.row_norm):
            gain, offset = Float32(1), Float32(0)
        if channel < spec.table_channels:
            store_vector(workspace.mid_affine + Int64(channel * 8), [scale, shift])
            store_vector(workspace.taps + Int64((channel + 1) * spec.tap_bytes - 8), [gain, bias * gain + offset])
        if channel < spec.width_tiles * 2 * CHANNELS:
            store_vector(workspace.b2 + Int64(channel * 4), [b2])

    @cute.jit
    def write_tap_pair(self, addresses: Addresses, geometry: Geometry, workspace: Workspace, item: Int32) -> None:
        """Word j of a channel starts at the tap that output 7 of a window applies to the window's frame j."""
        spec, words = self.spec, self.spec.tap_bytes // 4
        channel, tap = item // words, item % words - 7 - (spec.history - geometry.lag - geometry.left)
        address = addresses.dw + Int64(2 * (channel * spec.taps + tap))
        predicate = [(channel < spec.inner) & is_in_bounds(tap + side, spec.taps) for side in range(2)]
        word = load_half_if(predicate[0], address) | load_half_if(predicate[1], address + 2) << 16
        if item % words < words - 2:
            store_vector(workspace.taps + Int64(item * 4), [word])

    @cute.jit
    def fold_weights(
        self, addresses: Addresses, geometry: Geometry, workspace: Workspace, affine: Int32, warp: Int32
    ) -> None:
        """One warp per row of w1."""
        spec, lane = self.spec, cute.arch.lane_idx()
        channel, chunks = warp // 2, spec.width_pitch // 8
        row = warp % 2 * spec.inner + min(channel, spec.inner - 1)
        start = Int64(row) * (2 * spec.width_pitch)
        bias = load_tagged_element(addresses.b1, row, lane == 0, 0)
        total, scale = Float32(0), Float32(1)
        if geometry.pre_norm != config.NO_NORM:
            self.stage_affine(addresses, affine)
            if cutlass.const_expr(spec.dtype == "float16"):
                scale = folded_norm.get_weight_scale(self.find_max_magnitude(addresses.w1 + start, affine))
            for chunk in cutlass.range(lane, chunks, 32, unroll=4):
                folded, shifts = self.fold_chunk(addresses.w1 + start, affine, chunk)
                words = convert_from_float32([weight * scale for weight in folded], self.dtype)
                store_vector(workspace.w1 + start + Int64(chunk * 16), words)
                for index in cutlass.range_constexpr(8):
                    total += unpack_pair(words[index // 2], self.dtype)[index % 2]
                    bias += shifts[index]
        unscale = (2 * 127 << 23) - scale.bitcast(Int32)  # the bits of 1 / scale
        sums = [sum_over_lanes(total, 32) * unscale.bitcast(Float32), sum_over_lanes(bias, 32) * 0.5]
        if lane == 0:
            store_vector(workspace.glu_terms + Int64(warp * 8), sums)
            store_vector(folded_norm.get_unscale_address(spec, workspace, warp), [unscale])

    def get_affine_address(self, affine: Int32, chunk: Int32, index: Any) -> Int32:
        """Of the scale and shift of column 8 * `chunk` + `index`. Adjacent chunks lie in different banks."""
        return affine + index // 2 * (2 * self.spec.width_pitch) + chunk * 16 + index % 2 * 8

    def fold_chunk(self, row: Int64, affine: Int32, chunk: Int32) -> list[list[Float32]]:
        """Return 8 weights times the norm's scale, and the same weights times its shift."""
        weights = load_eight_floats(row + Int64(chunk * 16), self.dtype)
        addresses = [self.get_affine_address(affine, chunk, 2 * part) for part in range(4)]
        terms = [term for address in addresses for term in load_vector(address, Float32, 4)]
        return [[weights[index] * terms[2 * index + kind] for index in range(8)] for kind in range(2)]

    @cute.jit
    def find_max_magnitude(self, row: Int64, affine: Int32) -> Float32:
        """From a whole warp, over one folded row."""
        largest = Float32(0)
        for chunk in cutlass.range(cute.arch.lane_idx(), self.spec.width_pitch // 8, 32, unroll=4):
            largest = get_max_magnitude([largest, *self.fold_chunk(row, affine, chunk)[0]])
        return max_over_warp(largest)

    @cute.jit
    def stage_affine(self, addresses: Addresses, affine: Int32) -> None:
        spec = self.spec
        for step in cutlass.range(ceil_div(spec.width_pitch, THREADS), unroll=4):
            column = min(step * THREADS + cute.arch.thread_idx()[0], spec.width_pitch - 1)
            is_real = column < spec.width
            store_vector(
                self.get_affine_address(affine, column // 8, column % 8),
                [
                    load_tagged_element(addresses.ln_w, column, is_real, 1),
                    load_tagged_element(addresses.ln_b, column, is_real, 0),
                ],
            )
        cute.arch.sync_threads()

    @cute.jit
    def compute_row_statistics(self, statistics: RowStatistics, index: Int32) -> None:
        geometry, lookahead_rows = statistics.geometry, STATISTICS_LOOKAHEAD_TILES * self.spec.tile_frames
        early, late = (
            index // lookahead_rows * self.spec.get_range_stride(geometry.range_tiles),
            index - self.count_early_rows(geometry),
        )
        row = select_value(late < 0, early + index % lookahead_rows, geometry.deferred_rows + late)
        scale, shift = statistics.compute_statistics(row)
        if cute.arch.lane_idx() % statistics.lanes == 0:
            self.write_row(statistics, row, scale, shift)

    @cute.jit
    def mark_pending_row(self, statistics: RowStatistics, row: Int32) -> None:
        spec, geometry = self.spec, statistics.geometry
        if geometry.pre_norm == config.NO_NORM:
            self.write_row(statistics, row, Float32(0.5), Float32(0))
        elif (row < geometry.deferred_rows) & (
            row % spec.get_range_stride(geometry.range_tiles) >= STATISTICS_LOOKAHEAD_TILES * spec.tile_frames
        ):
            self.write_row(statistics, row, Float32(PENDING), Float32(0))

    @cute.jit
    def write_row(self, statistics: RowStatistics, row: Int32, scale: Float32, shift: Float32) -> None:
        addresses, geometry, workspace = statistics.addresses, statistics.geometry, statistics.workspace
        utterance, frame = row // geometry.pitch, row % geometry.pitch
        if utterance < geometry.batch:
            base, kind = split_tag(addresses.lengths)
            length, kept = Int64(geometry.frames), cutlass.Boolean(True)
            if addresses.mask != 0:
                flag = (
                    addresses.mask + Int64(utterance) * Int64(geometry.frames) + Int64(min(frame, geometry.frames - 1))
                )
                kept = load_vector(flag, cutlass.Int8)[0] != 0
            elif kind == config.INT64:
                length = load_vector(base + Int64(utterance) * 8, Int64)[0]
            elif base != 0:
                length = Int64(load_vector(base + Int64(utterance) * 4)[0])
            count = Int32(max(min(length, Int64(geometry.frames)), Int64(0)))
            statistics.store_statistics(row, select_value(kept & (frame < count), scale, PADDING, Float32), shift)
            if frame == 0:
                store_vector(workspace.lengths + Int64(utterance) * 4, [count])
