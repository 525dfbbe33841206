"""The state of a stream: the last input frames of each causal layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from avkernels.kernels.torch_compat import PLAIN_TENSOR_TYPES
from avkernels.nn.conv3d import get_last_frames


@dataclass
class StreamState:
    """`entries` holds one cache for each layer, in execution order, and `cursor[0]` is the next index to hand out.

    These are the host's own lists unless `is_private`. No other code reads a private stream, so its frames may be from
    before a norm. With gradients, a chunk that `is_recomputed` saves only its input and the caches before it.

    With `defers_copies`, an entry may be a function that makes the frames, which `finish_copies` calls once the GPU has
    a backlog. The first layers of one latent frame are bound by host time.
    """

    entries: list[Any]
    cursor: list[int]
    is_private: bool = False
    is_recomputed: bool = False
    defers_copies: bool = False
    length_factor: int = 1  # how many times longer the chunks are for being split across ranks
    keeps_entries: bool = False  # the caller references them until the chunk ends, so a replay takes no more memory

    @property
    def is_at_start(self) -> bool:
        return self.entries[self.cursor[0]] is None

    def finish_copies(self) -> None:
        self.entries[:] = [entry() if type(entry) is partial else entry for entry in self.entries]

    def has_plain_entries(self, x: Tensor) -> bool:
        """Return whether each entry is empty, a host's marker, or at most two frames of a batch like `x`."""
        for entry in self.entries:
            if type(entry) in PLAIN_TENSOR_TYPES:
                if entry.dim() != 5 or entry.shape[0] != x.shape[0] or not 1 <= entry.shape[2] <= 2:
                    return False
            elif entry is not None and not isinstance(entry, str):
                return False
        return True


@dataclass
class FrameCache:
    """One layer's entry in a stream. The index is taken at first use, as a fallback block takes its indices."""

    state: StreamState
    index: int | None = None
    max_copied_frame_bytes: int = 0

    @property
    def is_private(self) -> bool:
        return self.state.is_private

    def swap_entry(self, entry: Any) -> Any:
        """Store `entry`, and return the previous one."""
        if self.index is None:
            self.index = self.state.cursor[0]
            self.state.cursor[0] += 1
        previous, self.state.entries[self.index] = self.state.entries[self.index], entry
        return previous

    def update_frames(self, x: Tensor) -> Tensor | None:
        """Return the frames before `x`, if any. The last two of `x` replace them, by default as a view."""
        entry = self.swap_entry(None)
        if self.state.defers_copies and type(entry) is partial:
            entry = entry()
        if self.state.is_private and isinstance(entry, Tensor) and entry.dtype != x.dtype:
            raise RuntimeError(f"a stream's cache is {entry.dtype} and its input {x.dtype}: a TF32 flag has changed")
        previous = entry.to(x.device, x.dtype) if isinstance(entry, Tensor) else None
        is_small = x.numel() * x.element_size() <= self.max_copied_frame_bytes * x.shape[2]
        if x.shape[2] > 2 and (is_small or self.state.length_factor > 1):  # a view would keep the whole chunk alive
            x = x[:, :, -2:].clone()
        is_deferred = self.state.defers_copies and x.shape[2] == 1
        self.swap_entry(partial(get_last_frames, previous, x) if is_deferred else get_last_frames(previous, x))
        return previous


@dataclass
class KeyedFrameCache:
    """One layer's entry in a host's dictionary of caches, which holds exactly two frames, padded by replication."""

    previous: Tensor | None
    entries: dict[str, Any]
    key: str
    dtype: torch.dtype
    is_private = False

    def update_frames(self, x: Tensor) -> Tensor | None:
        """Return the frames before `x`, if any, and store a copy of the last two, which keeps no chunk alive."""
        previous = None if self.previous is None else self.previous.to(x.dtype)
        self.entries[self.key] = copy_last_frames(previous, x).to(self.dtype)
        return previous


def copy_last_frames(previous: Tensor | None, x: Tensor) -> Tensor:
    frames = get_last_frames(previous, x)
    return frames.clone() if frames.shape[2] == 2 else torch.cat([frames, frames], 2)
