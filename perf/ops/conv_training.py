"""causal_conv3d's forward and backward passes together, with the gradients of x, weight and bias."""

import random
from dataclasses import replace

import torch

import avkernels
from perf.ops import conv
from perf.ops.base import Benchmark, Case, Problem, add_backward, compile_static, make_problems

_VARIANTS = ("ncdhw", "channels_last")


def build_case(problem: Problem, device: torch.device) -> Case:
    forward, (batch, _, out_channels, *sizes) = conv.build_case(problem, device), problem.shape
    memory_format = torch.contiguous_format if problem.variant == "ncdhw" else torch.channels_last_3d
    dy = torch.empty((batch, out_channels, *sizes), dtype=problem.dtype, device=device, memory_format=memory_format)
    arguments = dy.normal_(), *forward.args
    eager, compiled = add_backward(conv.run_stock), add_backward(compile_static(conv.run_stock))
    return Case(
        add_backward(avkernels.causal_conv3d),
        arguments,
        flops=3 * forward.flops,
        bytes=2 * forward.bytes + forward.args[0].nbytes,
        reference=lambda: eager(*(tensor.float() for tensor in arguments)),
        tolerance=forward.tolerance,
        baselines={"eager": lambda: eager(*arguments), "compile": lambda: compiled(*arguments)},
        config="forward + backward",
    )


def sample_problem(rng: random.Random) -> Problem:
    return replace(conv.sample_problem(rng), variant=rng.choice(_VARIANTS))


BENCHMARKS = [
    Benchmark(
        "conv_training",
        "B,Cin,Cout,T,H,W",
        {
            "headline": make_problems(conv.HEADLINE_SHAPES, "ncdhw"),
            "untuned": make_problems(conv.UNTUNED_SHAPES, "ncdhw"),
            "channels_last": make_problems(conv.HEADLINE_SHAPES, "channels_last"),
            "tiny": [Problem(conv.TINY_SHAPES[0], "ncdhw"), Problem(conv.TINY_SHAPES[1], "channels_last")],
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
