"""Run a streaming coder over a whole clip, several latent frames in each call, writing into one output."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from avkernels.integrations.vae.frame_cache import StreamState

LATENT_FRAMES_PER_CALL = 4


def run_clip(
    run_chunk: Callable[[Tensor, StreamState | None, bool], Tensor],
    x: Tensor,
    cache_count: int,
    chunk_length: int,
    coder: nn.Module,
    first_length: int = 1,
) -> Tensor:
    """Concatenate `run_chunk(chunk, state, is_first)` of `first_length` frames and of each later `chunk_length`."""
    if x.shape[2] == 1:  # nothing follows, so no layer's input needs to be kept
        return run_chunk(x, None, True)
    is_short = torch.is_grad_enabled() and x.shape[2] <= 1 + chunk_length
    if is_short and (x.requires_grad or any(weight.requires_grad for weight in coder.parameters())):
        first_length = x.shape[2]  # each cache costs a conv in the backward pass
    entries: list[Tensor | None] = [None] * cache_count
    clip = run_chunk(x[:, :, :first_length], StreamState(entries, [0], True), True)
    end = clip.shape[2]
    for start in range(first_length, x.shape[2], chunk_length):
        chunk = x[:, :, start : start + chunk_length]
        is_last = start + chunk_length >= x.shape[2]  # with which a backward pass starts
        y = run_chunk(chunk, StreamState(entries, [0], True, is_recomputed=not is_last), False)
        if start == first_length:  # the second chunk gives the ratio of frame rates
            first = clip
            clip = y.new_empty((*y.shape[:2], 1 + (x.shape[2] - 1) * y.shape[2] // chunk.shape[2], *y.shape[3:]))
            clip[:, :, :end] = first
        clip[:, :, end : end + y.shape[2]] = y
        end += y.shape[2]
    return clip.contiguous()


def patchify_frames(x: Tensor, patch_size: int) -> Tensor:
    """Move each square of `patch_size` pixels into the channels, columns first."""
    if x.shape[3] % patch_size or x.shape[4] % patch_size:
        raise ValueError(f"the height and width of frames must be multiples of {patch_size}; got {tuple(x.shape[3:])}")
    squares = x.unflatten(4, (-1, patch_size)).unflatten(3, (-1, patch_size))
    return squares.permute(0, 1, 6, 4, 2, 3, 5).flatten(1, 3)
