"""The packing of a padded batch's frames into consecutive rows.

Padded frames that lie more than `halo` frames past an utterance's last valid one all have the same values in every
layer. So the first of them is computed and stands for the rest, and the result equals that of the padded batch.
`gap` masked rows follow each utterance, which keep the convolutions from reaching the next one.
"""

from typing import NamedTuple

from torch import Tensor


class Packing(NamedTuple):
    """Rows from `offsets[-1]` on have the source 0, and are masked."""

    offsets: Tensor  # (B + 1,) int32
    extents: Tensor  # (B,) int32: the frames that are computed
    sources: Tensor  # (R,) int64: each row's index in the flattened batch
    mask: Tensor  # (1, R)
    weights: Tensor  # (1, R) float32: the share of its utterance's T frames that each row stands for


class PackingCall(NamedTuple):
    """From frame `ends[b]` on, the frames of utterance b are padding, with equal inputs."""

    mask: Tensor  # (B, T)
    ends: Tensor  # (B,)
    halo: int
    gap: int

    @property
    def row_count(self) -> int:
        return self.mask.shape[0] * (self.mask.shape[1] + self.gap)
