"""The Conformer convolution module as separate stages, whose intermediates the backward pass reads."""

from typing import Any, NamedTuple, cast, get_type_hints

import torch
from torch import Tensor

MAX_STAGED_TAPS = 64  # three values per tap stay in a thread's registers
GRAD_NAMES = ("x", "ln_w", "ln_b", "w1", "b1", "dw", "dw_bias", "bn_w", "bn_b", "w2", "b2")


class StagedCall(NamedTuple):
    """Like ConformerCall. `x` may be wider than the matrices, as under autocast, and `mid_norm` may be "batch".

    The batch mean removes `dw_bias`, which is then left out, since it would only add rounding error. The statistics
    are (4, D): the mean and the biased variance, then the mean with `dw_bias` and the unbiased variance.
    """

    x: Tensor
    ln_w: Tensor | None
    ln_b: Tensor | None
    w1: Tensor
    b1: Tensor | None
    dw: Tensor
    dw_bias: Tensor | None
    bn_w: Tensor | None
    bn_b: Tensor | None
    w2: Tensor
    b2: Tensor | None
    bn_mean: Tensor | None
    bn_var: Tensor | None
    mask: Tensor | None
    limits: Tensor | None  # (6,): the (minimum, maximum) of the input of w1, of its output, and of the input of w2
    keep_mask: Tensor | None  # (B, C, T) booleans: the elements that a dropout before the residual keeps
    eps: float
    mid_eps: float
    left: int
    pre_norm: str
    mid_norm: str
    activation: str  # may be "none"
    gate: str  # "sigmoid" or "silu"
    residual: bool
    keep_scale: float

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, self.w2.dtype) if self.residual else self.w2.dtype


STAGED_TENSOR_COUNT = StagedCall._fields.index("eps")

# The output's gradient and the saved intermediates, the call, and comma-separated GRAD_NAMES.
StagedGradCall: Any = cast(Any, NamedTuple)(
    "StagedGradCall",
    [
        ("grad", Tensor),
        ("projected", Tensor),
        ("convolved", Tensor),
        ("statistics", Tensor | None),
        *get_type_hints(StagedCall).items(),
        ("names", str),
    ],
)


def split_grad_call(call: Any) -> tuple[StagedCall, Tensor, Tensor, Tensor, Tensor | None, frozenset[str]]:
    grad, projected, convolved, statistics = call[:4]
    return StagedCall._make(call[4:-1]), grad, projected, convolved, statistics, frozenset(call.names.split(","))
