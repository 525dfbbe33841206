"""The position term of Shaw's attention within blocks of frames."""

from typing import NamedTuple

from torch import Tensor


class DistanceScoresCall(NamedTuple):
    """The score of query i and key j of a block is `query[i] · table[rows[i, j]] / sqrt(D)`.

    That of a key that `is_padding` is the minimum of the queries' dtype.
    """

    query: Tensor  # (blocks, C, heads, D)
    table: Tensor  # (P, D)
    rows: Tensor  # (C, C) integers
    is_padding: Tensor | None  # (blocks, C)

    def get_output_shape(self) -> tuple[int, ...]:
        block_count, block_size, head_count, _ = self.query.shape
        return block_count, head_count, block_size, block_size
