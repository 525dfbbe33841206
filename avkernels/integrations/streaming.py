"""`StreamingDecoder` and `StreamingEncoder`: a clip in chunks of any length, with the result of one call."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avkernels.integrations.eligibility import accepts_tensors
from avkernels.integrations.patch import find_context, get_process_group, is_overridden
from avkernels.integrations.registry import Context, find_patch
from avkernels.integrations.shared_call import force_fused_code, get_active_group, share_call
from avkernels.integrations.vae.clips import LATENT_FRAMES_PER_CALL
from avkernels.integrations.vae.frame_cache import StreamState
from avkernels.integrations.vae.layers import concatenate_frames
from avkernels.integrations.vae.precision import needs_grad, select_precision
from avkernels.integrations.warmup import call_with_warmup
from avkernels.kernels.torch_compat import unwrap_compiled_module
from avkernels.nn.class_info import Query, get_class_info
from avkernels.ops.vae_passes import make_frames
from avkernels.ops.validation import FLOAT_DTYPES, check_choice, check_tensor


class _Progress(NamedTuple):
    """What a stream holds between calls. It is replaced as a whole, once a call has succeeded."""

    empty_input: Tensor  # of no frames; every chunk must be like it
    empty_output: Tensor
    entries: list[Any]  # each layer's cache, and last the input frames that do not yet fill a latent frame
    compute_dtype: torch.dtype | None  # of fused code; None for the host's
    group: Any  # across which the caches are split


class _Stream:
    def __init__(self, vae: nn.Module, direction: str) -> None:
        if not isinstance(vae, nn.Module):
            raise TypeError(f"vae must be an nn.Module; got {type(vae).__name__}")
        self._vae = unwrap_compiled_module(vae)
        patch = find_patch(type(self._vae))
        if patch is None or direction not in patch.streams:
            raise ValueError(
                f"{type(self._vae).__name__} cannot be streamed: chunks match the whole clip only in the Wan family, "
                "HunyuanVideo 1.5, LTX and Mochi's decoder, in which no frame depends on a later one"
            )
        self._patch, self._method = patch, patch.streams[direction]
        query = patch.queries.get(self._method.whole_clip_method) or Query(patch.target.partition(".")[0], ())
        self._public_query = query._replace(methods=(), patched_method=direction)
        self._check_host_methods()
        self._progress: _Progress | None = None
        self._captured_entries: list[Any] | None = None

    def reset(self) -> None:
        """Start a new clip, which may have another size or dtype."""
        self._progress = None

    def _convert_output(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _process_chunk(self, name: str, x: Tensor) -> Tensor:
        self._check_host_methods()
        self._method.prepare_model(self._vae)
        description = f"a stream's {'first' if self._progress is None else 'later'} chunk"
        get_context = cache(partial(self._find_context, x))
        with (
            contextlib.nullcontext() if self._method.has_host_code else force_fused_code(x),
            share_call(get_process_group(self._vae), description, x, lambda: get_context() is not None),
        ):
            self._check_chunk(name, x)  # after the ranks' comparison, so that all of them raise
            progress, y = self._run_chunk(x, get_context)
        self._progress = progress._replace(entries=self._keep_captured_addresses(progress.entries, x))
        return y

    def _check_host_methods(self) -> None:
        """A stream takes the place of the host's loop over the clip, so it cannot follow a change to that loop."""
        info, name = get_class_info(type(self._vae), self._public_query), self._public_query.patched_method
        overridden = [each for each in (name, *info.method_names) if is_overridden(self._vae, each)]
        if reason := info.reason or next((f"{each} is replaced on the instance" for each in overridden), None):
            raise ValueError(f"a stream cannot match this vae's {name}: {reason}")
        if reason := self._method.get_refusal(self._vae):
            raise ValueError(f"this {type(self._vae).__name__}'s {name}r cannot be streamed: {reason}")

    def _check_chunk(self, name: str, x: Tensor) -> None:
        check_tensor(name, x, ("B", self._method.count_input_channels(self._vae), "T", "H", "W"), FLOAT_DTYPES)
        if self._progress is None:
            if x.numel() == 0:
                raise ValueError(f"a stream's first {name} must not be empty; got shape {tuple(x.shape)}")
        elif (actual := _describe_chunk(x)) != (expected := _describe_chunk(self._progress.empty_input)):
            raise ValueError(f"{name} must be {expected}, as before; got {actual}. Call reset() to start a new clip")

    def _find_context(self, x: Tensor) -> Context | None:
        """Return None if the host's code must run. A stream that started with it continues with it."""
        if (self._progress is not None and self._progress.compute_dtype is None) or not accepts_tensors(x):
            return None
        module = self._vae if self._method.get_coder is None else self._method.get_coder(self._vae)
        patch = self._patch if module is self._vae else find_patch(type(module))
        context = None if patch is None else find_context(module, patch, self._method.whole_clip_method)
        if context is None or needs_grad(context, x):  # with gradients, fused code keeps other frames in its caches
            return None
        return context if self._method.can_fuse(context, self._vae, x) else None

    def _run_chunk(self, x: Tensor, get_context: Callable[[], Context | None]) -> tuple[_Progress, Tensor]:
        method, progress = self._method, self._progress
        if progress is not None and x.shape[2] == 0:
            return progress, progress.empty_output.clone()
        context = get_context()
        if context is None and not method.has_host_code:
            raise RuntimeError(
                f"{type(self._vae).__name__} has no streaming code of its own, and fused code cannot run this call. It "
                "needs torch.no_grad(), an input with the weights' dtype and device, 16 bits or TF32 on a GPU, and no "
                "hook or adapter in the coder (accelerate(vae) reports those)"
            )
        precision = None if context is None else select_precision(context, self._vae, x)
        modes = None if precision is None else precision.compute, get_active_group(x)
        if progress is not None and modes != (expected_modes := (progress.compute_dtype, progress.group)):
            raise RuntimeError(
                f"the stream's caches are for {_describe_modes(*expected_modes)}, and this call needs "
                f"{_describe_modes(*modes)}: its gradient mode, a TF32 flag, or the VAE's dtype, hooks, layers or "
                "process_group have changed. Undo that, or call reset() to start a new clip"
            )
        *entries, pending = [None] * (method.count_caches(self._vae) + 1) if progress is None else progress.entries
        frames = x if pending is None else torch.cat([pending, x], 2)
        start, step = int(progress is None), method.get_frames_per_latent(self._vae)
        end = start + (frames.shape[2] - start) // step * step
        stride = step if context is None else step * LATENT_FRAMES_PER_CALL
        bounds = [(0, 1)] * start + [(first, min(first + stride, end)) for first in range(start, end, stride)]
        run = method.run_chunk if context is None else partial(call_with_warmup, method.run_chunk)
        outputs = []
        for first, stop in bounds:
            state = StreamState(entries, [0], is_private=context is not None, defers_copies=context is not None)
            state.keeps_entries = len(bounds) == 1
            outputs.append(run(context, self._vae, frames[:, :, first:stop], state, first < start))
            state.finish_copies()
        if outputs or progress is None:
            y = self._convert_output(concatenate_frames(outputs))
        else:
            y = progress.empty_output.clone()
        pending = frames[:, :, end:].clone() if end < frames.shape[2] else None
        return _Progress(_make_empty_clip(x), _make_empty_clip(y), [*entries, pending], *modes), y

    def _keep_captured_addresses(self, entries: list[Any], x: Tensor) -> list[Any]:
        """A CUDA graph reads and writes the caches of its capture, so from then on they are updated in place."""
        if _is_capturing(x):
            if self._progress is None or _describe_entries(self._progress.entries) != _describe_entries(entries):
                raise RuntimeError(
                    "a stream can be captured only in its steady state: after three latent frames, and with chunks of "
                    "whole latent frames"
                )
            self._captured_entries = self._captured_entries or self._progress.entries
            if not all(
                a is b
                for a, b in zip(self._captured_entries, self._progress.entries, strict=False)
                if isinstance(a, Tensor)
            ):
                raise RuntimeError("this stream was captured with chunks of another size; use a new stream")
        captured = self._captured_entries
        if captured is None or _describe_entries(captured) != _describe_entries(entries):
            if self._progress is not None and self._progress.entries is captured:
                step = self._method.get_frames_per_latent(self._vae)
                raise ValueError(
                    f"a captured stream takes only whole latent frames, of {step} frames each; got {x.shape[2]} frames"
                )
            return entries
        if any(isinstance(entry, Tensor) and entry.requires_grad for entry in entries):
            return entries
        with torch.inference_mode():  # which may also write tensors that were made outside it
            for target, entry in zip(captured, entries, strict=True):
                if isinstance(entry, Tensor) and entry is not target:
                    target.copy_(entry)
        return captured


