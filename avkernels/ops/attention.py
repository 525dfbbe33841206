"""Self-attention with relative positions, as in Transformer-XL and the Conformer."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.attention import plan_attention
from avkernels.dispatch.explain import register_explainable
from avkernels.kernels.problems.attention import UNLIMITED, AttentionCall
from avkernels.kernels.reference import attention as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, ArgumentTypeError, apply_autocast, check_tensor


@register_explainable
def relative_position_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    *,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    lengths: Tensor | None = None,
    key_mask: Tensor | None = None,
    context: tuple[int | None, int | None] | None = None,
    chunk_size: int = 1,
    center: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """softmax(scores) @ value, as a contiguous (B, T, heads, D) tensor.

    The score of query i and key j is
    `((query[i] + content_bias) · key[j] + (query[i] + position_bias) · positions[center + j - i]) * scale`.

    Args:
        query, key, value: (B, T, heads, D), with any strides.
        positions: (2T - 1, heads, D), or (P, heads, D) with `center`.
        content_bias, position_bias: (heads, D).
        lengths: (B,) integers. Frames from an utterance's length on are not attended to, and their output is zero.
        key_mask: (B, T) booleans, False on keys that no query attends to. Their values must be finite. A query
            that sees no key gives zeros.
        context, chunk_size: with (left, right), a query sees its own chunk of `chunk_size` frames, `left` chunks before
            it and `right` chunks after it. None is unlimited.
        center: the row of `positions` for distance 0, by default T - 1. Distances past the table use its end rows.
        scale: by default 1 / sqrt(D).
    """
    if context is not None and not (isinstance(context, tuple | list) and len(context) == 2):
        raise ArgumentError(f"context must be a pair (left, right); got {context!r}")
    tensors = query, key, value, positions, content_bias, position_bias, lengths, key_mask, None, None
    return run_attention(tensors, (None, *(context or (None, None)), chunk_size, center, scale))


def _parse_arguments(*values: Any) -> AttentionCall:
    *tensors, frame_count, left, right, chunk_size, center, scale = values
    query, positions = tensors[0], tensors[3]
    check_tensor("query", query, ("B", "T", "heads", "D"), FLOAT_DTYPES)
    frame_count, (head_count, head_size) = frame_count or query.shape[1], query.shape[2:]
    if head_size == 0:
        raise ArgumentError(f"query must have a head size of at least 1; got shape {tuple(query.shape)}")
    row_count = 2 * frame_count - 1 if center is None and frame_count > 0 else "P"
    check_tensor("positions", positions, (row_count, head_count, head_size), FLOAT_DTYPES, query.device)
    if center is not None and _parse_integer("center", center, 0) >= positions.shape[0]:
        raise ArgumentError(f"center must be a row of positions, below {positions.shape[0]}; got {center}")
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, float | numbers.Real)):
        raise ArgumentTypeError(f"scale must be a number; got {scale!r}")
    if scale is not None and not 0 < float(scale) < math.inf:
        raise ArgumentError(f"scale must be positive and finite; got {scale}")
    settings = (
        frame_count,
        UNLIMITED if left is None else _parse_integer("context[0]", left, 0),
        UNLIMITED if right is None else _parse_integer("context[1]", right, 0),
        _parse_integer("chunk_size", chunk_size, 1),
        frame_count - 1 if center is None else _parse_integer("center", center, 0),
        head_size**-0.5 if scale is None else float(scale),
    )
    return AttentionCall._make((*tensors, *settings))


def _parse_integer(name: str, value: Any, minimum: int) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer; got {value!r}")
    if value < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}; got {value}")
    return value if isinstance(value, int | torch.SymInt) else int(value)


def _validate_arguments(call: AttentionCall) -> AttentionCall:
    call = AttentionCall._make((*apply_autocast(call.query.device.type, *call[:6]), *call[6:]))
    shape, dtypes, device = call.query.shape, (call.query.dtype,), call.query.device
    check_tensor("key", call.key, shape, dtypes, device)
    check_tensor("value", call.value, shape, dtypes, device)
    check_tensor("positions", call.positions, ("P", *shape[2:]), dtypes, device)
    for name, bias in (("content_bias", call.content_bias), ("position_bias", call.position_bias)):
        if bias is not None:
            check_tensor(name, bias, shape[2:], dtypes, device)
    if call.offsets is not None:
        check_tensor("query", call.query, (1, "R", "heads", "D"), dtypes)
        check_tensor("offsets", call.offsets, ("B + 1",), (torch.int32,), device)
    if call.lengths is not None:
        check_tensor("lengths", call.lengths, (call.batch,), (torch.int64, torch.int32), device)
    if call.key_mask is not None:
        check_tensor("key_mask", call.key_mask, shape[:2], (torch.bool,), device)
    if call.padding_weights is not None:
        check_tensor("padding_weights", call.padding_weights, shape[:2], (torch.float32,), device)
    return call


# Takes the tensors and the settings of an AttentionCall, with None for a default. `accelerate` also packs utterances.
run_attention = Operator(
    "relative_position_attention",
    AttentionCall,
    parse=_parse_arguments,
    validate=_validate_arguments,
    plan=plan_attention,
    fake=lambda call: call.query.new_empty(call.query.shape),
    reference=reference.relative_position_attention,
    typed=True,
)
