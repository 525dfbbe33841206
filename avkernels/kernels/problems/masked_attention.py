"""Self-attention with a dense mask, and with rotary positions or none."""

from typing import NamedTuple

from torch import Tensor

WIDE_HEAD_SIZES = (160, 192)  # which the kernel takes beyond those of relative-position attention


class MaskedAttentionCall(NamedTuple):
    """Scores are scaled by `head_size ** -0.5`. A query whose scores are all -inf gives zeros.

    Each head of the queries and keys first goes through an RMS norm, if it has a weight. With `cosines`, a head of two
    halves (a, b) then becomes `(a, b) * cosines + (-b, a) * sines`.
    """

    projected: Tensor  # (B, T, 3 * heads * D): queries, keys and values
    mask: Tensor | None  # is added to the (B, heads, T, T) scores, to which it broadcasts
    cosines: Tensor | None  # (B or 1, T, D), like `sines`
    sines: Tensor | None
    query_weight: Tensor | None  # (D,), like `key_weight`
    key_weight: Tensor | None
    head_size: int
    query_eps: float
    key_eps: float

    def get_output_shape(self) -> tuple[int, ...]:
        return *self.projected.shape[:2], self.projected.shape[2] // 3

    def get_score_shape(self) -> tuple[int, ...]:
        batch, frame_count, width = self.get_output_shape()
        return batch, width // self.head_size, frame_count, frame_count


MASKED_ATTENTION_TENSOR_COUNT = MaskedAttentionCall._fields.index("head_size")
