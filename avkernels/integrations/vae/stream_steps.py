"""Rewrite the steps of a causal coder that takes a whole clip, so that they take the next chunk of a stream."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from avkernels.integrations.vae.frame_cache import FrameCache, StreamState
from avkernels.integrations.vae.layers import CHANNELS_LAST, Attention, Conv, Pointwise, concatenate_frames
from avkernels.integrations.vae.steps import Layer, Step, return_input
from avkernels.kernels.integers import ceil_div


def add_frame_caches(state: StreamState, overlap_frames: int, steps: list[Step]) -> list[Step]:
    """A resampling layer runs again on `overlap_frames` earlier frames: those that it reads, and at least one if it
    treats a clip's first frame differently. The number must be odd for a layer that halves the frame rate.
    """

    def add_overlap(layer: Layer) -> Layer:
        return partial(_run_with_overlap, layer, FrameCache(state), overlap_frames)

    def rewrite_step(step: Step) -> Step:
        if isinstance(step.layer, Conv):
            return step._replace(layer=replace(step.layer, cache=FrameCache(state)))
        if isinstance(step.layer, Attention):
            return step._replace(layer=partial(_attend_to_history, step.layer, [FrameCache(state), FrameCache(state)]))
        if not overlap_frames or step.layer is return_input or isinstance(step.layer, Pointwise):
            return step
        return step._replace(layer=add_overlap(step.layer), skip=step.skip and add_overlap(step.skip))

    return list(map(rewrite_step, steps))


def _run_with_overlap(layer: Layer, cache: FrameCache, overlap_frames: int, x: Tensor) -> Tensor:
    previous = cache.swap_entry(None)
    clip = x if previous is None else torch.cat([previous, x], 2).contiguous(memory_format=CHANNELS_LAST)
    cache.swap_entry(clip[:, :, -overlap_frames:].clone())
    y = layer(clip)
    if previous is None:
        return y
    is_halved = y.shape[2] < clip.shape[2]
    frame_count = x.shape[2] // 2 if is_halved else x.shape[2] * ceil_div(y.shape[2], clip.shape[2])
    return y[:, :, -frame_count:].contiguous(memory_format=CHANNELS_LAST)


def _attend_to_history(attention: Attention, caches: list[FrameCache], x: Tensor) -> Tensor:
    """`caches` hold the keys and the values of all earlier frames, as the rows of one frame."""

    def extend_history(frame: Tensor) -> Tensor:
        caches.append(cache := caches.pop(0))  # the calls alternate between keys and values
        frame, previous = (attention.gather_frames or return_input)(frame), cache.swap_entry(None)
        cache.swap_entry(history := frame if previous is None else torch.cat([previous, frame], 3))
        return history

    attend = replace(attention, gather_frames=extend_history)
    return concatenate_frames([attend(frame) for frame in x.split(1, 2)])
