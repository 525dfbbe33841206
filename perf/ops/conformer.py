"""conformer_conv_module: the plain module, and the forms that real encoders use."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import avkernels
from avkernels import ConformerOptions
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

_OPTIONS = {
    "": ConformerOptions(),
    "lengths": ConformerOptions(),
    "time-major": ConformerOptions(),
    "parakeet": ConformerOptions(pre_norm="none", residual=False),
    "w2v-bert": ConformerOptions(padding="causal", mid_norm="layer", residual=False),
}

HEADLINE_SHAPES = [
    (48, 1500, 1024, 31),
    (32, 3000, 1024, 31),
    (64, 1500, 768, 31),
    (40, 2000, 1024, 31),
    (96, 1500, 640, 31),
]
UNTUNED_SHAPES = [
    (128, 1500, 256, 31),
    (1000, 50, 512, 15),
    (1, 90000, 896, 31),
    (100, 733, 384, 63),
    (16, 3000, 1536, 5),
]
SMALL_SHAPES = [(16, 375, 1024, 9), (1, 375, 512, 31)]


def run_stock(
    x: Tensor,
    *parameters: Any,
    lengths: Tensor | None,
    options: ConformerOptions,
    channels_last: bool = False,
    stage: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = lambda function: function,
) -> Tensor:
    """cuBLAS and cuDNN, with each elementwise stage between them passed through `stage`."""
    ln_w, ln_b, w1, b1, dw, bn_w, bn_b, w2, b2 = parameters
    h = x if options.pre_norm == "none" else stage(_apply_layer_norm)(x, ln_w, ln_b)
    h = stage(_apply_masked_glu)(F.linear(h, w1, b1), lengths)
    channels, taps = dw.shape
    if options.padding == "causal":
        h = F.pad(h, (0, 0, taps - 1, 0))
    padding = 0 if options.padding == "causal" else taps // 2
    if channels_last:
        h = F.conv2d(h.mT.unsqueeze(2), dw.view(channels, 1, 1, taps), None, 1, (0, padding), 1, channels).squeeze(2)
    else:
        h = F.conv1d(h.mT, dw.unsqueeze(1), None, 1, padding, 1, channels)
    y = F.linear(stage(_apply_norm_and_silu)(h.mT, bn_w, bn_b, options.mid_norm), w2, b2)
    return y.add_(x) if options.residual else y


def _apply_layer_norm(h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(h, weight.shape, weight.to(h.dtype), bias.to(h.dtype))


def _apply_masked_glu(h: Tensor, lengths: Tensor | None) -> Tensor:
    h = F.glu(h)
    if lengths is None:
        return h
    return h.masked_fill((torch.arange(h.shape[1], device=h.device) >= lengths[:, None])[..., None], 0)


def _apply_norm_and_silu(h: Tensor, weight: Tensor, bias: Tensor, norm_kind: str) -> Tensor:
    if norm_kind == "layer":
        return F.silu(_apply_layer_norm(h, weight, bias))
    return F.silu(torch.addcmul(bias.to(h.dtype), h, weight.to(h.dtype)))


def build_case(problem: Problem, device: torch.device) -> Case:
    (batch, frames, width, taps), options = problem.shape, _OPTIONS[problem.variant]
    make_random_tensor = functools.partial(make_normal_tensor, device=device, dtype=problem.dtype)

    def make_affine() -> list[Tensor]:
        return [
            make_normal_tensor((width,), device, torch.float32, 0.05, 1),
            make_normal_tensor((width,), device, torch.float32, 0.02),
        ]

    x = make_random_tensor((batch, frames, width))
    if problem.variant == "time-major":
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
    args = (
        x,
        *([None, None] if options.pre_norm == "none" else make_affine()),
        make_random_tensor((2 * width, width), scale=width**-0.5),
        make_random_tensor((2 * width,), scale=0.02),
        make_random_tensor((width, taps), scale=taps**-0.5),
        *make_affine(),
        make_random_tensor((width, width), scale=width**-0.5),
        make_random_tensor((width,), scale=0.02),
    )
    has_lengths = problem.variant in ("lengths", "parakeet")
    lengths = torch.randint(frames // 2, frames + 1, (batch,), device=device) if has_lengths else None
    keywords: dict[str, Any] = {"lengths": lengths, "options": options}
    baseline = functools.partial(run_stock, *args, **keywords)
    return Case(
        avkernels.conformer_conv_module,
        args,
        flops=2 * batch * frames * width * (3 * width + taps),
        bytes=x.nbytes + sum(tensor.nbytes for tensor in args if tensor is not None),
        reference=lambda: run_stock(*(None if tensor is None else tensor.float() for tensor in args), **keywords),
        tolerance=5e-3,
        baselines={
            "eager": baseline,
            "compile": functools.partial(compile_static(run_stock), *args, **keywords),
            "best": functools.partial(baseline, channels_last=True, stage=functools.cache(compile_static)),
        },
        kwargs=keywords,
    )


def sample_problem(rng: random.Random) -> Problem:
    """Widths and taps come from short lists, since each pair is a compile."""
    width, taps = rng.choice(((144, 31), (176, 31), (256, 15), (512, 9), (640, 31), (1024, 31), (1536, 5), (100, 63)))
    while True:
        batch, frames = sample_size(rng, 1, 512), sample_size(rng, 1, 20000, 32)
        if batch * frames * width < 2**26:
            dtype = rng.choice((torch.bfloat16, torch.float16))
            return Problem((batch, frames, width, taps), rng.choice(list(_OPTIONS)), dtype)


BENCHMARKS = [
    Benchmark(
        "conformer",
        "B,T,C,K",
        {
            "headline": make_problems(HEADLINE_SHAPES),
            "untuned": make_problems(UNTUNED_SHAPES),
            "models": [
                Problem((32, 375, 1024, 9), "parakeet"),
                Problem((8, 1500, 1024, 31), "w2v-bert"),
                Problem(HEADLINE_SHAPES[0], "lengths"),
                Problem(HEADLINE_SHAPES[0], "time-major"),
            ],
            "small": make_problems(SMALL_SHAPES),
            "tenfold": make_tenfold_problems(Problem((8, 1500, 1024, 31)), 0),
            "tiny": make_problems([(2, 37, 64, 7)]),
        },
        build_case,
        tuple(_OPTIONS),
        sample_problem,
    )
]
