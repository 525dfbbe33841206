"""Linear layers and LayerNorm in differentiable PyTorch. 16-bit inputs are computed in float32."""

import torch
from torch import Tensor

from avkernels.kernels.problems.linear import FLOAT8_MAX, MIN_ROW_MAGNITUDE, LayerNormCall, LinearCall
from avkernels.kernels.reference.conformer import apply_activation, apply_linear, apply_norm


def run_linear(call: LinearCall) -> Tensor:
    x = call.x.to(torch.promote_types(call.x.dtype, torch.float32))
    layers = call.list_layers()
    if call.norm_weight is not None and call.norm_bias is not None:
        x, shift = apply_norm(x, "layer", call.norm_weight, None, call.eps), call.norm_bias.to(x.dtype)
        layers = [(weight, apply_linear(shift, weight, bias)) for weight, bias in layers]
    if call.uses_float8:
        x, layers = _round_to_float8(x), [(_round_to_float8(weight.to(x.dtype)), bias) for weight, bias in layers]
    y = torch.cat([apply_linear(x, weight, bias) for weight, bias in layers], dim=2)
    y = apply_activation(y, call.activation) * call.scale
    return (y if call.residual is None else y + call.residual).to(call.x.dtype).contiguous()


def _round_to_float8(rows: Tensor) -> Tensor:
    """The derivative is that of the identity."""
    values = rows.detach()
    factor = values.new_full((), FLOAT8_MAX) / values.abs().amax(-1, keepdim=True).clamp_min(MIN_ROW_MAGNITUDE)
    rounded = (values * factor).to(torch.float8_e4m3fn).to(rows.dtype) / factor
    return rounded + (rows - values)


def run_layer_norm(call: LayerNormCall) -> Tensor:
    x = call.x.to(torch.promote_types(call.x.dtype, torch.float32))
    return apply_norm(x, "layer", call.weight, call.bias, call.eps).to(call.dtype).contiguous()
