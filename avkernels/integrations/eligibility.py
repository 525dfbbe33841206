"""The one decision between fused and original code: whatever the model would have computed, it still computes.

| part | tested by |
|---|---|
| arguments, tensor types, device, tracers and transforms | `accepts_call` |
| methods, helpers, hooks, attributes, weights and submodules | `nn.layer_check`, against the method's spec |
| host source that was never tested | `comparison`, once per process |
"""

from typing import Any

import torch
from torch import Tensor

from avkernels.dispatch.backend import get_forced_backend, get_gpu_info
from avkernels.integrations.comparison import are_digests_verified, get_source_mismatch
from avkernels.integrations.hosts.tested_sources import TESTED_DIGESTS
from avkernels.integrations.registry import Method, Patch
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import Inspection, is_traced_or_transformed


def accepts_call(method: Method, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether `method.run` handles these arguments."""
    if method.is_active is not None and not method.is_active():
        return False
    names, count = method.parameter_names, len(args)
    if count > len(names) and not method.takes_any_positional:
        return False
    for name in kwargs:
        if name not in names[count:] and (name in names or not method.takes_any_keyword):
            return False
    if count < method.required_count:
        for name in names[count : method.required_count]:
            if name not in kwargs:
                return False
    if method.accepts is not None:
        return method.accepts(instance, *args, **kwargs)
    return accepts_tensors(args[0] if args else kwargs[names[0]], *args[1:], *kwargs.values())


def accepts_tensors(x: Any, *others: Any) -> bool:
    """Return whether `x` is a plain tensor that the kernels can run on, and `others` hold no tensor subclass."""
    if type(x) not in PLAIN_TENSOR_TYPES or not call_untraced(_has_kernels, x.device) or is_traced_or_transformed():
        return False
    for value in others:
        if isinstance(value, Tensor) and type(value) not in PLAIN_TENSOR_TYPES:
            return False
    return x.layout == torch.strided and not x.is_nested


def _has_kernels(device: torch.device) -> bool:
    """Elsewhere the ops' PyTorch path is slower than the original code, so it runs only if a backend is forced."""
    gpu = get_gpu_info(device)
    return (gpu is not None and gpu.capability >= (8, 0)) or device.type == "meta" or get_forced_backend() is not None


def inspect_instance(instance: Any, patch: Patch, name: str, may_defer: bool = False) -> tuple[str | None, Inspection]:
    """Return why method `name` of `instance` must run its original code, or None, and what the walk found."""
    inspection, spec = Inspection(patch.describe_hooked_weight, may_defer), patch.methods[name].spec
    if spec is None:
        return None, inspection
    reason = inspection.check_root(instance, spec, patch.queries[name])
    if inspection.bypasses_block_hooks and inspection.fallback_blocks:  # those hooks may load a fallback's weights
        reason = (inspection := Inspection()).check_root(instance, spec, patch.queries[name])
    if reason:
        return reason, inspection
    digests = inspection.list_digests()
    if TESTED_DIGESTS.issuperset(digests):
        return None, inspection
    if patch.methods[name].build_samples is None:  # the enclosing method has checked the instance's own class
        is_verified = call_untraced(are_digests_verified, digests[1:])
        return None if is_verified else "its source differs from the tested releases", inspection
    arguments = (type(instance), patch.target, name, digests, len(inspection.fallback_blocks))
    return call_untraced(get_source_mismatch, *arguments), inspection
