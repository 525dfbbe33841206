"""What launchers report to an active `ops.replay.LaunchRecording`."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from avkernels.kernels.torch_compat import allocate_cuda

active_recording: ContextVar[Any] = ContextVar("avkernels_launch_recording", default=None)


def mark_direct_launcher[Launcher: Callable[..., Any]](launcher: Launcher) -> Launcher:
    """Declare that `launcher` writes to the tensors of `allocate_buffer` only through kernel calls that it reports.

    A replay then repeats those calls without the launcher. If one of them takes a tensor that the recording has not
    seen, such as a copy, the replay calls the launcher after all.
    """
    launcher.is_direct = True  # type: ignore[attr-defined]
    return launcher


def call_step(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """Return `function(*tensors)`, which a recording repeats. It must hold no tensor of its own."""
    recording = None if torch.compiler.is_compiling() else active_recording.get()
    return (function if recording is None else recording.wrap_launcher(function))(*tensors)


def allocate_buffer(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`allocate_cuda` for a direct launcher. The strides must be dense."""
    buffer = allocate_cuda(shape, strides, dtype)
    if (recording := active_recording.get()) is not None:
        recording.add_buffer(buffer)
    return buffer
