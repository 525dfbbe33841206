"""What the Conformer encoders of transformers share: the sdpa implementation, output capturing and keywords."""

import functools
import importlib
import inspect
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.speech.attention import check_head_size
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, SAMPLE_FRAMES, is_boolean_mask
from avkernels.kernels.problems.masked_attention import WIDE_HEAD_SIZES
from avkernels.kernels.torch_compat import list_forward_hooks
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import Choices, LayerSpec

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
PARAKEET_NORMS = ("norm_feed_forward1", "norm_self_att", "norm_conv", "norm_feed_forward2", "norm_out")
# The keywords that encoders pass on to their attention modules and that do not affect them.
_IGNORED_KEYWORDS = ("output_hidden_states", "return_dict", "use_cache", "num_items_in_batch")
# The settings with which the decorators of the original forward do more than call it.
_DECORATOR_SETTINGS = ("output_hidden_states", "output_attentions", "is_causal", "debug_io")
# For each registry: its module, its name, and the function that its "sdpa" entry must be.
_SDPA_ENTRIES = (
    ("modeling_utils", "ALL_ATTENTION_FUNCTIONS", "sdpa_attention_forward"),
    ("masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS", "sdpa_mask"),
)


def check_sdpa(module: Any) -> str | None:
    """The other implementations return attention weights, or take another kind of mask."""
    if module.config._attn_implementation != "sdpa":
        return "the attention implementation is not sdpa"
    callable(sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"])  # Dynamo guards these lookups
    callable(nn.functional.scaled_dot_product_attention)
    return None if call_untraced(_is_sdpa_unchanged) else "a function of the sdpa implementation was replaced"


def _is_sdpa_unchanged() -> bool:
    for module_name, registry_name, function_name in _SDPA_ENTRIES:
        function = getattr(sys.modules[f"transformers.{module_name}"], registry_name)["sdpa"]
        if not is_library_function(function) or function.__name__ != function_name:
            return False
        function = inspect.unwrap(function)
        helpers = (function.__globals__.get(name) for name in function.__code__.co_names)
        if not all(is_library_function(helper) for helper in helpers if isinstance(helper, FunctionType)):
            return False
    return isinstance(nn.functional.scaled_dot_product_attention, BuiltinFunctionType)


def is_library_function(function: Any) -> bool:
    """Return whether `function` and all that it wraps are defined in transformers, or are `torch.no_grad` wrappers."""
    module_name = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    if not hasattr(function, "__wrapped__"):
        return module_name.startswith("transformers.")
    return module_name.startswith(("transformers.", "torch.utils.")) and is_library_function(function.__wrapped__)


def has_inert_hooks(module: Any) -> bool:
    """The first request for hidden states installs hooks, which stay. Each acts only on its own kind of request."""
    hooks = None if torch.compiler.is_dynamo_compiling() else list_forward_hooks(module)
    return hooks is not None and all(map(_is_idle_capturing_hook, hooks))


def _is_idle_capturing_hook(hook: Any) -> bool:
    if not is_library_function(hook) or hook.__name__ != "output_capturing_hook":
        return False
    variables = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    collector = hook.__globals__.get("_active_collector")
    return (
        collector is not None and "key" in variables and variables["key"].cell_contents not in (collector.get() or ())
    )


def has_standard_keywords(kwargs: dict[str, Any]) -> bool:
    return all(name in _IGNORED_KEYWORDS or (name == "output_attentions" and not kwargs[name]) for name in kwargs)


def is_plain_call(encoder: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the decorators of the original forward only call it."""
    config = encoder.config
    if not has_standard_keywords(kwargs) or not kwargs.get("return_dict", config.return_dict):
        return False
    if any(kwargs.get(name, getattr(config, name, None)) not in (None, False) for name in _DECORATOR_SETTINGS):
        return False
    return not hasattr(config, "encoder_config")


def check_attention(module: Any, head_size: int) -> str | None:
    if module.scaling != head_size**-0.5:
        return f"has scaling={module.scaling}"
    is_sdpa = module.config.__dict__.get("_attn_implementation_internal") == "sdpa"  # the property takes 2 µs
    return None if is_sdpa or module.config._attn_implementation == "sdpa" else "does not use sdpa"


def make_attention_spec(
    prefix: str, children: dict[str, Choices], *variables: str, check: Any = check_sdpa, **fields: Any
) -> LayerSpec:
    """Attention with the PROJECTIONS and `o_proj`. The other arguments add to what all such classes have."""
    return LayerSpec(
        f"{prefix}Attention",
        {"training": False, "num_key_value_groups": 1, "is_causal": False},
        ("config", "head_dim", "scaling", "attention_dropout", *variables),
        children=dict.fromkeys((*PROJECTIONS, "o_proj"), (specs.LINEAR_BLOCK,)) | children,
        check=lambda module: (
            check(module)
            or check_head_size(module.head_dim, WIDE_HEAD_SIZES)
            or check_attention(module, module.head_dim)
        ),
        has_inert_hooks=has_inert_hooks,
        **fields,
    )


def takes_rotary_call(x: Tensor, mask: Any, factors: Any, head_size: int, kwargs: dict[str, Any]) -> bool:
    """Return whether `attend_with_mask` takes a layer's frames, its sdpa mask, and its cosines and sines."""
    if x.dim() != 3 or type(factors) is not tuple or len(factors) != 2 or head_size % 2:
        return False
    (batch, frame_count), shapes = x.shape[:2], [getattr(each, "shape", None) for each in factors]
    is_mask = mask is None or (is_boolean_mask(mask, 4) and mask.shape == (batch, 1, frame_count, frame_count))
    has_factors = shapes[0] == shapes[1] and shapes[0] in [(count, frame_count, head_size) for count in (1, batch)]
    return is_mask and has_factors and has_standard_keywords(kwargs)


def make_layer_spec(class_path: str, children: dict[str, Choices], *variables: str, check: Any = None) -> LayerSpec:
    variables += ("gradient_checkpointing", "_gradient_checkpointing_func", "_can_checkpoint_with_cache")
    return LayerSpec(
        class_path, {"training": False}, variables, children=children, check=check, has_inert_hooks=has_inert_hooks
    )


def make_sample_inputs() -> tuple[Tensor, Tensor]:
    """The padding is longer than every sample's convolutions and clipped distances."""
    is_valid = torch.arange(4 * SAMPLE_FRAMES) < torch.tensor([[4 * SAMPLE_FRAMES], [5]])
    return make_random_input(2, 4 * SAMPLE_FRAMES, SAMPLE_CHANNELS), is_valid


def build_sample_encoders(model_type: str, variants: list[dict[str, Any]], cls: Any) -> list[nn.Module]:
    """Return an encoder for each variant, with each supported activation in turn."""
    prefix = "speech_encoder_" if model_type.startswith("seamless") else ""
    layers_key, heads_key = (
        (f"{prefix}layers", f"{prefix}attention_heads") if prefix else ("num_hidden_layers", "num_attention_heads")
    )
    sizes = {"hidden_size": SAMPLE_CHANNELS, f"{prefix}intermediate_size": SAMPLE_CHANNELS, layers_key: 2, heads_key: 2}
    make_config = functools.partial(importlib.import_module("transformers").AutoConfig.for_model, model_type)
    activations = [{f"{prefix}hidden_act": name} for name in ("silu", "swish", "gelu")]
    count = max(len(variants), len(activations))
    configs = [sizes | variants[index % len(variants)] | activations[index % 3] for index in range(count)]
    return [cls(make_config(attn_implementation="sdpa", **config)) for config in configs]
