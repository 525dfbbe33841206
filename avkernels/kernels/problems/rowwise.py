"""The elementwise and row-wise steps between the GEMMs of a Conformer layer."""

from typing import NamedTuple

import torch
from torch import Tensor

GATES = ("none", "sigmoid", "silu", "gelu", "relu")


class RowwiseCall(NamedTuple):
    """The steps in order. Each limit is 0-dimensional, and any tensor but `x` may be None.

    1. Clamp to [input_min, input_max].
    2. With a `gate`, apply that function to the second half of the channels, and multiply by the first.
    3. With `taps`, apply a causal depthwise convolution along T.
    4. Clamp to a magnitude of `magnitude_limit`, and of `max_magnitude`.
    5. With a `weight`, apply an RMS norm, or a LayerNorm if `is_centred`. Add `bias`, and apply `activation`.
    6. Clamp to [output_min, output_max], multiply by `scale`, add `residual`, and round to `dtype`.
    """

    x: Tensor  # (B, T, C)
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    taps: Tensor | None  # (K, channels), the current frame's last
    input_min: Tensor | None
    input_max: Tensor | None
    output_min: Tensor | None
    output_max: Tensor | None
    magnitude_limit: Tensor | None
    max_magnitude: float
    eps: float
    scale: float
    gate: str
    activation: str
    is_centred: bool
    dtype: torch.dtype

    def get_output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:2], self.x.shape[2] // (1 if self.gate == "none" else 2)


ROWWISE_TENSOR_COUNT = RowwiseCall._fields.index("max_magnitude")
