"""Synchronisation of part of a CTA through named barriers. Each kernel lists its barrier ids in an IntEnum."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

WARPGROUP_THREADS = 128


def sync_warps(barrier_id: Any, warp_count: int) -> None:
    cute.arch.barrier(barrier_id=barrier_id, number_of_threads=32 * warp_count)


@dataclass(frozen=True)
class PingPongBarrier:
    """Two consecutive barriers that make two warpgroups pass through a section in the order of their steps."""

    first_barrier_id: int

    @cute.jit
    def wait_for_previous_step(self, step: Int32) -> None:
        if step > 0:
            sync_warps(self.first_barrier_id + step % 2, 8)

    @cute.jit
    def signal_next_warpgroup(self, step: Int32, step_count: Int32) -> None:
        if step + 1 < step_count:
            barrier_id = self.first_barrier_id + (step + 1) % 2
            cute.arch.barrier_arrive(barrier_id=barrier_id, number_of_threads=2 * WARPGROUP_THREADS)
