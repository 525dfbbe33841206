"""conformer_conv_module's forward and backward passes together, with the gradients of x and of every weight."""

import random

import torch

from perf.ops import conformer
from perf.ops.base import Benchmark, Case, Problem, add_backward, compile_static, make_problems

_VARIANTS = ("", "lengths", "time-major", "w2v-bert")


def build_case(problem: Problem, device: torch.device) -> Case:
    forward = conformer.build_case(problem, device)
    arguments, keywords = (torch.randn_like(forward.args[0]), *forward.args), forward.kwargs
    eager, compiled = add_backward(conformer.run_stock), add_backward(compile_static(conformer.run_stock))
    return Case(
        add_backward(forward.op),
        arguments,
        flops=3 * forward.flops,
        bytes=2 * forward.bytes + forward.args[0].nbytes,
        reference=lambda: eager(*(tensor.float() for tensor in arguments), **keywords),
        tolerance=8e-3,
        baselines={"eager": lambda: eager(*arguments, **keywords), "compile": lambda: compiled(*arguments, **keywords)},
        kwargs=keywords,
        config="forward + backward",
    )


def sample_problem(rng: random.Random) -> Problem:
    problem = conformer.sample_problem(rng)
    return Problem(problem.shape, rng.choice(_VARIANTS), problem.dtype)


BENCHMARKS = [
    Benchmark(
        "conformer_training",
        "B,T,C,K",
        {
            "headline": make_problems(conformer.HEADLINE_SHAPES),
            "untuned": make_problems(conformer.UNTUNED_SHAPES),
            "models": [Problem((32, 375, 1024, 9), "lengths"), Problem((8, 1500, 1024, 31), "w2v-bert")],
            "small": make_problems(conformer.SMALL_SHAPES),
            "tiny": make_problems([(2, 37, 64, 7)]),
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
