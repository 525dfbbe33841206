"""Attention within blocks of frames, with capped scores. The op serves `accelerate` and is not public."""

import torch

from avkernels.dispatch.rowwise import plan_local_attention
from avkernels.kernels.problems.local_attention import LOCAL_ATTENTION_TENSOR_COUNT, LocalAttentionCall
from avkernels.kernels.reference import local_attention as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, ArgumentError, check_tensor


def _validate_call(call: LocalAttentionCall) -> LocalAttentionCall:
    check_tensor("query", call.query, ("B", "T", "heads", "D"), FLOAT_DTYPES)
    if call.block_size < 1 or not 0 <= call.left <= call.context_size - call.block_size:
        sizes = f"block_size={call.block_size}, left={call.left} and context_size={call.context_size}"
        raise ArgumentError(f"a context must hold its block and the frames to the left of it; got {sizes}")
    shape, mask_shape = call.query.shape, (len(call.query), call.block_count, call.block_size, call.context_size)
    shapes = shape, shape, ("P", *shape[2:]), shape[3:], (), (), mask_shape, shape[:2], *[()] * 6
    for name, tensor, expected in zip(call._fields[1:], call[1:LOCAL_ATTENTION_TENSOR_COUNT], shapes, strict=False):
        if tensor is not None:
            dtypes = (torch.bool,) if name.startswith("is_") else FLOAT_DTYPES
            check_tensor(name, tensor, expected, dtypes, call.query.device)
    if len(call.positions) > call.context_size:
        raise ArgumentError(f"positions must have at most {call.context_size} rows; got {len(call.positions)}")
    return call


# Takes the tensors and the settings of a LocalAttentionCall.
attend_locally = Operator(
    "attend_locally",
    LocalAttentionCall,
    validate=_validate_call,
    plan=plan_local_attention,
    fake=lambda call: call.query.new_empty(call.query.shape),
    reference=reference.attend_locally,
)
