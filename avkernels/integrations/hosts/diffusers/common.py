"""Specs, samples and methods that several of diffusers' VAEs share."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.vae.precision import get_precision_warning
from avkernels.integrations.vae.tiles import blend_tiles
from avkernels.integrations.vae.weight_hooks import describe_hooked_weight
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import CALL_METHODS, Choices, LayerSpec

AUTOENCODER_PACKAGE = "diffusers.models.autoencoders."
MODULE_PREFIX = f"{AUTOENCODER_PACKAGE}autoencoder_kl_"
CHECKPOINTING_ATTRIBUTES = ("gradient_checkpointing", "_gradient_checkpointing_func")
VIDEO_BLEND_AXES = {"blend_v": 3, "blend_h": 4}


def allow_fallback(spec: LayerSpec) -> LayerSpec:
    """Return the spec of a layer that fused code calls if it does not match."""
    return replace(spec, is_block=True)


def make_block_spec(
    class_path: str, children: Mapping[str, Choices], check: Any = None, variables: tuple[str, ...] = (), **fields: Any
) -> LayerSpec:
    """A block or coder. Gradient checkpointing cannot change a result for which no gradient is recorded."""
    variables = (*variables, *CHECKPOINTING_ATTRIBUTES)
    return LayerSpec(class_path, variables=variables, children=children, check=check, is_block=True, **fields)


def make_level_specs(class_path: str, resnet: LayerSpec, name: str, resampler: LayerSpec) -> Choices:
    """A coder's list of up or down blocks, which hold their resampling layers in the list `name`."""
    children: dict[str, Choices] = {
        "resnets": (specs.make_list_spec(resnet),),
        name: (specs.make_list_spec(resampler), None),
    }
    return (specs.make_list_spec(make_block_spec(class_path, children)),)


LINEAR = allow_fallback(specs.LINEAR)
# The processor uses these attributes and prepare_attention_mask.
ATTENTION = LayerSpec(
    "diffusers.models.attention_processor.Attention",
    {"heads": 1, "residual_connection": True, "rescale_output_factor": 1.0},
    children={
        "processor": (LayerSpec("diffusers.models.attention_processor.AttnProcessor2_0", methods=("__call__",)),),
        "group_norm": (specs.GROUP_NORM,),
        **dict.fromkeys(("to_q", "to_k", "to_v"), (LINEAR,)),
        **dict.fromkeys(("spatial_norm", "norm_q", "norm_k"), (None,)),
        "to_out": (specs.make_sequence_spec(nn.ModuleList, (LINEAR,), (specs.DROPOUT,)),),
    },
    methods=(*CALL_METHODS, "prepare_attention_mask"),
)


def make_mid_block_spec(class_path: str, resnet: LayerSpec, attention: LayerSpec, *variables: str) -> LayerSpec:
    children: dict[str, Choices] = {
        "resnets": (specs.make_list_spec(resnet),),
        "attentions": (specs.make_list_spec(attention, None),),
    }
    return LayerSpec(class_path, variables=variables, children=children, check=_check_mid_block, is_block=True)


def make_coder_children(conv: Choices, mid_block: LayerSpec) -> dict[str, Choices]:
    """Those of a coder that ends with GroupNorm, without its up or down blocks."""
    head: dict[str, Choices] = {"conv_norm_out": (specs.GROUP_NORM,), "conv_act": (specs.SILU,), "conv_out": conv}
    return {"conv_in": conv, "mid_block": (mid_block,), **head}


def _check_mid_block(block: Any) -> str | None:
    return None if len(block.resnets) == len(block.attentions) + 1 else "does not have one more resnet than attentions"


def build_sample_autoencoder(class_path: str, config: Mapping[str, Any]) -> Any:
    module_name, _, class_name = class_path.rpartition(".")
    return build_random_module(lambda: getattr(importlib.import_module(module_name), class_name)(**config))


def make_coder_patch(
    spec: LayerSpec,
    run: Callable[..., Any],
    build_samples: Callable[[Any], Any],
    is_shared: bool = False,
    is_replayable: bool = True,
) -> Patch:
    methods = {"forward": Method(run, spec, build_samples, is_replayable=is_replayable)}
    return Patch(
        spec.class_path,
        methods,
        get_precision_warning,
        shared_methods=("forward",) if is_shared else (),
        describe_hooked_weight=describe_hooked_weight,
    )


def make_blend_methods(class_path: str, config: Mapping[str, Any], axes: Mapping[str, int]) -> dict[str, Method]:
    """`axes` maps each method to the axis along which it blends. The originals launch four kernels for each row."""
    rank = max(axes.values()) + 1

    def make_method(axis: int) -> Method:
        def run_blend(context: Context, vae: Any, a: Tensor, b: Any, blend_extent: Any) -> Any:
            if not isinstance(b, Tensor) or not isinstance(blend_extent, int) or a is b:
                return NotImplemented
            if not a.dim() == b.dim() == rank or not b.is_floating_point():
                return NotImplemented
            if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
                return NotImplemented
            return blend_tiles(a, b, blend_extent, axis)

        return Method(run_blend, LayerSpec(class_path), build_samples)

    def build_samples(host_class: type) -> list[Sample]:
        a, b = make_random_input(2, 1, 2, *[5] * (rank - 2))
        vae = build_sample_autoencoder(class_path, config)
        return [Sample(vae, lambda method: [method(a, b.clone(), extent) for extent in (0, 3, 7)])]

    return {name: make_method(axis) for name, axis in axes.items()}
