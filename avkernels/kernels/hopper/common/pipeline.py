"""A producer-consumer pipeline over shared-memory stages, for the warp-specialised kernels.

Each role holds a pipeline state: an Int32 that starts at 0 and goes through `advance_state`. Its low bits are the stage
index and bit 16 is the phase, so it takes one register and is an ordinary loop-carried value.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from avkernels.kernels.hopper.common.arithmetic import select_value

_PHASE_SHIFT = 16
_PHASE_BIT = 1 << _PHASE_SHIFT


@dataclass(frozen=True)  # the DSL allows only frozen objects inside run-time control flow
class Pipeline:
    """A stage's full mbarrier completes when it holds data, and its empty mbarrier when the consumers release it."""

    _barriers: cute.Pointer
    stages: int

    @staticmethod
    def allocate_barriers(smem: Any, stages: int) -> "Pipeline":
        return Pipeline(smem.allocate_array(cutlass.Int64, 2 * stages), stages)

    def init_barriers(self, *, producers: int, consumers: int) -> None:
        """From one thread, with the arrival count of each side. `sync_barrier_init` must follow."""
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self._barriers + stage, producers)
            cute.arch.mbarrier_init(self._barriers + self.stages + stage, consumers)

    def get_stage(self, state: Int32) -> Int32:
        return state & (_PHASE_BIT - 1)

    def advance_state(self, state: Int32) -> Int32:
        wraps = self.get_stage(state) == self.stages - 1
        return select_value(wraps, (state & _PHASE_BIT) ^ _PHASE_BIT, state + 1)

    def make_state(self, count: Int32) -> Int32:
        """Return the state after `count` advances."""
        return count % self.stages + (count // self.stages % 2 << _PHASE_SHIFT)

    def get_full_barrier(self, state: Int32) -> cute.Pointer:
        return self._barriers + self.get_stage(state)

    def producer_acquire(self, state: Int32) -> None:
        """Wait until the stage is empty. The first use of each stage does not wait."""
        cute.arch.mbarrier_wait(self._barriers + self.stages + self.get_stage(state), (state >> _PHASE_SHIFT) ^ 1)

    def arrive_and_expect_tx(self, state: Int32, size_bytes: Any) -> None:
        """From one thread: a producer's arrival, which completes once asynchronous copies have written `size_bytes`."""
        cute.arch.mbarrier_arrive_and_expect_tx(self.get_full_barrier(state), size_bytes)

    def producer_commit(self, state: Int32) -> None:
        """A producer's arrival after ordinary stores."""
        cute.arch.mbarrier_arrive(self.get_full_barrier(state))

    def consumer_wait(self, state: Int32) -> None:
        cute.arch.mbarrier_wait(self.get_full_barrier(state), state >> _PHASE_SHIFT)

    def consumer_try_wait(self, state: Int32) -> Any:
        """Return whether the stage is full, without blocking."""
        return cute.arch.mbarrier_test_wait(self.get_full_barrier(state), state >> _PHASE_SHIFT)

    def consumer_release(self, state: Int32, cta_rank: Any = None) -> None:
        """A consumer's arrival at this CTA's pipeline, or at that of `cta_rank` in the cluster."""
        cute.arch.mbarrier_arrive(self._barriers + self.stages + self.get_stage(state), cta_rank)


def sync_barrier_init(cluster_size: int = 1) -> None:
    """From every thread: make initialised mbarriers visible to the CTA, its cluster and TMA."""
    cute.arch.mbarrier_init_fence()
    if cluster_size > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    cute.arch.sync_threads()


def fence_async_proxy() -> None:
    """From every writing thread: order ordinary shared-memory stores before reads by wgmma or TMA."""
    cute.arch.fence_proxy("async.shared", space="cta")
