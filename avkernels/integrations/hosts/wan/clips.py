"""What `encode` and `decode` have in common in all copies of Wan's autoencoder class."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from avkernels.integrations.comparison import build_random_module, make_random_input
from avkernels.integrations.registry import Context, StreamMethod
from avkernels.integrations.vae import wan_coders
from avkernels.integrations.vae.clips import patchify_frames
from avkernels.integrations.vae.frame_cache import StreamState
from avkernels.integrations.vae.precision import select_precision
from avkernels.integrations.vae.wan_coders import run_decoder, run_encoder, run_stream_chunk
from avkernels.integrations.vae.wan_steps import Layout
from avkernels.nn.layer_check import Choices, LayerSpec

SAMPLE_CONFIG = {"dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}


def make_children(coders: Mapping[str, LayerSpec], pointwise_conv: LayerSpec, name: str) -> dict[str, Choices]:
    """Return the submodules that the method `name` of the autoencoder runs."""
    return {f"{name}r": (coders[f"{name}r"],), "conv2" if name == "decode" else "conv1": (pointwise_conv,)}


def can_decode(context: Context, vae: Any, z: Tensor) -> bool:
    return select_precision(context, vae, z) is not None


def can_encode(layout: Layout, context: Context, vae: Any, x: Tensor, patch_size: int) -> bool:
    if select_precision(context, vae, x) is None or x.shape[3] % patch_size or x.shape[4] % patch_size:
        return False
    return wan_coders.can_encode_clips(layout, vae.encoder)


def decode_latents(layout: Layout, context: Context, vae: Any, z: Tensor, patch_size: int) -> Tensor:
    cache_count = len(context.tensors)  # at least one for each cache
    return wan_coders.decode_clip(layout, context, vae.decoder, vae.conv2(z), patch_size, cache_count)


def encode_means(layout: Layout, context: Context, vae: Any, x: Tensor, patch_size: int) -> Tensor:
    moments = wan_coders.encode_clip(layout, context, vae.encoder, x, patch_size, len(context.tensors))
    return vae.conv1(moments).chunk(2, 1)[0]


def make_streams(layout: Layout, get_patch_size: Callable[[Any], int]) -> dict[str, StreamMethod]:
    """A patch size above 1 means Wan 2.2."""

    def decode_chunk(context: Context | None, vae: Any, z: Tensor, state: StreamState, is_first: bool) -> Tensor:
        if context is not None:
            return run_stream_chunk(
                run_decoder, layout, context, vae.decoder, vae.conv2(z), state, first_chunk=is_first
            )
        flags = {"first_chunk": True} if is_first and get_patch_size(vae) > 1 else {}
        return _call_host_coder(vae.decoder, vae.conv2(z), state, **flags)

    def encode_chunk(context: Context | None, vae: Any, frames: Tensor, state: StreamState, is_first: bool) -> Tensor:
        x = patchify_frames(frames, get_patch_size(vae))
        if context is None:
            return vae.conv1(_call_host_coder(vae.encoder, x, state))
        return vae.conv1(run_stream_chunk(run_encoder, layout, context, vae.encoder, x, state))

    decode = StreamMethod(
        "decode",
        lambda vae: 1,
        lambda vae: vae.z_dim,
        lambda vae: len(_list_convs(vae.decoder)),
        can_decode,
        decode_chunk,
        get_patch_size,
    )
    encode = StreamMethod(
        "encode",
        lambda vae: wan_coders.FRAMES_PER_LATENT,
        lambda vae: _list_convs(vae.encoder.conv1)[0].in_channels // get_patch_size(vae) ** 2,
        lambda vae: len(_list_convs(vae.encoder)),
        lambda context, vae, x: can_encode(layout, context, vae, x, get_patch_size(vae)),
        encode_chunk,
    )
    return {"decode": decode, "encode": encode}


def _call_host_coder(coder: Any, x: Tensor, state: StreamState, **flags: bool) -> Tensor:
    y = coder(x, feat_cache=state.entries, feat_idx=state.cursor, **flags)
    return y[0] if isinstance(y, tuple) else y


def _list_convs(module: Any) -> list[Any]:
    """DiffSynth's offloading wraps each layer in another module."""
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv3d)]


def build_sample_autoencoder(host_class: type, is_wan_22: bool) -> Any:
    config = SAMPLE_CONFIG | {"temperal_downsample": [False, True, True]} | ({"dec_dim": 4} if is_wan_22 else {})
    return build_random_module(lambda: host_class(**config))


def make_sample_clips(name: str) -> list[Tensor]:
    """Return inputs for the method `name`: a clip with an incomplete last chunk, and a batch of single frames."""
    if name == "decode":
        return [make_random_input(1, 4, 4, 2, 2), make_random_input(2, 4, 1, 1, 2)]
    return [make_random_input(1, 3, 11, 32, 16), make_random_input(2, 3, 1, 16, 16)]


def describe_output(y: Tensor) -> list[Any]:
    """The comparison converts results to float64, so a copy that casts its output needs this test of the dtype."""
    return [y, y.dtype == torch.float64]
