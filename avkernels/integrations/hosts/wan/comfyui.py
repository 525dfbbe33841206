"""ComfyUI's Wan 2.1 and Wan 2.2. Its coders have caches of their own format, so only whole clips are replaced.

For the same reason a stream runs only as fused code.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.hosts.wan import classes, clips
from avkernels.integrations.registry import Context, Method, Patch, Sample, StreamMethod
from avkernels.integrations.vae.norm_specs import make_unit_length_norm_spec
from avkernels.integrations.vae.precision import get_precision_warning
from avkernels.integrations.vae.wan_layer_specs import make_layer_specs
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import LayerSpec, get_class_path

_WAN_21_MODULE, _WAN_22_MODULE = "comfy.ldm.wan.vae", "comfy.ldm.wan.vae2_2"
_LAYOUT = classes.LAYOUT._replace(calls_attention=True)
_CAST_ATTRIBUTES = ("comfy_cast_weights", "weight_function", "bias_function")
# The weights for a clip's first frame pass through these, by way of a class, which the search of the source skips.
_CAST_FUNCTIONS = (
    ("comfy.ops", "CastBiasWeightContext.__init__"),
    ("comfy.ops", "CastBiasWeightContext.__enter__"),
    ("comfy.ops", "cast_bias_weight"),
    ("comfy.model_management", "cast_to"),
)


def _make_conv_spec(class_path: str, kernel_size: tuple[int, ...], **constants: Any) -> LayerSpec:
    spec = specs.make_conv_spec(class_path, kernel_size, **constants)

    def check_conv(layer: Any) -> str | None:
        if any(getattr(layer, name, True) for name in _CAST_ATTRIBUTES):
            return "has weights that ComfyUI offloads, casts or patches on each call"
        return spec.check(layer) if spec.check else None

    return replace(spec, variables=(*(spec.variables or ()), *_CAST_ATTRIBUTES), check=check_conv)


def _make_causal_conv_spec(
    class_path: str, kernel_size: tuple[int, ...], time: int = 0, space: int = 0, **constants: Any
) -> LayerSpec:
    return _make_conv_spec(class_path, kernel_size, _padding=time, padding=(0, space, space), **constants)


def _make_norm_spec(class_path: str, spatial_rank: int = 3) -> LayerSpec:
    return replace(make_unit_length_norm_spec(class_path, spatial_rank), tensors_or_zero=(), optional_tensors=("bias",))


def _find_replaced_cast_function() -> str | None:
    for module_name, name in _CAST_FUNCTIONS:
        function: Any = sys.modules[module_name]
        filename = function.__file__
        for part in name.split("."):
            function = getattr(function, part, None)
        code = getattr(function, "__code__", None)
        if code is None or (code.co_filename, code.co_qualname) != (filename, name):
            return f"{module_name}.{name} is missing or was replaced"
    return None


def _check_autoencoder(vae: Any) -> str | None:
    return call_untraced(_find_replaced_cast_function)


def _accepts_call(vae: Any, *args: Any, **kwargs: Any) -> bool:
    """Raise on a pending cancellation, as the first layer would, so that the comparison does not consume it."""
    if not torch.compiler.is_compiling():
        sys.modules["comfy.model_management"].throw_exception_if_processing_interrupted()
    return accepts_tensors(*args, *kwargs.values())


def _is_on_device(context: Context, x: Tensor) -> bool:
    """ComfyUI's norms move their weights to the input's device on each call."""
    return all(tensor.device == x.device for tensor in context.tensors)


def _get_patch_size(is_wan_22: bool, vae: Any) -> int:
    return getattr(vae, "patch_size", 2) if is_wan_22 else 1  # a literal in earlier releases


def _run_decode(is_wan_22: bool, context: Context, vae: Any, z: Tensor) -> Any:
    if not _is_on_device(context, z) or not clips.can_decode(context, vae, z):
        return NotImplemented
    return clips.decode_latents(_LAYOUT, context, vae, z, _get_patch_size(is_wan_22, vae))


def _run_encode(is_wan_22: bool, context: Context, vae: Any, x: Tensor) -> Any:
    patch_size = _get_patch_size(is_wan_22, vae)
    if not _is_on_device(context, x) or not clips.can_encode(_LAYOUT, context, vae, x, patch_size):
        return NotImplemented
    return clips.encode_means(_LAYOUT, context, vae, x, patch_size)


def _build_samples(is_wan_22: bool, name: str, host_class: type) -> Iterator[Sample]:
    def call_method(method: Callable[..., Tensor]) -> list[Any]:
        return [clips.describe_output(method(x)) for x in clips.make_sample_clips(name)]

    yield Sample(clips.build_sample_autoencoder(host_class, is_wan_22), call_method)


def _make_streams(is_wan_22: bool) -> dict[str, StreamMethod]:
    def can_encode(context: Context, vae: Any, x: Tensor) -> bool:
        return _is_on_device(context, x) and clips.can_encode(_LAYOUT, context, vae, x, _get_patch_size(is_wan_22, vae))

    def can_decode(context: Context, vae: Any, z: Tensor) -> bool:
        return _is_on_device(context, z) and clips.can_decode(context, vae, z)

    streams = clips.make_streams(_LAYOUT, partial(_get_patch_size, is_wan_22))
    return {
        name: streams[name]._replace(can_fuse=can_fuse, has_host_code=False)
        for name, can_fuse in (("decode", can_decode), ("encode", can_encode))
    }


@functools.cache
def _make_patch(module_name: str) -> Patch:
    is_wan_22, target = module_name == _WAN_22_MODULE, f"{module_name}.WanVAE"
    names = (*classes.COMMON_NAMES, *(classes.WAN_22_NAMES if is_wan_22 else ()))
    class_paths = {name: f"{module_name}.{name}" for name in names} | {"Upsample": get_class_path(nn.Upsample)}
    class_paths |= {name: f"{_WAN_21_MODULE}.{name}" for name in ("CausalConv3d", "RMS_norm", "AttentionBlock")}
    layers = make_layer_specs(
        class_paths,
        make_causal_conv=_make_causal_conv_spec,
        make_conv2d=partial(_make_conv_spec, "comfy.ops.Conv2d"),
        make_norm=_make_norm_spec,
    )
    layers = layers._replace(attention=replace(layers.attention, variables=("optimized_attention",)))
    coders, methods = classes.make_coder_specs(class_paths, layers), {}
    for name, run in (("encode", _run_encode), ("decode", _run_decode)):
        children = clips.make_children(coders, layers.pointwise_conv, name)
        variables = ("patch_size",) if is_wan_22 else ()
        spec = LayerSpec(target, variables=variables, children=children, check=_check_autoencoder)
        methods[name] = Method(partial(run, is_wan_22), spec, partial(_build_samples, is_wan_22, name), _accepts_call)
    return Patch(target, methods, get_precision_warning, streams=_make_streams(is_wan_22))


def recognize_class(cls: type) -> Patch | None:
    is_known = cls.__name__ == "WanVAE" and cls.__module__ in (_WAN_21_MODULE, _WAN_22_MODULE)
    return _make_patch(cls.__module__) if is_known else None
