"""The report on this machine, and a check of each op and backward op against its PyTorch reference in float32."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import avkernels
from avkernels.cli.samples import GRADIENT_SAMPLE_NAMES, SAMPLES, TensorFactory, compute_input_grads, make_processor
from avkernels.dispatch.backend import get_gpu_info
from avkernels.dispatch.compile_cache import get_cache_directory
from avkernels.dispatch.explain import Explanation, record_calls

_PACKAGES = ("avkernels", "torch", "triton", "nvidia-cutlass-dsl", "apache-tvm-ffi")
_MAX_RELATIVE_ERROR = 1e-2


def run_checks() -> int:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    print(tabulate(_describe_machine(device), tablefmt="plain", disable_numparse=True), end="\n\n", flush=True)
    torch.manual_seed(0)
    rows = []
    for name, explain, call, args in _iterate_checks(device):
        try:
            explanation, error = explain(), _measure_error(call, args)
            rows.append((name, "ok" if error <= _MAX_RELATIVE_ERROR else "WRONG", f"{error:.1e}", str(explanation)))
        except Exception as failure:  # the other ops' results help to find the cause
            rows.append((name, "FAILED", "", f"{type(failure).__name__}: {failure}"))
    print(tabulate(rows, ("op", "check", "error", "backend"), disable_numparse=True))
    failed_ops = [name for name, verdict, _, _ in rows if verdict != "ok"]
    print(f"\nChecks failed: {', '.join(failed_ops)}" if failed_ops else "\nAll checks passed.")
    return int(bool(failed_ops))


def get_installed_versions() -> dict[str, str]:
    distributions = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: distribution.version for name, distribution in distributions.items() if distribution is not None}


def _describe_machine(device: torch.device) -> list[tuple[str, str]]:
    gpu, versions = get_gpu_info(device), get_installed_versions()
    gpu_description = gpu and f"{gpu.name}, sm{gpu.capability[0]}{gpu.capability[1]}, {gpu.multiprocessors} SMs"
    return [
        ("GPU", gpu_description or "no NVIDIA GPU that PyTorch can use"),
        ("CUDA", torch.version.cuda or "not in this build of PyTorch"),
        ("Python", platform.python_version()),
        *((name, versions.get(name, "not installed")) for name in _PACKAGES),
        ("compile cache", f"{get_cache_directory()} ({len(list(get_cache_directory().glob('*.o')))} kernels)"),
    ]


def _iterate_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Explanation], Callable[..., Any], Any]]:
    factory = TensorFactory(torch.bfloat16, device)
    for name, sample in SAMPLES.items():
        op, args = sample.build(factory, *sample.shape)
        explain = functools.partial(avkernels.explain, op, *args, **sample.options)
        yield op.__name__, explain, functools.partial(op, **sample.options), args
        if name in GRADIENT_SAMPLE_NAMES:
            call = functools.partial(compute_input_grads, functools.partial(op, **sample.options))
            yield f"{op.__name__} (gradients)", functools.partial(_explain_last_call, call, args), call, args
    processor = make_processor(torch.float32, device)
    explain = functools.partial(avkernels.explain, avkernels.AnyResProcessor, processor)
    yield "AnyResProcessor", explain, lambda image: processor(image)["pixel_values"], (factory.make_image(90, 170),)


def _explain_last_call(call: Callable[..., Any], args: tuple[Any, ...]) -> Explanation:
    with record_calls() as explanations:
        call(*args)
    return explanations[-1]


def _measure_error(call: Callable[..., Any], args: tuple[Any, ...]) -> float:
    def compute_outputs(*inputs: Any) -> tuple[Tensor, ...]:
        result = call(*inputs)
        return (result,) if isinstance(result, Tensor) else result

    outputs = compute_outputs(*args)
    with avkernels.use_backend("torch"):
        expected = compute_outputs(*_convert_to_float32(args))
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(outputs, expected, strict=True)]
    return torch.stack(errors).max().item()


def _convert_to_float32(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return list(map(_convert_to_float32, argument))
    return argument.float() if isinstance(argument, Tensor) and argument.is_floating_point() else argument
