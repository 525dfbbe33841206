"""norm_silu, with Wan's RMS norm or a GroupNorm."""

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

_VARIANTS = ("rms", "group", "rms-ncdhw", "group-ncdhw")

RMS_LAYERS = [(1, 96, 4, 480, 832), (1, 192, 4, 240, 416), (1, 256, 4, 352, 640), (1, 1024, 4, 88, 160)]
GROUP_LAYERS = [(1, 128, 17, 256, 256), (1, 256, 17, 128, 128)]


def run_stock_rms_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normalized = F.normalize(x.float(), dim=1).to(x.dtype)
    return F.silu(normalized * x.shape[1] ** 0.5 * scale[:, None, None, None])


def run_stock_group_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, _get_group_count(x.shape[1]), scale, shift, 1e-6))


def _get_group_count(channels: int) -> int:
    return math.gcd(32, max(1, channels // 4), channels)


def build_case(problem: Problem, device: torch.device) -> Case:
    batch, channels, *voxels = problem.shape
    x = make_normal_tensor((batch, *voxels, channels), device, problem.dtype, shift=0.5).movedim(-1, 1)
    x = x.contiguous() if problem.variant.endswith("ncdhw") else x
    scale, shift = (make_normal_tensor((channels,), device, problem.dtype, 0.2, mean) for mean in (1, 0))
    if problem.variant.startswith("rms"):
        run_stock, norm = run_stock_rms_norm, avkernels.RMSNorm(scale, eps=0.0, min_norm=1e-12)
    else:
        run_stock, norm = run_stock_group_norm, avkernels.GroupNorm(_get_group_count(channels), scale, shift, 1e-6)
    baselines = {"eager": run_stock, "compile": compile_static(run_stock)}
    return Case(
        avkernels.norm_silu,
        (x, norm),
        flops=0,
        bytes=2 * x.nbytes,
        reference=lambda: run_stock(x.float(), scale.float(), shift.float()),
        tolerance=4e-3,
        baselines={name: functools.partial(baseline, x, scale, shift) for name, baseline in baselines.items()},
    )


def sample_problem(rng: random.Random) -> Problem:
    while True:
        batch, channels, frames = rng.choice((1, 1, 2, 3)), sample_size(rng, 4, 2048, 32), sample_size(rng, 1, 33)
        batch, *volume = sample_clip_sizes(rng, batch, frames, sample_size(rng, 4, 720), sample_size(rng, 4, 1280))
        shape = batch, channels, *volume
        if math.prod(shape) < 2**28:
            return Problem(shape, rng.choice(_VARIANTS), rng.choice((torch.bfloat16, torch.float16)))


BENCHMARKS = [
    Benchmark(
        "norm",
        "B,C,T,H,W",
        {
            "headline": [*make_problems(RMS_LAYERS, "rms"), *make_problems(GROUP_LAYERS, "group")],
            "untuned": [
                Problem((2, 160, 3, 353, 641), "rms"),
                Problem((3, 320, 5, 99, 101), "group"),
                Problem(RMS_LAYERS[0], "rms-ncdhw"),
                Problem(GROUP_LAYERS[0], "group-ncdhw"),
            ],
            "small": [Problem((1, 384, 1, 60, 104), "rms"), Problem((1, 512, 5, 32, 32), "group")],
            "tenfold": [
                *make_tenfold_problems(Problem(RMS_LAYERS[1], "rms"), 2),
                *make_tenfold_problems(Problem(GROUP_LAYERS[1], "group"), 2),
            ],
            "tiny": [Problem((1, 96, 2, 6, 10), "rms"), Problem((2, 128, 3, 5, 7), "group")],
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
