"""Layers of video VAEs that PyTorch runs slowly. They serve `accelerate` and are not public."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from avkernels.dispatch.backend import BackendSelection, Gpu
from avkernels.dispatch.plan import Plan
from avkernels.dispatch.vae_layers import plan_frame_attention, plan_spread_channels, plan_temporal_attention
from avkernels.kernels.problems.tensor import get_layout
from avkernels.kernels.reference import vae_layers as reference
from avkernels.kernels.reference.gradients import compute_attention_grads
from avkernels.ops.operator import Backward, Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_tensor


class AttentionArguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    frame_size: int


class AttentionBackwardArguments(NamedTuple):
    dy: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    frame_size: int


class TemporalAttentionArguments(NamedTuple):
    qkv: Tensor
    heads: int
    min_norm: float


class SpreadArguments(NamedTuple):
    x: Tensor
    channels: int
    frames: int


def frame_attention(query: Tensor, key: Tensor, value: Tensor, frame_size: int) -> Tensor:
    """Block-causal attention on (B, tokens, C): a frame of `frame_size` tokens attends to itself and earlier frames.

    `query` may have fewer tokens than `key`, the same number in each frame.
    """
    return _attention((query, key, value), (frame_size,))


def temporal_attention(qkv: Tensor, heads: int, min_norm: float) -> Tensor:
    """Causal attention over the frames of each pixel, from (B, T, pixels, 3 * C) to (B, T, pixels, C).

    Each head's query and key is divided by its length, or by `min_norm` if that is larger.
    """
    return _temporal_attention((qkv,), (heads, min_norm))


def spread_channels(x: Tensor, channels: int, frames: int) -> Tensor:
    """Expand each voxel of (B, T, H, W, C) to a block of `frames` x 2 x 2 voxels with `channels` channels.

    Its values are repeated until there are enough, and each run of them is one channel of the block.
    """
    return _spread((x,), (channels, frames))


def _validate_temporal_attention(arguments: TemporalAttentionArguments) -> TemporalAttentionArguments:
    qkv, heads, _ = arguments
    check_tensor("qkv", qkv, ("B", "T", "pixels", "3 * C"), FLOAT_DTYPES)
    if heads < 1 or qkv.shape[3] == 0 or qkv.shape[3] % (3 * heads):
        raise ArgumentError(f"qkv must have a positive multiple of 3 * heads={3 * heads} channels; got {qkv.shape[3]}")
    return arguments


def _make_fake_spread_output(arguments: SpreadArguments) -> Tensor:
    x, channels, frames = arguments
    return x.new_empty((x.shape[0], frames * x.shape[1], 2 * x.shape[2], 2 * x.shape[3], channels))


def _plan_attention_backward(arguments: AttentionBackwardArguments, gpu: Gpu | None) -> Plan:
    launcher = partial(compute_attention_grads, frame_size=arguments.frame_size)
    return Plan(
        BackendSelection("torch", "the op has no Hopper kernel; its gradients are matrix products"), lambda: launcher
    )


def _compute_attention_grads(arguments: AttentionArguments, saved: Any, grad_outputs: Any, names: Any) -> Any:
    grads = _attention_backward((grad_outputs[0].contiguous(), *arguments[:3]), arguments[3:])
    return {name: grad for name, grad in zip(arguments._fields, grads, strict=False) if name in names}


_attention_backward = Operator(
    "frame_attention_backward",
    AttentionBackwardArguments,
    plan=_plan_attention_backward,
    fake=lambda arguments: tuple(each.new_empty(each.shape) for each in arguments[1:4]),
    reference=lambda arguments: compute_attention_grads(*arguments),
    output_count=3,
)
_attention = Operator(
    "frame_attention",
    AttentionArguments,
    plan=lambda arguments, gpu: plan_frame_attention(arguments.query.dtype, arguments.frame_size, gpu),
    fake=lambda arguments: arguments.query.new_empty(arguments.query.shape),
    reference=lambda arguments: reference.frame_attention(*arguments),
    backward=Backward(_compute_attention_grads),
)
_temporal_attention = Operator(
    "temporal_attention",
    TemporalAttentionArguments,
    validate=_validate_temporal_attention,
    plan=lambda arguments, gpu: plan_temporal_attention(get_layout(arguments.qkv), *arguments[1:], gpu),
    fake=lambda arguments: arguments.qkv.new_empty((*arguments.qkv.shape[:3], arguments.qkv.shape[3] // 3)),
    reference=lambda arguments: reference.temporal_attention(*arguments),
)
_spread = Operator(
    "spread_channels",
    SpreadArguments,
    plan=lambda arguments, gpu: plan_spread_channels(
        get_layout(arguments.x), arguments.channels, arguments.frames, gpu
    ),
    fake=_make_fake_spread_output,
    reference=lambda arguments: reference.spread_channels(*arguments),
)
