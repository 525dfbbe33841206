"""Hooks that only move or cast a layer's weights: group offloading, sequential offloading and layerwise casting.

Fused code does not run them. It reads each weight where it is stored, and converts a copy just before the layer runs.
"""

import functools
import hashlib
import inspect
from typing import Any

import torch
from torch import Tensor

from avkernels.integrations.hosts.tested_sources import TESTED_DIGESTS
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES, get_children, get_parameters
from avkernels.nn.layer_check import LayerSpec, get_class_path, get_tensor

_GROUP_OFFLOADING = "diffusers.hooks.group_offloading.GroupOffloadingHook"
# It records the order in which groups run, for prefetching. A group that it misses loads itself.
_ORDER_TRACKING = "diffusers.hooks.group_offloading.LayerExecutionTrackerHook"
_CASTING = "diffusers.hooks.layerwise_casting.LayerwiseCastingHook"
_DEVICE_ALIGNMENT = "accelerate.hooks.AlignDevicesHook"
_SEQUENCE = "accelerate.hooks.SequentialHook"
HOOK_CLASSES = (_GROUP_OFFLOADING, _ORDER_TRACKING, _CASTING, _DEVICE_ALIGNMENT, _SEQUENCE)
_DIFFUSERS_WRAPPER = (
    "diffusers.hooks.hooks",
    "HookRegistry.register_hook.<locals>.create_new_forward.<locals>.new_forward",
)
_ACCELERATE_WRAPPER = ("accelerate.hooks", "add_hook_to_module.<locals>.new_forward")


@functools.cache
def compute_source_digest(cls: type) -> str | None:
    try:
        return hashlib.sha256(inspect.getsource(cls).encode()).hexdigest()[:16]
    except OSError:
        return None


def get_stored_tensor(layer: Any, name: str) -> Any:
    """Return a weight, also one that sequential offloading has replaced by a meta tensor."""
    tensor = get_tensor(layer, name)
    if "_hf_hook" in layer.__dict__ and isinstance(tensor, Tensor) and tensor.is_meta:
        for hook in getattr(layer._hf_hook, "hooks", (layer._hf_hook,)):
            if getattr(hook, "offload", False):
                return hook.weights_map[name].detach()
    return tensor


def describe_hooked_weight(layer: Any, spec: LayerSpec) -> Tensor | None:
    """Return an empty tensor with the device and dtype in which `layer` computes, or None if its hooks must run."""
    hooks = _list_hooks(layer)
    if not hooks or not all(_can_bypass(hook, layer, spec) for hook in hooks.values()):
        return None
    leaf = next((module for module in layer.modules() if get_tensor(module, "weight") is not None), layer)
    weight = next(leaf.parameters(), None)
    if weight is None:
        return None
    casting = (hooks if leaf is layer else _list_hooks(leaf) or {}).get(_CASTING)
    device = weight.device
    if _GROUP_OFFLOADING in hooks:
        device = hooks[_GROUP_OFFLOADING].group.onload_device
    elif _DEVICE_ALIGNMENT in hooks:
        device = hooks[_DEVICE_ALIGNMENT].execution_device
    return torch.empty(0, device=device, dtype=weight.dtype if casting is None else casting.compute_dtype)


def _list_hooks(layer: Any) -> dict[str, Any] | None:
    """Return the innermost hook of each class, or None unless tested hooks are all that wraps the class's `forward`."""
    forward, hooks = layer.forward, []
    while type(forward) is functools.partial and len(forward.args) == 1 and forward.args[0] is layer:
        function: Any = forward.func
        name = hasattr(function, "__code__") and (function.__globals__["__name__"], function.__code__.co_qualname)
        if name == _DIFFUSERS_WRAPPER:
            reference = function.__closure__[0].cell_contents
            hook, forward = getattr(reference.pre_forward, "__self__", None), reference.forward
            if hook is None or (reference.pre_forward, reference.post_forward) != (hook.pre_forward, hook.post_forward):
                return None
            hooks.append(hook)
        elif name == _ACCELERATE_WRAPPER and forward is not layer._old_forward:
            hooks += [layer._hf_hook, *getattr(layer._hf_hook, "hooks", ())]
            forward = layer._old_forward
        else:
            return None
    is_own = getattr(forward, "__self__", None) is layer and forward.__func__ is getattr(type(layer), "forward", None)
    return {get_class_path(type(hook)): hook for hook in hooks} if is_own and all(map(_is_tested, hooks)) else None


def _is_tested(hook: Any) -> bool:
    cls: type = type(hook)
    if get_class_path(cls) not in HOOK_CLASSES or compute_source_digest(cls) not in TESTED_DIGESTS:
        return False
    functions = [getattr(method, "__func__", None) for method in (hook.pre_forward, hook.post_forward)]
    modules = {base.__module__ for base in cls.__mro__}
    return all(getattr(function, "__globals__", {}).get("__name__") in modules for function in functions)


def _can_bypass(hook: Any, layer: Any, spec: LayerSpec) -> bool:
    class_path, weights = get_class_path(type(hook)), [t for t in get_parameters(layer).values() if t is not None]
    if class_path == _CASTING:
        return not get_children(layer) and all(weight.dtype == hook.storage_dtype for weight in weights)
    if class_path == _GROUP_OFFLOADING:
        # A prefetched group is written on another stream, and a submodule that fused code calls needs its weights.
        calls_submodule = any(get_children(layer).get(name) is not None for name in spec.variables or ())
        if hook.group.offload_to_disk_path is not None or not hook.group.onload_self or calls_submodule:
            return False
        # The hook copies the lists among its arguments, so Wan's blocks would lose their caches.
        takes_list = "feat_cache" in inspect.unwrap(layer.forward).__code__.co_varnames
        return not takes_list or "feat_cache" in (hook.config.exclude_kwargs or ())
    if class_path == _DEVICE_ALIGNMENT:  # weights that are not offloaded belong to a model on several devices
        if hook.execution_device is None or hook.place_submodules or (weights and not hook.offload):
            return False
        stored = [
            get_stored_tensor(layer, name) for name, weight in get_parameters(layer).items() if weight is not None
        ]
        return all(type(tensor) in PLAIN_TENSOR_TYPES and tensor.is_floating_point() for tensor in stored)
    return True
