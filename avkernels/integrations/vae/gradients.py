"""Run steps so that autograd records them, saving little and recomputing where memory would grow too much."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from avkernels.dispatch.backend import get_forced_backend, use_backend
from avkernels.integrations.registry import Context
from avkernels.integrations.vae.chunks import Stage
from avkernels.integrations.vae.frame_cache import FrameCache, StreamState
from avkernels.integrations.vae.layers import Conv, load_weights
from avkernels.integrations.vae.steps import Step
from avkernels.kernels.norms import RMSNorm
from avkernels.ops.norm import norm_silu
from avkernels.ops.norm_conv3d import norm_causal_conv3d


def record_steps(steps: Sequence[Step], x: Tensor, is_checkpointed: bool, weights: Sequence[Tensor]) -> Tensor:
    """`run_steps` with gradients. If `is_checkpointed`, each residual block saves only its input."""
    if not is_checkpointed:
        return _run_block(steps, x)
    start = skip_count = 0
    for end, step in enumerate(steps, 1):
        skip_count += step.save_count - (step.skip is not None)
        if skip_count == 0:
            x, start = _run_checkpointed_block(steps[start:end], x, weights), end
    return x


def _run_checkpointed_block(steps: Sequence[Step], x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The host's caches are written outside the checkpoint, where `torch.compile` allows no side effect."""
    caches: list[Any] = [getattr(step.layer, "cache", None) for step in steps]

    def run_with_own_caches(x: Tensor) -> tuple[Tensor, list[Tensor]]:
        copies = [cache and replace(cache, entries={}) for cache in caches]
        y = _run_block([_bind_cache(step, cache) for step, cache in zip(steps, copies, strict=True)], x)
        return y, [cache.entries[cache.key] for cache in copies if cache]

    y, entries = _call_checkpointed(run_with_own_caches, weights, x)
    for cache, entry in zip([cache for cache in caches if cache], entries, strict=True):
        cache.entries[cache.key] = entry
    return y


def record_chunk(stages: Sequence[Stage], x: Tensor, state: StreamState | None, context: Context) -> Tensor:
    """Run a stream's chunk undivided, since each frame cache costs a conv in the backward pass.

    The steps hold the weights of this call, so a recomputation is right even if the model has other weights by then.
    """
    steps = [step for stage in stages for step in stage.steps]
    if state is None or not state.is_recomputed or context.fallback_blocks:
        return _run_block(steps, x)
    # Bound to `state`, the saved steps would keep the caches of later chunks alive.
    steps = [_bind_cache(step, FrameCache(StreamState([], [0]))) for step in steps]

    def run_from_entries(x: Tensor, *entries: Any) -> tuple[Tensor, list[Tensor]]:
        updated = StreamState(list(entries), [0], is_private=True)
        y = _run_block([_bind_cache(step, FrameCache(updated)) for step in steps], x)
        # Copies, since a view would keep the layer's whole input alive.
        return y, [entry.clone() for entry in updated.entries[: updated.cursor[0]]]

    y, caches = _call_checkpointed(run_from_entries, context.tensors, x, *state.entries)
    for index, cache in enumerate(caches):
        state.entries[index] = cache
    return y


def _bind_cache(step: Step, cache: Any) -> Step:
    layer: Any = step.layer
    return step._replace(layer=replace(layer, cache=cache)) if getattr(layer, "cache", None) else step


def _run_block(steps: Sequence[Step], x: Tensor) -> Tensor:
    saved: list[Tensor] = []
    for step in steps:
        saved += [x] * step.save_count
        x = _run_step(step, x, None if step.skip is None else step.skip(saved.pop()))
    return x


def _run_step(step: Step, x: Tensor, residual: Tensor | None) -> Tensor:
    """A conv that applies its own norm saves one tensor instead of two. Its cache holds frames from before the norm."""
    layer, norm = step.layer, step.norm
    if isinstance(layer, Conv) and isinstance(norm, RMSNorm) and step.activation is None and _can_apply_norm(layer):
        cache = None if layer.cache is None else layer.cache.update_frames(x)
        pads: dict[str, Any] = {"time_pad": layer.pad, "space_pad": layer.space_pad or layer.pad}
        return norm_causal_conv3d(x, norm, *load_weights(layer.weights, x), cache=cache, residual=residual, **pads)
    x = x if norm is None else norm_silu(x, norm)
    x = x if step.activation is None else step.activation(x)
    if isinstance(layer, Conv):
        return layer(x, residual, norm is not None or step.activation is not None)
    if step.layer_adds_skip:
        return layer(x, residual)
    return layer(x) if residual is None else layer(x) + residual


def _can_apply_norm(conv: Conv) -> bool:
    return conv.causal and conv.upsample is None and (conv.cache is None or conv.cache.is_private)


def _call_checkpointed(function: Callable[..., Any], weights: Sequence[Tensor], *arguments: Any) -> Any:
    """`weights` are passed along only so that changing one in place makes the backward pass raise."""
    backend, argument_count = None if torch.compiler.is_compiling() else get_forced_backend(), len(arguments)

    def run_function(*values: Any) -> Any:
        with use_backend(backend) if backend else contextlib.nullcontext():  # autograd's threads do not inherit it
            return function(*values[:argument_count])

    return checkpoint(run_function, *arguments, *weights, use_reentrant=False)
