"""FastSpeech2-Conformer's layers: convolutional feed-forward modules, and norms before or after each module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.hosts.transformers import speech, speech_feed_forward
from avkernels.integrations.hosts.transformers import speech_encoders as common
from avkernels.integrations.hosts.transformers.speech_layers import COMMON_LAYOUT, build_sample_modules, make_class_path
from avkernels.integrations.registry import Context
from avkernels.integrations.speech import single_layer
from avkernels.integrations.speech.attention import AttentionLayout, Visibility, check_head_size
from avkernels.integrations.speech.conv_module import SAMPLE_CHANNELS, get_conv_spec
from avkernels.integrations.speech.layer import add_conv_module
from avkernels.integrations.speech.stages import Stages
from avkernels.kernels.problems.attention import WIDE_HEAD_SIZE
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_tensor

_PREFIX = make_class_path("fastspeech2_conformer", "FastSpeech2Conformer")
_LAYOUT = AttentionLayout("head_dim")
_NORMS = ("ff_macaron_layer_norm", "self_attn_layer_norm", "conv_layer_norm", "ff_layer_norm", "final_layer_norm")
_MODULES = ("feed_forward_macaron", "self_attn", "conv_module", "feed_forward")


def _run_layer(
    context: Context,
    layer: Any,
    hidden_states: Tensor,
    pos_emb: Any = None,
    attention_mask: Any = None,
    output_attentions: Any = False,
) -> Any:
    x, mask = hidden_states, attention_mask

    def add_module(stages: Stages, name: str, h: Tensor, residual: Tensor) -> Tensor:
        module = get_child(layer, name)
        if name == "self_attn":
            return _LAYOUT.run_module(stages, module, h, residual, pos_emb, Visibility(key_mask=key_mask))
        return speech_feed_forward.run_fastspeech2_module(stages, module, h, residual, layer.ff_scale)

    def run_stages(stages: Stages) -> Tensor:
        h, (*norms, last_norm) = stages.cast_stream(x), [get_child(layer, name) for name in _NORMS]
        for name, norm in zip(_MODULES, norms, strict=True):
            pre_norm = norm if layer.normalize_before else None
            if name == "conv_module":
                h = add_conv_module(stages, COMMON_LAYOUT, get_child(layer, name), h, None, pre_norm)
            else:
                h = add_module(stages, name, h if pre_norm is None else stages.run_norm(norm, h), h)
            h = stages.run_norm(norm, h, stages.stream_dtype) if pre_norm is None else h
        return stages.run_norm(last_norm, h, stages.stream_dtype)

    if x.dim() != 3 or output_attentions or not (isinstance(pos_emb, Tensor) and pos_emb.dim() == 3):
        return NotImplemented
    if len(pos_emb) != 1 or not (mask is None or (isinstance(mask, Tensor) and mask.shape == (len(x), 1, x.shape[1]))):
        return NotImplemented
    key_mask = None if mask is None else mask[:, 0] != 0
    return single_layer.run_layer(context, layer, x, run_stages, (pos_emb, key_mask))


def _check_attention(module: Any) -> str | None:
    if module.dim_key != module.head_dim or get_tensor(module, "pos_bias_u").shape != (
        module.num_heads,
        module.head_dim,
    ):
        return f"has dim_key={module.dim_key}, num_heads={module.num_heads} and head_dim={module.head_dim}"
    return check_head_size(module.head_dim, (WIDE_HEAD_SIZE,))


def _check_layer(layer: Any) -> str | None:
    is_valid = type(layer.__dict__.get("ff_scale")) is float and type(layer.__dict__.get("normalize_before")) is bool
    return None if is_valid else "has no float ff_scale, or no boolean normalize_before"


def _build_layers(cls: Any) -> list[nn.Module]:
    def build_layers(config: Any) -> nn.Module:
        return nn.ModuleList([cls(config, config.decoder_config), cls(config, config.encoder_config)])

    sizes = {"hidden_size": SAMPLE_CHANNELS, "encoder_linear_units": 8, "decoder_linear_units": 8}
    (layers,) = build_sample_modules(
        "fastspeech2_conformer", None, build_layers, encoder_normalize_before=True, **sizes
    )
    return list(layers.children())


def _call_sample(method: Callable[..., Any]) -> list[Any]:
    x, is_valid = common.make_sample_inputs()
    embeddings = make_random_input(1, 2 * x.shape[1] - 1, SAMPLE_CHANNELS)
    return [method(x, embeddings, mask) for mask in (None, is_valid[:, None].long())]


_ATTENTION = LayerSpec(
    f"{_PREFIX}Attention",
    variables=("num_heads", "head_dim", "dim_key"),
    tensors=_LAYOUT.biases,
    children={
        **dict.fromkeys((*_LAYOUT.projections, "linear_out", "linear_pos"), (specs.LINEAR_BLOCK,)),
        "dropout": (specs.DROPOUT,),
    },
    check=_check_attention,
)
_CHILDREN: dict[str, Choices] = {
    **dict.fromkeys(_NORMS, (specs.AFFINE_LAYER_NORM,)),
    **dict.fromkeys(("feed_forward_macaron", "feed_forward"), (speech_feed_forward.FASTSPEECH2_SPEC,)),
    "self_attn": (_ATTENTION,),
    "conv_module": (get_conv_spec(speech.PATCHES, f"{_PREFIX}ConvolutionModule"),),
    "dropout": (specs.DROPOUT,),
}
_LAYER = LayerSpec(
    f"{_PREFIX}EncoderLayer",
    {"macaron_style": True, "use_cnn_module": True, "concat_after": False},
    ("ff_scale", "normalize_before", "concat_linear"),
    children=_CHILDREN,
    check=_check_layer,
)

PATCHES = (
    single_layer.make_encoder_patch(f"{_PREFIX}Encoder", "conformer_layers"),
    single_layer.make_layer_patch(_LAYER, _run_layer, _build_layers, _call_sample, returns_tuple=True),
)
