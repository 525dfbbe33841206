"""The layers that have the same attributes in every host of Wan."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from avkernels.integrations.vae.norm_specs import make_unit_length_norm_spec
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path

CLASS_NAMES = ("CausalConv3d", "RMS_norm", "AttentionBlock", "Resample", "Upsample")
_SHORTCUT_VARIABLES = ("factor_t", "factor_s", "out_channels")
_OTHER_FACTORS = "has a shortcut with other factors"


class LayerSpecs(NamedTuple):
    conv: LayerSpec
    pointwise_conv: LayerSpec
    norm: LayerSpec
    attention: LayerSpec
    upsampler: LayerSpec
    downsampler: LayerSpec


def _make_causal_conv_spec(
    class_path: str, kernel_size: tuple[int, ...], time: int = 0, space: int = 0, **constants: Any
) -> LayerSpec:
    """`time` frames are padded before the clip, and `space` pixels on each side of a frame."""
    return specs.make_conv_spec(class_path, kernel_size, _padding=(space, space, space, space, time, 0), **constants)


def make_layer_specs(
    class_paths: Mapping[str, str],
    *,
    is_block: bool = False,
    make_causal_conv: Callable[..., LayerSpec] = _make_causal_conv_spec,
    make_conv2d: Callable[..., LayerSpec] = partial(specs.make_conv_spec, specs.CONV2D),  # noqa: B008
    make_norm: Callable[..., LayerSpec] = make_unit_length_norm_spec,
) -> LayerSpecs:
    """`class_paths` has the keys CLASS_NAMES. `is_block` applies to the convs, attention and the resamplers."""
    make_conv = partial(make_causal_conv, class_paths["CausalConv3d"])

    def make_resampler(direction: str, first: LayerSpec, conv: LayerSpec, time_conv: LayerSpec) -> LayerSpec:
        def check_mode(layer: Any) -> str | None:
            is_temporal = layer.mode == f"{direction}sample3d" and get_child(layer, "time_conv") is not None
            return None if is_temporal or layer.mode == f"{direction}sample2d" else f"has mode {layer.mode!r}"

        resample = specs.make_sequence_spec(nn.Sequential, (first,), (conv,))
        children: dict[str, Choices] = {"resample": (resample,), "time_conv": (time_conv, None)}
        return LayerSpec(
            class_paths["Resample"], variables=("mode",), children=children, check=check_mode, is_block=is_block
        )

    attention_children: dict[str, Choices] = {
        "norm": (make_norm(class_paths["RMS_norm"], spatial_rank=2),),
        **dict.fromkeys(("to_qkv", "proj"), (replace(make_conv2d((1, 1)), is_block=is_block),)),
    }
    nearest = LayerSpec(
        class_paths["Upsample"],
        {"scale_factor": (2.0, 2.0), "mode": "nearest-exact"}
        | dict.fromkeys(("size", "align_corners", "recompute_scale_factor")),
    )
    zero_pad = LayerSpec(get_class_path(nn.ZeroPad2d), {"padding": (0, 1, 0, 1), "value": 0.0})
    return LayerSpecs(
        replace(make_conv((3, 3, 3), time=2, space=1), is_block=is_block),
        make_conv((1, 1, 1)),
        make_norm(class_paths["RMS_norm"]),
        LayerSpec(class_paths["AttentionBlock"], children=attention_children, is_block=is_block),
        make_resampler("up", nearest, make_conv2d((3, 3), padding=(1, 1)), make_conv((3, 1, 1), time=2)),
        make_resampler("down", zero_pad, make_conv2d((3, 3), stride=(2, 2)), make_conv((3, 1, 1), stride=(2, 1, 1))),
    )


def make_up_shortcut_spec(class_path: str) -> LayerSpec:
    return LayerSpec(class_path, variables=(*_SHORTCUT_VARIABLES, "repeats"))


def make_down_shortcut_spec(class_path: str) -> LayerSpec:
    return LayerSpec(class_path, variables=(*_SHORTCUT_VARIABLES, "factor", "group_size"))


def _check_shortcut(shortcut: Any, resampler: Any) -> str | None:
    """Wan 2.2's shortcut must change the size as the resampler does, since a fused residual is not broadcast."""
    expected = (1, 1) if resampler is None else (2 if getattr(resampler, "mode", "").endswith("3d") else 1, 2)
    return None if (shortcut.factor_t, shortcut.factor_s) == expected else _OTHER_FACTORS


def check_up_shortcut(shortcut: Any, upsampler: Any) -> str | None:
    if shortcut is None:
        return None
    if upsampler is None or shortcut.repeats * shortcut.in_channels != shortcut.out_channels * shortcut.factor_t * 4:
        return _OTHER_FACTORS
    return _check_shortcut(shortcut, upsampler)


def check_down_shortcut(shortcut: Any, downsampler: Any) -> str | None:
    factor = shortcut.factor_t * shortcut.factor_s**2
    if shortcut.factor != factor or shortcut.group_size * shortcut.out_channels != shortcut.in_channels * factor:
        return _OTHER_FACTORS
    return _check_shortcut(shortcut, downsampler)
