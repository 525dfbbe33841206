"""Backend selection."""

import contextlib
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast, get_args

import torch

from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.torch_compat import make_environment_probe

Backend = Literal["hopper", "triton", "torch"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)


@dataclass(frozen=True)
class Gpu:
    """The GPU properties that plans depend on."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def has_h100_memory(self) -> bool:
        """An H100's memory is fastest with few bytes in flight. Faster memory, such as an H200's, needs more."""
        return "H100" in self.name and "NVL" not in self.name


TARGETS = {
    "H100": Gpu("H100", (9, 0), 132),
    "H100-PCIe": Gpu("H100-PCIe", (9, 0), 114),
    "H100-NVL": Gpu("H100-NVL", (9, 0), 132),
    "H200": Gpu("H200", (9, 0), 132),
    "GH200": Gpu("GH200", (9, 0), 132),
    "H800": Gpu("H800", (9, 0), 132),
    "H20": Gpu("H20", (9, 0), 78),
    "A100": Gpu("A100", (8, 0), 108),
    "L40S": Gpu("L40S", (8, 9), 142),
    "B200": Gpu("B200", (10, 0), 148),
    "T4": Gpu("T4", (7, 5), 40),
}


class BackendSelection(NamedTuple):
    backend: Backend
    reason: str
    is_slow_fallback: bool = False
    notes: tuple[str, ...] = ()  # extra costs of the call, which `explain` reports

    def add_note(self, note: str) -> "BackendSelection":
        return self._replace(notes=(*self.notes, note))


_is_backend_variable_set = make_environment_probe("AVKERNELS_BACKEND")
_forced_backend: ContextVar[Backend | None] = ContextVar("avkernels_backend", default=None)


@contextlib.contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Run this thread's ops on one backend. An op that it cannot run raises RuntimeError."""
    token = _forced_backend.set(_validate_backend(name, "backend"))
    try:
        yield
    finally:
        _forced_backend.reset(token)


def get_forced_backend() -> Backend | None:
    """Return the backend named by `use_backend`, or else by AVKERNELS_BACKEND."""
    if (name := _forced_backend.get()) is not None:
        return name
    if not _is_backend_variable_set():
        return None
    variable = os.environ["AVKERNELS_BACKEND"]
    return _validate_backend(variable, "AVKERNELS_BACKEND") if variable else None


@functools.cache
def get_gpu_info(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, (properties.major, properties.minor), properties.multi_processor_count)


def select_backend(
    gpu: Gpu | None,
    forced: Backend | None,
    *,
    hopper_unsupported_reason: str | None = None,
    triton_unsupported_reason: str | None = None,
) -> BackendSelection:
    """Return the fastest backend that can run. The reasons say why the op's arguments rule a backend out."""
    if forced is not None:
        argument_reasons = {"hopper": hopper_unsupported_reason, "triton": triton_unsupported_reason}
        if reason := argument_reasons.get(forced) or _get_unsupported_reason(forced, gpu):
            raise RuntimeError(f"the {forced} backend was forced but cannot run: {reason}")
        return BackendSelection(forced, "forced")
    if gpu is None:
        return BackendSelection("torch", "the tensors are not on an NVIDIA GPU")
    hopper_reason = hopper_unsupported_reason or _get_unsupported_reason("hopper", gpu)
    if not hopper_reason:
        return BackendSelection("hopper", f"{gpu.name} is sm90")
    triton_reason = triton_unsupported_reason or _get_unsupported_reason("triton", gpu)
    reason = "; ".join(dict.fromkeys(filter(None, (hopper_reason, triton_reason))))
    return BackendSelection("torch" if triton_reason else "triton", reason, gpu.capability == (9, 0))


def warn_if_slow(selection: BackendSelection) -> None:
    """Warn once per reason that a Hopper GPU is not running the Hopper kernels."""
    if selection.is_slow_fallback:
        _warn_once(f"avkernels is using its slower {selection.backend} backend: {selection.reason}")


def get_dtype_unsupported_reason(dtype: torch.dtype) -> str | None:
    """Return why the tensor-core kernels cannot take `dtype`, or None if they can."""
    if dtype in (torch.bfloat16, torch.float16):
        return None
    return f"the kernels take bfloat16 and float16, and {dtype} keeps its precision in PyTorch"


def get_hopper_dtype_unsupported_reason(dtype: torch.dtype) -> str | None:
    """For the speech ops, whose Hopper backend also takes float32. Some of those kernels are written in Triton."""
    return get_triton_error() if dtype == torch.float32 else get_dtype_unsupported_reason(dtype)


def has_speech_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the speech ops have forward kernels for `dtype`. `device` matters only for float32."""
    if dtype != torch.float32:
        return get_dtype_unsupported_reason(dtype) is None
    return not (_get_unsupported_reason("hopper", get_gpu_info(device)) or get_triton_error())


def get_size_unsupported_reason(kernels: str, *limits: tuple[str, int, int]) -> str | None:
    """Return the first of the (name, size, limit) that `kernels` cannot take, or None."""
    for name, size, limit in limits:
        if size > limit:
            return f"{kernels} take at most {limit} {name}; got {size}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _validate_backend(name: str, source: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return cast(Backend, name)


def _get_unsupported_reason(backend: Backend, gpu: Gpu | None) -> str | None:
    if backend == "torch":
        return None
    if gpu is None:
        is_interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if is_interpreted else "the tensors are not on an NVIDIA GPU"
    architecture = f"{gpu.name} is sm{gpu.capability[0]}{gpu.capability[1]}"
    if backend == "hopper":
        return get_dsl_error() if gpu.capability == (9, 0) else f"the Hopper kernels need sm90 and {architecture}"
    if gpu.capability < (8, 0):
        return f"the Triton kernels need sm80 or later and {architecture}"
    return get_triton_error()


def get_triton_error() -> str | None:
    return _get_import_error(("triton",), "fix it with `pip install --upgrade triton`")


@Overridable
@functools.cache
def get_dsl_error() -> str | None:
    """Return why the Hopper kernels cannot load, with the fix, or None if they can."""
    return _get_import_error(("cutlass.cute", "tvm_ffi", "cuda.bindings.driver"), get_dsl_install_hint())


def get_dsl_install_hint() -> str:
    if sys.platform != "linux":
        return "the CuTe DSL is available only on Linux"
    if sys.version_info >= (3, 15):
        return (
            f"the CuTe DSL has no build for Python {sys.version_info[0]}.{sys.version_info[1]}, so create the "
            "environment with Python 3.14 (`uv venv --python 3.14`) and install avkernels in it"
        )
    extra = "[cu13]" if (torch.version.cuda or "").startswith("13.") else ""
    return f'fix it with `pip install --upgrade "nvidia-cutlass-dsl{extra}" apache-tvm-ffi cuda-bindings`'


@functools.cache
def _get_import_error(modules: tuple[str, ...], hint: str) -> str | None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # a mismatched native library raises more than ImportError
            return f"importing {module} failed ({error}); {hint}"
    return None
