"""The layers of DC-AE's EfficientViT blocks, a convolution along time, and a pooled shortcut.

Their channels are the last axis. They serve `accelerate` and are not public.
"""

from typing import Any, NamedTuple

from torch import Tensor

from avkernels.dispatch.vae_blocks import plan_add_pooled, plan_depthwise_conv, plan_linear_attention, plan_time_conv
from avkernels.kernels.reference import vae_blocks as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_tensor


class DepthwiseArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    input_bias: Tensor | None
    is_gated: bool

    def get_output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:3], self.x.shape[3] // (2 if self.is_gated else 1)


class LinearAttentionArguments(NamedTuple):
    x: Tensor
    projection: Tensor | None
    head_size: int
    eps: float

    def get_output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:2], self.x.shape[2] // 3


class TimeConvArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    padding: int
    stride: int

    def get_output_shape(self) -> tuple[int, ...]:
        (batch, frames, pixels, _), (channels, _, depth) = self.x.shape, self.weight.shape
        return batch, (frames + self.padding - depth) // self.stride + 1, pixels, channels


class PooledArguments(NamedTuple):
    x: Tensor
    shortcut: Tensor

    def get_output_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, input_bias: Tensor | None = None, is_gated: bool = False
) -> Tensor:
    """Convolve each channel of `x + input_bias`, (B, H, W, C), with its (1, K, K) filter and zero padding.

    If `is_gated`, SiLU precedes the convolution, and the result is its first half times the SiLU of its second half.
    """
    return _depthwise((x, weight, bias, input_bias), (is_gated,))


def linear_attention(x: Tensor, projection: Tensor | None, head_size: int, eps: float) -> Tensor:
    """Attention with the scores `relu(query) @ relu(key).T`, each row divided by its sum plus `eps`.

    `x` is (B, tokens, heads * 3 * head_size): each head's query, key and value. `projection` is the (C, head_size)
    weight of a grouped linear layer that comes first.
    """
    return _attention((x, projection), (head_size, float(eps)))


def time_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, padding: int, stride: int = 1
) -> Tensor:
    """Convolve (B, T, pixels, Cin) along T with (Cout, Cin, K), after `padding` copies of the first frame."""
    return _time_conv((x, weight, bias, residual), (padding, stride))


def add_pooled(x: Tensor, shortcut: Tensor) -> Tensor:
    """Add to (B, H, W, C) the pixel unshuffle of (B, 2H, 2W, channels), averaged over runs of its channels."""
    return _add_pooled((x, shortcut))


def _check_optional(name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor is not None:
        check_tensor(name, tensor, shape, (x.dtype,), x.device)


def _validate_depthwise(arguments: DepthwiseArguments) -> DepthwiseArguments:
    x, weight, bias, input_bias, is_gated = arguments
    check_tensor("x", x, ("B", "H", "W", "C"), FLOAT_DTYPES)
    check_tensor("weight", weight, (x.shape[3], 1, "K", "K"), (x.dtype,), x.device)
    if weight.shape[2] != weight.shape[3] or weight.shape[2] % 2 == 0:
        raise ArgumentError(f"weight must have square filters of an odd size; got shape {tuple(weight.shape)}")
    if is_gated and x.shape[3] % 2:
        raise ArgumentError(f"is_gated requires an even C; got C = {x.shape[3]}")
    _check_optional("bias", bias, x.shape[3:], x)
    _check_optional("input_bias", input_bias, x.shape[3:], x)
    return arguments


def _validate_attention(arguments: LinearAttentionArguments) -> LinearAttentionArguments:
    x, projection, head_size, _ = arguments
    check_tensor("x", x, ("B", "tokens", "C"), FLOAT_DTYPES)
    if head_size < 1 or x.shape[2] % (3 * head_size):
        raise ArgumentError(f"C must be a multiple of 3 * head_size; got C = {x.shape[2]} and head_size = {head_size}")
    _check_optional("projection", projection, (x.shape[2], head_size), x)
    return arguments


def _validate_time_conv(arguments: TimeConvArguments) -> TimeConvArguments:
    x, weight, bias, residual, padding, stride = arguments
    check_tensor("x", x, ("B", "T", "pixels", "Cin"), FLOAT_DTYPES)
    check_tensor("weight", weight, ("Cout", x.shape[3], "K"), (x.dtype,), x.device)
    if padding < 0 or stride < 1:
        raise ArgumentError(f"padding must be at least 0 and stride at least 1; got {padding} and {stride}")
    if x.shape[1] < (min_frames := max(1, weight.shape[2] - padding)):
        raise ArgumentError(f"x must have at least {min_frames} frames; got shape {tuple(x.shape)}")
    _check_optional("bias", bias, weight.shape[:1], x)
    _check_optional("residual", residual, arguments.get_output_shape(), x)
    return arguments


def _validate_pooled(arguments: PooledArguments) -> PooledArguments:
    x, shortcut = arguments
    check_tensor("x", x, ("B", "H", "W", "C"), FLOAT_DTYPES)
    check_tensor("shortcut", shortcut, (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], "C"), (x.dtype,), x.device)
    if 0 in (x.shape[3], shortcut.shape[3]) or 4 * shortcut.shape[3] % x.shape[3]:
        raise ArgumentError(f"the {x.shape[3]} channels of x must divide 4 times the {shortcut.shape[3]} of shortcut")
    return arguments


def _make_fake_output(arguments: Any) -> Tensor:
    return arguments.x.new_empty(arguments.get_output_shape())


_depthwise = Operator(
    "depthwise_conv",
    DepthwiseArguments,
    validate=_validate_depthwise,
    plan=plan_depthwise_conv,
    fake=_make_fake_output,
    reference=lambda arguments: reference.depthwise_conv(*arguments),
)
_attention = Operator(
    "linear_attention",
    LinearAttentionArguments,
    validate=_validate_attention,
    plan=plan_linear_attention,
    fake=_make_fake_output,
    reference=lambda arguments: reference.linear_attention(*arguments),
)
_time_conv = Operator(
    "time_conv",
    TimeConvArguments,
    validate=_validate_time_conv,
    plan=plan_time_conv,
    fake=_make_fake_output,
    reference=lambda arguments: reference.time_conv(*arguments),
)
_add_pooled = Operator(
    "add_pooled",
    PooledArguments,
    validate=_validate_pooled,
    plan=plan_add_pooled,
    fake=_make_fake_output,
    reference=lambda arguments: reference.add_pooled(*arguments),
)
