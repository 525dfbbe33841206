"""The epilogue's arithmetic: bias, scale, residual, and an activation or a norm. partition.py and stores.py store them.

The accumulators may fill all but a few registers. So the epilogue works on one fragment at a time, and prefetches
residuals further ahead as finished fragments free their registers.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from avkernels.kernels.hopper.common.activations import apply_gate, apply_silu_in_pairs
from avkernels.kernels.hopper.common.arithmetic import (
    read_lane_id_volatile,
    select_value,
    sum_over_lanes,
)
from avkernels.kernels.hopper.common.copies import load_if
from avkernels.kernels.hopper.conv.arguments import Addresses, Geometry
from avkernels.kernels.hopper.conv.config import StoreMode, Vector
from avkernels.kernels.hopper.conv.group_sums import GroupSums
from avkernels.kernels.hopper.conv.partition import Pixel, ThreadPartition
from avkernels.kernels.hopper.conv.registers import (
    get_accumulator_index,
    load_volatile,
    multiply_add_registers,
    read_registers,
    write_registers,
)
from avkernels.kernels.hopper.conv.schedule import Schedule, WorkTile
from avkernels.kernels.hopper.conv.stores import StagedOutput

Frames = dict[int, list[list[Float32]]]  # the accumulators' values for some of a tile's frames, block by block

_DIRECT_GAIN = 4.0  # of a Winograd tile's accumulators in direct passes, which halve neither pixels nor weights


@dataclass(frozen=True)
class Epilogue:
    schedule: Schedule
    staged_output: StagedOutput
    geometry: Geometry
    addresses: Addresses
    vectors: Int32 | Int64  # in shared or in global memory
    warp: Int32
    lane: Int32

    def add_bias(self, tile: WorkTile, blocks: list[cute.Tensor], second_frame: Sequence[cute.Tensor] = ()) -> None:
        """Separate from `store_results`, which has no registers to spare.

        Winograd's butterfly propagates the bias to `second_frame`, which gets it here only before direct passes.
        A float32 output gets it in `store_results` instead, since wgmma truncates its sums to the bias's precision.
        """
        spec, partition = self.schedule.spec, ThreadPartition(self.schedule, tile, self.warp, self.lane)
        if spec.output_bytes == 2 and spec.tile.is_stacked:
            self._apply_affine(partition, blocks)
        elif spec.output_bytes == 2:  # the accumulators are still zero
            gain, is_direct = self._select_by_passes(_DIRECT_GAIN, 1.0), self.schedule.takes_direct_passes != 0
            loaded = [self._load_vector(partition, Vector.BIAS, fragment) for fragment in partition.fragments]
            biases = [bias * gain for bias in itertools.chain(*loaded)]
            for block in blocks:
                write_registers(block, _spread_over_halves(biases))
            biases = [select_value(is_direct, bias, 0.0, Float32) for bias in biases] if second_frame else []
            for block in second_frame:
                write_registers(block, _spread_over_halves(biases))

    def _apply_affine(self, partition: ThreadPartition, blocks: list[cute.Tensor]) -> None:
        sums, gain = list(map(read_registers, blocks)), self._select_by_passes(_DIRECT_GAIN, 1.0)
        for fragment in partition.fragments:
            biases = [bias * gain for bias in self._load_vector(partition, Vector.BIAS, fragment)]
            factors: Any = 1.0
            if self.schedule.spec.is_scaled:
                factors = _spread_over_halves(self._load_vector(partition, Vector.FILTER_SCALE, fragment))
            span, biases = slice(2 * fragment.start, 2 * fragment.stop), _spread_over_halves(biases)
            for values in sums:
                values[span] = multiply_add_registers(values[span], factors, biases, self.schedule.work.k_tile_count)
        for values, block in zip(sums, blocks, strict=True):
            write_registers(block, values)

    @cute.jit
    def _apply_affine_in_branch(self, partition: cutlass.Constexpr, blocks: cutlass.Constexpr) -> None:
        """The branch is always taken. Without it, ptxas defers each product to its use and spills the vectors."""
        if self.schedule.extents.out_channels > 0:
            self._apply_affine(replace(partition), blocks)

    def _select_by_passes(self, direct: float, winograd: float) -> Any:
        if not self.schedule.spec.tile.is_winograd:
            return winograd
        return select_value(self.schedule.takes_direct_passes != 0, direct, winograd, Float32)

    def store_results(self, tile: WorkTile, accumulators: dict[int, list[cute.Tensor]]) -> None:
        spec = self.schedule.spec
        partition = ThreadPartition(self.schedule, tile, self.warp, read_lane_id_volatile(), tuple(accumulators))
        if spec.output_bytes == 4:
            self._apply_affine_in_branch(partition, [block for blocks in accumulators.values() for block in blocks])
        frames = {frame: list(map(read_registers, blocks)) for frame, blocks in accumulators.items()}
        compute_results = functools.partial(self._compute_results, partition, frames)
        if spec.rms:
            self._store_normalized(partition, frames)
        elif spec.store_mode == StoreMode.NDHWC_UNALIGNED:
            self.staged_output.store_ndhwc(partition, compute_results)
        elif spec.staging_bytes:
            self.staged_output.store_ncdhw(partition, compute_results)
        else:
            self._store_fragments(partition, frames)

    def _compute_results(
        self, partition: ThreadPartition, frames: Frames, order: list[tuple[Pixel, range]], batch_size: int = 1
    ) -> Iterator[Any]:
        """Yield the fp32 results of each fragment in `order`. The caller keeps `batch_size` of them live."""
        spec = self.schedule.spec
        scale = self._select_by_passes(spec.output_scale / _DIRECT_GAIN, spec.output_scale)
        # A float32 vector needs four adjacent registers, which no pixel's accumulators are. So a result that is stored
        # at once takes new registers, and one that waits for its norm stays in place.
        is_in_place = (
            bool(spec.rms)
            if spec.channels_per_thread == 4
            else spec.residual or bool(spec.rms and spec.tile.is_ping_pong)
        )
        residuals: list[list[Any]] = []
        for index, (pixel, fragment) in enumerate(order):
            prefetch_count = self._count_prefetches(partition, index - index % batch_size)
            for later in order[len(residuals) : index + prefetch_count] if spec.residual else []:
                # With one fragment in flight, there are no registers to keep its address in either.
                is_tight = prefetch_count == 1 and spec.store_mode == StoreMode.NCDHW_TMA
                source = replace(partition, lane=read_lane_id_volatile()) if is_tight else partition
                residuals.append(source.load_fragment(self.addresses.residual, self.geometry.residual, *later))
            block = frames[pixel.frame][pixel.block]
            sums = [block[get_accumulator_index(value, pixel.half)] for value in fragment]
            addends = partition.convert_loaded(residuals[index]) if spec.residual else [Float32(-0.0)] * len(sums)
            if is_in_place:
                results = multiply_add_registers(sums, scale, addends, self.schedule.work.k_tile_count)
            else:
                results = [s * scale + r if spec.residual else s * scale for s, r in zip(sums, addends, strict=True)]
            if spec.activation == "relu":
                results = [cute.arch.fmax(result, Float32(0), nan=True) for result in results]
            yield apply_silu_in_pairs(results) if spec.activation == "silu" else results

    def _count_prefetches(self, partition: ThreadPartition, finished_count: int) -> int:
        """Return how many fragments of the residual fit in registers after `finished_count` fragments are stored."""
        spec = self.schedule.spec
        reserved = 34 if spec.tile.is_winograd and spec.tile.is_channels_first else 22  # for addresses and loop state
        reserved += 6 if spec.rms and spec.tile.tile_n > 128 else 0  # the first pixel frees none for longer
        spare_registers = spec.consumer_registers - spec.tile.accumulator_count - reserved
        if spec.channels_per_thread == 4:  # adjacent registers come free only with the second pixel of a block
            finished_count -= finished_count % (2 * len(partition.fragments))
            return max(min((spare_registers + 8 * finished_count) // 10, 8), 1)
        free_registers = spare_registers + 6 * finished_count
        return max(min(free_registers // 6, 12) if spec.stores_vectors else min(free_registers // 16, 4), 1)

    def _load_vector(self, partition: ThreadPartition, vector: Vector, fragment: range) -> list[Float32]:
        spec = self.schedule.spec
        first, width = self.vectors + 4 * self.vectors.dtype(partition.first_channel), min(spec.channels_per_thread, 4)
        if spec.is_scaled and not spec.rms:  # past the other vectors of earlier tiles; an RMS norm has one tile
            first += 4 * (len(spec.vectors) - 1) * Int64(self.schedule.get_first_channel(partition.tile))
        start = spec.get_vector_offset(vector, 0)
        offsets = [start + 4 * partition.get_channel_offset(value) for value in fragment[::width]]
        if spec.rms:  # in pairs, which fit the registers of a finished pixel
            return [value for offset in offsets for half in (0, 8) for value in load_volatile(first + (offset + half))]
        return [value for offset in offsets for value in load_if(True, first + offset, Float32, width)]

    def _store_fragments(self, partition: ThreadPartition, frames: Frames) -> None:
        results = self._compute_results(partition, frames, partition.pixel_major_order)
        sums = GroupSums(partition) if self.schedule.spec.group_sums else None
        for pixel in partition.pixels:
            for fragment in partition.fragments:
                values = next(results)
                partition.store_fragment(self.addresses.y, self.geometry.y, pixel, fragment, values)
                if sums:
                    sums.add_values(pixel, fragment, values)
        if sums:
            sums.store_partials(self.addresses.norm_output)

    def _store_normalized(self, partition: ThreadPartition, frames: Frames) -> None:
        """A pixel's channels are in four adjacent lanes. Columns past Cout are exactly zero."""
        rms, geometry, fragments = self.schedule.spec.rms, self.geometry, partition.fragments
        assert rms is not None
        activations, uses_tanh = replace(partition, is_scaled=rms.is_scaled), self.schedule.spec.uses_tanh
        results = self._compute_results(partition, frames, partition.pixel_major_order, len(fragments))
        for pixel in partition.pixels:
            live_fragments, squares = [], [Float32(0.0)] * 2
            for fragment in fragments:
                live_fragments.append(next(results))
                if rms.keeps_raw:
                    partition.store_fragment(self.addresses.y, geometry.y, pixel, fragment, live_fragments[-1])
                for index, value in enumerate(live_fragments[-1]):
                    squares[index % 2] += value * value
            mean_square = sum_over_lanes(squares[0] + squares[1], 4) * geometry.inverse_channel_count + geometry.eps
            factor = cute.math.rsqrt(cute.arch.fmax(mean_square, geometry.min_mean_square, nan=True), approx=True)
            factor = factor * 0.5 if uses_tanh else factor
            for fragment, values in zip(fragments, live_fragments, strict=True):
                values = [value * factor for value in values]
                if rms.scale:
                    values = list(map(operator.mul, values, self._load_vector(partition, Vector.NORM_SCALE, fragment)))
                if rms.shift:
                    values = list(map(operator.add, values, self._load_vector(partition, Vector.NORM_SHIFT, fragment)))
                if uses_tanh:
                    values = [apply_gate(half, half) for half in values]
                elif rms.silu:
                    values = apply_silu_in_pairs(values)
                if rms.is_scaled:
                    multipliers = self._load_vector(partition, Vector.NORM_MULTIPLIER, fragment)
                    values = list(map(operator.mul, values, multipliers))
                activations.store_fragment(self.addresses.norm_output, geometry.y, pixel, fragment, values)


def _spread_over_halves(values: list[Float32]) -> list[Float32]:
    """Return one value for each accumulator of a fragment's two pixels, given one for each of its channels."""
    return [value for pair in itertools.batched(values, 2) for value in 2 * pair]
