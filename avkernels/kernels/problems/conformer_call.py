"""One call of the Conformer convolution module, as every backend receives it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

PRE_NORMS = ("layer", "rms", "none")
MID_NORMS = ("affine", "layer", "rms", "none")
ACTIVATIONS = ("silu", "gelu", "swoosh_r")
SWOOSH_SLOPE, SWOOSH_OFFSET = 0.08, 0.313261687


class ConformerCall(NamedTuple):
    """Validated arguments, in the order of the op's schema. D is the inner width."""

    x: Tensor  # (B, T, C)
    ln_w: Tensor | None  # (C,)
    ln_b: Tensor | None
    w1: Tensor  # (2D, C) or (2D, C, 1)
    b1: Tensor | None
    dw: Tensor  # (D, K) or (D, 1, K)
    dw_bias: Tensor | None
    bn_w: Tensor | None  # (D,)
    bn_b: Tensor | None
    bn_mean: Tensor | None
    bn_var: Tensor | None
    w2: Tensor  # (C, D) or (C, D, 1)
    b2: Tensor | None
    lengths: Tensor | None  # (B,)
    mask: Tensor | None  # (B, T), True on valid frames
    cache: Tensor | None  # (B, K - 1, D)
    row_count: Tensor | None  # int32, 0-dimensional
    eps: float
    mid_eps: float
    left: int  # frames of padding before the first one
    pre_norm: str
    mid_norm: str
    activation: str
    residual: bool

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[: self._fields.index("eps")]

    def mask_unused_rows(self) -> "ConformerCall":
        """Return an equivalent call without `row_count`."""
        if self.row_count is None:
            return self
        is_used = torch.arange(self.x.shape[1], device=self.x.device)[None] < self.row_count
        return self._replace(mask=is_used if self.mask is None else is_used & self.mask, row_count=None)
