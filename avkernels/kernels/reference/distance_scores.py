"""A DistanceScoresCall in differentiable PyTorch. 16-bit inputs are computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.kernels.problems.distance_scores import DistanceScoresCall


def score_distances(call: DistanceScoresCall) -> Tensor:
    dtype = torch.promote_types(call.query.dtype, torch.float32)
    factors = F.embedding(call.rows, call.table.to(dtype) * call.table.shape[1] ** -0.5)
    scores = torch.einsum("bihd,ijd->bhij", call.query.to(dtype), factors).to(call.query.dtype)
    if call.is_padding is not None:
        scores = scores.masked_fill(call.is_padding[:, None, None], torch.finfo(scores.dtype).min)
    return scores.contiguous()
