"""The row-wise layers of speech encoders. They serve `accelerate` and are not public."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.linear import plan_layer_norm, plan_linear
from avkernels.kernels.problems.linear import LINEAR_ACTIVATIONS, MAX_WEIGHTS, LayerNormCall, LinearCall
from avkernels.kernels.reference import linear as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_choice, check_tensor


@register_explainable
def apply_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    activation: str = "none",
    residual: Tensor | None = None,
    scale: float = 1.0,
    row_count: Tensor | None = None,
    uses_float8: bool = False,
    norm: tuple[Tensor, Tensor, float] | None = None,
) -> Tensor:
    """Apply up to three layers of one shape to (B, T, K), and concatenate their channels. See `LinearCall`.

    `norm` is the weight, the bias and the epsilon of a LayerNorm that comes first. It requires `uses_float8`.
    """
    if not 1 <= len(weights) == len(biases) <= MAX_WEIGHTS:
        raise ArgumentError(
            f"weights and biases must have 1 to {MAX_WEIGHTS} items; got {len(weights)} and {len(biases)}"
        )
    absent, (gain, shift, eps) = (None,) * (MAX_WEIGHTS - len(weights)), norm or (None, None, 0.0)
    tensors = x, *weights, *absent, *biases, *absent, residual, gain, shift, row_count
    return _linear(tensors, (activation, scale, uses_float8, eps))


@register_explainable
def apply_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype, row_count: Tensor | None = None
) -> Tensor:
    """Normalize the last axis of (B, T, C), and round once to `dtype`."""
    return _layer_norm((x, weight, bias, row_count), (eps, dtype))


def _validate_linear(call: LinearCall) -> LinearCall:
    _check_rows(call.x, call.row_count)
    dtypes, device, layers = (call.x.dtype,), call.x.device, call.list_layers()
    check_tensor("weights[0]", call.weight0, ("N", call.x.shape[2]), dtypes, device)
    for index, (weight, bias) in enumerate(layers):
        check_tensor(f"weights[{index}]", weight, call.weight0.shape, dtypes, device)
        if bias is not None:
            check_tensor(f"biases[{index}]", bias, weight.shape[:1], dtypes, device)
    check_choice("activation", call.activation, LINEAR_ACTIVATIONS)
    if call.weight0.shape[0] == 0:
        raise ArgumentError(f"weights must have at least one row; got shape {tuple(call.weight0.shape)}")
    if call.activation != "none" and (call.residual is not None or call.scale != 1):
        raise ArgumentError(f"residual and scale require activation 'none'; got {call.activation!r}")
    if call.norm_weight is not None or call.norm_bias is not None:
        check_choice("uses_float8, with a norm,", call.uses_float8, (True,))
        check_tensor("norm[0]", call.norm_weight, call.x.shape[2:], dtypes, device)
        check_tensor("norm[1]", call.norm_bias, call.x.shape[2:], dtypes, device)
    if call.residual is not None:
        check_tensor("residual", call.residual, call.get_output_shape(), dtypes, device)
    return call


def _validate_layer_norm(call: LayerNormCall) -> LayerNormCall:
    _check_rows(call.x, call.row_count)
    check_tensor("weight", call.weight, call.x.shape[2:], FLOAT_DTYPES, call.x.device)
    check_tensor("bias", call.bias, call.x.shape[2:], (call.weight.dtype,), call.x.device)
    check_choice("dtype", call.dtype, FLOAT_DTYPES)
    return call


def _check_rows(x: Tensor, row_count: Tensor | None) -> None:
    check_tensor("x", x, ("B", "T", "C"), FLOAT_DTYPES)
    if x.shape[2] == 0:
        raise ArgumentError(f"x must have at least one channel; got shape {tuple(x.shape)}")
    if row_count is not None:
        check_tensor("row_count", row_count, (), (torch.int32,), x.device)


_linear = Operator(
    "linear",
    LinearCall,
    validate=_validate_linear,
    plan=plan_linear,
    fake=lambda call: call.x.new_empty(call.get_output_shape()),
    reference=reference.run_linear,
)
_layer_norm = Operator(
    "layer_norm",
    LayerNormCall,
    validate=_validate_layer_norm,
    plan=plan_layer_norm,
    fake=lambda call: call.x.new_empty(call.x.shape, dtype=call.dtype),
    reference=reference.run_layer_norm,
)
