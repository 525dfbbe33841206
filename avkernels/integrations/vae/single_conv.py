"""One convolution as one op call, in a model whose blocks run their original code."""

from typing import Any

from torch import Tensor

from avkernels.integrations.registry import Context
from avkernels.integrations.vae.layers import Weights, convert_weights, needs_direct_conv, sum_time_taps
from avkernels.integrations.vae.precision import select_precision
from avkernels.nn.layer_check import get_tensor
from avkernels.ops.conv3d import causal_conv3d
from avkernels.ops.validation import ArgumentError


def run_conv(
    context: Context,
    conv: Any,
    x: Tensor,
    cache: Tensor | None = None,
    weights: Weights | None = None,
    time_pad: str = "replicate",
    **options: Any,
) -> Any:
    """Return `x` convolved with `weights`, by default those of `conv`, or NotImplemented."""
    weights = weights or (get_tensor(conv, "weight"), get_tensor(conv, "bias"))
    context = context._replace(tensors=[tensor for tensor in weights if tensor is not None])
    precision = select_precision(context, conv, x, (cache,))
    if precision is None:
        return NotImplemented
    cache = None if cache is None else cache.to(precision.compute)
    weights = convert_weights(weights, x.device, precision.compute)
    if x.shape[2] == 1 and weights[0].shape[2] == 3 and time_pad == "replicate" and cache is None:
        weights = sum_time_taps(weights)
    if needs_direct_conv(precision.compute):
        options["algorithm"] = "direct"
    try:
        with precision.set_autocast(x, False):
            y = causal_conv3d(x.to(precision.compute), *weights, cache=cache, time_pad=time_pad, **options)
    except ArgumentError:
        return NotImplemented
    return y.to(precision.result)
