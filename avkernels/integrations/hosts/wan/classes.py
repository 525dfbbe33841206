"""The attribute layout of Wan's original classes, and how a module that holds them is recognized."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from avkernels.integrations.vae import wan_layer_specs
from avkernels.integrations.vae.wan_steps import Layout, is_resampler
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path

COMMON_NAMES = ("CausalConv3d", "RMS_norm", "AttentionBlock", "Resample", "ResidualBlock", "Encoder3d", "Decoder3d")
WAN_22_NAMES = ("Up_ResidualBlock", "Down_ResidualBlock", "DupUp3D", "AvgDown3D")
_GROUP_PATHS = {"Up_ResidualBlock": "upsamples", "Down_ResidualBlock": "downsamples"}


def _list_layers(sequence: Any) -> list[Any]:
    return list(sequence)


def _split_group(block: Any) -> tuple[list[Any], Any] | None:
    if (path := _GROUP_PATHS.get(type(block).__name__)) is None:
        return None
    layers = list(get_child(block, path))
    return (layers[:-1], layers[-1]) if layers and is_resampler(layers[-1]) else (layers, None)


LAYOUT = Layout(
    stem="conv1",
    down_blocks="downsamples",
    middle="middle",
    up_blocks="upsamples",
    head=("head.0", "head.2"),
    resnet=("residual.0", "residual.2", "residual.3", "residual.6", "shortcut"),
    residual_groups=tuple(_GROUP_PATHS),
    list_middle_layers=_list_layers,
    split_group=_split_group,
)


def get_namespace(cls: type) -> Mapping[str, Any]:
    """Return the globals of the module that defines `cls`, or nothing if that module does not hold it."""
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return namespace if namespace.get(cls.__name__) is cls else {}


def has_classes(namespace: Mapping[str, Any], names: Iterable[str]) -> bool:
    return all(isinstance(cls := namespace.get(name), type) and cls.__name__ == name for name in names)


def mark_vendored(spec: LayerSpec) -> LayerSpec:
    """Return the tree of specs with `is_vendored` set on each class that is not PyTorch's."""

    def mark_choices(choices: Choices) -> Choices:
        return tuple(choice and mark_vendored(choice) for choice in choices)

    children = {name: mark_choices(choices) for name, choices in spec.children.items()}
    is_vendored = not spec.class_path.startswith("torch.")
    return replace(spec, children=children, items=mark_choices(spec.items), is_vendored=is_vendored)


def _check_group(block: Any) -> str | None:
    resnets, resampler = LAYOUT.split_block(block)
    if not resnets or any(is_resampler(layer) for layer in resnets):
        return "does not consist of resnets followed by at most one resampler"
    is_up = type(block).__name__ == "Up_ResidualBlock"
    check_shortcut = wan_layer_specs.check_up_shortcut if is_up else wan_layer_specs.check_down_shortcut
    return check_shortcut(get_child(block, "avg_shortcut"), resampler)


def _make_iterated_spec(*items: LayerSpec) -> LayerSpec:
    """A Sequential of any length, which the host iterates over and never calls."""
    return replace(specs.make_list_spec(*items), class_path=get_class_path(nn.Sequential))


def make_coder_specs(class_paths: Mapping[str, str], layers: wan_layer_specs.LayerSpecs) -> dict[str, LayerSpec]:
    """Return the "encoder" and "decoder". The keys of `class_paths` are COMMON_NAMES and, for 2.2, WAN_22_NAMES."""
    conv, norm, silu = (layers.conv,), (layers.norm,), (specs.SILU,)
    residual = specs.make_sequence_spec(nn.Sequential, norm, silu, conv, norm, silu, (specs.DROPOUT,), conv)
    resnet = LayerSpec(
        class_paths["ResidualBlock"],
        children={"residual": (residual,), "shortcut": (specs.IDENTITY, layers.pointwise_conv)},
    )
    down_blocks, up_blocks = (_make_iterated_spec(resnet, layer) for layer in (layers.downsampler, layers.upsampler))
    if "Up_ResidualBlock" in class_paths:

        def make_groups(name: str, blocks: LayerSpec, *shortcuts: LayerSpec | None) -> LayerSpec:
            children: dict[str, Choices] = {_GROUP_PATHS[name]: (blocks,), "avg_shortcut": shortcuts}
            return _make_iterated_spec(LayerSpec(class_paths[name], children=children, check=_check_group))

        down_shortcut = wan_layer_specs.make_down_shortcut_spec(class_paths["AvgDown3D"])
        up_shortcut = wan_layer_specs.make_up_shortcut_spec(class_paths["DupUp3D"])
        down_blocks = make_groups("Down_ResidualBlock", down_blocks, down_shortcut)
        up_blocks = make_groups("Up_ResidualBlock", up_blocks, up_shortcut, None)
    children: dict[str, Choices] = {
        "conv1": conv,
        "middle": (specs.make_sequence_spec(nn.Sequential, (resnet,), (layers.attention,), (resnet,)),),
        "head": (specs.make_sequence_spec(nn.Sequential, norm, silu, conv),),
    }
    return {
        "encoder": LayerSpec(class_paths["Encoder3d"], children=children | {"downsamples": (down_blocks,)}),
        "decoder": LayerSpec(class_paths["Decoder3d"], children=children | {"upsamples": (up_blocks,)}),
    }
