"""conv3d_layout_transform ("both"), and each of its directions alone."""

import functools
import math
import random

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
    sample_clip_sizes,
    sample_size,
)

_VARIANTS = ("both", "to_ndhwc", "to_ncdhw")

HEADLINE_SHAPES = [
    (1, 128, 33, 224, 224),
    (1, 256, 17, 208, 240),
    (1, 100, 33, 240, 240),
    (2, 96, 25, 208, 224),
    (1, 192, 21, 224, 256),
]
RAGGED_SHAPES = [
    (1, 128, 33, 223, 225),
    (1, 3, 81, 480, 832),
    (1, 3, 81, 479, 831),
    (1, 77, 33, 239, 241),
    (1, 640, 9, 176, 200),
    (1, 515, 9, 175, 201),
]
SMALL_SHAPES = [(1, 16, 1, 60, 104), (1, 64, 9, 96, 96), (1, 36, 17, 96, 128)]


def run_stock_to_ndhwc(x: Tensor) -> Tensor:
    voxels, padding = x.permute(0, 2, 3, 4, 1), -x.shape[1] % 8
    return (F.pad(voxels, (0, padding)) if padding else voxels).contiguous()


def run_stock_to_ncdhw(g: Tensor, channels: int) -> Tensor:
    return g.permute(0, 4, 1, 2, 3)[:, :channels].contiguous()


def run_stock_both(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return run_stock_to_ndhwc(x), run_stock_to_ncdhw(g, x.shape[1])


def build_case(problem: Problem, device: torch.device) -> Case:
    batch, channels, *voxels = problem.shape
    x = make_normal_tensor(problem.shape, device, problem.dtype)
    g = make_normal_tensor((batch, *voxels, channels + -channels % 8), device, problem.dtype)
    op, run_stock, args = {
        "both": (avkernels.conv3d_layout_transform, run_stock_both, (x, g)),
        "to_ndhwc": (avkernels.to_ndhwc, run_stock_to_ndhwc, (x,)),
        "to_ncdhw": (avkernels.to_ncdhw, run_stock_to_ncdhw, (g, channels)),
    }[problem.variant]
    baselines = {
        "eager": run_stock,
        "compile": compile_static(run_stock),
        "best": compile_static(run_stock, tuned=True),
    }
    return Case(
        op,
        args,
        flops=0,
        bytes=(x.nbytes + g.nbytes) * (2 if problem.variant == "both" else 1),
        reference=lambda: run_stock(*args),
        tolerance=0.0,
        baselines={name: functools.partial(baseline, *args) for name, baseline in baselines.items()},
    )


def sample_problem(rng: random.Random) -> Problem:
    while True:
        batch, channels, frames = rng.choice((1, 1, 2, 3)), sample_size(rng, 1, 1100, 8), sample_size(rng, 1, 81)
        batch, *volume = sample_clip_sizes(
            rng, batch, frames, sample_size(rng, 4, 720, 8), sample_size(rng, 4, 1280, 8)
        )
        shape = batch, channels, *volume
        if math.prod(shape) // channels * max(channels, 8) < 2**28:
            return Problem(shape, rng.choice(_VARIANTS), rng.choice((torch.bfloat16, torch.float16, torch.float32)))


BENCHMARKS = [
    Benchmark(
        "layout",
        "B,C,T,H,W",
        {
            "headline": make_problems(HEADLINE_SHAPES, "both"),
            "untuned": [*make_problems(RAGGED_SHAPES, "both"), Problem((1, 96, 17, 240, 240), "both", torch.float32)],
            "directions": [Problem(HEADLINE_SHAPES[0], variant) for variant in _VARIANTS[1:]],
            "small": make_problems(SMALL_SHAPES, "to_ndhwc"),
            "tenfold": make_tenfold_problems(Problem((1, 128, 9, 224, 224), "both"), 2),
            "tiny": make_problems([(1, 32, 5, 12, 16), (1, 17, 7, 15, 23)], "both"),
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
