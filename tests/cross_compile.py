"""Compile Triton kernels for GPUs that this machine does not have."""

import importlib
import inspect
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

from tests.fresh_process import ROOT, run_command
from tests.result_cache import compute_cached_result

SHARED_MEMORY_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def compile_launches(launch, architecture):
    """Return the name, shared memory and PTX of each Triton kernel that `launch(architecture)` starts on CPU tensors.

    `launch` is a module-level function. It runs in a new process, since this one may hold Triton's interpreter.
    """
    command = ("-m", __name__, launch.__module__, launch.__name__, architecture)
    variables = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_"))
    key = f"{command} {version('triton')} {version('torch')} {variables}"
    test_directory = Path(inspect.getfile(launch)).parent
    sources = [*ROOT.glob("avkernels/**/*.py"), *ROOT.glob("tests/*.py"), *test_directory.glob("*.py")]
    kernels = compute_cached_result(key, sources, lambda: json.loads(run_command(*command).stdout.splitlines()[-1]))
    return [SimpleNamespace(**kernel) for kernel in kernels]


def patch_launches_to_compile_only(architecture):
    """Return the list that collects the compiled kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(run(*args, **kwargs | {"warmup": True}))
    return kernels


if __name__ == "__main__":
    module, function, architecture = sys.argv[1:]
    kernels = patch_launches_to_compile_only(int(architecture))
    getattr(importlib.import_module(module), function)(int(architecture))
    print(json.dumps([{"name": k.name, "shared": k.metadata.shared, "ptx": k.asm["ptx"]} for k in kernels]))
