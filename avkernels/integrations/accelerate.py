"""`accelerate` and `restore`."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from avkernels.integrations.eligibility import inspect_instance
from avkernels.integrations.patch import (
    get_installation,
    get_requested_dtype,
    install_patch,
    is_overridden,
    uninstall_patch,
)
from avkernels.integrations.registry import Patch, find_patch
from avkernels.integrations.report import Entry, Report
from avkernels.kernels.torch_compat import get_children

_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)
_CONTAINER_PACKAGES = ("diffusers", "transformers")


def accelerate(model: Any, *, dtype: torch.dtype | None = None, process_group: Any = None) -> Report:
    """Run the parts of `model` that avkernels knows on its kernels, and report what was replaced and what was left.

    `model` is an nn.Module, a pipeline or a processor. Only that instance changes, and its weights and state_dict keys
    do not. Whatever the kernels cannot reproduce keeps running the original code; this is decided anew on each call.
    Precision is lowered only on request: with `dtype`, replaced modules compute in it and still take and return the
    model's own dtype; torch.float8_e4m3fn applies to the large matrix products of speech encoders alone.
    With a torch.distributed `process_group`, its ranks split each frame of a VAE's `encode` and
    `decode`, and all return the whole result. Calling this again replaces the earlier settings.
    """
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}; got {dtype!r}")
    targets = _list_targets(model)
    is_float8 = dtype == torch.float8_e4m3fn
    if is_float8 and not any(patch.takes_float8 for _, _, patch in targets):
        raise ValueError(f"dtype={dtype} needs a speech encoder; {type(model).__name__} contains none")
    if process_group is not None:
        _check_process_group(process_group, model, [patch for _, _, patch in targets])
    for _, part, patch in targets:
        own_dtype = None if is_float8 and not patch.takes_float8 else dtype
        install_patch(part, patch, own_dtype, process_group if patch.shared_methods else None)
    replaced: list[Entry] = []
    left: list[Entry] = []
    messages, reported_paths = [], {path for path, _, patch in targets if patch.is_reported}
    fused_paths: set[str] = set()
    for path, part, patch in targets:
        ancestors = _list_ancestor_paths(path)
        if not patch.is_reported or (patch.is_layer and not reported_paths.isdisjoint(ancestors)):
            continue
        if patch.parent_package is not None and not fused_paths.isdisjoint(ancestors):
            continue
        is_replaced, reason = _get_status(part, patch)
        if is_replaced and patch.get_warning and (message := patch.get_warning(part, get_requested_dtype(part))):
            messages.append(f"avkernels: {message}")
            reason = f"{reason}; {message}" if reason else message
        if is_replaced and "forward" in patch.methods:
            fused_paths.add(path)
        (replaced if is_replaced else left).append(Entry(path, type(part).__name__, reason))
    report = Report(type(model).__name__, tuple(replaced), tuple(left))
    for message in dict.fromkeys(messages if replaced else [f"avkernels replaced nothing. {report}"]):
        warnings.warn(message, stacklevel=2)
    return report


def restore(model: Any) -> None:
    """Undo `accelerate`. A model that was not accelerated is left as it is."""
    for _, part in _list_components(model):
        uninstall_patch(part)


def _list_targets(model: Any) -> list[tuple[str, Any, Patch]]:
    targets, reported_paths, parts = [], set[str](), dict(_list_components(model))
    for path, part in parts.items():
        if (patch := find_patch(type(part))) is None:
            continue
        if patch.parent_package is not None:
            ancestors = _list_ancestor_paths(path)
            modules = (cls.__module__ for each in ancestors for cls in type(parts.get(each)).__mro__)
            is_in_package = any(name.startswith(patch.parent_package) for name in modules)
            if not is_in_package or not reported_paths.isdisjoint(ancestors) or not patch.selects(part):
                continue
        if patch.is_reported and not patch.keeps_single_layers:
            reported_paths.add(path)
        targets.append((path, part, patch))
    return targets


def _list_ancestor_paths(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names))]


def _check_process_group(group: Any, model: Any, patches: list[Patch]) -> None:
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group must be a torch.distributed group that includes this rank; got {group!r}")
    if not any(patch.shared_methods for patch in patches):
        raise ValueError(
            f"process_group needs a VAE of the Wan or HunyuanVideo families; {type(model).__name__} contains none"
        )


def _get_status(instance: Any, patch: Patch) -> tuple[bool, str]:
    """Return whether any method of `instance` is eligible now, and the first reason for running original code."""
    if get_installation(instance) is None:
        return False, "it is parametrized"
    is_replaced, reasons = False, []
    for name in patch.methods:
        reason, inspection = inspect_instance(instance, patch, name)
        reason = reason or patch.methods[name].check_defaults(instance)
        if is_overridden(instance, name):
            reason = f"{name} is replaced on the instance"
        is_replaced |= reason is None
        if reason:
            reasons.append(reason)
        elif count := len(inspection.fallback_reasons):
            reasons.append(f"original code in {count} of its blocks: {inspection.fallback_reasons[0]}")
    return is_replaced, next(iter(reasons), "")


def _list_components(model: Any) -> list[tuple[str, Any]]:
    if isinstance(model, type | torch.Tensor) or not hasattr(model, "__dict__"):
        raise TypeError(f"model must be an nn.Module, a pipeline or a processor; got {type(model).__name__}")
    return list(_walk_components(model, "", set()))


def _walk_components(part: Any, path: str, visited_ids: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield submodules, and the components that pipelines and processors hold as plain attributes, each once."""
    if id(part) in visited_ids:
        return
    visited_ids.add(id(part))
    yield path, part
    members = get_children(part) if isinstance(part, nn.Module) else vars(part)
    for name, member in members.items():
        if isinstance(member, nn.Module) or _is_library_object(member):
            yield from _walk_components(member, f"{path}.{name}" if path else name, visited_ids)


def _is_library_object(member: Any) -> bool:
    packages = (cls.__module__.partition(".")[0] for cls in type(member).__mro__)
    return any(package in _CONTAINER_PACKAGES for package in packages) and hasattr(member, "__dict__")
