"""Parakeet's encoder. It builds a prefix mask from the number of valid frames, which becomes the op's `lengths`."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module
from avkernels.integrations.hosts.transformers import speech, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import COMMON_LAYOUT, build_sample_modules, make_class_path
from avkernels.integrations.registry import Context, Method, Patch, Sample
from avkernels.integrations.speech import encoder as encoders
from avkernels.integrations.speech import subsampling
from avkernels.integrations.speech.attention import AttentionLayout, Visibility
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec, is_boolean_mask
from avkernels.integrations.speech.encoder_call import derive_from_mask, list_layers, run_original
from avkernels.integrations.speech.layer import LayerInputs, LayerLayout
from avkernels.integrations.speech.single_layer import run_conformer_layer
from avkernels.integrations.speech.stages import (
    accepts_inference_call,
    make_stages,
    may_need_gradients,
)
from avkernels.nn import layer_specs as specs
from avkernels.nn.class_info import call_untraced
from avkernels.nn.layer_check import LayerSpec, get_child
from avkernels.ops.validation import ArgumentError

_PREFIX = make_class_path("parakeet", "ParakeetEncoder")
_MODULE_NAME = _PREFIX.rpartition(".")[0]
_SAMPLE_SIZES = {"num_mel_bins": SAMPLE_CHANNELS, "subsampling_factor": 4, "subsampling_conv_channels": 4}
LAYOUT = LayerLayout(
    common.PARAKEET_NORMS,
    ("feed_forward1", "feed_forward2"),
    "conv",
    speech_feed_forward.PARAKEET_LAYOUT,
    AttentionLayout("head_dim", common.PROJECTIONS, "o_proj", "relative_k_proj", ("bias_u", "bias_v")),
    COMMON_LAYOUT,
)


def make_layer_spec(prefix: str, conv_patches: tuple[Patch, ...]) -> LayerSpec:
    """All utterances have the same positions, so their projection runs on one and cannot be a fallback block."""
    layout = LAYOUT.attention
    attention = common.make_attention_spec(
        prefix,
        {"relative_k_proj": (specs.LINEAR,)},
        check=layout.check_module,
        tensors=layout.biases,
        delegated=("layer_idx",),  # which only a cache uses, and which differs between equal layers
    )
    conv = get_conv_spec(conv_patches, f"{prefix}ConvolutionModule")
    children = LAYOUT.list_children(speech_feed_forward.make_parakeet_spec(prefix), (attention,), conv)
    return common.make_layer_spec(f"{prefix}Block", children)


def make_positions_spec(prefix: str) -> LayerSpec:
    return LayerSpec(f"{prefix}RelPositionalEncoding", check=_check_position_encoding, delegated=("forward",))


def _check_position_encoding(layer: Any) -> str | None:
    """Its own forward gives every utterance the same positions. Some releases wrap it in `torch.no_grad`."""
    is_own = "forward" not in layer.__dict__ and call_untraced(_has_library_forward, type(layer))
    return None if is_own else "has a replaced forward"


def _has_library_forward(cls: Any) -> bool:
    return common.is_library_function(cls.forward)


def _has_finite_mask_value() -> bool:
    """Return whether masked scores are `finfo.min`, and not -inf as in earlier releases."""
    return "finfo" in inspect.unwrap(sys.modules[_MODULE_NAME].ParakeetEncoderAttention.forward).__code__.co_names


def _make_inputs(is_valid: Tensor | None, lengths: Tensor | None = None) -> LayerInputs:
    """Every key of a padded query is masked. -inf then gives zeros, and `finfo.min` gives equal weights."""
    if is_valid is None:
        return LayerInputs(Visibility())
    weights = None
    if call_untraced(_has_finite_mask_value):
        weights = torch.full(is_valid.shape, 1 / is_valid.shape[1], dtype=torch.float32, device=is_valid.device)
    lengths = is_valid.sum(1) if lengths is None else lengths
    return LayerInputs(Visibility(lengths=lengths, padding_weights=weights), None, is_valid)


def _run_layer(
    context: Context,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Any:
    if position_embeddings is None or not common.has_standard_keywords(kwargs):
        return NotImplemented
    inputs = _make_inputs(None)
    if attention_mask is not None:
        if not is_boolean_mask(attention_mask, 4) or attention_mask.shape[0] != hidden_states.shape[0]:
            return NotImplemented
        derive = lambda: _make_inputs(attention_mask[:, 0].diagonal(dim1=1, dim2=2).contiguous())  # noqa: E731
        inputs = derive_from_mask(attention_mask, derive)
    inputs = inputs._replace(
        embeddings=position_embeddings[:1], call_conv=lambda conv, x: conv(x, attention_mask=attention_mask)
    )
    return run_conformer_layer(LAYOUT, context, layer, hidden_states, inputs)


def takes_features(x: Tensor, mask: Any) -> bool:
    is_mask = isinstance(mask, Tensor) and mask.shape == x.shape[:2] and mask.device == x.device
    return x.dim() == 3 and (mask is None or (is_mask and not mask.is_floating_point()))


def _run_subsampling_module(
    context: Context, module: Any, x: Tensor, mask: Any, scale: float = 1.0, activation: str = "relu"
) -> Any:
    lengths, layers, output = None if mask is None else mask.sum(-1), list_layers(module), get_child(module, "linear")
    return subsampling.run_subsampling(
        make_stages(context, x), layers, output, x, lengths, scale, activation=activation
    )


def make_subsampling_patch(
    prefix: str, model_type: str, activations: tuple[LayerSpec, ...], activation: str, masks_input: bool = False
) -> Patch:
    """`activation` is the op's name for the layers that match `activations`."""

    def run_forward(context: Context, module: Any, input_features: Tensor, attention_mask: Any = None) -> Any:
        x, mask = input_features, attention_mask
        if may_need_gradients(context) or not takes_features(x, mask):
            return NotImplemented
        x = x * mask[..., None] if masks_input and mask is not None else x
        try:
            return _run_subsampling_module(context, module, x, mask, activation=activation)[0]
        except ArgumentError:
            return NotImplemented

    def build_samples(host_class: Any) -> list[Sample]:
        build_modules = functools.partial(build_sample_modules, model_type, None, host_class, **_SAMPLE_SIZES)
        (module,), inputs = build_random_module(lambda: nn.ModuleList(build_modules())), common.make_sample_inputs()
        return [Sample(module, lambda method: [method(inputs[0]), method(*inputs)])]

    spec = LayerSpec(
        f"{prefix}SubsamplingConv2D",
        children={"layers": (specs.make_list_spec(subsampling.CONV_SPEC, *activations),), "linear": (specs.LINEAR,)},
        check=lambda module: subsampling.check_layers(list_layers(module)),
    )
    method = Method(run_forward, spec, build_samples, accepts_inference_call)
    return Patch(spec.class_path, {"forward": method}, is_reported=False, takes_float8=True)


