"""Attention with one very wide head, as two cuBLAS GEMMs around a Triton softmax.

PyTorch's fused attention supports head dimensions up to 256, and video VAEs have 384 to 1,024. The GEMMs are then
large enough to amortise materialising the scores. Scores and sums stay in fp32.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div
from avkernels.kernels.triton.launch import launch_kernel, make_empty

MAX_SCORES = 2**26
_KEY_MULTIPLE = 8  # keeps the rows of both GEMMs 16-byte aligned
_KEYS_PER_STEP = 2048


def frame_attention(query: Tensor, key: Tensor, value: Tensor, frame_size: int) -> Tensor:
    (batch, tokens, _), key_count = query.shape, key.shape[1]
    y, frame_queries = make_empty(query), tokens * frame_size // key_count
    if key_padding := -key_count % _KEY_MULTIPLE:
        key, value = (F.pad(part, (0, 0, 0, key_padding)) for part in (key, value))
    rows = ceil_div(tokens, ceil_div(tokens * key_count, MAX_SCORES))
    clips = max(1, MAX_SCORES // (rows * key_count))
    if rows == tokens and clips >= batch:  # one block, which needs no views
        weights, sums = _compute_softmax_terms(query, key, 0, frame_queries, frame_size)
        return torch.div(_matmul_float32(weights, value), sums, out=y)
    for first_clip in range(0, batch, clips):
        for first_row in range(0, tokens, rows):
            visible_keys = ceil_div(min(first_row + rows, tokens), frame_queries) * frame_size
            block = slice(first_clip, first_clip + clips), slice(first_row, first_row + rows)
            keys = block[0], slice(visible_keys + -visible_keys % _KEY_MULTIPLE)
            weights, sums = _compute_softmax_terms(query[block], key[keys], first_row, frame_queries, frame_size)
            torch.div(_matmul_float32(weights, value[keys]), sums, out=y[block])
    return y


def _matmul_float32(a: Tensor, b: Tensor) -> Tensor:
    """Only Triton's interpreter passes tensors that are not on a GPU. float32 follows PyTorch's TF32 flag."""
    return torch.bmm(a, b, out_dtype=torch.float32) if a.is_cuda and a.dtype.itemsize == 2 else a.float() @ b.float()


def _compute_softmax_terms(
    query: Tensor, key: Tensor, first_row: int, frame_queries: int, frame_size: int
) -> tuple[Tensor, Tensor]:
    """Return the softmax's numerators and their row sums."""
    scores = _matmul_float32(query, key.mT)
    clips, rows, keys = scores.shape
    weights, sums = make_empty(scores, dtype=query.dtype), make_empty(scores, (clips, rows, 1))
    scale = math.log2(math.e) / math.sqrt(query.shape[2])
    values = rows, keys // _KEY_MULTIPLE, first_row, frame_queries, frame_size, scale, _KEYS_PER_STEP
    launch_kernel(_softmax_terms_kernel, (clips * rows,), (scores, weights, sums), values)
    return weights, sums


@triton.jit(do_not_specialize=["rows", "key_vectors", "first_row", "frame_queries", "frame_size"])
def _softmax_terms_kernel(  # type: ignore[no-untyped-def]
    scores, weights, sums, rows, key_vectors, first_row, frame_queries, frame_size, scale, BLOCK: tl.constexpr
):
    """Store exp(score - row maximum) for one row's unmasked keys, and zero for its masked keys."""
    row, keys = tl.program_id(0).to(tl.int64), key_vectors * 8
    visible_keys = ((first_row + tl.program_id(0) % rows) // frame_queries + 1) * frame_size
    running_max = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, visible_keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        score = tl.load(scores + row * keys + key, key < keys)
        running_max = tl.maximum(running_max, tl.where(key < visible_keys, score, -float("inf")))
    row_max, partial_sums = tl.max(running_max), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        score = tl.load(scores + row * keys + key, key < keys, eviction_policy="evict_first")
        weight = tl.exp2(tl.where(key < visible_keys, (score - row_max) * scale, -float("inf"))).to(
            weights.dtype.element_ty
        )
        partial_sums += weight.to(tl.float32)
        tl.store(weights + row * keys + key, weight, key < keys)
    tl.store(sums + row, tl.sum(partial_sums))
