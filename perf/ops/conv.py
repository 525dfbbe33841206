"""causal_conv3d.

Variants: "ncdhw" and "channels_last" start a clip; "decoder" is channels-last with a two-frame cache, as a streaming
decoder calls it; "image" has depth-1 weights; "upsample" folds a nearest 2x upsampling into those.
"""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import avkernels
from avkernels.nn import CausalConv3d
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

_CHANNELS_LAST = torch.channels_last_3d
_VARIANTS = ("ncdhw", "channels_last", "decoder", "image", "upsample")

HEADLINE_SHAPES = [
    (1, 128, 128, 17, 128, 128),
    (1, 256, 128, 9, 128, 128),
    (1, 96, 96, 33, 96, 160),
    (1, 128, 256, 5, 176, 240),
    (2, 64, 128, 17, 128, 128),
]
UNTUNED_SHAPES = [
    (1, 128, 128, 9, 125, 187),
    (1, 72, 72, 17, 120, 168),
    (1, 160, 160, 9, 112, 144),
    (3, 96, 192, 7, 90, 101),
    (1, 320, 160, 6, 104, 136),
]
# Each odd width, and then the next aligned one.
WIDTH_SHAPES = [(*shape[:5], width) for shape in UNTUNED_SHAPES[::3] for width in (shape[5], shape[5] + -shape[5] % 8)]
DECODER_SHAPES = [
    (1, 96, 96, 4, 480, 832),
    (1, 128, 128, 17, 256, 256),
    (1, 192, 192, 4, 240, 416),
    (1, 256, 256, 4, 352, 640),
    (1, 384, 384, 2, 120, 208),
    (1, 512, 512, 4, 176, 320),
    (1, 384, 384, 1, 60, 104),
    (1, 96, 3, 4, 480, 832),
]
SMALL_SHAPES = [(1, 32, 32, 5, 16, 16), (1, 64, 64, 5, 64, 64), (1, 16, 384, 1, 60, 104)]
TINY_SHAPES = [(1, 32, 32, 5, 16, 16), (2, 16, 24, 4, 17, 23)]


def run_stock(
    x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor | None = None, upsample: str | None = None
) -> Tensor:
    """The layer as video VAEs write it."""
    if upsample:
        x = F.interpolate(x, scale_factor=(1, 2, 2))
    padding_frames = weight.shape[2] - 1
    if cache is not None:
        x, padding_frames = torch.cat([cache, x], 2), padding_frames - cache.shape[2]
    if weight.shape[2] == 1:
        return F.conv3d(x, weight, bias, padding=(0, 1, 1))
    return F.conv3d(F.pad(x, (1, 1, 1, 1, padding_frames, 0)), weight, bias)


def _make_channels_last_cudnn_baseline(x: Tensor, weight: Tensor, bias: Tensor) -> Callable[[], Tensor]:
    """The fastest PyTorch form for NCDHW: cuDNN's channels-last kernel between two compiled layout passes."""
    pad_to_channels_last = compile_static(lambda x: F.pad(x, (0, 0, 0, 0, 2, 0)).permute(0, 2, 3, 4, 1).contiguous())
    add_bias_to_ncdhw = compile_static(lambda y, bias: (y + bias.view(-1, 1, 1, 1)).contiguous())

    def run_baseline() -> Tensor:
        clip = pad_to_channels_last(x).permute(0, 4, 1, 2, 3)
        return add_bias_to_ncdhw(
            F.conv3d(clip, weight.contiguous(memory_format=_CHANNELS_LAST), padding=(0, 1, 1)), bias
        )

    return run_baseline


def _make_bare_cudnn_baseline(x: Tensor, weight: Tensor, cache: Tensor) -> Callable[[], Tensor]:
    """cuDNN's kernel alone: its input is concatenated and its weights are packed ahead, and it adds no bias."""
    clip, packed = (t.contiguous(memory_format=_CHANNELS_LAST) for t in (torch.cat([cache, x], 2), weight))
    return lambda: F.conv3d(clip, packed, padding=(0, 1, 1))


