"""The only module that uses private PyTorch names. Each has a fallback on public names that is slower but correct."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

PLAIN_TENSOR_TYPES = (torch.Tensor, nn.Parameter, nn.Buffer)  # only Dynamo reports a tensor's type as nn.Buffer

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_MODULE_STATE = vars(nn.Module())
_HAS_MEMBER_TABLES = {"_modules", "_parameters", "_buffers"} <= _MODULE_STATE.keys()
_HAS_HOOK_TABLES = all(f"_{kind}" in _MODULE_STATE and hasattr(torch_module, f"_global_{kind}") for kind in _HOOK_KINDS)
_HAS_KEYWORD_HOOK_TABLES = {"_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"} <= _MODULE_STATE.keys()
# The instance attributes that nn.Module keeps for itself, as opposed to those that a model defines.
MODULE_BOOKKEEPING_NAMES = frozenset(_MODULE_STATE) - {"training"}
# The attribute with the F.pad argument that a conv with a non-zero `padding_mode` reads.
CONV_PAD_ATTRIBUTE = "_reversed_padding_repeated_twice"


def get_children(module: Any) -> Mapping[str, Any]:
    """Return the direct submodules by name. A value may be None."""
    if _HAS_MEMBER_TABLES:
        return module._modules
    return {name: child for name, child in module.named_modules(remove_duplicate=False) if name and "." not in name}


def get_parameters(module: Any) -> Mapping[str, Any]:
    """Return the module's own parameters by name. A value may be None."""
    if _HAS_MEMBER_TABLES:
        return module._parameters
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def get_buffers(module: Any) -> Mapping[str, Any]:
    """Return the module's own buffers by name. A value may be None."""
    if _HAS_MEMBER_TABLES:
        return module._buffers
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def has_hooks(module: Any) -> bool:
    """Return whether calling `module` runs a hook of its own. No public name can rule that out."""
    if not _HAS_HOOK_TABLES:
        return True
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


# From a module's `__dict__`: `any` of the result is `has_hooks`, in a third of the time. Dynamo does not guard it.
get_hook_tables: Callable[[Mapping[str, Any]], Sequence[Any]] = (
    operator.itemgetter(*[f"_{kind}" for kind in _HOOK_KINDS]) if _HAS_HOOK_TABLES else lambda state: (True,)
)
# The same, followed by the tables of `get_parameters` and `get_children`. It raises KeyError if PyTorch has none.
get_module_tables = operator.itemgetter(*[f"_{kind}" for kind in _HOOK_KINDS], "_parameters", "_modules")


def has_keyword_hooks(module: Any) -> bool:
    """Return whether a forward hook of `module` receives its keyword arguments. No public name can rule that out."""
    if not _HAS_KEYWORD_HOOK_TABLES:
        return has_hooks(module)
    return bool(module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs)


def list_forward_hooks(module: Any) -> list[Any] | None:
    """Return the forward hooks of `module`, or None if it may have another kind. No public name can rule that out."""
    if not _HAS_HOOK_TABLES or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return None
    return list(module._forward_hooks.values())


