"""Every other autoencoder: its large GroupNorms and RMS norms are replaced one by one."""

from typing import Any

from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.hosts.diffusers.common import AUTOENCODER_PACKAGE
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.vae.precision import select_precision
from avkernels.kernels.memory_format import has_adjacent_columns
from avkernels.kernels.norms import GroupNorm, Norm, RMSNorm
from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import LayerSpec
from avkernels.ops.norm import norm_silu

# Below this size PyTorch's kernels take less time than the host needs to check and launch ours.
MIN_NORM_ELEMENTS = 2**23
_MAX_RMS_NORM_CHANNELS = 1024
RMS_NORM = LayerSpec(
    "diffusers.models.normalization.RMSNorm", variables=("eps",), tensors=("weight",), optional_tensors=("bias",)
)


def _is_large(x: Any) -> bool:
    return type(x) in PLAIN_TENSOR_TYPES and x.numel() >= MIN_NORM_ELEMENTS and x.dim() > 2 and accepts_tensors(x)


def _run_norm(context: Context, layer: Any, x: Tensor, norm: Norm) -> Any:
    """Autocast changes the dtype of its result, and a lower `dtype` would only add two casts."""
    precision = select_precision(context, layer, x)
    if precision is None or precision.is_autocast or precision.compute != precision.result:
        return NotImplemented
    return norm_silu(x, norm)


def _accepts_group_norm_call(layer: Any, input: Any) -> bool:
    return _is_large(input) and has_adjacent_columns(input)


def _run_group_norm(context: Context, layer: Any, input: Tensor) -> Any:
    norm = GroupNorm(layer.num_groups, layer.weight, layer.bias, layer.eps, silu=False)
    y = _run_norm(context, layer, input.contiguous().view(*input.shape[:2], 1, 1, -1), norm)
    return y if y is NotImplemented else y.view(input.shape)


def _accepts_rms_norm_call(layer: Any, hidden_states: Any) -> bool:
    """The channels are the last axis. In 16 bits they may be second in memory, as in a view of NCHW."""
    if not _is_large(x := hidden_states):
        return False
    return x.is_contiguous() or ((x.itemsize == 2 or x.is_cpu) and x.movedim(-1, 1).is_contiguous())


def _run_rms_norm(context: Context, layer: Any, hidden_states: Tensor) -> Any:
    x, weight, bias = hidden_states.movedim(-1, 1), layer.weight, layer.bias
    if any(vector is not None and (vector.shape, vector.dtype) != (x.shape[1:2], x.dtype) for vector in (weight, bias)):
        return NotImplemented
    y = _run_norm(context, layer, x.flatten(2)[:, :, None, None], RMSNorm(weight, bias, layer.eps, silu=False))
    return y if y is NotImplemented else y.view(x.shape).movedim(1, -1)


def _build_group_norm_samples(host_class: type) -> list[Sample]:
    layer = build_random_module(lambda: nn.GroupNorm(2, 4))
    return [Sample(layer, lambda method: method(make_random_input(2, 4, 3, 5)))]


def _build_rms_norm_samples(cls: Any) -> list[Sample]:
    layer = build_random_module(lambda: cls(4, 0.25, bias=True))
    return [Sample(layer, lambda method: method(make_random_input(2, 3, 5, 4)))]


PATCHES = (
    Patch(
        specs.GROUP_NORM.class_path,
        {"forward": Method(_run_group_norm, specs.GROUP_NORM, _build_group_norm_samples, _accepts_group_norm_call)},
        parent_package=AUTOENCODER_PACKAGE,
        selects=lambda layer: layer.affine and type(layer).__module__.startswith("torch."),
    ),
    Patch(
        RMS_NORM.class_path,
        {"forward": Method(_run_rms_norm, RMS_NORM, _build_rms_norm_samples, _accepts_rms_norm_call)},
        parent_package=AUTOENCODER_PACKAGE,
        selects=lambda layer: layer.weight is not None and layer.weight.numel() <= _MAX_RMS_NORM_CHANNELS,
    ),
)
