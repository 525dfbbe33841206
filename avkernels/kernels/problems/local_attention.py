"""A call of the Universal Speech Model's attention, which Gemma's audio encoders use."""

from typing import NamedTuple

from torch import Tensor


class LocalAttentionCall(NamedTuple):
    """A block of `block_size` queries sees `context_size` keys, from `left` frames before it. Past the ends they are 0.

    Query, key and value are first clamped to their limits, which are 0-dimensional. Then, for query w and key c of a
    block, with q = query * softplus(channel_scales) * query_factor * query_scale:

        score = tanh((q · key * key_scale + q · positions[c - w]) / softcap) * softcap

    The position term is 0 outside `positions`. A masked score is `masked_score`, so a query that sees no key gets the
    mean of its block's values. The tensors from `query_factor` on may be None.
    """

    query: Tensor  # (B, T, heads, D)
    key: Tensor
    value: Tensor
    positions: Tensor  # (P, heads, D)
    channel_scales: Tensor  # (D,)
    softcap: Tensor  # 0-dimensional
    query_factor: Tensor | None  # 0-dimensional
    is_visible: Tensor | None  # (B, blocks, block_size, context_size)
    is_padding: Tensor | None  # (B, T). Masks these keys, and those past the ends
    query_min: Tensor | None
    query_max: Tensor | None
    key_min: Tensor | None
    key_max: Tensor | None
    value_min: Tensor | None
    value_max: Tensor | None
    block_size: int
    context_size: int
    left: int
    query_scale: float
    key_scale: float
    masked_score: float

    @property
    def block_count(self) -> int:
        return (self.query.shape[1] + self.block_size - 1) // self.block_size


LOCAL_ATTENTION_TENSOR_COUNT = LocalAttentionCall._fields.index("block_size")
