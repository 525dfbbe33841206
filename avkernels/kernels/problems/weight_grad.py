"""A call of the conv's weight gradient, which can give the bias gradient too."""

from typing import NamedTuple

from avkernels.kernels.problems.conv3d_options import ConvOptions
from avkernels.kernels.problems.tensor import TensorLayout


class WeightGradProblem(NamedTuple):
    """`dy` is the gradient of the conv's output, and `result` the dense layout of the weight's."""

    dy: TensorLayout
    x: TensorLayout
    cache: TensorLayout | None
    result: TensorLayout
    options: ConvOptions
    needs_bias: bool
