"""A call of the Conformer convolution module."""

from typing import NamedTuple

from avkernels.kernels.problems.conformer_call import ConformerCall
from avkernels.kernels.problems.tensor import TensorLayout, get_layout


class ConformerProblem(NamedTuple):
    """What determines the kernel and its geometry. The layouts of the weights affect only which of them are copied."""

    x: TensorLayout
    inner_width: int
    taps: int
    left: int
    pre_norm: str
    mid_norm: str
    activation: str
    residual: bool
    is_streaming: bool
    is_packed: bool


def make_conformer_problem(call: ConformerCall) -> ConformerProblem:
    sizes, norms = (call.dw.shape[0], call.dw.shape[-1], call.left), (call.pre_norm, call.mid_norm)
    return ConformerProblem._make(
        (
            get_layout(call.x),
            *sizes,
            *norms,
            call.activation,
            call.residual,
            call.cache is not None,
            call.row_count is not None,
        )
    )
