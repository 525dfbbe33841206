"""What KVAE and Kandinsky 6 SR share: norms modulated by the latents, and a dictionary of caches between segments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avkernels.integrations.hosts.diffusers import rules
from avkernels.integrations.hosts.diffusers.rules import RuleBuilder
from avkernels.integrations.vae import layers, resampling
from avkernels.integrations.vae.resampling import HostFrameCache
from avkernels.integrations.vae.steps import Layer, Step, add_skip, return_input
from avkernels.kernels.norms import GroupNorm, Norm
from avkernels.nn import layer_specs as specs
from avkernels.nn.layer_check import Choices, LayerSpec, get_child, get_class_path
from avkernels.ops.group_norm_parts import compute_coefficients
from avkernels.ops.vae_passes import modulate_silu

_KEY = "padding"
UNSHUFFLE = LayerSpec(get_class_path(nn.PixelUnshuffle), {"downscale_factor": 2})


def make_causal_conv_spec(
    class_path: str, conv_path: str, size: tuple[int, int, int], time_stride: int = 1, **constants: Any
) -> LayerSpec:
    conv = specs.make_conv_spec(conv_path, size, stride=(time_stride, 1, 1), kernel_size=size)
    pads = {"height_pad": size[1] // 2, "width_pad": size[2] // 2, "time_pad": size[0] - 1, "time_kernel_size": size[0]}
    return LayerSpec(class_path, pads | constants, children={"conv": (conv,)})


def make_resnet_spec(
    class_path: str, conv: LayerSpec, norm: LayerSpec, pointwise: LayerSpec, **fields: Any
) -> LayerSpec:
    """`fields` may have `constants`, and further `children`."""

    def check_shortcut(block: Any) -> str | None:
        has_shortcut = get_child(block, "nin_shortcut") is not None
        return None if has_shortcut == (block.in_channels != block.out_channels) else "does not use its nin_shortcut"

    children: dict[str, Choices] = {"conv1": (conv,), "conv2": (conv,), "norm1": (norm,), "norm2": (norm,)}
    children |= {"nin_shortcut": (pointwise, None), **fields.pop("children", {})}
    variables = "in_channels", "out_channels", "conv_shortcut", "temb_proj"
    return LayerSpec(class_path, variables=variables, children=children, check=check_shortcut, **fields)


def make_level_children(
    direction: str, resnet: LayerSpec, resampler: LayerSpec, **others: Choices
) -> dict[str, Choices]:
    """Return a coder's `mid`, and its list of levels, which also hold `others`."""
    children = {"block": (specs.make_list_spec(resnet),), f"{direction}sample": (resampler, None), **others}
    mid = rules.make_container_spec(block_1=(resnet,), block_2=(resnet,))
    return {"mid": (mid,), direction: (specs.make_list_spec(rules.make_container_spec(**children)),)}


def make_flag_check(flag: str) -> Callable[[Any], str | None]:
    return lambda layer: (
        f"has {flag} and no temporal_conv" if getattr(layer, flag) and not hasattr(layer, "temporal_conv") else None
    )


def count_single_frames(cache: Any) -> int:
    """The first frame of a clip is not resampled in time."""
    return int(cache[_KEY] is None)


def build_causal_conv(pad_mode: str, builder: RuleBuilder, wrapper: Any, cache: Any) -> list[Step]:
    """For a 3x3x3 conv, whose cache holds frames with their spatial padding."""
    pad = partial(resampling.pad_frames, pad_mode, 1)
    frame_cache = HostFrameCache(None, cache, _KEY, builder.precision.result, pad, slice(1, -1))
    return [Step(layers.Conv(builder.get_weights(wrapper.conv), "replicate", cache=frame_cache, space_pad=pad_mode))]


def build_time_conv(builder: RuleBuilder, wrapper: Any, cache: Any) -> Callable[[Tensor, Tensor | None], Tensor]:
    """For a Kx1x1 conv, whose cache holds the frames from the start of its next window."""
    weights, stride = builder.get_weights(wrapper.conv), wrapper.conv.stride[0]

    def convolve_segment(x: Tensor, residual: Tensor | None) -> Tensor:
        history = [x[:, :, :1]] * wrapper.time_pad if cache[_KEY] is None else [cache[_KEY].to(x.dtype)]
        frames = torch.cat([each.movedim(1, -1) for each in (*history, x)], 1).movedim(-1, 1)
        y = resampling.convolve_frames(weights, frames, residual, 0, stride)
        cache[_KEY] = frames[:, :, stride * y.shape[2] :].to(builder.precision.result, copy=True)
        return y

    return convolve_segment


