"""The staged Conformer module in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.conformer_stages import GRAD_NAMES, StagedCall, split_grad_call
from avkernels.kernels.reference import conformer as stages


def run_forward(call: StagedCall) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the output, the GLU's input, the convolution's output, and the batch statistics if there are any.

    On a GPU the products keep the dtype of the matrices, since this path replaces eager code there.
    """
    x, dtype, taps = call.x, call.w1.dtype, call.dw.shape[-1]
    wide = torch.promote_types(x.dtype, torch.float32)
    product_dtype, statistics = dtype if x.is_cuda else wide, None
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        h = stages.apply_norm(x.to(wide), call.pre_norm, call.ln_w, call.ln_b, call.eps)
        projected = stages.apply_linear(_apply_limits(h, call.limits, 0).to(product_dtype), call.w1, call.b1)
        h = _apply_limits(projected, call.limits, 1)
        h = F.glu(h) if call.gate == "sigmoid" else h.chunk(2, -1)[0] * F.silu(h.chunk(2, -1)[1])
        h = F.pad(stages.mask_padding_frames(h, None, call.mask), (0, 0, call.left, taps - 1 - call.left))
        bias = call.dw_bias * 0 if call.mid_norm == "batch" and call.dw_bias is not None else call.dw_bias
        convolved = stages.add_bias(stages.apply_depthwise_conv(h, call.dw.flatten(1).to(h.dtype)), bias)
        h, mean, variance = convolved.to(wide), call.bn_mean, call.bn_var
        if call.mid_norm == "batch":
            (variance, mean), rows = torch.var_mean(h, (0, 1), correction=0), x.shape[0] * x.shape[1]
            averaged = stages.add_bias(mean, call.dw_bias), variance * (rows / (rows - 1))
            statistics = torch.stack([mean, variance, *averaged]).detach()
        if mean is not None and variance is not None:
            h = (h - mean.to(wide)) * torch.rsqrt(variance.to(wide) + call.mid_eps)
        h = stages.apply_norm(h, call.mid_norm, call.bn_w, call.bn_b, call.mid_eps)
        h = _apply_limits(stages.apply_activation(h, call.activation), call.limits, 2)
        h = stages.apply_linear(h.to(product_dtype), call.w2, call.b2)
        h = h if call.keep_mask is None else h * call.keep_mask.mT * call.keep_scale
        y = (h + x if call.residual else h).to(call.output_dtype).contiguous()
    return y, projected.detach().to(dtype).contiguous(), convolved.detach().to(dtype).contiguous(), statistics


def run_backward(grad_call: Any) -> tuple[Tensor | None, ...]:
    """Return the gradients in GRAD_NAMES of a StagedGradCall, with None for those that it does not name."""
    call, grad, _, _, _, names = split_grad_call(grad_call)
    inputs = {name: getattr(call, name) for name in sorted(names)}
    (grads,) = torch.func.vjp(lambda values: run_forward(call._replace(**values))[0], inputs)[1](grad)
    return tuple(
        [grads[name].clone(memory_format=torch.contiguous_format) if name in names else None for name in GRAD_NAMES]
    )


def _apply_limits(h: Tensor, limits: Tensor | None, pair: int) -> Tensor:
    return h if limits is None else h.clamp(limits[2 * pair], limits[2 * pair + 1])
