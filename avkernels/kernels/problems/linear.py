"""Calls of the row-wise layers of speech encoders.

`row_count` is a 0-dimensional int32 tensor. Rows from it on need not be computed, and their output is unspecified.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_WEIGHTS = 3
FLOAT8_MAX, MIN_ROW_MAGNITUDE = 448.0, 1e-30
LINEAR_ACTIVATIONS = ("none", "silu", "gelu", "relu")


class LinearCall(NamedTuple):
    """`activation(x @ weight.T + bias)`, or `residual + scale * (x @ weight.T + bias)`, for each weight in turn.

    The norm's bias dominates the rows of trained models, so with float8 it is multiplied apart, without rounding.
    """

    x: Tensor  # (B, T, K)
    weight0: Tensor  # (N, K)
    weight1: Tensor | None
    weight2: Tensor | None
    bias0: Tensor | None
    bias1: Tensor | None
    bias2: Tensor | None
    residual: Tensor | None  # of the output's shape
    norm_weight: Tensor | None  # with `norm_bias` and `eps`: a LayerNorm that x goes through first
    norm_bias: Tensor | None
    row_count: Tensor | None
    activation: str
    scale: float
    uses_float8: bool = False  # each row of x and of a weight is scaled to a maximum of 448 and rounded to e4m3
    eps: float = 0.0

    def list_layers(self) -> list[tuple[Tensor, Tensor | None]]:
        pairs = (self.weight0, self.bias0), (self.weight1, self.bias1), (self.weight2, self.bias2)
        return [(weight, bias) for weight, bias in pairs if weight is not None]

    def get_output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:2], len(self.list_layers()) * self.weight0.shape[0]


class LayerNormCall(NamedTuple):
    x: Tensor  # (B, T, C)
    weight: Tensor
    bias: Tensor
    row_count: Tensor | None
    eps: float
    dtype: torch.dtype  # of the output