def build_modulated_norm(builder: RuleBuilder, layer: Any, norm: Norm, is_first: bool = False) -> list[Step]:
    """The 1x1x1 convs commute with nearest upsampling, so they run at the latents' height and width."""
    projections = [builder.build_pointwise(each) for each in (layer.conv_y, layer.conv_b)]

    def modulate_by_latents(x: Tensor) -> Tensor:
        if (key := (x.shape[2], is_first)) not in builder.resized_inputs:
            builder.resized_inputs[key] = _repeat_latents(builder.input.to(x.dtype), x.shape[2], is_first)
        scale, shift = [project(builder.resized_inputs[key]).movedim(1, -1) for project in projections]
        coefficients = compute_coefficients(x, norm) if isinstance(norm, GroupNorm) else None
        return modulate_silu(x.movedim(1, -1), scale, shift, coefficients).movedim(-1, 1)

    return rules.make_norm_step(None if isinstance(norm, GroupNorm) else norm, modulate_by_latents)


def _repeat_latents(latents: Tensor, frames: int, is_first: bool) -> Tensor:
    if frames != latents.shape[2]:
        first, rest = latents.tensor_split([int(is_first)], 2)
        latents = torch.cat([first, F.interpolate(rest, (frames - is_first, *rest.shape[3:]))], 2)
    return latents.contiguous(memory_format=layers.CHANNELS_LAST)


def build_downsampler(builder: RuleBuilder, layer: Any, convs: Sequence[Any] = (), caches: Any = ()) -> list[Step]:
    """`convs` halve the frame count, if there are any."""
    options = {"leading_padding": 1, "space_pad": layer.spatial_conv.padding_mode}
    steps = resampling.make_pooled_downsampler(builder.get_filters(layer.spatial_conv), **options)
    if convs:
        pairs = zip(convs, caches, strict=False)
        time_convs = [Step(build_time_conv(builder, *pair), layer_adds_skip=True) for pair in pairs]
        steps += add_skip(
            time_convs, partial(resampling.average_frame_pairs, single_count=count_single_frames(caches[0]))
        )
    return [*steps, Step(builder.build_pointwise(layer.linear))]


def build_upsampler(
    builder: RuleBuilder, layer: Any, double_frames: Layer | None = None, cache: Any = None
) -> list[Step]:
    steps = resampling.make_spread_upsampler(builder.get_filters(layer.spatial_conv), layer.spatial_conv.padding_mode)
    if double_frames is not None:
        conv = Step(build_time_conv(builder, layer.temporal_conv, cache), layer_adds_skip=True)
        steps = [Step(double_frames), *add_skip([conv], return_input), *steps]
    return [*steps, Step(builder.build_pointwise(layer.linear))]


def make_coder_rule(direction: str, get_level_caches: Callable[[Any, str, int], tuple[Any, Any]]) -> rules.Rule:
    """`get_level_caches(cache, direction, index)` returns the caches of a level's blocks and of its resampler."""

    def build_coder(builder: RuleBuilder, coder: Any, cache: Any) -> list[Step]:
        levels = []
        for index, level in enumerate(get_child(coder, direction)):
            block_caches, resampler_cache = get_level_caches(cache, direction, index) if cache else ([], None)
            blocks = [builder.build_module(block, cache and block_caches[i]) for i, block in enumerate(level.block)]
            resampler = builder.build_module(get_child(level, f"{direction}sample"), resampler_cache)
            levels.append(rules.join_steps(*blocks, resampler))
        mid = [builder.build_module(get_child(coder.mid, f"block_{i}"), cache and cache[f"mid_{i}"]) for i in (1, 2)]
        stem, head = [builder.build_children(coder, paths, cache) for paths in ("conv_in", "norm_out conv_out")]
        return rules.join_steps(stem, *(levels + mid if direction == "down" else mid + levels[::-1]), head)

    return build_coder


def accepts_segment(flag: str, coder: Any, x: Tensor, cache: Any) -> bool:
    """An encoder must be able to pair its frames in each layer that has the attribute `flag`."""
    if type(cache) is not dict or type(cache.get("conv_in")) is not dict or _KEY not in cache["conv_in"]:
        return False
    ratio = 1 if get_child(coder, "down") is None else 1 << rules.count_flagged_layers(coder, flag)
    return (x.shape[2] - count_single_frames(cache["conv_in"])) % ratio == 0
