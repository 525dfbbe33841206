"""A norm + SiLU call."""

from typing import NamedTuple

import torch

from avkernels.kernels.norms import RMSNorm
from avkernels.kernels.problems.tensor import TensorLayout


class NormDesc(NamedTuple):
    """An `RMSNorm` (`groups` is 0) or a `GroupNorm` without its data. `is_scaled` asks for scaled activations.

    `part` selects one half of a GroupNorm: "coefficients" returns those, and "apply" takes them. An input norm's is
    "none" if x is already its result, of which it then only proves the range.
    """

    scale: TensorLayout | None
    shift: TensorLayout | None
    groups: int
    eps: float
    min_norm: float
    silu: bool
    is_scaled: bool = False
    part: str = "all"

    def get_output_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self.is_scaled else dtype

    def get_min_mean_square(self, channels: int) -> float:
        return RMSNorm(min_norm=self.min_norm).get_min_mean_square(channels)


class NormProblem(NamedTuple):
    """`partial_count` counts the partial group sums per clip that the producer of a channels-last `x` supplies."""

    x: TensorLayout
    norm: NormDesc
    output_format: torch.memory_format
    partial_count: int = 0

    @property
    def input_format(self) -> torch.memory_format | None:
        """None if `x` is not dense. `output_format` takes precedence where `x` is contiguous in both."""
        return next(filter(self.x.is_contiguous, (self.output_format, torch.channels_last_3d)), None)
