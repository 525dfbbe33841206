"""Replay a module's fused call, without the eligibility walk, the building of steps or the code between the ops.

The second call with the same argument metadata and global settings is recorded, together with a snapshot of the module.
A later one replays it on the module's present weights, if the snapshot and all tensors' metadata still match.
"""

import weakref
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.dispatch.backend import get_forced_backend
from avkernels.integrations.registry import Context
from avkernels.integrations.shared_call import get_active_group
from avkernels.kernels.problems.tensor import ALIGNMENT_BYTES
from avkernels.kernels.recording import active_recording
from avkernels.kernels.torch_compat import (
    get_current_device,
    is_autocast_enabled,
    is_conv_tf32_allowed,
    is_matmul_tf32_allowed,
)
from avkernels.nn.module_snapshot import take_snapshot
from avkernels.ops.operator import is_plain_eager_mode, recording_cache
from avkernels.ops.tracing import TracedRecording, split_tensors

_MAX_CACHE_KEYS = 128


class ModuleCall(NamedTuple):
    """A key of `recording_cache` has the value None after its first call, and then a snapshot and a recording."""

    module: Any
    key: Hashable
    tensors: list[Tensor]

    def replay_launches(self) -> Any:
        """Return the result, or NotImplemented if no recording matches."""
        if (entry := recording_cache.get(self.key)) is None:
            return NotImplemented
        snapshot, recording = entry
        if (weights := snapshot.list_tensors(self.module)) is not None:
            if not recording.is_complete:
                return NotImplemented
            if (result := recording.replay_calls([*self.tensors, *weights])) is not None:
                return result
        recording_cache.pop(self.key, None)
        return NotImplemented

    def run_and_record(self, context: Context, function: Callable[[], Any]) -> Any:
        """Return `function()`, which runs fused code under `context` and has no side effect."""
        if context.inspection is None or recording_cache.get(self.key) is not None:
            return function()
        if self.key not in recording_cache:
            if len(recording_cache) >= _MAX_CACHE_KEYS:
                recording_cache.clear()
            recording_cache[self.key] = None
            return function()
        tensors = chain(self.tensors, context.tensors, self.module.parameters(), self.module.buffers())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return function()
        snapshot = take_snapshot(self.module, context.inspection)
        if snapshot is None or (weights := snapshot.list_tensors(self.module)) is None:
            return function()
        recording = TracedRecording([*self.tensors, *weights])
        result = recording.record_calls(function)
        recording_cache[self.key] = snapshot, recording
        return result


def call_with_replay(context: Context, module: Any, function: Callable[[], Any], arguments: Any) -> Any:
    """Return `function()`, which runs a submodule of the one that `context` covers, as `arguments` describe."""
    if (call := describe_call(module, (context.dtype, arguments))) is None:
        return function()
    result = call.replay_launches()
    return call.run_and_record(context, function) if result is NotImplemented else result


def describe_call(module: Any, arguments: Any) -> ModuleCall | None:
    """Return None if the call cannot be replayed. `arguments` hold a name for the function, and all its inputs."""
    if not is_plain_eager_mode() or active_recording.get() is not None:
        return None
    tensors: list[Tensor] = []
    try:
        template = split_tensors(arguments, tensors)
        layouts = [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT_BYTES) for t in tensors]
    except (RuntimeError, TypeError):  # a sparse tensor, or an object
        return None
    if not tensors or (x := tensors[0]).is_meta or get_active_group(x) is not None:
        return None
    device_type = x.device.type
    autocast = is_autocast_enabled() and (torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type))
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, x.is_cuda and get_current_device()
    flags = get_forced_backend(), is_conv_tf32_allowed(), is_matmul_tf32_allowed()
    return ModuleCall(module, (weakref.ref(module), template, modes, flags, *layouts), tensors)
