"""norm_causal_conv3d with Wan's norm, channels-last, and a two-frame cache from before the norm."""

import dataclasses
import random

import torch
from torch import Tensor

import avkernels
from perf.ops import conv
from perf.ops.base import (
    Benchmark,
    Case,
    Problem,
    compile_static,
    make_normal_tensor,
    make_problems,
    make_tenfold_problems,
)
from perf.ops.norm import run_stock_rms_norm

LAYERS = [shape for shape in conv.DECODER_SHAPES if shape[1] == shape[2] and shape[3] > 1]


def build_case(problem: Problem, device: torch.device) -> Case:
    conv_case = conv.build_case(dataclasses.replace(problem, variant="decoder"), device)
    (x, weight, bias), cache = conv_case.args, conv_case.kwargs["cache"]
    scale = make_normal_tensor((x.shape[1],), device, x.dtype, 0.2, 1)
    norm = avkernels.RMSNorm(scale, eps=0.0, min_norm=1e-12)

    def apply_norm(frames: Tensor) -> Tensor:
        return run_stock_rms_norm(frames, scale.to(frames.dtype), scale)

    # The baselines keep their cache activated, as the models do, and so normalise fewer frames.
    activated, compiled_norm = apply_norm(cache), compile_static(apply_norm)
    return Case(
        avkernels.norm_causal_conv3d,
        (x, norm, weight, bias),
        kwargs={"cache": cache},
        flops=conv_case.flops,
        bytes=conv_case.bytes,
        reference=lambda: conv.run_stock(
            apply_norm(x.float()), weight.float(), bias.float(), apply_norm(cache.float())
        ),
        tolerance=5e-3,
        baselines={
            "eager": lambda: conv.run_stock(apply_norm(x), weight, bias, activated),
            "cudnn": lambda: (compiled_norm(x), conv_case.baselines["cudnn"]())[1],
        },
    )


def sample_problem(rng: random.Random) -> Problem:
    if rng.random() < 0.25:  # wide enough to transform both spatial axes
        channels = rng.choice([512, 640, 1024])
        return Problem((1, channels, channels, rng.randint(2, 6), rng.randint(30, 120), rng.randint(30, 160)))
    return dataclasses.replace(conv.sample_problem(rng), variant="")


BENCHMARKS = [
    Benchmark(
        "norm_conv",
        "B,Cin,Cout,T,H,W",
        {
            # The tests repeat the first one, so it is the smallest that runs as nested Winograd.
            "headline": make_problems(sorted(LAYERS, key=lambda shape: shape[1] != 384)),
            "untuned": make_problems(
                [(1, 320, 320, 4, 177, 321), (2, 640, 320, 5, 45, 81), (1, 1024, 1024, 4, 88, 160)]
            ),
            "small": make_problems([(1, 384, 384, 4, 60, 104), (1, 512, 512, 2, 32, 32)]),
            "tenfold": make_tenfold_problems(Problem((1, 384, 384, 2, 120, 208)), 3),
            "tiny": make_problems(conv.TINY_SHAPES),
        },
        build_case,
        sample_problem=sample_problem,
    )
]
