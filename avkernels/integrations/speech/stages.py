"""The norms and linear layers of a fused call, in the precision that the call asks for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import get_forced_backend, has_speech_kernels
from avkernels.dispatch.linear import is_float8_width
from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.patch import get_requested_dtype
from avkernels.integrations.registry import Context
from avkernels.kernels.reference.conformer import apply_activation
from avkernels.kernels.torch_compat import is_autocast_enabled
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import get_tensor
from avkernels.ops.linear import apply_layer_norm, apply_linear
from avkernels.ops.validation import get_autocast_dtype


def get_16_bit_dtype(requested: torch.dtype | None, x: Tensor) -> torch.dtype | None:
    """Return the `dtype` argument of `accelerate` as it applies to the products that are not float8."""
    if requested != torch.float8_e4m3fn:
        return requested
    return torch.bfloat16 if get_autocast_dtype(x).itemsize > 2 else None


def get_product_dtype(context: Context, x: Tensor) -> torch.dtype:
    return get_16_bit_dtype(context.dtype, x) or get_autocast_dtype(x)


def accepts_inference_call(module: Any, /, *args: Any, **kwargs: Any) -> bool:
    """The `accepts` of a Method. The ops' PyTorch path is slower than the original code, so it must be forced."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    inputs = [tensor for tensor in tensors if tensor.is_floating_point()]
    if not inputs or not accepts_tensors(inputs[0], *tensors) or inputs[0].numel() == 0:
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return False
    dtype = get_16_bit_dtype(get_requested_dtype(module), inputs[0])
    has_kernels = call_untraced(has_speech_kernels, inputs[0].device, dtype or get_autocast_dtype(inputs[0]))
    return has_kernels or call_untraced(get_forced_backend) is not None


def may_need_gradients(context: Context) -> bool:
    """PyTorch's backward is faster than that of the ops."""
    if not torch.is_grad_enabled():
        return False
    blocks = [block for block in context.fallback_blocks if isinstance(block, torch.nn.Module)]
    weights = [*context.tensors, *[weight for block in blocks for weight in block.parameters()]]
    return any(weight.requires_grad for weight in weights)


def get_taps(depthwise: Any) -> Tensor:
    """Return the weight of a depthwise Conv1d as the `taps` of `transform_rows`."""
    return get_tensor(depthwise, "weight")[:, 0].T


def make_stages(context: Context, x: Tensor) -> "Stages":
    uses_float8, context = (
        context.dtype == torch.float8_e4m3fn,
        context._replace(dtype=get_16_bit_dtype(context.dtype, x)),
    )
    has_float32_norms = x.is_cuda and torch.is_autocast_enabled("cuda")
    stream_dtype = torch.promote_types(x.dtype, torch.float32) if has_float32_norms else x.dtype
    casts_weights = context.dtype is not None or is_autocast_enabled()
    return Stages(context, context.dtype or get_autocast_dtype(x), stream_dtype, casts_weights, uses_float8)


class Stages(NamedTuple):
    """Products take `dtype`. The residual stream keeps `stream_dtype`, which is float32 under autocast on a GPU."""

    context: Context
    dtype: torch.dtype
    stream_dtype: torch.dtype
    casts_weights: bool
    uses_float8: bool
    row_count: Tensor | None = None

    def limit_rows(self, row_count: Tensor | None) -> "Stages":
        return self if row_count is self.row_count else Stages(*self[:-1], row_count)

    def can_record(self, x: Tensor) -> bool:
        return not (torch.compiler.is_compiling() or self.casts_weights or x.is_meta)

    def cast_stream(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.stream_dtype else x.to(self.stream_dtype)

    def cast_weight(self, weight: Any) -> Any:
        return weight.to(self.dtype) if self.casts_weights and weight is not None else weight

    def run_norm(self, norm: Any, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The result has `dtype`, by default that of the products."""
        weight, bias = get_tensor(norm, "weight"), get_tensor(norm, "bias")
        return apply_layer_norm(x, weight, bias, norm.eps, dtype or self.dtype, self.row_count)

    def run_expansion(self, layers: Sequence[Any], norm: Any, x: Tensor, activation: str = "none") -> Tensor:
        """A LayerNorm, or None, and then `run_linear`. Only these products take float8, which limits its error."""
        if not self.uses_float8 or self._has_fallback_block(layers) or not is_float8_width(x.shape[2]):
            return self.run_linear(layers, x if norm is None else self.run_norm(norm, x), activation)
        terms = norm and (*[get_tensor(norm, name).to(self.dtype) for name in ("weight", "bias")], norm.eps)
        arguments = self._list_operands(layers, x)
        return apply_linear(*arguments, activation=activation, row_count=self.row_count, uses_float8=True, norm=terms)

    def run_linear(
        self,
        layers: Sequence[Any],
        x: Tensor,
        activation: str = "none",
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """Like `apply_linear`. The layers are called if one of them has a hook or an adapter."""
        if self._has_fallback_block(layers):
            y = torch.cat([layer(x.to(self.stream_dtype)) for layer in layers], dim=2)
            y = apply_activation(y, activation).to(self.dtype)
            return y if residual is None else torch.add(residual, y, alpha=scale)
        arguments = self._list_operands(layers, x)
        if residual is not None and residual.dtype != self.dtype:
            return torch.add(residual, apply_linear(*arguments, row_count=self.row_count), alpha=scale)
        return apply_linear(*arguments, activation=activation, residual=residual, scale=scale, row_count=self.row_count)

    def _has_fallback_block(self, layers: Sequence[Any]) -> bool:
        return bool(self.context.fallback_blocks) and any(map(self.context.is_fallback_block, layers))

    def _list_operands(self, layers: Sequence[Any], x: Tensor) -> tuple[Tensor, list[Any], list[Any]]:
        weights, biases = ([get_tensor(layer, name) for layer in layers] for name in ("weight", "bias"))
        weights = weights if weights[0].dim() == 2 else [weight.flatten(1) for weight in weights]  # of convs
        if self.casts_weights:
            return x.to(self.dtype), [*map(self.cast_weight, weights)], [*map(self.cast_weight, biases)]
        return x, weights, biases
