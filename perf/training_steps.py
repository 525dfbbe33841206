"""Forward and backward passes from tiny to large, against eager PyTorch, as wall times in a loop.

    python -m perf.training_steps conv:1,96,96,33,96,160 norm_conv:1,64,64,5,64,64 conformer:8,200,512,31
    python -m perf.training_steps parakeet:16,300 wav2vec2-bert:8,400 --autocast
    python -m perf.training_steps "Wan 2.1:1,5,128,128" FLUX:4,1,256,256 --without-hopper

Convs take B,Cin,Cout,T,H,W, the Conformer module B,T,C,K, speech encoders B,T in their own frames, and VAEs the B,T,H,W
of the video that they encode and decode. Every weight is trainable. `--without-hopper` selects as on other GPUs.
"""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import avkernels
from perf import alternatives, asr, vae
from perf.ops import conformer_training, conv, conv_training
from perf.ops.base import Problem, add_backward
from perf.ops.norm import run_stock_rms_norm
from perf.timing import DEVICE, measure_loop_seconds

type Steps = list[Callable[[], Any]]  # the stock step and that of avkernels


def build_steps(case: str, uses_autocast: bool = False, layer_count: int | None = None) -> Steps:
    name, _, sizes = case.partition(":")
    shape = tuple(map(int, sizes.split(",")))
    if name in ("conv", "conformer"):
        module, variant = (conv_training, "ncdhw") if name == "conv" else (conformer_training, "")
        step = module.build_case(Problem(shape, variant), DEVICE)
        return [step.baselines["eager"], step]
    if name == "norm_conv":
        return _build_norm_conv_steps(shape)
    stock, inputs = _build_encoder(name, shape, layer_count) if name in asr.ENCODERS else _build_vae(name, shape)
    dtype = torch.float32 if uses_autocast else torch.bfloat16
    avkernels.accelerate(accelerated := copy.deepcopy(vae.cast_model(stock.train(), dtype)))
    return [functools.partial(_run_step, model, inputs, uses_autocast) for model in (stock, accelerated)]


def _build_norm_conv_steps(shape: tuple[int, ...]) -> Steps:
    def run_stock(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        return conv.run_stock(run_stock_rms_norm(x, scale, scale), weight, bias)

    def run_op(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        return avkernels.norm_causal_conv3d(x, avkernels.RMSNorm(scale, eps=0.0, min_norm=1e-12), weight, bias)

    arguments = conv_training.build_case(Problem(shape, "channels_last"), DEVICE).args
    scale = arguments[1].new_ones(shape[1])
    return [functools.partial(add_backward(function), *arguments, scale) for function in (run_stock, run_op)]


def _build_encoder(name: str, shape: tuple[int, ...], layer_count: int | None) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Layer drop would make steps differ."""
    model: Any = asr.build_encoder(asr.ENCODERS[name].build, layer_count)
    model.layerdrop = model.config.layerdrop = 0.0
    model.config.apply_spec_augment = False
    seconds = shape[1] * getattr(model.config, "subsampling_factor", 1) / asr.ENCODERS[name].frame_rate
    return model, asr.make_inputs(asr.Job(name, shape[0], 0.7 * seconds, seconds))


def _build_vae(name: str, shape: tuple[int, ...]) -> tuple[nn.Module, tuple[Tensor, ...]]:
    model = vae.build_model(vae.MODELS[name], DEVICE).requires_grad_()
    video = torch.randn(shape[0], 3, *shape[1:], device=DEVICE, dtype=torch.bfloat16)
    return model, (video if any(isinstance(layer, nn.Conv3d) for layer in model.modules()) else video[:, :, 0],)


def _run_step(model: nn.Module, inputs: tuple[Tensor, ...], uses_autocast: bool) -> None:
    with torch.autocast(DEVICE.type, torch.bfloat16, uses_autocast):
        y = model(*inputs)[0]
    y.backward(y.detach())
    model.zero_grad()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="NAME:SHAPE")
    parser.add_argument("--autocast", action="store_true", help="models keep float32 weights")
    parser.add_argument("--layers", type=int, help="of a speech encoder; default: all")
    parser.add_argument("--without-hopper", action="store_true")
    options, rows = parser.parse_args(arguments), []
    with alternatives.disable_hopper() if options.without_hopper else contextlib.nullcontext():
        for case in options.cases:
            steps = build_steps(case, options.autocast, options.layers)
            stock, accelerated = (1e3 * measure_loop_seconds(step, 100) for step in steps)
            rows.append((case, stock, accelerated, stock / accelerated))
    print(tabulate(rows, ("case", "stock ms", "avkernels ms", "speed-up"), floatfmt=".2f"))


if __name__ == "__main__":
    main()
