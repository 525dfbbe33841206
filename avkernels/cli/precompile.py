"""Fill the compile cache for a list of shapes or for a model."""

import argparse
import re

import torch

import avkernels
from avkernels.cli.models import MODELS, trace_model
from avkernels.cli.samples import GRADIENT_SAMPLE_NAMES, SAMPLES, TensorFactory, compute_input_grads, make_processor
from avkernels.dispatch import compile_cache
from avkernels.dispatch.backend import TARGETS
from avkernels.dispatch.explain import Explanation, record_calls

_MAX_SIZE = 2**31 - 1
_MAX_TENSOR_GIB = 256  # more than any Hopper GPU holds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--op", choices=[*SAMPLES, "processor"], help="an op with its default options")
    subject.add_argument("--model", help=f"a model's or pipeline's directory, or one of {', '.join(MODELS)}")
    axes = "; ".join(f"{name}: {sample.axes}" for name, sample in SAMPLES.items())
    parser.add_argument("--shape", nargs="+", type=parse_shape, default=[], help=f"{axes}; VAEs: B,T,H,W; speech: B,T")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--channels-last", action="store_true", help="the layout of the conv's input")
    parser.add_argument("--tiling", action="store_true", help="a VAE runs after enable_tiling()")
    parser.add_argument("--gradients", action="store_true", help="also the kernels of a training step")
    hopper_targets = [name for name, gpu in TARGETS.items() if gpu.capability == (9, 0)]
    parser.add_argument("--target", choices=hopper_targets, default="H100", help="default: %(default)s")


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split("[,x]", text)
    if not all(size.strip().isdecimal() and 1 <= int(size) <= _MAX_SIZE for size in sizes):
        raise argparse.ArgumentTypeError(f"sizes must be comma-separated integers from 1 to {_MAX_SIZE}; got {text}")
    return tuple(map(int, sizes))


def fill_cache(arguments: argparse.Namespace) -> int:
    try:
        explanations = explain_calls(arguments)
    except Exception as error:  # the model libraries raise many types for a bad config or shape
        reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot precompile {arguments.op or arguments.model}: {reason}") from error
    specs = dict.fromkeys(spec for explanation in explanations for spec in explanation.kernels)
    if not specs:
        reasons = "; ".join({explanation.reason for explanation in explanations}) or "it calls none of the ops"
        raise ValueError(f"no Hopper kernel would run: {reasons}")
    directory = compile_cache.get_cache_directory()
    compile_cache.compile_kernels(specs)
    if not all(compile_cache.read_entry(compile_cache.get_entry_path(spec)) for spec in specs):
        raise OSError(f"cannot store the kernels in {directory}; set AVKERNELS_CACHE_DIR to a writable directory")
    print(f"{len(specs)} kernels are ready in {directory}")
    return 0


def explain_calls(arguments: argparse.Namespace) -> list[Explanation]:
    dtype, target = getattr(torch, arguments.dtype), arguments.target
    if arguments.model is not None:
        with record_calls(target) as explanations:
            trace_model(arguments.model, arguments.shape, dtype, arguments.tiling, arguments.gradients)
        return explanations
    if arguments.op == "processor":
        processors = [make_processor(output_dtype, torch.device("cpu")) for output_dtype in (torch.float32, dtype)]
        return [avkernels.explain(avkernels.AnyResProcessor, processor, target=target) for processor in processors]
    sample, factory = SAMPLES[arguments.op], TensorFactory(dtype, torch.device("meta"), arguments.channels_last)
    if not arguments.shape or any(len(sizes) != len(sample.shape) for sizes in arguments.shape):
        raise ValueError(f"--op {arguments.op} needs --shape {sample.axes}")
    calls = [sample.build(factory, *sizes) for sizes in arguments.shape]
    for sizes, (_, args) in zip(arguments.shape, calls, strict=True):
        if any(isinstance(arg, torch.Tensor) and arg.nbytes > _MAX_TENSOR_GIB * 2**30 for arg in args):
            raise ValueError(f"shape {sizes} needs a tensor that exceeds the limit of {_MAX_TENSOR_GIB} GiB")
    with record_calls(target) as explanations:
        for op, args in calls if arguments.gradients and arguments.op in GRADIENT_SAMPLE_NAMES else ():
            compute_input_grads(op, *args)
    return [avkernels.explain(op, *args, target=target) for op, args in calls] + explanations
