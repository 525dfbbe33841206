"""The dtype in which fused VAE code computes, and the calls that it leaves to the original code."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avkernels.dispatch.backend import get_forced_backend, get_gpu_info, select_backend
from avkernels.dispatch.explain import active_recorder
from avkernels.integrations.registry import Context
from avkernels.kernels.torch_compat import is_conv_tf32_allowed
from avkernels.nn.class_info import call_untraced

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_GRAD_MODE_WARNING = (
    "avkernels: the VAE is in eval mode and records gradients of its weights; call it under torch.no_grad() for speed"
)


class Precision(NamedTuple):
    compute: torch.dtype
    result: torch.dtype
    is_autocast: bool
    records_grad: bool = False
    is_checkpointed: bool = False

    def set_autocast(self, x: Tensor, enabled: bool) -> contextlib.AbstractContextManager[Any]:
        """Suspend the caller's autocast for fused code, or resume it for a fallback block."""
        return torch.autocast(x.device.type, self.result, enabled) if self.is_autocast else contextlib.nullcontext()


def select_precision(context: Context, module: nn.Module, x: Tensor, caches: Iterable[Any] = ()) -> Precision | None:
    """Return None where the original code must run: for true float32 on a GPU and for bad input."""
    if not context.tensors or x.dim() != 5 or x.numel() == 0 or not x.is_floating_point():
        return None
    records_grad = needs_grad(context, x, caches)
    if records_grad and any(t.requires_grad and (t.device != x.device or t.itemsize == 1) for t in context.tensors):
        return None  # offloading or casting hooks decide where such a weight's gradient goes
    if records_grad and x.is_cuda and not (module.training or x.requires_grad or torch.compiler.is_compiling()):
        warnings.warn(_GRAD_MODE_WARNING, stacklevel=1)
    weight = context.tensors[0]
    is_autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    if is_autocast and torch.float64 not in (weight.dtype, x.dtype):
        result = torch.get_autocast_dtype(x.device.type)
    elif x.dtype == weight.dtype and not is_autocast:
        result = x.dtype
    else:
        return None
    # Gradients underflow in float16 unless the caller, who would have to know of it, scales the loss.
    compute = result if records_grad and context.dtype == torch.float16 else context.dtype or result
    is_faster = x.is_cpu or compute != result or compute in _HALF_DTYPES or can_use_tf32(compute, x.device)
    if weight.device != x.device or not is_faster:
        return None
    return Precision(compute, result, is_autocast, records_grad, getattr(module, "gradient_checkpointing", False))


def needs_grad(context: Context, x: Tensor, caches: Iterable[Any] = ()) -> bool:
    """A fallback block may hold trainable tensors anywhere, as in a hook's closure."""
    if not torch.is_grad_enabled():
        return False
    tensors = x, *caches, *context.tensors
    return bool(context.fallback_blocks) or any(isinstance(t, Tensor) and t.requires_grad for t in tensors)


def can_use_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `dtype` is float32, PyTorch's flags allow TF32 in convs, and `device` has the kernels for it."""
    if dtype != torch.float32 or not has_hopper_kernels(device):
        return False
    if not torch.compiler.is_dynamo_compiling():
        return is_conv_tf32_allowed()
    # Dynamo can guard only the older flag.
    return call_untraced(_can_read_legacy_flag) and torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32


def _can_read_legacy_flag() -> bool:
    """Reading `cudnn.allow_tf32` raises once the `fp32_precision` flags disagree with it."""
    try:
        return torch.backends.cudnn.allow_tf32 is not None
    except RuntimeError:
        return False


def has_hopper_kernels(device: torch.device) -> bool:
    return call_untraced(_has_hopper_kernels, device)


def _has_hopper_kernels(device: torch.device) -> bool:
    recorder = active_recorder.get() if device.type == "meta" else None
    gpu = recorder.target if recorder else get_gpu_info(device)
    return get_forced_backend() in (None, "hopper") and select_backend(gpu, None).backend == "hopper"


def get_precision_warning(module: nn.Module, dtype: torch.dtype | None) -> str | None:
    weight = next(module.parameters(), None)
    if weight is None or weight.dtype in _HALF_DTYPES or dtype in _HALF_DTYPES:
        return None
    # A model is often accelerated before it is moved to its GPU.
    device = torch.device("cuda") if weight.is_cpu and torch.cuda.is_available() else weight.device
    if can_use_tf32(weight.dtype, device):
        return None
    return (
        f"little is gained, since a {weight.dtype} VAE stays with PyTorch unless TF32 convs run on a Hopper GPU; "
        "accelerate(vae, dtype=torch.bfloat16) computes in bfloat16 and still takes and returns the model's dtype"
    )
