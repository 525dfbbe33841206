"""The position term of Shaw's attention within blocks of frames. The op serves `accelerate` and is not public."""

import torch

from avkernels.dispatch.rowwise import plan_distance_scores
from avkernels.kernels.problems.distance_scores import DistanceScoresCall
from avkernels.kernels.reference import distance_scores as reference
from avkernels.ops.operator import Operator
from avkernels.ops.validation import FLOAT_DTYPES, check_tensor


def _validate_call(call: DistanceScoresCall) -> DistanceScoresCall:
    check_tensor("query", call.query, ("blocks", "C", "heads", "D"), FLOAT_DTYPES)
    shape, device = call.query.shape, call.query.device
    check_tensor("table", call.table, ("P", shape[3]), (call.query.dtype,), device)
    check_tensor("rows", call.rows, (shape[1], shape[1]), (torch.int64, torch.int32), device)
    if call.is_padding is not None:
        check_tensor("is_padding", call.is_padding, shape[:2], (torch.bool,), device)
    return call


# Takes the tensors of a DistanceScoresCall.
score_distances = Operator(
    "score_distances",
    DistanceScoresCall,
    validate=_validate_call,
    plan=plan_distance_scores,
    fake=lambda call: call.query.new_empty(call.get_output_shape()),
    reference=reference.score_distances,
)
