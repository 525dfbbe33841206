"""Compile a kernel spec to object code, and load object code. Neither needs a GPU."""

import functools
import importlib.metadata
import platform
import tempfile
from pathlib import Path
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass.cutlass_dsl import CuTeDSL

from avkernels.kernels.hopper.spec import Kernel, KernelSpec

_OPTIONS = "--enable-tvm-ffi --gpu-arch sm_90a --divmod-semantics=legacy"
_FUNCTION_NAME = "launch"
# By default the launcher may use every instruction of the compiling CPU, which the loading CPU may lack.
_HOST_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"
# _OPTIONS overrides the first two. The runtime library's path is used only for loading.
_UNUSED_SETTINGS = ("arch", "enable_tvm_ffi", "shared_libs")


def compile_spec(spec: KernelSpec, options: str = "", **keywords: Any) -> Any:
    launcher, arguments = spec.get_entry()
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(launcher, *arguments, stream, options=f"{_OPTIONS} {options}", **keywords)


def compile_object_code(spec: KernelSpec) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        compile_spec(spec, no_jit_engine=True).export_to_c(file.name, _FUNCTION_NAME, host_cpu=_HOST_CPU)
        return Path(file.name).read_bytes()


def load_object_code(object_code: bytes) -> Kernel:
    """Return a callable that takes the launcher's arguments by position and runs on PyTorch's current stream."""
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(object_code)
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[_FUNCTION_NAME]


def describe_compiler() -> str:
    """Return every compiler input except the spec and the kernel sources. It names no path, GPU or Python version."""
    # The DSL reads its environment variables once, at import, and marks those that affect the generated code.
    environment = CuTeDSL._get_dsl().envar
    names = {setting.key_name for setting in environment._ENV_VAR_SPEC if setting.affects_compile}
    settings = {name: getattr(environment, name) for name in sorted(names.difference(_UNUSED_SETTINGS))}
    return f"{_describe_versions()} {platform.machine()} {_OPTIONS} {settings}"


@functools.cache
def _describe_versions() -> str:
    # CUDA_VERSION identifies the compiler that the DSL selected for the driver: CUDA 12's or CUDA 13's.
    return f"{cutlass.__version__} {cutlass.CUDA_VERSION!r} {importlib.metadata.version('apache-tvm-ffi')}"
