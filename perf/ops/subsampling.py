"""The strided stages of the FastConformer's subsampling."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.ops.subsampling import subsample_frames
from perf.ops.base import (
    Benchmark,
    Case,
    Problem,
    compile_static,
    make_normal_tensor,
    make_tenfold_problems,
    sample_size,
)

_VARIANTS = ("fused", "depthwise")


def run_stock(x: Tensor, weight: Tensor, bias: Tensor, *first: Tensor) -> Tensor:
    hidden = F.conv2d(x.permute(0, 3, 1, 2), first[0], first[1], 2, 1).relu() if first else x.permute(0, 3, 1, 2)
    return F.conv2d(hidden, weight, bias, 2, 1, groups=len(weight)).permute(0, 2, 3, 1)


def build_case(problem: Problem, device: torch.device) -> Case:
    (batch, frames, bins, channels), is_fused = problem.shape, problem.variant == "fused"
    make_tensor = functools.partial(make_normal_tensor, device=device, dtype=problem.dtype)
    x = make_tensor((batch, frames, bins, 1 if is_fused else channels))
    args = x, *[make_tensor(shape, scale=1 / 3) for shape in [(channels, 1, 3, 3), (channels,)] * (1 + is_fused)]
    stride = 4 if is_fused else 2
    return Case(
        subsample_frames,
        args,
        flops=0,
        bytes=x.nbytes + batch * -(-frames // stride) * -(-bins // stride) * channels * x.itemsize,
        reference=lambda: run_stock(*(tensor.float() for tensor in args)),
        tolerance=3e-3,
        baselines={
            "eager": functools.partial(run_stock, *args),
            "compile": functools.partial(compile_static(run_stock), *args),
        },
    )


def sample_problem(rng: random.Random) -> Problem:
    variant, bins, channels = rng.choice(_VARIANTS), rng.choice((80, 128)), rng.choice((176, 256, 512))
    stride = 1 if variant == "fused" else 4
    shape = sample_size(rng, 1, 32), sample_size(rng, 1, 3000 // stride), bins // stride, channels
    return Problem(shape, variant, rng.choice((torch.bfloat16, torch.float16)))


BENCHMARKS = [
    Benchmark(
        "subsampling",
        "B,T,F,C",
        {
            "headline": [Problem((32, 3000, 80, 256), "fused"), Problem((32, 750, 20, 256), "depthwise")],
            "untuned": [Problem((7, 1733, 128, 176), "fused"), Problem((7, 434, 32, 176), "depthwise")],
            "small": [Problem((1, 800, 80, 256), "fused"), Problem((1, 200, 20, 256), "depthwise")],
            "tenfold": make_tenfold_problems(Problem((3, 3000, 80, 256), "fused"), 0),
            "tiny": [Problem((2, 37, 16, 8), "fused")],
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
