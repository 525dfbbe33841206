"""One warpgroup's 64 queries. They stay in registers, once with each bias, as wgmma's A operand.

Each step loads its position scores into an accumulator and adds the content scores on top. The next block of position
scores is multiplied during the softmax, and stored during the product with the values.
"""

import operator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from avkernels.kernels.hopper.attention.config import (
    BOX_BYTES,
    BOX_CHANNELS,
    ROW_BYTES,
    TILE_KEYS,
    WARPGROUP_QUERIES,
    Addresses,
    AttentionSpec,
    Geometry,
    Strides,
)
from avkernels.kernels.hopper.attention.position_scores import PositionScores
from avkernels.kernels.hopper.attention.schedule import QUERY_TILES, WorkTile, get_row_query, get_visible_keys
from avkernels.kernels.hopper.attention.softmax import (
    OnlineSoftmax,
    apply_key_mask,
    list_row_indices,
    mask_scores,
    scale_rows,
)
from avkernels.kernels.hopper.attention.stages import OperandStages
from avkernels.kernels.hopper.common import wgmma
from avkernels.kernels.hopper.common.arithmetic import (
    multiply_add_pairs,
    read_bounded_lane_id,
    select_value,
    sum_over_lanes,
)
from avkernels.kernels.hopper.common.conversions import DTYPES, convert_from_float32, convert_to_float32, pack_pair
from avkernels.kernels.hopper.common.copies import load_if, load_matrices, load_vector, store_if, store_vector
from avkernels.kernels.hopper.common.tma import swizzle_offset
from avkernels.kernels.hopper.spec import VECTOR_BYTES
from avkernels.kernels.integers import round_up

_OUTPUT_PITCH_BYTES = 256 + VECTOR_BYTES


