"""ReLU linear attention on contiguous (B, tokens, heads * 3 * D) tensors.

One kernel sums `key.T @ value` and the keys over a fixed partition of the tokens. PyTorch adds the partial sums, and a
second kernel applies them to the queries. Products with a float32 operand take three TF32 products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from avkernels.kernels.integers import ceil_div, round_up_to_power_of_2
from avkernels.kernels.recording import call_step
from avkernels.kernels.triton.launch import launch_kernel, make_empty

_BLOCK_TOKENS, _PARTITION_TOKENS = 64, 256


def linear_attention(y: Tensor, x: Tensor, projection: Tensor | None, head_size: int, eps: float) -> None:
    (batch, tokens, channels), block = y.shape, max(32, round_up_to_power_of_2(head_size))
    heads, partitions = channels // head_size, ceil_div(tokens, _PARTITION_TOKENS)
    partial_sums = make_empty(x, (batch, partitions, heads, block + 1, block), torch.float32)
    grid, sizes = (batch * partitions * heads,), (heads, head_size, block, _BLOCK_TOKENS, _PARTITION_TOKENS)
    launch_kernel(_sum_keys_kernel, grid, (partial_sums, x, projection), (tokens, *sizes), num_stages=2)
    sums = call_step(lambda terms: terms.sum(1), partial_sums)
    launch_kernel(_attend_kernel, grid, (y, x, projection, sums), (eps, tokens, *sizes), num_stages=2)


@triton.jit
def _locate_partition(tokens, HEADS: tl.constexpr, PARTITION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the image, the head and the first token."""
    index, partitions = tl.program_id(0) // HEADS, tl.cdiv(tokens, PARTITION)
    return (index // partitions).to(tl.int64), tl.program_id(0) % HEADS, index % partitions * PARTITION


@triton.jit
def _load_group(x, projection, token, tokens, group, C: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the projected channels from `group * D` on, with zeros past the last token and channel."""
    channel = tl.arange(0, BLOCK_D)
    offsets = token.to(tl.int64)[:, None] * C + group * D + channel[None, :]
    values = tl.load(x + offsets, (token < tokens)[:, None] & (channel < D)[None, :], 0)
    if projection is not None:
        offsets = (group * D + channel[None, :]) * D + channel[:, None]
        weights = tl.load(projection + offsets, (channel < D)[:, None] & (channel < D)[None, :], 0)
        values = tl.dot(values, weights, input_precision="tf32x3").to(values.dtype)
    return values


@triton.jit
def _apply_relu(x):  # type: ignore[no-untyped-def]
    return tl.where(x < 0, 0, x).to(x.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _sum_keys_kernel(  # type: ignore[no-untyped-def]
    sums, x, projection, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, PARTITION: tl.constexpr,
):  # fmt: skip
    image, head, first_token = _locate_partition(tokens, HEADS, PARTITION)
    x += image * tokens * (3 * HEADS * D)
    products, keys = tl.zeros((BLOCK_D, BLOCK_D), tl.float32), tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for start in range(0, PARTITION, BLOCK):
        token = first_token + start + tl.arange(0, BLOCK)
        key = _apply_relu(_load_group(x, projection, token, tokens, 3 * head + 1, 3 * HEADS * D, D, BLOCK_D))
        value = _load_group(x, projection, token, tokens, 3 * head + 2, 3 * HEADS * D, D, BLOCK_D)
        products = tl.dot(tl.trans(key), value, products, input_precision="tf32x3")
        keys += key.to(tl.float32)
    channel = tl.arange(0, BLOCK_D)
    sums += tl.program_id(0).to(tl.int64) * ((BLOCK_D + 1) * BLOCK_D)
    tl.store(sums + channel[:, None] * BLOCK_D + channel[None, :], products)
    tl.store(sums + BLOCK_D * BLOCK_D + channel, tl.sum(keys, 0))


@triton.jit(do_not_specialize=["tokens"])
def _attend_kernel(  # type: ignore[no-untyped-def]
    y, x, projection, sums, eps, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, PARTITION: tl.constexpr,
):  # fmt: skip
    image, head, first_token = _locate_partition(tokens, HEADS, PARTITION)
    channel = tl.arange(0, BLOCK_D)
    x += image * tokens * (3 * HEADS * D)
    y += image * tokens * (HEADS * D) + head * D
    sums += (image * HEADS + head) * ((BLOCK_D + 1) * BLOCK_D)
    products = tl.load(sums + channel[:, None] * BLOCK_D + channel[None, :])
    keys = tl.load(sums + BLOCK_D * BLOCK_D + channel[None, :])
    for start in range(0, PARTITION, BLOCK):
        token = first_token + start + tl.arange(0, BLOCK)
        query = _apply_relu(_load_group(x, projection, token, tokens, 3 * head, 3 * HEADS * D, D, BLOCK_D))
        query = query.to(tl.float32)
        result = tl.dot(query, products, input_precision="tf32x3") / (tl.sum(query * keys, 1, keep_dims=True) + eps)
        offsets = token.to(tl.int64)[:, None] * (HEADS * D) + channel[None, :]
        tl.store(y + offsets, result, (token < tokens)[:, None] & (channel < D)[None, :])
