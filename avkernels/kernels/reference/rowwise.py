"""The steps of a RowwiseCall in differentiable PyTorch. 16-bit inputs are computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.rowwise import RowwiseCall
from avkernels.kernels.reference.conformer import apply_activation, apply_norm


def transform_rows(call: RowwiseCall) -> Tensor:
    h = apply_limits(call.x.to(torch.promote_types(call.x.dtype, torch.float32)), call.input_min, call.input_max)
    if call.gate != "none":
        value, gate = h.chunk(2, dim=2)
        h = value * apply_activation(gate, call.gate)
    if call.taps is not None:
        padded = F.pad(h, (0, 0, len(call.taps) - 1, 0))
        h = sum((padded[:, tap:][:, : h.shape[1]] * factors for tap, factors in enumerate(call.taps)), h.new_zeros(()))
    if call.magnitude_limit is not None:
        h = h.clamp(-call.magnitude_limit, call.magnitude_limit)
    norm_kind = "none" if call.weight is None else "layer" if call.is_centred else "rms"
    h = apply_norm(h.clamp(-call.max_magnitude, call.max_magnitude), norm_kind, call.weight, call.bias, call.eps)
    h = apply_limits(apply_activation(h, call.activation), call.output_min, call.output_max) * call.scale
    return (h if call.residual is None else h + call.residual).to(call.dtype).contiguous()


def apply_limits(h: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    return h if low is None and high is None else h.clamp(low, high)
