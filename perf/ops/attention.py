"""Relative-position attention."""

import functools
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import avkernels
from perf.ops.base import (
    Benchmark,
    Case,
    Problem,
    compile_static,
    make_normal_tensor,
    make_problems,
    make_tenfold_problems,
    sample_size,
)

_VARIANTS = ("", "lengths")
HEADLINE_SHAPES = [(32, 375, 8, 128), (32, 200, 8, 128), (8, 1500, 8, 128)]
UNTUNED_SHAPES = [(8, 1500, 16, 64), (64, 250, 4, 44), (128, 61, 8, 64), (1, 5000, 8, 128)]


def run_stock(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    *,
    content_bias: Tensor,
    position_bias: Tensor,
    lengths: Tensor | None,
) -> Tensor:
    """PyTorch's fused attention, with the shifted position scores as its mask."""
    frame_count, head_size = query.shape[1], query.shape[3]
    by_distance = torch.einsum("bihd,rhd->bhir", (query + position_bias) * head_size**-0.5, positions)
    shifted = F.pad(by_distance, (0, 1)).flatten(2)[..., frame_count - 1 : -1]
    mask = shifted.unflatten(2, (frame_count, 2 * frame_count - 1))[..., :frame_count]
    is_valid = None if lengths is None else torch.arange(frame_count, device=query.device) < lengths[:, None]
    if is_valid is not None:
        mask = mask.masked_fill(~is_valid[:, None, None], -torch.inf)
    heads = (tensor.transpose(1, 2) for tensor in (query + content_bias, key, value))
    output = F.scaled_dot_product_attention(*heads, mask.contiguous()).transpose(1, 2)  # type: ignore[call-arg, arg-type]
    return output if is_valid is None else output * is_valid[..., None, None]


def build_case(problem: Problem, device: torch.device) -> Case:
    batch, frame_count, head_count, head_size = problem.shape
    make_tensor = functools.partial(make_normal_tensor, device=device, dtype=problem.dtype)
    args = (*(make_tensor(problem.shape) for _ in range(3)), make_tensor((2 * frame_count - 1, head_count, head_size)))
    biases = {name: make_tensor((head_count, head_size), scale=0.1) for name in ("content_bias", "position_bias")}
    lengths = torch.randint(1, frame_count + 1, (batch,), device=device) if problem.variant == "lengths" else None
    keywords: dict[str, Any] = biases | {"lengths": lengths}
    float_biases = {name: bias.float() for name, bias in biases.items()}
    return Case(
        avkernels.relative_position_attention,
        args,
        flops=6 * head_count * head_size * (batch * frame_count**2 if lengths is None else int(lengths.square().sum())),
        bytes=args[0].nbytes + sum(tensor.nbytes for tensor in args),
        reference=lambda: run_stock(*(tensor.float() for tensor in args), **keywords | float_biases),
        tolerance=5e-3,
        baselines={
            "eager": functools.partial(run_stock, *args, **keywords),
            "compile": functools.partial(compile_static(run_stock), *args, **keywords),
        },
        kwargs=keywords,
    )


def sample_problem(rng: random.Random) -> Problem:
    head_count, head_size = rng.choice(((4, 36), (4, 44), (8, 64), (16, 64), (8, 128)))
    while True:
        batch, frame_count = sample_size(rng, 1, 256), sample_size(rng, 1, 4000, 32)
        if batch * head_count * frame_count**2 < 2**28:
            dtype = rng.choice((torch.bfloat16, torch.float16))
            return Problem((batch, frame_count, head_count, head_size), rng.choice(_VARIANTS), dtype)


BENCHMARKS = [
    Benchmark(
        "attention",
        "B,T,heads,D",
        {
            "headline": make_problems(HEADLINE_SHAPES),
            "untuned": make_problems(UNTUNED_SHAPES),
            "models": [Problem(HEADLINE_SHAPES[0], "lengths")],
            "small": make_problems([(1, 100, 8, 128)]),
            "tenfold": make_tenfold_problems(Problem((8, 375, 8, 128)), 0),
            "tiny": make_problems([(2, 37, 2, 64)]),
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