@dataclass(frozen=True)
class Consumer:
    spec: AttentionSpec
    addresses: Addresses
    strides: Strides
    geometry: Geometry
    tile: WorkTile
    keys: OperandStages
    values: OperandStages
    positions: OperandStages
    buffer: Int32  # this warp's position scores, and then its output
    warp: Int32

    @cute.jit
    def compute_tile(self, scale: Float32) -> None:
        output, softmax = wgmma.make_accumulator(self.spec.box_count * BOX_CHANNELS), OnlineSoftmax.make_empty(scale)
        output.fill(0.0)
        if self.tile.step_count > 0:
            queries, visible_keys, band_step_count = (
                self._load_queries(),
                self._get_visible_keys(),
                self.tile.band_step_count,
            )
            self._compute_first_blocks(queries[1])
            for step in cutlass.range(band_step_count - 1, unroll=1):
                self._compute_step(step, queries, visible_keys, softmax, output, has_next=True)
            self._compute_step(band_step_count - 1, queries, visible_keys, softmax, output, has_next=False)
            if self.warp >= 4:
                self._skip_position_tile(band_step_count + 1)
            if cutlass.const_expr(self.spec.is_clipped):
                self._compute_outside_steps(queries, visible_keys, softmax, output)
        self._store_output(output, softmax)

    def _get_query(self, row_group: Int32, half: int) -> Int32:
        return self.tile.first_query + (self.warp >> 2) * WARPGROUP_QUERIES + get_row_query(self.warp, row_group, half)

    def _get_visible_keys(self) -> list[tuple[Int32, Int32]]:
        queries = [self._get_query(read_bounded_lane_id() >> 2, half) for half in range(2)]
        return [get_visible_keys(self.geometry, self.tile.length, query) for query in queries]

    def _load_queries(self) -> list[cute.Tensor]:
        """Return the queries plus the content bias, and plus the position bias. Channels past the head are zero."""
        spec, lane, dtype = self.spec, read_bounded_lane_id(), DTYPES[self.spec.dtype]
        biases = [
            self._load_row(address != 0, address + Int64(self.tile.head) * (2 * spec.head_size))
            for address in (self.addresses.content_bias, self.addresses.position_bias)
        ]
        for tile in range(-QUERY_TILES, 0):
            self.positions.wait_for_tile(Int32(tile))
        stage = self.positions.get_stage_address((self.warp >> 2) - QUERY_TILES)
        first, words = get_row_query(self.warp, lane & 7, lane >> 3 & 1) * ROW_BYTES + (lane >> 4) * VECTOR_BYTES, []
        for channel in range(0, spec.head_size, 16):
            offset = swizzle_offset(first + channel % BOX_CHANNELS * 2, ROW_BYTES)
            words += load_matrices(stage + channel // BOX_CHANNELS * BOX_BYTES + offset)
        ones = pack_pair(1.0, 1.0, dtype)
        sums = [
            [multiply_add_pairs(word, ones, bias[i // 2], dtype) for i, word in enumerate(words)] for bias in biases
        ]
        return [wgmma.make_register_fragment_a(each, dtype) for each in sums]

    def _load_row(self, condition: Any, address: Int64) -> list[Int32]:
        """Return this lane's pair of every 8 channels."""
        head_size, first = self.spec.head_size, address + Int64((read_bounded_lane_id() & 3) * 4)
        words = [load_if(condition, first + 2 * channel)[0] for channel in range(0, head_size, 8)]
        return words + [Int32(0)] * ((round_up(head_size, 16) - head_size) // 8)

    def _compute_end_scores(self, position_query: cute.Tensor) -> list[list[Float32]]:
        """Return the scores of this thread's two queries with the table's first row, and with its last."""
        dtype, strides, scores = DTYPES[self.spec.dtype], self.strides, []
        words = cute.recast_ptr(position_query.iterator, dtype=Int32)
        query_words = cute.make_tensor(words, cute.size(position_query) // 2)
        for row in (0, self.geometry.position_count - 1):
            offset = Int64(row) * strides.position_row + Int64(self.tile.head) * strides.position_head
            factors = convert_to_float32(self._load_row(True, self.addresses.positions + 2 * offset), dtype)
            queries = [
                convert_to_float32([query_words[i + half] for i in range(0, len(factors), 2)], dtype)
                for half in range(2)
            ]
            scores.append([sum_over_lanes(sum(map(operator.mul, query, factors)), 4) for query in queries])
        return scores

    def _get_position_tile(self, block: Any) -> Int32:
        """The second warpgroup's queries are 64 frames later, so its blocks of distances are one tile earlier."""
        return block + 1 - (self.warp >> 2)

    def _get_position_scores(self) -> PositionScores:
        return PositionScores(self.buffer, self.warp, read_bounded_lane_id())

    @cute.jit
    def _compute_first_blocks(self, position_query: cute.Tensor) -> None:
        if self.warp < 4:
            self._skip_position_tile(Int32(0))
        for block in cutlass.range_constexpr(2):
            self.positions.wait_for_tile(self._get_position_tile(block))
        self._multiply_first_blocks(position_query)

    def _skip_position_tile(self, tile: Int32) -> None:
        """A warpgroup must see a phase complete before it waits for the stage's next one."""
        self.positions.wait_for_tile(tile)
        self.positions.release_tile(tile)

    def _multiply_first_blocks(self, position_query: cute.Tensor) -> None:
        accumulators = [self._multiply_block(block, position_query) for block in range(2)]
        for block, accumulator in enumerate(accumulators):
            warpgroup.wait_group(1 - block)
            # An arrival can overtake an ldmatrix, so the queries are released only once a product has used them.
            self.positions.release_tile(Int32(block - QUERY_TILES))
            self._store_block(Int32(block), accumulator)

    def _multiply_block(self, block: Any, position_query: cute.Tensor) -> cute.Tensor:
        accumulator = wgmma.make_accumulator(TILE_KEYS)
        self.positions.multiply_transposed(
            self._get_position_tile(block), position_query, accumulator, accumulate=False
        )
        return accumulator

    def _store_block(self, block: Int32, accumulator: cute.Tensor) -> None:
        self.positions.release_tile(self._get_position_tile(block))
        self._get_position_scores().store_block(block, accumulator)

    def _compute_step(
        self, step: Int32, queries: Any, visible_keys: Any, softmax: OnlineSoftmax, output: cute.Tensor, has_next: bool
    ) -> None:
        scores, first_key = wgmma.make_accumulator(TILE_KEYS), self.tile.get_first_key(step, True)
        key_flags = self._load_key_flags(first_key)
        self._get_position_scores().load_skewed(step, scores)
        self.keys.wait_for_tile(step)
        self.keys.multiply_transposed(step, queries[0], scores, accumulate=True)
        if has_next:
            self.positions.wait_for_tile(self._get_position_tile(step + 2))
            next_block = self._multiply_block(step + 2, queries[1])
        warpgroup.wait_group(int(has_next))
        self._mask_scores(step, scores, first_key, key_flags, visible_keys)
        probabilities, corrections = softmax.add_tiles([scores])
        scale_rows(output, corrections)
        fragment = self._make_fragment(probabilities)
        self.values.wait_for_tile(step)
        self._multiply_values(step, fragment, output)
        if has_next:
            warpgroup.wait_group(1)
            self._store_block(step + 2, next_block)
        warpgroup.wait_group(0)
        self.values.release_tile(step)

    @cute.jit
    def _compute_outside_steps(self, queries: Any, visible_keys: Any, softmax: OnlineSoftmax, output: Any) -> None:
        """Each softmax update overlaps the product of the previous probabilities with their values."""
        first, end, count = self.tile.band_step_count, self.tile.step_count, self.spec.steps_per_update
        if first < end:
            arguments = queries[0], self._compute_end_scores(queries[1]), visible_keys, softmax, output
            fragment = self._make_fragment([Float32(0)] * (count * TILE_KEYS // 2))
            self._compute_update(first, fragment, *arguments, has_previous=False)
            for step in cutlass.range(first + count, end, count, unroll=1):
                self._compute_update(step, fragment, *arguments, has_previous=True)
            self._multiply_values(end - count, fragment, output)
            self._release_values(end - count)

    def _compute_update(
        self,
        step: Int32,
        fragment: cute.Tensor,
        query: Any,
        end_scores: Any,
        visible_keys: Any,
        softmax: OnlineSoftmax,
        output: Any,
        has_previous: bool,
    ) -> None:
        """Replace the previous update's probabilities in `fragment` with those of the steps from `step` on."""
        count = self.spec.steps_per_update
        first_keys = [self.tile.get_first_key(step + index, False) for index in range(count)]
        key_flags, tiles = (
            [*map(self._load_key_flags, first_keys)],
            [wgmma.make_accumulator(TILE_KEYS) for _ in first_keys],
        )
        for index in range(count):
            self.keys.wait_for_tile(step + index)
        for index in range(count):
            self.keys.multiply_transposed(step + index, query, tiles[index], accumulate=False)
        if has_previous:
            self._multiply_values(step - count, fragment, output)
        warpgroup.wait_group(count * has_previous)
        row_scores = []
        for index, first_key in enumerate(first_keys):
            self._mask_scores(step + index, tiles[index], first_key, key_flags[index], visible_keys)
            is_before = first_key < self.tile.get_first_key(0, True)
            row_scores.append(
                [select_value(is_before, before, after, Float32) for before, after in zip(*end_scores, strict=True)]
            )
        probabilities, corrections = softmax.add_tiles(tiles, row_scores)
        for index in range(count):  # ptxas would move the next wait in front of the softmax, but not across these loops
            self.values.wait_for_tile(step + index)
        if has_previous:
            self._release_values(step - count)
        scale_rows(output, corrections)
        fragment.store(self._make_fragment(probabilities).load())

    def _mask_scores(self, step: Int32, scores: Any, first_key: Int32, key_flags: Any, visible_keys: Any) -> None:
        self.keys.release_tile(step)
        mask_scores(scores, first_key, visible_keys, read_bounded_lane_id())
        if key_flags:
            apply_key_mask(scores, key_flags, read_bounded_lane_id())

    def _make_fragment(self, probabilities: list[Float32]) -> cute.Tensor:
        words = convert_from_float32(probabilities, DTYPES[self.spec.dtype])
        fragment = cute.make_rmem_tensor(len(words), Int32)
        for index, word in enumerate(words):
            fragment[index] = word
        return fragment

    def _multiply_values(self, step: Int32, words: cute.Tensor, output: Any) -> None:
        """Start the products of the probabilities of consecutive steps with their values."""
        size = TILE_KEYS // 4
        groups = [[words[first + index] for index in range(size)] for first in range(0, cute.size(words), size)]
        fragments = [wgmma.make_register_fragment_a(group, DTYPES[self.spec.dtype]) for group in groups]
        for index, fragment in enumerate(fragments):
            self.values.multiply_rows(step + index, fragment, output)

    def _release_values(self, step: Int32) -> None:
        warpgroup.wait_group(0)
        for index in range(self.spec.steps_per_update):
            self.values.release_tile(step + index)

    def _load_key_flags(self, first_key: Int32) -> list[Any]:
        """Return the `key_mask` of keys l and l + 32 of the tile, in lane l, or nothing without a mask."""
        first = first_key + read_bounded_lane_id()
        keys = [cutlass.max(first + start, Int32(0)) for start in range(0, TILE_KEYS, 32) if self.spec.has_key_mask]
        return [
            load_vector(self.addresses.key_mask + self.tile.first_row + Int64(key), cutlass.Int8)[0] for key in keys
        ]

    def _store_output(self, output: cute.Tensor, softmax: OnlineSoftmax) -> None:
        """Through shared memory, so that four lanes store 64 adjacent bytes."""
        spec, tile, geometry, lane = self.spec, self.tile, self.geometry, read_bounded_lane_id()
        queries = [self._get_query(lane >> 2, half) for half in range(2)]
        rows = [self.buffer + ((lane >> 2) + 8 * half) * _OUTPUT_PITCH_BYTES for half in range(2)]
        cute.arch.sync_warp()
        for half, (query, row) in enumerate(zip(queries, rows, strict=True)):
            inverse_sum, indices = softmax.get_inverse_sum(half), list_row_indices(output, half)[: spec.head_size // 4]
            words = convert_from_float32([output[index] * inverse_sum for index in indices], DTYPES[spec.dtype])
            for index, word in enumerate(words):
                store_vector(row + (lane & 3) * 4 + index * VECTOR_BYTES, [select_value(query < tile.length, word, 0)])
        cute.arch.sync_warp()
        for query, row in zip(queries, rows, strict=True):
            frame = tile.first_row + Int64(query)
            target = self.addresses.output + (frame * Int64(geometry.head_count) + Int64(tile.head)) * (
                2 * spec.head_size
            )
            for start in range(0, 2 * spec.head_size, 4 * VECTOR_BYTES):
                offset = (lane & 3) * VECTOR_BYTES + start
                is_stored = (query < tile.row_count) & (offset < 2 * spec.head_size)
                store_if(is_stored, target + Int64(offset), load_vector(row + offset, Int32, 4))
