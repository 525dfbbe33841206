"""Patch one instance by moving it to a subclass of the same name.

Nothing is stored on the instance, so its state_dict, `.to()`, copies and replicas behave as before, and other
instances are unaffected.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from avkernels.integrations.call_replay import describe_call
from avkernels.integrations.eligibility import accepts_call, inspect_instance
from avkernels.integrations.registry import Context, Patch, find_patch
from avkernels.integrations.shared_call import share_call
from avkernels.integrations.vae.precision import needs_grad, select_precision
from avkernels.integrations.warmup import call_with_warmup
from avkernels.kernels.torch_compat import unwrap_compiled_module
from avkernels.nn.class_info import WRAPPERS_ATTRIBUTE
from avkernels.nn.layer_check import get_child

_process_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Installation(NamedTuple):
    original: type
    patch: Patch
    dtype: torch.dtype | None


def get_installation(instance: Any) -> Installation | None:
    return getattr(type(instance), "_avkernels", None)


def get_requested_dtype(instance: Any) -> torch.dtype | None:
    """Return the `dtype` argument of the `accelerate` call that patched `instance`."""
    installation = get_installation(instance)
    return None if installation is None else installation.dtype


def is_accelerated_alike(module: Any, child_name: str) -> bool:
    """Return whether the submodule has been accelerated, and with the dtype of `module`."""
    installation = get_installation(unwrap_compiled_module(get_child(module, child_name)))
    return installation is not None and installation.dtype == get_requested_dtype(module)


def get_process_group(instance: Any) -> Any:
    """Return the `process_group` argument of the `accelerate` call that patched `instance`. Copies have none."""
    return _process_groups.get(instance)


def find_context(instance: Any, patch: Patch, name: str) -> Context | None:
    """Return the context for the fused form of method `name`, or None if `instance` is not eligible now."""
    may_defer = not torch.is_grad_enabled()  # otherwise fused code must know all weights before it starts
    reason, inspection = inspect_instance(instance, patch, name, may_defer)
    if reason is not None:
        return None
    dtype = get_requested_dtype(instance)
    return Context(dtype, inspection.tensors, inspection.fallback_blocks, inspection.inspect_item, None, inspection)


def install_patch(instance: Any, patch: Patch, dtype: torch.dtype | None, group: Any = None) -> None:
    uninstall_patch(instance)
    if not parametrize.is_parametrized(instance):  # a parametrization needs its own subclass to stay on top
        original: type = type(instance)
        _set_class(instance, _make_subclass(original, patch, dtype, group is not None), patch)
        if group is not None:
            _process_groups[instance] = group


def uninstall_patch(instance: Any) -> None:
    installation, cls = get_installation(instance), type(instance)
    if installation is None:
        return
    if installation.patch.shared_methods:
        _process_groups.pop(instance, None)
    if "_avkernels" in vars(cls):
        _set_class(instance, installation.original, installation.patch)
    else:  # torch.nn.utils.parametrize has put a subclass of its own on top
        cls.__bases__ = tuple(installation.original if "_avkernels" in vars(base) else base for base in cls.__bases__)


def is_overridden(instance: Any, name: str) -> bool:
    """Return whether an attribute of the instance hides the method `name` and is not known to call it."""
    return name in vars(instance) and not _find_bound_methods(instance, name)


def _find_bound_methods(instance: Any, name: str) -> list[tuple[Any, str]]:
    """Return (dict, key) for each place where an offload hook (accelerate's, diffusers') keeps the method it wraps."""
    function = getattr(type(instance), name, None)
    references = getattr(vars(instance).get("_diffusers_hook"), "_fn_refs", ())
    return [
        (namespace, key)
        for namespace in map(vars, (instance, *references))
        for key, value in namespace.items()
        if isinstance(value, MethodType) and value.__self__ is instance and value.__func__ is function
    ]


def _set_class(instance: Any, cls: type, patch: Patch) -> None:
    for name in {*patch.methods, *patch.shared_methods}:
        for namespace, key in _find_bound_methods(instance, name):
            namespace[key] = MethodType(getattr(cls, name), instance)
    instance.__class__ = cls


@functools.cache
def _make_subclass(original: type, patch: Patch, dtype: torch.dtype | None, is_shared: bool) -> type:
    def reduce_instance(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank_instance, (original, patch.target, dtype), self.__getstate__()

    wrappers = {name: _make_wrapper(original, patch, name) for name in patch.methods if hasattr(original, name)}
    for name in patch.shared_methods if is_shared else ():
        wrappers[name] = _make_shared_wrapper(original, patch, name, wrappers.get(name))
    namespace = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")} | wrappers
    namespace |= {"_avkernels": Installation(original, patch, dtype), WRAPPERS_ATTRIBUTE: wrappers}
    subclass = type(original.__name__, (original,), namespace | {"__reduce_ex__": reduce_instance})
    wrappers |= {name: vars(subclass)[name] for name in wrappers}  # the host's __init_subclass__ may decorate them
    return subclass


def _blank_instance(original: type, target: str, dtype: torch.dtype | None) -> Any:
    """Return the object that pickle and deepcopy fill in. Stored pickles call this by name, with these arguments."""
    patch = find_patch(original)
    return object.__new__(original if patch is None else _make_subclass(original, patch, dtype, False))


def _make_wrapper(original: type, patch: Patch, name: str) -> Callable[..., Any]:
    method = patch.methods[name]

    @functools.wraps(getattr(original, name))
    def run_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if method.shortcut is not None and (result := method.shortcut(self, *args, **kwargs)) is not NotImplemented:
            return result
        # There is no installation if a hook kept this function past restore().
        if get_installation(self) is not None and accepts_call(method, self, args, kwargs):
            result = _run_fused(self, patch, name, args, kwargs)
            if result is not NotImplemented:
                return result
        return getattr(original, name)(self, *args, **kwargs)

    return run_method


def _run_fused(instance: Any, patch: Patch, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method = patch.methods[name]
    call = describe_call(instance, (name, args, kwargs)) if method.is_replayable else None
    if call is not None and (result := call.replay_launches()) is not NotImplemented:
        return result
    if (context := find_context(instance, patch, name)) is None:
        return NotImplemented
    if not isinstance(instance, nn.Module):
        return method.run(context, instance, *args, **kwargs)
    if call is None:
        return call_with_warmup(method.run, context, instance, *args, **kwargs)
    return call.run_and_record(context, lambda: call_with_warmup(method.run, context, instance, *args, **kwargs))


def _make_shared_wrapper(
    original: type, patch: Patch, name: str, fused_wrapper: Callable[..., Any] | None
) -> Callable[..., Any]:
    """The ranks compare their calls on the host, so `torch.compile` must leave the method alone."""
    input_names = list(inspect.signature(getattr(original, name)).parameters)[1:2]

    @functools.wraps(getattr(original, name))
    def run_shared_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = next(iter([*args, *map(kwargs.get, input_names)]), None)

        @functools.cache
        def get_context() -> Context | None:
            if fused_wrapper is None or x is None or not accepts_call(patch.methods[name], self, args, kwargs):
                return None
            return None if get_installation(self) is None else find_context(self, patch, name)

        def can_shard() -> bool:
            context = get_context()
            if context is None or context.fallback_blocks or needs_grad(context, x):
                return False
            return select_precision(context, self, x) is not None

        with share_call(get_process_group(self), name, x, can_shard if fused_wrapper else None):
            result = NotImplemented
            if (context := get_context()) is not None:
                result = call_with_warmup(patch.methods[name].run, context, self, *args, **kwargs)
            return getattr(original, name)(self, *args, **kwargs) if result is NotImplemented else result

    return torch.compiler.disable(run_shared_method)
