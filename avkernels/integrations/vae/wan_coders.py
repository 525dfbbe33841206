"""Run a Wan encoder or decoder on one chunk of a stream, or on a whole clip.

A `feat_cache` list keeps the original's order and contents, so a stream may pass between this code and the original.
The loops over a clip pass a private StreamState instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from avkernels.integrations.call_replay import call_with_replay
from avkernels.integrations.registry import Context
from avkernels.integrations.shared_call import get_active_group, warn_unsharded
from avkernels.integrations.vae import layers
from avkernels.integrations.vae.chunks import Stage, get_length_factor, run_decoder_stages, run_encoder_stages
from avkernels.integrations.vae.clips import LATENT_FRAMES_PER_CALL, patchify_frames, run_clip
from avkernels.integrations.vae.coder import assemble_clip
from avkernels.integrations.vae.frame_cache import StreamState
from avkernels.integrations.vae.gradients import record_chunk
from avkernels.integrations.vae.precision import select_precision
from avkernels.integrations.vae.sharding import shard_steps
from avkernels.integrations.vae.steps import run_steps
from avkernels.integrations.vae.wan_steps import Layout, WanStepBuilder
from avkernels.kernels.torch_compat import unwrap_compiled_module
from avkernels.nn.layer_check import get_child
from avkernels.ops.vae_passes import make_frames

FRAMES_PER_LATENT = 4  # a literal in every host's loop
# The autoencoder's attributes that `clear_cache` sets.
CACHE_ATTRIBUTES = tuple(f"{prefix}_{name}" for prefix in ("", "_enc") for name in ("conv_num", "conv_idx", "feat_map"))


def _run_stages(
    builder: WanStepBuilder, x: Tensor, build: Callable[[], list[Stage]], run: Callable[..., Any]
) -> Tensor:
    precision = builder.precision
    with precision.set_autocast(x, False):
        # A copy, because the first layer's cache must not be a view of the caller's tensor.
        x, stages = x.to(precision.compute, copy=True, memory_format=layers.CHANNELS_LAST), build()
        if precision.records_grad:
            return assemble_clip([record_chunk(stages, x, builder.state, builder.context)], precision.result)
        if builder.state is None or builder.state.is_private:  # the host's cache list holds whole frames
            step_lists, window = shard_steps([stage.steps for stage in stages], x, get_active_group(x))
            factor, x = 1 if window is x else get_length_factor(x), window
            if builder.state is not None:
                builder.state.length_factor = factor
            stages = [
                stage._replace(steps=steps, length_factor=factor)
                for stage, steps in zip(stages, step_lists, strict=True)
            ]
        elif get_active_group(x) is not None:
            warn_unsharded("the caller passes its own feat_cache; accelerate the whole VAE, or use a stream")
        # A fallback block sees the frames that the caller passed, in one call.
        chunks = [run_steps(stages[0].steps, x, [])] if builder.context.fallback_blocks else run(stages, x)
    if run is run_decoder_stages and builder.state is not None and builder.state.is_private:
        return layers.concatenate_frames(chunks).to(precision.result)  # its next pass transposes it
    return assemble_clip(chunks, precision.result)


def _make_builder(layout: Layout, context: Context, coder: Any, x: Tensor, cache: Any, cursor: Any) -> Any:
    """Return None for a call that needs the original code. The host's stream starts with exactly one frame."""
    if cache is None or isinstance(cache, StreamState):
        state = cache
    elif type(cache) is list and type(cursor) is list and cursor and cursor[0] < len(cache) and x.dim() == 5:
        state = StreamState(cache, cursor)
        if not state.has_plain_entries(x):
            return None
    else:
        return None
    precision = select_precision(context, coder, x, () if state is None else state.entries)
    if precision is None or (state is None and context.fallback_blocks):
        return None
    is_at_start = state is None or state.is_at_start
    is_private = state is not None and state.is_private
    if x.shape[2] != 1 and not is_private if is_at_start else layout.is_image:
        return None
    return WanStepBuilder(layout, context, precision, state)


