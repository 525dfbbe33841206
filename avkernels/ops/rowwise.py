"""The steps between the GEMMs of a Conformer layer, in one pass. The op serves `accelerate` and is not public."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from avkernels.dispatch.rowwise import plan_rowwise
from avkernels.kernels.problems.linear import LINEAR_ACTIVATIONS
from avkernels.kernels.problems.rowwise import GATES, ROWWISE_TENSOR_COUNT, RowwiseCall
from avkernels.kernels.reference import rowwise as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_choice, check_tensor

type Limits = Sequence[Tensor | None]  # the minimum and the maximum


def transform_rows(
    x: Tensor,
    *,
    input_limits: Limits = (None, None),
    gate: str = "none",
    taps: Tensor | None = None,
    max_magnitude: float | Tensor = math.inf,
    weight: Tensor | None = None,
    is_centred: bool = False,
    eps: float = 0.0,
    bias: Tensor | None = None,
    activation: str = "none",
    output_limits: Limits = (None, None),
    scale: float = 1.0,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """See `RowwiseCall`. `dtype` defaults to that of `x`."""
    limit, magnitude = (max_magnitude, math.inf) if isinstance(max_magnitude, Tensor) else (None, float(max_magnitude))
    settings = magnitude, float(eps), float(scale), gate, activation, is_centred, dtype or x.dtype
    return _operator((x, weight, bias, residual, taps, *input_limits, *output_limits, limit), settings)


def _validate_call(call: RowwiseCall) -> RowwiseCall:
    check_tensor("x", call.x, ("B", "T", "C"), FLOAT_DTYPES)
    check_choice("activation", call.activation, LINEAR_ACTIVATIONS)
    check_choice("gate", call.gate, GATES)
    if call.gate != "none" and call.x.shape[2] % 2:
        raise ArgumentError(f"gate requires an even C; got C = {call.x.shape[2]}")
    shape = call.get_output_shape()
    shapes = shape[2:], shape[2:], shape, ("K", shape[2]), *[()] * 5
    for name, tensor, expected in zip(call._fields[1:], call[1:ROWWISE_TENSOR_COUNT], shapes, strict=False):
        if tensor is not None:
            check_tensor(name, tensor, expected, FLOAT_DTYPES, call.x.device)
    if call.taps is not None and len(call.taps) == 0:
        raise ArgumentError(f"taps must have at least one row; got shape {tuple(call.taps.shape)}")
    return call


_operator = Operator(
    "transform_rows",
    RowwiseCall,
    validate=_validate_call,
    plan=plan_rowwise,
    fake=lambda call: call.x.new_empty(call.get_output_shape(), dtype=call.dtype),
    reference=reference.transform_rows,
)
