"""any_res_image_split."""

import functools
import random

import torch
from torch import Tensor

import avkernels
from perf.ops.base import Benchmark, Case, Problem, compile_static, make_problems, make_tenfold_problems, sample_size

HEADLINE_SHAPES = [(96, 4, 4, 336), (128, 3, 4, 336), (64, 5, 5, 336), (256, 2, 3, 336), (48, 4, 4, 448)]
UNTUNED_SHAPES = [
    (96, 4, 4, 337),
    (200, 1, 7, 336),
    (200, 1, 7, 337),
    (900, 1, 1, 336),
    (32, 6, 6, 384),
    (8000, 2, 3, 49),
    (4, 6, 6, 1023),
    (60000, 2, 2, 14),
    (50000, 1, 5, 16),
    (2000, 6, 6, 27),
    (3000, 5, 5, 26),
    (30000, 6, 1, 17),
    (400000, 1, 5, 5),
    (1000000, 2, 2, 3),
    (6000000, 2, 3, 1),
]
SMALL_SHAPES = [(1, 2, 2, 336), (8, 4, 4, 336)]
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def run_stock(pixels: Tensor, mean: Tensor, std: Tensor, gh: int, gw: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Written with views only, so that the compiler needs no intermediate tensor."""
    batch, tile_size = len(pixels), pixels.shape[1] // gh
    values = (pixels / 255 - mean) / std
    tiles = values.view(batch, gh, tile_size, gw, tile_size, 3).permute(0, 1, 3, 5, 2, 4).to(dtype)
    thumbnail = values.view(batch, tile_size, gh, tile_size, gw, 3).mean((2, 4)).permute(0, 3, 1, 2).to(dtype)
    return tiles.reshape(batch, gh * gw, 3, tile_size, tile_size).contiguous(), thumbnail.contiguous()


def build_case(problem: Problem, device: torch.device) -> Case:
    batch, gh, gw, tile_size = problem.shape
    pixels = torch.randint(0, 256, (batch, gh * tile_size, gw * tile_size, 3), dtype=torch.uint8, device=device)
    args = pixels, torch.tensor(_CLIP_MEAN, device=device), torch.tensor(_CLIP_STD, device=device), gh, gw
    baselines = {
        "eager": run_stock,
        "compile": compile_static(run_stock),
        "best": compile_static(run_stock, tuned=True),
    }
    return Case(
        avkernels.any_res_image_split,
        args,
        kwargs={"dtype": problem.dtype},
        flops=0,
        bytes=pixels.nbytes + batch * (gh * gw + 1) * 3 * tile_size * tile_size * problem.dtype.itemsize,
        reference=lambda: run_stock(*args, torch.float32),
        tolerance=max(torch.finfo(problem.dtype).eps / 2, 1e-5),
        baselines={name: functools.partial(baseline, *args, problem.dtype) for name, baseline in baselines.items()},
    )


def sample_problem(rng: random.Random) -> Problem:
    while True:
        batch, gh, gw, tile_size = (
            sample_size(rng, 1, 256),
            rng.randint(1, 6),
            rng.randint(1, 6),
            sample_size(rng, 14, 1024, 8),
        )
        if 3 * batch * gh * gw * tile_size * tile_size < 2**28:
            return Problem((batch, gh, gw, tile_size), dtype=rng.choice((torch.bfloat16, torch.float16, torch.float32)))


BENCHMARKS = [
    Benchmark(
        "anyres",
        "B,gh,gw,P",
        {
            "headline": make_problems(HEADLINE_SHAPES),
            "untuned": [*make_problems(UNTUNED_SHAPES), Problem((64, 3, 4, 336), dtype=torch.float32)],
            "small": make_problems(SMALL_SHAPES),
            "tenfold": make_tenfold_problems(Problem((16, 4, 4, 336)), 0),
            "tiny": make_problems([(3, 2, 3, 37), (2, 4, 4, 16)]),
        },
        build_case,
        sample_problem=sample_problem,
    )
]