class StreamingDecoder(_Stream):
    """Decode one clip in chunks. The concatenated frames equal those of an untiled `vae.decode`, to rounding.

    The object owns its state, so streams in several threads can share one VAE. A call that raises leaves the state as
    it was. With `output_dtype=torch.uint8`, [-1, 1] becomes [0, 255] and the channels are innermost in memory.
    """

    def __init__(self, vae: nn.Module, *, output_dtype: torch.dtype | None = None) -> None:
        check_choice("output_dtype", output_dtype, (None, torch.uint8, *FLOAT_DTYPES))
        super().__init__(vae, "decode")
        self._output_dtype = output_dtype

    def __call__(self, latents: Tensor) -> Tensor:
        """Return (B, 3, frames, H, W): one frame for the clip's first latent frame, and several for each later one."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._output_dtype != torch.uint8):
            return self._process_chunk("latents", latents)

    def _convert_output(self, y: Tensor) -> Tensor:
        patch_size = self._method.get_patch_size(self._vae)
        return make_frames(y, patch_size, self._method.clamps, self._output_dtype or y.dtype)


class StreamingEncoder(_Stream):
    """Encode one clip in chunks. The concatenated latents equal an untiled `vae.encode`'s `mode()`, to rounding.

    With `return_moments`, they are its `parameters`: the means and then the log-variances. State is as in the decoder.
    """

    def __init__(self, vae: nn.Module, *, return_moments: bool = False) -> None:
        super().__init__(vae, "encode")
        self._return_moments = return_moments

    def __call__(self, frames: Tensor) -> Tensor:
        """Return the latent frames, possibly none, that the next (B, 3, T, H, W) frames complete."""
        return self._process_chunk("frames", frames)

    def _convert_output(self, y: Tensor) -> Tensor:
        return y if self._return_moments else y[:, : y.shape[1] // 2].contiguous()


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _make_empty_clip(clip: Tensor) -> Tensor:
    return clip.new_empty((*clip.shape[:2], 0, *clip.shape[3:]))


def _describe_chunk(x: Tensor) -> str:
    return f"({x.shape[0]}, {x.shape[1]}, T, {x.shape[3]}, {x.shape[4]}) of {x.dtype} on {x.device}"


def _describe_modes(compute_dtype: torch.dtype | None, group: Any) -> str:
    code = "the host's code" if compute_dtype is None else f"fused code in {compute_dtype}"
    return code if group is None else f"{code} on process group {group.group_name}"


def _describe_entries(entries: list[Any]) -> list[Any]:
    return [(entry.shape, entry.dtype, entry.device) if isinstance(entry, Tensor) else entry for entry in entries]
