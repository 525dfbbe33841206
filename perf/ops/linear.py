"""The linear layers of a Conformer, with their epilogues."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from avkernels.ops.linear import apply_linear
from perf.ops.base import (
    Benchmark,
    Case,
    Problem,
    compile_static,
    make_normal_tensor,
    make_tenfold_problems,
    sample_size,
)

_VARIANTS = ("residual", "silu", "qkv")


def run_stock(x: Tensor, weights: list[Tensor], biases: list[Tensor], residual: Tensor | None, variant: str) -> Tensor:
    outputs = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if residual is not None:
        return residual + 0.5 * outputs[0]
    return F.silu(outputs[0]) if variant == "silu" else torch.cat(outputs, -1)


def build_case(problem: Problem, device: torch.device) -> Case:
    (rows, in_channels, out_channels), variant = problem.shape, problem.variant
    make_tensor = functools.partial(make_normal_tensor, device=device, dtype=problem.dtype)
    x, count = make_tensor((1, rows, in_channels)), 3 if variant == "qkv" else 1
    weights = [make_tensor((out_channels, in_channels), scale=in_channels**-0.5) for _ in range(count)]
    biases = [make_tensor((out_channels,)) for _ in range(count)]
    residual = make_tensor((1, rows, out_channels)) if variant == "residual" else None
    keywords = {"residual": {"residual": residual, "scale": 0.5}, "silu": {"activation": "silu"}, "qkv": {}}[variant]
    stock_arguments = x, weights, biases, residual, variant
    return Case(
        apply_linear,
        (x, weights, biases),
        flops=2 * rows * in_channels * out_channels * count,
        bytes=x.nbytes + count * weights[0].nbytes + (count + (residual is not None)) * rows * biases[0].nbytes,
        reference=lambda: run_stock(
            x.float(), *([t.float() for t in ts] for ts in (weights, biases)), residual, variant
        ),
        tolerance=3e-3,
        baselines={
            "eager": functools.partial(run_stock, *stock_arguments),
            "compile": functools.partial(compile_static(run_stock), *stock_arguments),
        },
        kwargs=keywords,
    )


def list_layer_problems(rows: int, width: int) -> list[Problem]:
    shapes = (
        (width, 4 * width, "silu"),
        (4 * width, width, "residual"),
        (width, width, "qkv"),
        (width, width, "residual"),
    )
    return [Problem((rows, *sizes), variant) for *sizes, variant in shapes]


def sample_problem(rng: random.Random) -> Problem:
    problem = rng.choice(list_layer_problems(sample_size(rng, 1, 40000), rng.choice((144, 176, 256, 512, 768, 1024))))
    return Problem(problem.shape, problem.variant, rng.choice((torch.bfloat16, torch.float16)))


BENCHMARKS = [
    Benchmark(
        "linear",
        "rows,Cin,Cout",
        {
            "headline": list_layer_problems(12000, 1024),
            "untuned": list_layer_problems(7001, 512),
            "small": list_layer_problems(100, 1024),
            "tenfold": make_tenfold_problems(Problem((3000, 1024, 4096), "silu"), 0),
            "tiny": [Problem((37, 64, 128), "residual")],
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
