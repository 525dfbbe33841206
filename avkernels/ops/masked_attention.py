"""Self-attention with a dense mask, and with rotary positions or none. The op serves `accelerate` and is not public."""

from collections.abc import Sequence

from torch import Tensor

from avkernels.dispatch.rowwise import plan_masked_attention
from avkernels.kernels.problems.masked_attention import MaskedAttentionCall
from avkernels.kernels.reference import masked_attention as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_tensor


def attend_with_mask(
    projected: Tensor,
    head_size: int,
    mask: Tensor | None = None,
    rotation: Sequence[Tensor | None] = (None, None),
    norm_weights: Sequence[Tensor | None] = (None, None),
    epsilons: Sequence[float] = (0.0, 0.0),
) -> Tensor:
    """See `MaskedAttentionCall`. `rotation` is its cosines and sines. The other pairs are (query, key)."""
    return _operator((projected, mask, *rotation, *norm_weights), (head_size, *map(float, epsilons)))


def _validate_call(call: MaskedAttentionCall) -> MaskedAttentionCall:
    check_tensor("projected", call.projected, ("B", "T", "C"), FLOAT_DTYPES)
    (batch, frame_count, width), size, device = call.projected.shape, call.head_size, call.projected.device
    if size < 1 or width == 0 or width % (3 * size):
        raise ArgumentError(f"projected must hold queries, keys and values of head_size={size}; got {width} channels")
    if call.mask is not None:
        check_tensor("mask", call.mask, ("B", "heads", "queries", "keys"), FLOAT_DTYPES, device)
        if any(own != 1 and own != full for own, full in zip(call.mask.shape, call.get_score_shape(), strict=True)):
            raise ArgumentError(f"mask must broadcast to {call.get_score_shape()}; got shape {tuple(call.mask.shape)}")
    if any(tensor is not None for tensor in call[2:6]):
        check_tensor("cosines", call.cosines, ("B", frame_count, size), FLOAT_DTYPES, device)
        assert call.cosines is not None
        check_tensor("sines", call.sines, call.cosines.shape, FLOAT_DTYPES, device)
        if size % 2 or (call.cosines.shape[0] != 1 and call.cosines.shape[0] != batch):
            shape = tuple(call.cosines.shape)
            raise ArgumentError(f"cosines must have 1 or {batch} utterances and an even head size; got shape {shape}")
    if call.query_weight is not None or call.key_weight is not None:
        check_tensor("query_weight", call.query_weight, (size,), FLOAT_DTYPES, device)
        assert call.query_weight is not None
        check_tensor("key_weight", call.key_weight, (size,), (call.query_weight.dtype,), device)
    return call


_operator = Operator(
    "attend_with_mask",
    MaskedAttentionCall,
    validate=_validate_call,
    plan=plan_masked_attention,
    fake=lambda call: call.projected.new_empty(call.get_output_shape()),
    reference=reference.attend_with_mask,
)