def _make_module_call(x: Tensor, weight: Tensor, bias: Tensor, upsample: str | None) -> Callable[[], Tensor]:
    layer = CausalConv3d(weight.shape[1], weight.shape[0], weight.shape[2:], upsample=upsample, device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return lambda: layer(x)


def build_case(problem: Problem, device: torch.device) -> Case:
    batch, channels, out_channels, frames, height, width = problem.shape
    variant, dtype = problem.variant, problem.dtype
    depth = 1 if variant in ("image", "upsample") else 3

    def make_clip(length: int) -> Tensor:
        if variant == "ncdhw":
            return make_normal_tensor((batch, channels, length, height, width), device, dtype)
        return make_normal_tensor((batch, length, height, width, channels), device, dtype).movedim(-1, 1)

    x = make_clip(frames)
    weight = make_normal_tensor(
        (out_channels, channels, depth, 3, 3), device, dtype, scale=(9 * depth * channels) ** -0.5
    )
    bias = make_normal_tensor((out_channels,), device, dtype, scale=0.1)
    cache, upsample = make_clip(2) if variant == "decoder" else None, "space" if variant == "upsample" else None

    baselines = {"eager": lambda: run_stock(x, weight, bias, cache, upsample)}
    if variant == "ncdhw":
        compiled_stock = compile_static(run_stock)
        baselines |= {
            "compile": lambda: compiled_stock(x, weight, bias),
            "best": _make_channels_last_cudnn_baseline(x, weight, bias),
        }
    elif cache is not None:
        baselines["cudnn"] = _make_bare_cudnn_baseline(x, weight, cache)
    output_elements = batch * out_channels * frames * height * width * (4 if upsample else 1)
    return Case(
        avkernels.causal_conv3d,
        (x, weight, bias),
        kwargs={"cache": cache, "upsample": upsample},
        flops=2 * output_elements * channels * depth * 9,
        bytes=output_elements * x.element_size() + sum(t.nbytes for t in (x, weight, bias, cache) if t is not None),
        reference=lambda: run_stock(
            x.float(), weight.float(), bias.float(), None if cache is None else cache.float(), upsample
        ),
        tolerance=5e-3,
        baselines=baselines,
        module=None if cache is not None else lambda: _make_module_call(x, weight, bias, upsample),
    )


def sample_problem(rng: random.Random) -> Problem:
    while True:
        channels = sample_size(rng, 3, 640, multiple=32)
        out_channels = channels if rng.random() < 0.5 else sample_size(rng, 3, 640, multiple=32)
        batch, frames = rng.choice((1, 1, 1, 2, 3)), sample_size(rng, 1, 33)
        height, width = sample_size(rng, 8, 720, multiple=8), sample_size(rng, 8, 1280, multiple=8)
        batch, frames, height, width = sample_clip_sizes(rng, batch, frames, height, width)
        variant = rng.choice((*_VARIANTS, "ncdhw", "decoder"))
        voxels = batch * frames * height * width * (4 if variant == "upsample" else 1)
        if voxels * max(channels, out_channels) < 2**28 and 54 * voxels * channels * out_channels < 2e12:
            dtype = rng.choice((torch.bfloat16, torch.float16))
            return Problem((batch, channels, out_channels, frames, height, width), variant, dtype)


BENCHMARKS = [
    Benchmark(
        "conv",
        "B,Cin,Cout,T,H,W",
        {
            "headline": make_problems(HEADLINE_SHAPES, "ncdhw"),
            "untuned": make_problems(UNTUNED_SHAPES, "ncdhw"),
            "widths": make_problems(WIDTH_SHAPES, "ncdhw"),
            "decoder": make_problems(DECODER_SHAPES, "decoder"),
            "float32": [Problem(shape, "ncdhw", torch.float32) for shape in HEADLINE_SHAPES],
            "small": make_problems(SMALL_SHAPES, "ncdhw"),
            "tenfold": [
                *make_tenfold_problems(Problem(HEADLINE_SHAPES[0], "ncdhw"), 3),
                *make_tenfold_problems(Problem(DECODER_SHAPES[2], "decoder"), 3),
            ],
            "tiny": [Problem(TINY_SHAPES[0], "ncdhw"), Problem(TINY_SHAPES[1], "decoder")],
        },
        build_case,
        _VARIANTS,
        sample_problem,
    )
]
