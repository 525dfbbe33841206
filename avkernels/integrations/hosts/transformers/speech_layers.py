"""The layers and configs that the Conformers of transformers share."""

import functools
import importlib
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, ConvModuleLayout, make_depthwise_spec
from avkernels.nn import layer_specs as specs
from avkernels.nn.conformer import get_epsilon
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor
from avkernels.ops.rowwise import transform_rows


def make_class_path(model: str, class_name: str) -> str:
    return f"transformers.models.{model}.modeling_{model}.{class_name}"


def build_sample_modules(model_type: str, activation_key: str | None, cls: Any, **config: Any) -> list[nn.Module]:
    """Return one module for each supported activation."""
    make_config = functools.partial(importlib.import_module("transformers").AutoConfig.for_model, model_type)
    variants = [{activation_key: name} for name in ("silu", "swish", "gelu")] if activation_key else [{}]
    return [cls(make_config(**(config or {"hidden_size": SAMPLE_CHANNELS}), **variant)) for variant in variants]


def make_causal_conv_spec(class_path: str) -> LayerSpec:
    """A depthwise Conv1d that prepends `left_pad` frames. Fused code reads that cached property and the cache's key."""
    return replace(make_depthwise_spec(class_path, delegated=("left_pad", "cache_key")), cache_keys=("cache_key",))


def apply_rms_norm(module: Any, name: str, x: Tensor, **steps: Any) -> Tensor:
    norm = get_child(module, name)
    return transform_rows(x, weight=get_tensor(norm, "weight"), eps=get_epsilon(norm, x), **steps)


def _check_gelu(layer: Any) -> str | None:
    return None if layer.act is nn.functional.gelu and _is_builtin_gelu() else "does not call torch's gelu"


def _is_builtin_gelu() -> bool:
    return nn.functional.gelu.__name__ == "gelu" and not hasattr(nn.functional.gelu, "__wrapped__")


def get_activation(module: Any, name: str = "activation") -> str:
    return {"GELUActivation": "gelu", "ReLU": "relu"}.get(type(get_child(module, name)).__name__, "silu")


_GELU = LayerSpec("transformers.activations.GELUActivation", variables=("act",), check=_check_gelu)
SILU_ACTIVATIONS = (specs.SILU, LayerSpec("transformers.activations.SiLUActivation"))
ACTIVATIONS = (*SILU_ACTIVATIONS, _GELU)
COMMON_CHILDREN: dict[str, Choices] = {
    "pointwise_conv1": (specs.POINTWISE_CONV1D,),
    "depthwise_conv": (specs.DEPTHWISE_CONV1D,),
    "activation": ACTIVATIONS,
    "pointwise_conv2": (specs.POINTWISE_CONV1D,),
}
COMMON_LAYOUT = ConvModuleLayout(
    "pointwise_conv1", "depthwise_conv", "norm", "pointwise_conv2", get_activation=get_activation
)
