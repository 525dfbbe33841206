"""The loops of Wan's and Qwen-Image's autoencoders over a clip's frames and tiles.

The originals pass their coders one latent frame at a time, and concatenate all output so far after each. These pass
several and write into the result. A hook would see that difference, so the whole coder must be eligible.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from avkernels.integrations.comparison import make_random_input
from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.hosts.diffusers import wan
from avkernels.integrations.hosts.diffusers.streams import run_offload_hook
from avkernels.integrations.hosts.diffusers.wan_specs import FAMILIES, Family
from avkernels.integrations.patch import is_accelerated_alike
from avkernels.integrations.registry import Context, Method, Patch, Sample, StreamMethod
from avkernels.integrations.vae import wan_coders
from avkernels.integrations.vae.clips import patchify_frames
from avkernels.integrations.vae.frame_cache import StreamState
from avkernels.integrations.vae.precision import select_precision
from avkernels.integrations.vae.tiles import TileGrid, run_tiled
from avkernels.integrations.vae.wan_coders import run_decoder, run_encoder, run_stream_chunk
from avkernels.integrations.vae.weight_hooks import describe_hooked_weight
from avkernels.kernels.torch_compat import unwrap_compiled_module
from avkernels.nn.layer_check import LayerSpec
from avkernels.ops.vae_passes import make_frames

_TILE_ATTRIBUTES = tuple(f"tile_sample_{kind}_{axis}" for kind in ("min", "stride") for axis in ("height", "width"))


def _get_patch_size(family: Family, vae: Any) -> int:
    return (getattr(vae.config, "patch_size", None) if family.is_wan else None) or 1


def _get_sample_grid(vae: Any) -> TileGrid:
    size = (vae.tile_sample_min_height, vae.tile_sample_min_width)
    return TileGrid(size, (vae.tile_sample_stride_height, vae.tile_sample_stride_width))


def _needs_tiling(vae: Any, x: Tensor, ratio: int) -> bool:
    height, width = _get_sample_grid(vae).divide_sizes(ratio).size
    return vae.use_tiling and (x.shape[3] > height or x.shape[4] > width)


def _decode_clip(family: Family, context: Context, vae: Any, patch_size: int, z: Tensor) -> Tensor:
    x = vae.post_quant_conv(z)
    return wan_coders.decode_clip(family.layout, context, vae.decoder, x, patch_size, len(vae._feat_map))


def _encode_clip(family: Family, context: Context, vae: Any, patch_size: int, x: Tensor) -> Tensor:
    moments = wan_coders.encode_clip(family.layout, context, vae.encoder, x, patch_size, len(vae._enc_feat_map))
    return vae.quant_conv(moments)


def _can_run(family: Family, context: Context, vae: Any, x: Tensor) -> bool:
    if context.fallback_blocks or select_precision(context, vae, x) is None:
        return False
    return x.shape[2] == 1 or not family.layout.is_image


def _can_encode(family: Family, context: Context, vae: Any, x: Tensor) -> bool:
    if not _can_run(family, context, vae, x):
        return False
    return family.layout.is_image or wan_coders.can_encode_clips(family.layout, unwrap_compiled_module(vae.encoder))


def _run_decode(family: Family, context: Context, vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    if not _can_run(family, context, vae, z) or _needs_tiling(vae, z, vae.spatial_compression_ratio):
        return NotImplemented
    vae.clear_cache()
    return _wrap_output(_decode_clip(family, context, vae, _get_patch_size(family, vae), z).clamp_(-1, 1), return_dict)


def _run_tiled_decode(family: Family, context: Context, vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    if not _can_run(family, context, vae, z):
        return NotImplemented
    vae.clear_cache()
    grid, patch_size, ratio = _get_sample_grid(vae), _get_patch_size(family, vae), vae.spatial_compression_ratio
    video = run_tiled(
        partial(_decode_clip, family, context, vae, 1), z, grid.divide_sizes(ratio), grid.divide_sizes(patch_size)
    )
    video = video[..., : z.shape[3] * ratio // patch_size, : z.shape[4] * ratio // patch_size]
    return _wrap_output(make_frames(video, patch_size, family.is_wan, video.dtype), return_dict)


def _run_encode(family: Family, context: Context, vae: Any, x: Tensor) -> Any:
    patch_size = _get_patch_size(family, vae)
    if not _can_encode(family, context, vae, x) or x.shape[3] % patch_size or x.shape[4] % patch_size:
        return NotImplemented
    if _needs_tiling(vae, x, 1):
        return NotImplemented
    vae.clear_cache()
    return _encode_clip(family, context, vae, patch_size, x)


def _run_tiled_encode(family: Family, context: Context, vae: Any, x: Tensor) -> Any:
    """`x` has been patchified already."""
    if not _can_encode(family, context, vae, x):
        return NotImplemented
    vae.clear_cache()
    grid, ratio = _get_sample_grid(vae), vae.spatial_compression_ratio // _get_patch_size(family, vae)
    moments = run_tiled(partial(_encode_clip, family, context, vae, 1), x, grid, grid.divide_sizes(ratio))
    return moments[..., : x.shape[3] // ratio, : x.shape[4] // ratio]


def _decode_stream_chunk(
    family: Family, context: Context | None, vae: Any, z: Tensor, state: StreamState, is_first: bool
) -> Tensor:
    x = vae.post_quant_conv(z)
    if context is None:
        flags = {"first_chunk": True} if is_first and family.is_wan else {}
        return vae.decoder(x, feat_cache=state.entries, feat_idx=state.cursor, **flags)
    return run_stream_chunk(run_decoder, family.layout, context, vae.decoder, x, state, first_chunk=is_first)


def _encode_stream_chunk(
    family: Family, context: Context | None, vae: Any, frames: Tensor, state: StreamState, is_first: bool
) -> Tensor:
    x = patchify_frames(frames, _get_patch_size(family, vae))
    if context is None:
        return vae.quant_conv(vae.encoder(x, feat_cache=state.entries, feat_idx=state.cursor))
    return vae.quant_conv(run_stream_chunk(run_encoder, family.layout, context, vae.encoder, x, state))


def _make_stream_method(family: Family, direction: str) -> StreamMethod:
    is_decoding, coder_name = direction == "decode", f"{direction}r"

    def can_fuse(context: Context, vae: Any, x: Tensor) -> bool:
        coder = getattr(vae, coder_name)
        is_callable = unwrap_compiled_module(coder) is coder or is_accelerated_alike(vae, coder_name)
        return is_callable and (_can_run if is_decoding else _can_encode)(family, context, vae, x)

    def count_input_channels(vae: Any) -> int:
        if is_decoding:
            return vae.post_quant_conv.weight.shape[1]
        return vae.encoder.conv_in.weight.shape[1] // _get_patch_size(family, vae) ** 2

    return StreamMethod(
        f"_{direction}",
        lambda vae: 1 if is_decoding else wan_coders.FRAMES_PER_LATENT,
        count_input_channels,
        lambda vae: vae._cached_conv_counts[coder_name],
        can_fuse,
        partial(_decode_stream_chunk if is_decoding else _encode_stream_chunk, family),
        partial(_get_patch_size, family),
        run_offload_hook,
    )


def _wrap_output(video: Tensor, return_dict: bool) -> Any:
    from diffusers.models.autoencoders.vae import DecoderOutput

    return DecoderOutput(sample=video) if return_dict else (video,)


def _build_samples(family: Family, name: str, host_class: type) -> Iterator[Sample]:
    """Two by two tiles, of which the last are partial."""
    for vae in wan.build_sample_autoencoders(family):
        ratio, patch_size = vae.spatial_compression_ratio, _get_patch_size(family, vae)
        if name.endswith("decode"):
            x = make_random_input(1, 4, 2, 3, 3)
        elif name == "_encode":
            x = make_random_input(1, 3, 6, 2 * ratio, ratio)
        else:
            ratio //= patch_size
            x = make_random_input(1, 3 * patch_size**2, 5, 3 * ratio, 3 * ratio)
        x = x[:, :, :1] if family.layout.is_image else x
        for attribute, latent_size in zip(_TILE_ATTRIBUTES, (3, 3, 2, 2), strict=True):
            setattr(vae, attribute, latent_size * ratio)
        yield Sample(vae, partial(_call_with_input, x))


def _call_with_input(x: Tensor, method: Callable[..., Any]) -> Any:
    return method(x)


def _make_method(family: Family, name: str, run: Callable[..., Any]) -> Method:
    is_decoding = name.endswith("decode")
    coder_name, conv_name = ("decoder", "post_quant_conv") if is_decoding else ("encoder", "quant_conv")

    def accepts_call(vae: Any, *args: Any, **kwargs: Any) -> bool:
        x = args[0] if args else kwargs["z" if is_decoding else "x"]
        return is_accelerated_alike(vae, coder_name) and accepts_tensors(x)

    coder = replace(getattr(family, coder_name), may_be_compiled=True)
    spec = LayerSpec(
        family.autoencoder_path,
        # clear_cache, which fused code also calls, counts the convolutions of both coders.
        variables=(
            *("use_tiling", "spatial_compression_ratio", "encoder", "decoder", "_cached_conv_counts"),
            *_TILE_ATTRIBUTES,
            *wan_coders.CACHE_ATTRIBUTES,
        ),
        children={coder_name: (coder,), conv_name: (family.pointwise_conv,)},
        delegated=("tiled_decode", "tiled_encode"),
    )
    return Method(partial(run, family), spec, partial(_build_samples, family, name), accepts_call)


_RUNNERS: dict[str, Callable[..., Any]] = {
    "_decode": _run_decode,
    "tiled_decode": _run_tiled_decode,
    "_encode": _run_encode,
    "tiled_encode": _run_tiled_encode,
}
PATCHES = [
    Patch(
        family.autoencoder_path,
        {name: _make_method(family, name, run) for name, run in _RUNNERS.items()},
        shared_methods=("encode", "decode", *_RUNNERS),
        streams={
            direction: _make_stream_method(family, direction)
            for direction in ("decode", "encode")
            if not family.layout.is_image
        },
        describe_hooked_weight=describe_hooked_weight,
    )
    for family in FAMILIES
]
