"""Convert a host's attention mask once, for all the layers that replay the first."""

import math

import torch
from torch import Tensor

_ROW_ALIGNMENT = 16  # elements. Triton loads vectors from rows whose stride is a multiple of this


def make_score_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the terms that `mask` adds to the scores, in aligned rows. A boolean one is False on hidden keys."""
    key_count = mask.shape[-1]
    rows = mask.new_zeros(*mask.shape[:-1], key_count + -key_count % _ROW_ALIGNMENT, dtype=dtype)[..., :key_count]
    return rows.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else rows.copy_(mask)