def run_decoder(
    layout: Layout,
    context: Context,
    decoder: Any,
    x: Tensor,
    feat_cache: Any = None,
    feat_idx: Any = None,
    first_chunk: bool = False,
) -> Any:
    builder = _make_builder(layout, context, decoder, x, feat_cache, feat_idx)
    if builder is None:
        return NotImplemented
    is_at_start = builder.state is None or builder.state.is_at_start
    is_residual = any(layout.is_residual_group(block) for block in get_child(decoder, layout.up_blocks))
    if is_residual and bool(first_chunk) != is_at_start:
        return NotImplemented
    return _run_stages(builder, x, partial(builder.build_decoder, decoder, first_chunk), run_decoder_stages)


def run_encoder(
    layout: Layout, context: Context, encoder: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None
) -> Any:
    builder = _make_builder(layout, context, encoder, x, feat_cache, feat_idx)
    if builder is None:
        return NotImplemented
    is_chunked = builder.state is not None and not builder.state.is_at_start and not context.fallback_blocks
    if is_chunked and x.shape[2] % layout.get_time_factor(encoder):
        return NotImplemented
    return _run_stages(builder, x, partial(builder.build_encoder, encoder), run_encoder_stages)


def _bind_coder(run: Callable[..., Tensor], layout: Layout, context: Context, coder: Any) -> Callable[..., Tensor]:
    """The coder was inspected with the autoencoder, so only a compiled one is called through its `forward`."""
    return partial(run, layout, context, coder) if unwrap_compiled_module(coder) is coder else coder


def run_stream_chunk(
    run: Callable[..., Tensor],
    layout: Layout,
    context: Context,
    coder: Any,
    x: Tensor,
    state: StreamState,
    **flags: bool,
) -> Tensor:
    """`run` is `run_decoder` or `run_encoder`, and `state` is private."""

    def run_chunk() -> tuple[Tensor, list[Any]]:
        y = _bind_coder(run, layout, context, coder)(x, feat_cache=state, **flags)
        state.finish_copies()
        return y, state.entries

    arguments = "chunk", x, state.entries, flags
    y, state.entries[:] = call_with_replay(context, coder, run_chunk, arguments) if state.keeps_entries else run_chunk()
    return y


def decode_clip(layout: Layout, context: Context, decoder: Any, x: Tensor, patch_size: int, cache_count: int) -> Tensor:
    decode = _bind_coder(run_decoder, layout, context, decoder)

    def decode_chunk(chunk: Tensor, state: Any, is_first: bool) -> Tensor:
        y = decode(chunk, feat_cache=state, first_chunk=is_first)
        return y if patch_size == 1 else make_frames(y, patch_size, False, y.dtype)

    # A rank's share of one frame would not fill its GPU.
    chunk_length = LATENT_FRAMES_PER_CALL * (factor := get_length_factor(x))
    run = partial(run_clip, decode_chunk, x, cache_count, chunk_length, decoder, 1 if factor == 1 else 1 + chunk_length)
    return call_with_replay(context, decoder, run, ("clip", x, patch_size))


def can_encode_clips(layout: Layout, encoder: Any) -> bool:
    return layout.get_time_factor(encoder) <= FRAMES_PER_LATENT


def encode_clip(layout: Layout, context: Context, encoder: Any, x: Tensor, patch_size: int, cache_count: int) -> Tensor:
    """Last frames that do not fill a latent frame are dropped."""
    encode = _bind_coder(run_encoder, layout, context, encoder)

    def encode_chunk(chunk: Tensor, state: Any, is_first: bool) -> Tensor:
        return encode(patchify_frames(chunk, patch_size), feat_cache=state)

    x = x[:, :, : 1 + (x.shape[2] - 1) // FRAMES_PER_LATENT * FRAMES_PER_LATENT]
    run = partial(run_clip, encode_chunk, x, cache_count, LATENT_FRAMES_PER_CALL * FRAMES_PER_LATENT, encoder)
    return call_with_replay(context, encoder, run, ("clip", x, patch_size))
