"""The strided convolutions in front of a FastConformer. They serve `accelerate` and are not public."""

import torch
from torch import Tensor

from avkernels.dispatch.explain import register_explainable
from avkernels.dispatch.subsampling import plan_subsampling
from avkernels.kernels.problems.subsampling import SubsamplingCall
from avkernels.kernels.reference import subsampling as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_choice, check_tensor


@register_explainable
def subsample_frames(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    first_weight: Tensor | None = None,
    first_bias: Tensor | None = None,
    lengths: Tensor | None = None,
    padding: int = 1,
    activation: str = "relu",
) -> Tensor:
    """See `SubsamplingCall`."""
    return _operator((x, weight, bias, first_weight, first_bias, lengths), (padding, activation))


def _validate_arguments(call: SubsamplingCall) -> SubsamplingCall:
    check_tensor("x", call.x, ("B", "T", "F", "C" if call.first_weight is None else 1), FLOAT_DTYPES)
    dtypes, device = (call.x.dtype,), call.x.device
    check_tensor(
        "weight", call.weight, (call.x.shape[3] if call.first_weight is None else "C", 1, 3, 3), dtypes, device
    )
    check_tensor("bias", call.bias, call.weight.shape[:1], dtypes, device)
    if call.first_weight is not None:
        check_tensor("first_weight", call.first_weight, call.weight.shape, dtypes, device)
        check_tensor("first_bias", call.first_bias, call.bias.shape, dtypes, device)
    if call.lengths is not None:
        check_tensor("lengths", call.lengths, call.x.shape[:1], (torch.int64, torch.int32), device)
    check_choice("padding", call.padding, (1, 2))
    check_choice("activation", call.activation, ("relu", "silu"))
    if call.x.numel() == 0 or call.weight.numel() == 0:
        raise ArgumentError(
            f"x and weight must not be empty; got shapes {tuple(call.x.shape)} and {tuple(call.weight.shape)}"
        )
    return call


_operator = Operator(
    "subsample_frames",
    SubsamplingCall,
    validate=_validate_arguments,
    plan=plan_subsampling,
    fake=lambda call: call.x.new_empty(call.get_output_shape()),
    reference=reference.subsample_frames,
)
