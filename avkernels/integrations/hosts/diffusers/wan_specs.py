"""The classes of Wan 2.1, Wan 2.2 and Qwen-Image.

Qwen-Image is a copy of Wan 2.1 under other names, and Qwen-Image 2.1 one of Wan 2.2 with 2-D convolutions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from avkernels.integrations.hosts.diffusers.common import MODULE_PREFIX, allow_fallback, make_mid_block_spec
from avkernels.integrations.vae import wan_layer_specs
from avkernels.integrations.vae.wan_steps import Layout
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child

_WAN_21_SAMPLE = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, "dim_mult": [1, 2, 2, 2]}
_WAN_22_SAMPLE = _WAN_21_SAMPLE | {
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
_QWEN_21_SAMPLE = {"decoder_base_dim": 4, "temperal_downsample": [False, True, True]}
_FLAT_SAMPLE = {"is_residual": False, "in_channels": 3, "out_channels": 3, "scale_factor_spatial": 8}


class Family(NamedTuple):
    """`is_wan` is False for Qwen-Image, which has no `first_chunk`, no patches and no clamp after tiling."""

    autoencoder_path: str
    is_wan: bool
    layout: Layout
    encoder: LayerSpec
    decoder: LayerSpec
    pointwise_conv: LayerSpec
    sample_configs: tuple[Mapping[str, Any], ...]


def _list_middle_layers(block: Any) -> list[Any]:
    pairs = zip([None, *block.attentions], block.resnets, strict=True)
    return [layer for pair in pairs for layer in pair][1:]


def _split_group(block: Any) -> tuple[list[Any], Any] | None:
    path = _RESAMPLER_PATHS.get(type(block).__name__)
    return None if path is None else (list(block.resnets), get_child(block, path))


_PREFIXES = ("Wan", "QwenImage", "QwenImage21")
_RESAMPLER_PATHS = {
    prefix + name: path
    for prefix in _PREFIXES
    for name, path in (
        ("UpBlock", "upsamplers.0"),
        ("ResidualUpBlock", "upsampler"),
        ("ResidualDownBlock", "downsampler"),
    )
}
_LAYOUT = Layout(
    stem="conv_in",
    down_blocks="down_blocks",
    middle="mid_block",
    up_blocks="up_blocks",
    head=("norm_out", "conv_out"),
    resnet=("norm1", "conv1", "norm2", "conv2", "conv_shortcut"),
    residual_groups=tuple(name for name in _RESAMPLER_PATHS if "Residual" in name),
    list_middle_layers=_list_middle_layers,
    split_group=_split_group,
)


def _make_block_spec(class_path: str, children: Mapping[str, Choices], check: Any = None) -> LayerSpec:
    return LayerSpec(class_path, children=children, check=check, is_block=True)


def _check_residual_up_block(block: Any) -> str | None:
    return wan_layer_specs.check_up_shortcut(get_child(block, "avg_shortcut"), get_child(block, "upsampler"))


def _check_residual_down_block(block: Any) -> str | None:
    return wan_layer_specs.check_down_shortcut(get_child(block, "avg_shortcut"), get_child(block, "downsampler"))


def _make_image_conv_spec(
    class_path: str, kernel_size: tuple[int, ...], time: int = 0, space: int = 0, stride: Any = None
) -> LayerSpec:
    """Qwen-Image 2.1's form of a causal conv, which has no time axis."""
    return specs.make_conv_spec(class_path, kernel_size[1:], _padding=(space,) * 4)


def _make_family(module_name: str, name: str, *sample_configs: Mapping[str, Any]) -> Family:
    module_path = MODULE_PREFIX + module_name
    prefix = f"{module_path}.{name}"
    is_image = name == "QwenImage21"
    shortcut_prefix, options = (
        (prefix, {"make_causal_conv": _make_image_conv_spec}) if is_image else (f"{module_path}.", {})
    )
    class_paths = {key: prefix + key for key in wan_layer_specs.CLASS_NAMES}
    layers = wan_layer_specs.make_layer_specs(class_paths, is_block=True, **options)
    conv, norm, attention = (layers.conv,), (layers.norm,), layers.attention
    upsampler, downsampler, pointwise = layers.upsampler, layers.downsampler, layers.pointwise_conv
    resnet = _make_block_spec(
        f"{prefix}ResidualBlock",
        {
            **dict.fromkeys(("conv1", "conv2"), conv),
            **dict.fromkeys(("norm1", "norm2"), norm),
            "nonlinearity": (specs.SILU,),
            "dropout": (specs.DROPOUT,),
            "conv_shortcut": (allow_fallback(pointwise), specs.IDENTITY),
        },
    )
    resnets = (specs.make_list_spec(resnet),)
    up_block = _make_block_spec(
        f"{prefix}UpBlock",
        {"resnets": resnets, "upsamplers": (specs.make_sequence_spec(nn.ModuleList, (upsampler,)), None)},
    )
    up_shortcut = wan_layer_specs.make_up_shortcut_spec(f"{shortcut_prefix}DupUp3D")
    residual_up_block = _make_block_spec(
        f"{prefix}ResidualUpBlock",
        {"resnets": resnets, "upsampler": (upsampler, None), "avg_shortcut": (up_shortcut, None)},
        _check_residual_up_block,
    )
    down_shortcut = wan_layer_specs.make_down_shortcut_spec(f"{shortcut_prefix}AvgDown3D")
    residual_down_block = _make_block_spec(
        f"{prefix}ResidualDownBlock",
        {"resnets": resnets, "downsampler": (downsampler, None), "avg_shortcut": (down_shortcut,)},
        _check_residual_down_block,
    )
    children: dict[str, Choices] = {
        "conv_in": conv,
        "mid_block": (make_mid_block_spec(f"{prefix}MidBlock", resnet, attention),),
        "norm_out": norm,
        "nonlinearity": (specs.SILU,),
        "conv_out": conv,
    }
    down_blocks = specs.make_list_spec(resnet, attention, downsampler, residual_down_block)
    encoder = LayerSpec(f"{prefix}Encoder3d", children=children | {"down_blocks": (down_blocks,)})
    up_blocks = specs.make_list_spec(up_block, residual_up_block)
    decoder = LayerSpec(f"{prefix}Decoder3d", children=children | {"up_blocks": (up_blocks,)})
    is_wan = name != "QwenImage"
    layout = _LAYOUT._replace(passes_cache_by_keyword=is_wan, is_image=is_image)
    return Family(f"{module_path}.AutoencoderKL{name}", is_wan, layout, encoder, decoder, pointwise, sample_configs)


FAMILIES = (
    _make_family("wan", "Wan", _WAN_21_SAMPLE, _WAN_22_SAMPLE),
    _make_family("qwenimage", "QwenImage", _WAN_21_SAMPLE),
    _make_family(
        "qwenimage21", "QwenImage21", _WAN_22_SAMPLE | _QWEN_21_SAMPLE, _WAN_21_SAMPLE | _QWEN_21_SAMPLE | _FLAT_SAMPLE
    ),
)