def _is_plain_call(encoder: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the decorators do nothing, and the config describes the subsampling module."""
    config, stage_count = encoder.config, len(list_layers(get_child(encoder, "subsampling"))) // 3 + 1
    sizes = config.subsampling_conv_kernel_size, config.subsampling_conv_stride, config.subsampling_factor
    return sizes == (3, 2, 2**stage_count) and common.is_plain_call(encoder, kwargs)


def _run_forward(
    context: Context,
    encoder: Any,
    input_features: Tensor,
    attention_mask: Any = None,
    output_attention_mask: bool = True,
    **kwargs: Any,
) -> Any:
    if may_need_gradients(context):
        return NotImplemented

    def run_plain_call() -> Any:
        x, lengths = _run_subsampling_module(
            context, get_child(encoder, "subsampling"), input_features, attention_mask, encoder.input_scale
        )
        is_valid = None if lengths is None else subsampling.make_prefix_mask(lengths, x.shape[1])
        inputs = _make_inputs(is_valid, lengths)._replace(embeddings=get_child(encoder, "encode_positions")(x[:1]))
        x = LAYOUT.run_stack(make_stages(context, x), list_layers(encoder), x, inputs, lengths)
        output_mask = is_valid.int() if is_valid is not None and output_attention_mask else None
        return sys.modules[_MODULE_NAME].ParakeetEncoderModelOutput(last_hidden_state=x, attention_mask=output_mask)

    is_plain = (
        not context.fallback_blocks
        and takes_features(input_features, attention_mask)
        and _is_plain_call(encoder, kwargs)
    )
    if is_plain and (output := encoders.run_stack(context, encoder, run_plain_call)) is not None:
        return output
    arguments = input_features, attention_mask, output_attention_mask
    return run_original(encoder, "forward", Visibility(), "layers", *arguments, **kwargs)


def _call_sample(encoder: Any, method: Callable[..., Any]) -> list[Any]:
    x, is_valid = common.make_sample_inputs()
    return [method(x), method(x, is_valid), method(x, is_valid, return_dict=False)]


_SUBSAMPLING_PATCH = make_subsampling_patch(_PREFIX, "parakeet_encoder", (specs.RELU,), "relu")
_SUBSAMPLING: Any = _SUBSAMPLING_PATCH.methods["forward"].spec
_LAYER = make_layer_spec(_PREFIX, speech.PATCHES)
_ENCODER = encoders.make_encoder_spec(
    _PREFIX,
    _LAYER,
    {"encode_positions": (make_positions_spec(_PREFIX),), "subsampling": (replace(_SUBSAMPLING, is_block=True),)},
    common.check_sdpa,
)
_build_encoders = functools.partial(common.build_sample_encoders, "parakeet_encoder", [_SAMPLE_SIZES])

PATCHES = (
    *encoders.make_patches(_ENCODER, "forward", _run_forward, _LAYER, _run_layer, _build_encoders, _call_sample),
    _SUBSAMPLING_PATCH,
)
