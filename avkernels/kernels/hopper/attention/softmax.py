"""The online softmax of the two accumulator rows that a thread shares with three other lanes."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from avkernels.kernels.hopper.attention.config import TILE_KEYS
from avkernels.kernels.hopper.common.arithmetic import multiply_add, select_value, sum_over_lanes


def list_row_indices(accumulator: cute.Tensor, half: int) -> list[int]:
    return [index for index in range(cute.size(accumulator)) if index // 2 % 2 == half]


def scale_rows(accumulator: cute.Tensor, factors: list[Float32]) -> None:
    for index in range(cute.size(accumulator)):
        accumulator[index] *= factors[index // 2 % 2]


@dataclass(frozen=True)
class OnlineSoftmax:
    scale: Float32  # times log2(e)
    maxima: cute.Tensor  # of the scaled scores
    sums: cute.Tensor  # of this thread's columns

    @staticmethod
    def make_empty(scale: Float32) -> "OnlineSoftmax":
        maxima, sums = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        maxima.fill(-Float32.inf)
        sums.fill(0.0)
        return OnlineSoftmax(scale, maxima, sums)

    def add_tiles(self, tiles: list[cute.Tensor], row_scores: Any = None) -> tuple[list[Float32], list[Float32]]:
        """Return the unnormalised probabilities of each tile in turn, and each row's factor for earlier outputs.

        `row_scores[tile][row]` is added to all the scores of that row.
        """
        probabilities, corrections = dict[tuple[int, int], Float32](), []
        for half in range(2):
            indices, offsets = list_row_indices(tiles[0], half), [each[half] for each in row_scores or ()]
            maxima = [_reduce_tree(cute.arch.fmax, [tile[index] for index in indices]) for tile in tiles]
            maximum = functools.reduce(cute.arch.fmax, map(operator.add, maxima, offsets) if offsets else maxima)
            for distance in (1, 2):
                maximum = cute.arch.fmax(maximum, cute.arch.shuffle_sync_bfly(maximum, distance))
            maximum = cute.arch.fmax(maximum * self.scale, self.maxima[half])
            shift = select_value(maximum == -Float32.inf, 0.0, -maximum, Float32)  # no key has been visible yet
            shifts = [multiply_add(offset, self.scale, shift) for offset in offsets] or [shift] * len(tiles)
            corrections.append(_compute_exp2(self.maxima[half] + shift))
            row = {
                (tile_index, index): _compute_exp2(multiply_add(tile[index], self.scale, shifts[tile_index]))
                for tile_index, tile in enumerate(tiles)
                for index in indices
            }
            self.sums[half] = multiply_add(
                self.sums[half], corrections[-1], _reduce_tree(operator.add, [*row.values()])
            )
            self.maxima[half] = maximum
            probabilities |= row
        return [probabilities[index] for index in sorted(probabilities)], corrections

    def get_inverse_sum(self, half: int) -> Float32:
        """Return 0 for a query with no visible key."""
        total = sum_over_lanes(self.sums[half], 4)
        return select_value(total == 0, 0.0, cute.arch.rcp_approx(total), Float32)


@cute.jit
def mask_scores(scores: cute.Tensor, first_key: Int32, visible_keys: Any, lane: Int32) -> None:
    """`visible_keys` has each row's start and end, which do not decrease from the first row to the second."""
    if cute.arch.vote_any_sync((first_key < visible_keys[1][0]) | (first_key + TILE_KEYS > visible_keys[0][1])):
        for index in cutlass.range_constexpr(cute.size(scores)):
            start, end = [bound - first_key - (lane & 3) * 2 for bound in visible_keys[index // 2 % 2]]
            column = index // 4 * 8 + index % 2
            scores[index] = select_value((start <= column) & (end > column), scores[index], -Float32.inf, Float32)


@cute.jit
def apply_key_mask(scores: cute.Tensor, key_flags: Any, lane: Int32) -> None:
    """Lane l has the flags of keys l and l + 32."""
    words = [cute.arch.vote_ballot_sync(flag != 0) for flag in key_flags]
    if words[0] & words[1] != -1:
        for index in cutlass.range_constexpr(cute.size(scores)):
            column = index // 4 * 8 + index % 2
            is_visible = words[column // 32] >> (lane & 3) * 2 & 1 << column % 32 != 0
            scores[index] = select_value(is_visible, scores[index], -Float32.inf, Float32)


def _compute_exp2(exponent: Float32) -> Float32:
    return cute.math.exp2(exponent, approx=True, ftz=True)


def _reduce_tree(function: Any, values: list[Float32]) -> Float32:
    """Four independent chains hide the instruction latency."""
    return functools.reduce(function, [functools.reduce(function, values[start::4]) for start in range(4)])
