"""A call of relative-position attention."""

from typing import Any, NamedTuple

from torch import Tensor

UNLIMITED = -1
TENSOR_COUNT = 10
WIDE_HEAD_SIZE = 192  # which the Triton kernel takes beyond the others, with a whole table and no padding weights


class Window(NamedTuple):
    """The keys that a query sees: its own chunk, `left` chunks before it and `right` chunks after it."""

    left: int
    right: int
    chunk_size: int

    def get_key_range(self, query_index: Any) -> tuple[Any, Any]:
        """Return the first visible key and the end of the visible keys, which may lie outside the sequence."""
        chunk = query_index // self.chunk_size
        return (chunk - self.left) * self.chunk_size, (chunk + self.right + 1) * self.chunk_size


class AttentionCall(NamedTuple):
    """`left` and `right` count chunks, or are UNLIMITED. `center` is the row of `positions` for distance 0.

    With `offsets`, the utterances are packed: the tensors are (1, R, ...), and utterance b has at most `frame_count`
    frames, from row `offsets[b]` up to `offsets[b + 1]`. The output of other rows is unspecified.
    With `padding_weights`, a query past its utterance's length gets that weighted sum of the values instead of zeros.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    positions: Tensor
    content_bias: Tensor | None
    position_bias: Tensor | None
    lengths: Tensor | None
    key_mask: Tensor | None
    offsets: Tensor | None  # (B + 1,) int32
    padding_weights: Tensor | None  # float32, one for each frame
    frame_count: int
    left: int
    right: int
    chunk_size: int
    center: int
    scale: float

    @property
    def batch(self) -> int:
        return self.query.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def is_clipped(self) -> bool:
        return self.center < self.frame_count - 1 or len(self.positions) - self.center < self.frame_count

    def get_window(self) -> Window:
        """Return an equivalent window whose fields are bounded by the frame count, so that they fit 32 bits."""
        frame_count = max(self.frame_count, 1)
        chunk_size = min(self.chunk_size, frame_count)
        last_chunk = (frame_count - 1) // chunk_size
        left, right = (last_chunk if side == UNLIMITED else min(side, last_chunk) for side in (self.left, self.right))
        return Window(left, right, chunk_size)