def is_pinning_iterator(value: Any) -> bool:
    """Return whether `value` is a DataLoader's iterator that pins its batches. No public name tells."""
    return bool(getattr(value, "_pin_memory", False))


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook is registered for all modules. No public name can rule that out."""
    if not _HAS_HOOK_TABLES:
        return True
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def unwrap_compiled_module(module: Any) -> Any:
    """Return the module inside a `torch.compile` wrapper, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def _find_private(path: str) -> Any:
    """Return `torch.<path>`, or None if this PyTorch release lacks it."""
    value: Any = torch
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def _is_cpu_or_cuda_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def _has_no_memory(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize


_are_functorch_transforms_active = _find_private("_C._are_functorch_transforms_active")
_HAS_TRANSFORM_STATE = _are_functorch_transforms_active is not None and hasattr(forward_ad, "_current_level")
_DisableAutocast = _find_private("_C._DisableAutocast")
_TensorGuards = _find_private("_C._dynamo.guards.TensorGuards")
_empty_strided_cuda = _find_private("_C._dynamo.guards._empty_strided_cuda")
_is_zero_tensor = _find_private("Tensor._is_zerotensor") or _has_no_memory
_is_deterministic = _find_private("_C._get_deterministic_algorithms") or torch.are_deterministic_algorithms_enabled

# These run on every call, so they are bound without a Python wrapper.
get_current_device: Callable[[], int] = _find_private("_C._cuda_getDevice") or torch.cuda.current_device
is_autocast_enabled: Callable[[], bool] = (
    _find_private("_C._is_any_autocast_enabled") or _is_cpu_or_cuda_autocast_enabled
)
is_jit_tracing: Callable[[], bool] = _find_private("_C._is_tracing") or torch.jit.is_tracing
is_view: Callable[[Tensor], bool] = _find_private("Tensor._is_view") or (lambda tensor: True)
get_raw_stream: Callable[[int], int] = _find_private("_C._cuda_getCurrentRawStream") or (
    lambda device_index: torch.cuda.current_stream(device_index).cuda_stream
)
# Only an optimization: a mode that stays active must still tell which calls to ignore.
disable_torch_function: Callable[[], Any] = _find_private("_C.DisableTorchFunction") or contextlib.nullcontext
# Truthy while a TorchDispatchMode is active. No public name can rule that out.
has_dispatch_modes: Callable[[], int] = _find_private("_C._len_torch_dispatch_stack") or (lambda: True)


def is_transformed() -> bool:
    """Return whether forward-mode autograd or a torch.func transform is active. No public name can rule that out."""
    return not _HAS_TRANSFORM_STATE or forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_exporting() -> bool:
    """Return `torch.compiler.is_exporting()` also under Dynamo, which replaces that call with the constant True."""
    return torch.compiler.is_exporting()


# What `torch.compiler.assume_constant_result` sets, without its import of Dynamo. A Dynamo that ignores the attribute
# traces the function and gets True, which selects the ops that have a backward.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_lazy(tensor: Tensor) -> bool:
    """Return whether the tensor's memory does not hold its values: a negative or conjugate view, or a ZeroTensor."""
    return tensor.is_neg() or tensor.is_conj() or _is_zero_tensor(tensor)


def disable_autocast() -> contextlib.AbstractContextManager[Any]:
    if _DisableAutocast is not None:
        return _DisableAutocast()
    stack = contextlib.ExitStack()
    for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


def make_tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """Return a predicate for whether its arguments have the metadata of `tensors`. It holds no reference to them."""
    if _TensorGuards is None:
        expected = list(map(_get_metadata, tensors))
        return lambda *others: list(map(_get_metadata, others)) == expected
    if len(set(map(id, tensors))) == len(tensors):
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = list(map(make_tensor_guard, tensors))  # TensorGuards rejects a tensor that is passed twice
    return lambda *others: all(guard(other) for guard, other in zip(guards, others, strict=True))


def _get_metadata(tensor: Tensor) -> tuple[object, ...] | None:
    if tensor.is_nested:
        return None
    layout = tensor.dtype, tensor.device, tensor.shape, tensor.stride()
    return type(tensor), *layout, tensor.requires_grad, is_lazy(tensor)


def allocate_cuda(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate on the current GPU. `shape` and `strides` must be plain tuples.

    Inductor's allocator takes half the host time, but lacks the NaN fill of deterministic mode.
    """
    if _empty_strided_cuda is None or _is_deterministic():
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
    return _empty_strided_cuda(shape, strides, dtype)


def is_conv_tf32_allowed() -> bool:
    """Return whether PyTorch's float32 convolutions may use TF32. `cudnn.allow_tf32` can raise, so it is not read."""
    return torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def is_matmul_tf32_allowed() -> bool:
    """Return whether PyTorch's float32 matrix products may use TF32."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def make_environment_probe(name: str) -> Callable[[], bool]:
    """Return a function for `name in os.environ`, which itself raises and catches KeyError, at a cost of 1 µs."""
    if isinstance(table := getattr(os.environ, "_data", None), dict):
        return functools.partial(table.__contains__, os.environ.encodekey(name))
    return lambda: name in os.environ
