"""Single convolution and feed-forward modules of speech encoders through `accelerate`, against their stock code.

    python -m perf.speech_modules [phi4 gemma4-audio ...] [--frames 256 2048 16384] [--train]

Times are wall times per call in a loop, in bfloat16, so small sizes show the host's time. `--train` times a convolution
module's forward and backward passes in training mode.
"""

import argparse
import copy
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import avkernels
from perf import asr
from perf.timing import DEVICE, measure_loop_seconds

_CONV_SUFFIXES = ("ConvolutionModule", "ConvModule", "LightConv1d")
_FEED_FORWARD_SUFFIXES = ("FeedForward", "FeedForwardModule", "AudioMLP", "MultiLayeredConv1d")
_UTTERANCE_FRAMES = 256


def list_calls(name: str, frame_counts: list[int], trains: bool) -> Iterator[tuple[str, int, list[Callable[[], Any]]]]:
    """Yield a module's class name, a frame count, and its stock and accelerated calls."""
    with torch.device(DEVICE):
        modules = list(asr.ENCODERS[name].build(1).to(asr.DTYPE).train(trains).modules())
    for suffixes in (_CONV_SUFFIXES,) if trains else (_CONV_SUFFIXES, _FEED_FORWARD_SUFFIXES):
        stock = next(module for module in modules if type(module).__name__.endswith(suffixes))
        avkernels.accelerate(accelerated := copy.deepcopy(stock))
        width = next(layer.weight.shape[1] for layer in stock.modules() if isinstance(layer, nn.Linear | nn.Conv1d))
        for frames in frame_counts:
            x = torch.randn(-(-frames // _UTTERANCE_FRAMES), _UTTERANCE_FRAMES, width, device=DEVICE, dtype=asr.DTYPE)
            calls = [
                functools.partial(_call_module, module, x.requires_grad_(trains)) for module in (stock, accelerated)
            ]
            yield type(stock).__name__, frames, calls


def _call_module(module: nn.Module, x: Tensor) -> Any:
    with torch.set_grad_enabled(module.training):
        y = module(x)
    return torch.autograd.grad(y, (x, *module.parameters()), x) if module.training else y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("encoders", nargs="*", default=["phi4", "gemma3n", "gemma4-audio", "fastspeech2"])
    parser.add_argument("--frames", nargs="+", type=int, default=[256, 2048, 16384])
    parser.add_argument("--backend", help="forces it, which also fuses calls that are too small to gain")
    parser.add_argument("--train", action="store_true")
    arguments, rows = parser.parse_args(), []
    if arguments.backend:
        os.environ["AVKERNELS_BACKEND"] = arguments.backend
    for name in arguments.encoders:
        for class_name, frames, calls in list_calls(name, arguments.frames, arguments.train):
            stock, accelerated = (1e6 * measure_loop_seconds(call, 30) for call in calls)
            rows.append((class_name, frames, round(stock), round(accelerated), stock / accelerated))
    print(tabulate(rows, ("module", "frames", "stock µs", "avkernels µs", "speed-up"), floatfmt=".2f"))


if __name__ == "__main__":
    main()
