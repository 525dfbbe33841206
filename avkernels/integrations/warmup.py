"""Compile all the kernels of a model's call in one parallel batch, on its first compile-cache miss.

The kernels are found by repeating the call on a copy of the module and the arguments that holds meta tensors.
"""

import functools
import io
import logging
import pickle
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.dispatch.backend import Gpu, get_gpu_info
from avkernels.dispatch.compile_cache import Discovery, kernel_discovery, start_workers_if_cache_is_empty
from avkernels.dispatch.explain import Explanation, record_calls
from avkernels.kernels.torch_compat import has_global_hooks, unwrap_compiled_module
from avkernels.ops.vae_layers import frame_attention

_logger = logging.getLogger("avkernels")
# True inside `call_with_warmup`. The outermost call's discovery covers the calls nested in it.
_is_nested_call = ContextVar("avkernels_is_nested_call", default=False)
_has_started = threading.Event()  # set by the first call in a process that uses CUDA


def call_with_warmup[Result](function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Return `function(*args, **kwargs)`. `function` must reach the model through its arguments, not a closure."""
    if torch.compiler.is_compiling() or _is_nested_call.get():
        return function(*args, **kwargs)
    if not _has_started.is_set() and torch.cuda.is_initialized():
        _has_started.set()
        if (gpu := _get_current_gpu()) is not None and gpu.capability == (9, 0):
            with start_workers_if_cache_is_empty():
                return call_with_warmup(function, *args, **kwargs)
    autocast_dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
    modes = autocast_dtype, torch.is_grad_enabled()
    discovery_token = kernel_discovery.set(lambda: _discover_kernels(function, args, kwargs, *modes))
    nesting_token = _is_nested_call.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _is_nested_call.reset(nesting_token)
        kernel_discovery.reset(discovery_token)


def _discover_kernels(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    autocast_dtype: torch.dtype | None,
    is_grad_enabled: bool,
) -> Discovery:
    if has_global_hooks():  # they would run on the copy
        return Discovery()
    explanations: list[Explanation] = []
    try:
        meta_args, meta_kwargs = _copy_to_meta((args, kwargs), autocast_dtype)
        with record_calls(_get_current_gpu()) as explanations:
            if is_grad_enabled:  # in a new thread, since the miss may be below autograd or inside a checkpoint
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(copy_context().run, lambda: _run_backward(function(*meta_args, **meta_kwargs))).result()
            else:
                function(*meta_args, **meta_kwargs)
    except Exception:  # for example code that reads a tensor's values; the real call compiles what is still missing
        _logger.debug("avkernels: kernel discovery stopped early", exc_info=True)
    specs = [spec for explanation in explanations for spec in explanation.kernels]
    if not any(explanation.backend == "triton" for explanation in explanations):
        return Discovery(specs)
    # A bfloat16 or float32 model also has kernels for float16 operands. The reverse does not occur.
    dtypes = {getattr(spec, "dtype", None) for spec in specs}
    dtype = next(filter(dtypes.__contains__, ("bfloat16", "float32")), "float16")
    return Discovery(specs, functools.partial(_warm_up_triton, getattr(torch, dtype)))


def _run_backward(result: Any) -> None:
    """Run the backward pass of a result that records gradients, so that its kernels are found too."""
    if isinstance(result, Tensor) and result.requires_grad:
        result.backward(torch.empty_like(result))
    elif isinstance(result, tuple | dict) and result:
        _run_backward(next(iter(result.values() if isinstance(result, dict) else result)))


def _warm_up_triton(dtype: torch.dtype) -> None:
    """Start Triton and compile the VAEs' attention kernel, which takes seconds and is the same for every shape."""
    if not torch.cuda.is_current_stream_capturing():
        tokens = torch.zeros(1, 64, 64, dtype=dtype, device="cuda")
        frame_attention(tokens, tokens, tokens, 64)


def _get_current_gpu() -> Gpu | None:
    return get_gpu_info(torch.device("cuda", torch.cuda.current_device()))


def _copy_to_meta(value: Any, autocast_dtype: torch.dtype | None) -> Any:
    """Return a deep copy with meta tensors, and with modules that have no hooks and no methods set on the instance.

    Autocast does not apply to meta tensors, so float32 tensors get `autocast_dtype`.
    """
    shared_objects: dict[int, Any] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, Tensor):
                if id(item) not in shared_objects:
                    originals.append(item)
                    shared_objects[id(item)] = _make_meta_tensor(item, autocast_dtype)
            elif isinstance(item, type | types.FunctionType | types.ModuleType):
                shared_objects[id(item)] = item
            else:
                return None
            return id(item)

        def reducer_override(self, item: Any) -> Any:
            if not isinstance(item, nn.Module):
                return NotImplemented
            module = unwrap_compiled_module(item)
            return _make_empty_instance, (type(module),), _get_state_without_hooks(module)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return shared_objects[key]

    originals: list[Tensor] = []  # keeps the ids unique
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return Unpickler(io.BytesIO(buffer.getvalue())).load()


def _make_meta_tensor(tensor: Tensor, autocast_dtype: torch.dtype | None) -> Tensor:
    dtype = autocast_dtype if autocast_dtype and tensor.dtype == torch.float32 else tensor.dtype
    meta_tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
    meta_tensor = nn.Parameter(meta_tensor, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta_tensor
    return meta_tensor.requires_grad_(tensor.requires_grad)


def _make_empty_instance(cls: type) -> Any:
    return object.__new__(cls)


def _get_state_without_hooks(module: nn.Module) -> dict[str, Any]:
    """Offload hooks replace methods on the instance, with closures over the real module, so those are left out too."""
    state = {
        name: value
        for name, value in vars(module).items()
        if "hook" not in name and not (callable(value) and hasattr(type(module), name))
    }
    return vars(nn.Module()) | state
