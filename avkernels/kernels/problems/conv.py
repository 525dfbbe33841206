"""A call of any of the three conv ops."""

from typing import NamedTuple

import torch

from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.problems.norm import NormDesc
from avkernels.kernels.problems.tensor import TensorLayout


class ConvProblem(NamedTuple):
    """`input_norm` applies to `x` and `cache`, `output_norm` to the conv's result.

    With `output_norm`, `keep_raw` requests the result before that norm too. If `input_radius` is not 0, `x` and
    `cache` are the scaled activations of a norm with that radius.
    """

    x: TensorLayout
    weight: TensorLayout
    bias: TensorLayout | None
    cache: TensorLayout | None
    residual: TensorLayout | None
    options: ConvOptions
    algorithm: str
    output_format: torch.memory_format
    normalized_input: bool
    input_norm: NormDesc | None = None
    output_norm: NormDesc | None = None
    keep_raw: bool = False
    input_radius: float = 0.0
    activation: str | None = None  # "relu" or "silu", after the residual, and never with `output_norm`
    max_workspace_bytes: int = 0  # of nested Winograd; 0 for no limit

    def make_output_layout(self) -> TensorLayout:
        shape = self.options.get_output_shape(self.x.shape, self.weight.shape[0])
        return self.weight.make_dense(self.output_format, shape)
