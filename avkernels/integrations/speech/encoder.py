"""Pass the structure of an encoder's mask to its layers, which cannot read it from the mask without a host sync.

A patched encoder method either runs all its layers itself, or runs the original method with an `EncoderCall` active in
this thread. Its spec covers the code that builds the mask and the positions. Layers are fused only during such a call.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from avkernels.integrations.comparison import build_random_module
from avkernels.integrations.patch import install_patch
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech.encoder_call import get_encoder_call, list_layers
from avkernels.integrations.speech.layer import IneligibleLayerError
from avkernels.integrations.speech.single_layer import replay_layer
from avkernels.integrations.speech.stages import accepts_inference_call
from avkernels.kernels.torch_compat import has_keyword_hooks
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import WRAPPERS_ATTRIBUTE
from avkernels.nn.layer_check import Choices, LayerSpec
from avkernels.ops.validation import ArgumentError

_mismatched_encoders: weakref.WeakSet[Any] = weakref.WeakSet()


def run_stack(context: Context, encoder: Any, run: Callable[[], Any]) -> Any:
    """Return `run()`, which calls `LayerLayout.run_stack`, or None if the encoder has to call its layers.

    A mismatch in a late layer wastes the work before it. So the calls that follow one check all layers first.
    """
    if context.fallback_blocks:
        return None
    if not torch.compiler.is_compiling() and encoder in _mismatched_encoders:
        if not all(map(context.inspect_item, list_layers(encoder))):
            return None
        _mismatched_encoders.discard(encoder)
    try:
        return run()
    except (IneligibleLayerError, ArgumentError):
        _mismatched_encoders.add(encoder)
        return None


def make_encoder_spec(
    class_path: str,
    layer: LayerSpec,
    children: dict[str, Choices] | None = None,
    check: Callable[[Any], str | None] | None = None,
    delegated: tuple[str, ...] = (),
) -> LayerSpec:
    children = {
        "layers": (replace(specs.make_list_spec(replace(layer, is_block=True)), defers_items=True),),
        **(children or {}),
    }
    return LayerSpec(class_path, {"training": False}, None, children=children, check=check, delegated=delegated)


def make_patches(
    encoder_spec: LayerSpec,
    method_name: str,
    run_method: Callable[..., Any],
    layer_spec: LayerSpec,
    run_layer: Callable[..., Any],
    build_encoders: Callable[[Any], list[nn.Module]],
    call_sample: Callable[[Any, Callable[..., Any]], Any],
) -> tuple[Patch, Patch]:
    """Return the patches of an encoder and of its layers.

    `build_encoders(host_class)` returns small encoders, and `call_sample(encoder, method)` exercises one.
    """
    layer_method = Method(
        run_layer, layer_spec, None, _accepts_layer_call, is_active=_has_encoder_call, shortcut=replay_layer
    )
    layer_patch = Patch(layer_spec.class_path, {"forward": layer_method}, is_reported=False, takes_float8=True)

    def build_samples(host_class: Any) -> Iterable[Sample]:
        for encoder in build_random_module(lambda: nn.ModuleList(build_encoders(host_class))):
            for layer in list_layers(encoder):
                install_patch(layer, layer_patch, None)
            yield Sample(encoder, functools.partial(call_sample, encoder))

    encoder_method = Method(run_method, encoder_spec, build_samples, accepts_inference_call)
    return Patch(encoder_spec.class_path, {method_name: encoder_method}, takes_float8=True), layer_patch


def _has_encoder_call() -> bool:
    return get_encoder_call() is not None


def _accepts_layer_call(layer: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Nothing between the encoder and this method may have changed the mask."""
    if not any(layer is member for member in get_encoder_call().layers):
        return False
    return _receives_own_arguments(layer) and accepts_inference_call(layer, *args, **kwargs)


def _receives_own_arguments(layer: Any) -> bool:
    cls = type(layer)
    is_unwrapped = cls.forward is getattr(cls, WRAPPERS_ATTRIBUTE)["forward"] and "forward" not in layer.__dict__
    return is_unwrapped and not has_keyword_hooks(layer)
