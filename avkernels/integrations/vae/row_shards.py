"""A frame's rows, split across the ranks of a process group.

Every rank holds a window of the same height: the rows that it owns, and halo rows around them. A window that would
cross the frame's edge is shifted inwards. So all ranks make the same choices of chunk length and norm fusion, the ranks
at the edges pad as the whole frame would, and a rank that owns no row needs no special case.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avkernels.integrations.collectives import start_all_to_all
from avkernels.integrations.vae.layers import CHANNELS_LAST, view_as_vectors


class RowLayout(NamedTuple):
    height: int
    rows_per_rank: int
    halo_rows: int

    def scale_rows(self, factor: Fraction) -> "RowLayout":
        """Return the layout of the result of a layer that multiplies its input's height by `factor`."""
        return self if factor == 1 else RowLayout(*(int(row_count * factor) for row_count in self))

    def get_owned_rows(self, rank: int) -> range:
        return range(self.height)[rank * self.rows_per_rank : (rank + 1) * self.rows_per_rank]

    def get_window(self, rank: int) -> range:
        size = min(self.rows_per_rank + 2 * self.halo_rows, self.height)
        start = min(max(rank * self.rows_per_rank - self.halo_rows, 0), self.height - size)
        return range(start, start + size)

    def get_valid_rows(self, rank: int, margin: int) -> range:
        """Return the window without `margin` rows at each end that is inside the frame."""
        window = self.get_window(rank)
        return range(window.start and window.start + margin, window.stop - margin * (window.stop < self.height))


class RowShards(NamedTuple):
    """The methods that start an exchange return a function that waits for it and returns the result."""

    group: Any
    layout: RowLayout

    def select_window(self, frames: Tensor) -> Tensor:
        """Return this rank's window of whole frames, in memory of its own."""
        window = _select_rows(frames, range(self.layout.height), self.layout.get_window(self.group.rank()))
        return window.clone(memory_format=CHANNELS_LAST)

    def select_owned_rows(self, x: Tensor) -> Tensor:
        rank = self.group.rank()
        return _select_rows(x, self.layout.get_window(rank), self.layout.get_owned_rows(rank))

    def start_halo_exchange(self, x: Tensor) -> Callable[[], Tensor]:
        """Overwrite, in place, the outermost rows, which a 3x3 convolution of the window has left wrong."""
        return self._start_exchange(x, 1, x, self.layout)

    def start_redistribution(self, target: RowLayout, x: Tensor) -> Callable[[], Tensor]:
        """Copy `x` to another layout of the same height. No halo row of `x` is assumed to be right."""
        rank, margin = self.group.rank(), self.layout.halo_rows
        window = target.get_window(rank)
        shape = (*x.shape[:3], len(window), x.shape[4])
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=CHANNELS_LAST)
        finish_exchange = self._start_exchange(x, margin, y, target)
        valid = self.layout.get_valid_rows(rank, margin)
        rows = range(max(valid.start, window.start), min(valid.stop, window.stop))
        parts = _select_rows(y, window, rows), _select_rows(x, self.layout.get_window(rank), rows)
        destination, source = map(_view_by_rows, parts)
        if (destination.shape, destination.dtype) == (source.shape, source.dtype):
            destination.copy_(source)
        else:
            parts[0].copy_(parts[1])
        return finish_exchange

    def start_gathering(self, x: Tensor) -> Callable[[], Tensor]:
        return self.start_redistribution(self.layout._replace(halo_rows=self.layout.height), x)

    def _start_exchange(self, x: Tensor, margin: int, y: Tensor, target: RowLayout) -> Callable[[], Tensor]:
        """Receive the rows of `y` that are not among the valid rows of `x`."""
        sent, received = _plan_transfers(self.layout, margin, target, self.group.rank(), self.group.size(), x.device)
        source, destination = _view_by_rows(x), _view_by_rows(y)
        buffer = source.index_select(0, sent.indices).contiguous().flatten(1)
        wait_for_rows = start_all_to_all(buffer, sent.row_counts, received.row_counts, self.group)

        def finish_exchange() -> Tensor:
            rows = wait_for_rows().view(destination.dtype).view(len(received.indices), *destination.shape[1:])
            destination.index_copy_(0, received.indices, rows)
            return y

        return finish_exchange


class _Transfers(NamedTuple):
    """The rows for or from each rank, in the order of the ranks. `indices` are relative to this rank's window."""

    indices: Tensor
    row_counts: list[int]


@functools.lru_cache(256)
def _plan_transfers(
    source: RowLayout, margin: int, target: RowLayout, rank: int, rank_count: int, device: torch.device
) -> tuple[_Transfers, _Transfers]:
    """Return what this rank sends and receives. A row comes from the rank that owns it."""

    def list_rows(sender: int, receiver: int) -> list[int]:
        needed, valid = target.get_window(receiver), source.get_valid_rows(receiver, margin)
        return [row for row in source.get_owned_rows(sender) if row in needed and row not in valid]

    def make_transfers(rows_by_peer: list[list[int]], layout: RowLayout) -> _Transfers:
        indices = [row - layout.get_window(rank).start for rows in rows_by_peer for row in rows]
        return _Transfers(torch.tensor(indices, dtype=torch.int64, device=device), list(map(len, rows_by_peer)))

    sent = make_transfers([list_rows(rank, peer) for peer in range(rank_count)], source)
    return sent, make_transfers([list_rows(peer, rank) for peer in range(rank_count)], target)


def _view_by_rows(x: Tensor) -> Tensor:
    """Return a view with the rows first and the channels last, of 16-byte elements where possible."""
    rows = x.permute(3, 0, 2, 4, 1)
    return view_as_vectors(rows.flatten(3) if rows.stride(3) == rows.shape[4] * rows.stride(4) else rows)


def _select_rows(x: Tensor, window: range, rows: range) -> Tensor:
    """`x` holds the frame's rows `window`."""
    return x.narrow(3, rows.start - window.start if rows else 0, len(rows))
