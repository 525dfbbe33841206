"""The skeleton of a GEMM kernel. It owns the warp roles and the mainloop's barriers, and a `GemmPlugin` does the rest.

| warps | role | waits for | signals |
|---|---|---|---|
| 0-3, 4-7 | two consumer warpgroups that take alternate tiles | MMA order, full | empty in both CTAs, MMA order |
| 8 | the producer: TMA copies of A and B into a stage | empty | full |
| 9-11 | auxiliary warps, free for the plugin | | |

One warpgroup multiplies while the other runs its epilogue, so an epilogue shorter than a tile's MMAs is hidden. The two
CTAs of a cluster have A or B in common, and each multicasts half of it.
"""

from typing import Any, ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from avkernels.kernels.hopper.common.pipeline import sync_barrier_init
from avkernels.kernels.hopper.gemm.mainloop import Mainloop, MmaPauseFlag, TileCopy

PRODUCER_WARP = 8
_THREADS = 384
_REGISTERS = 504  # of one thread from each warpgroup


class GemmPlugin:
    """A kernel's tile schedule, operand copies and epilogue. Subclasses are frozen dataclasses."""

    consumer_registers: ClassVar[int] = 224

    def get_pause_flag(self) -> MmaPauseFlag | None:
        return None

    def init_barriers(self) -> None:
        """From thread 0: initialise the plugin's own mbarriers."""

    def make_schedule(self) -> Any:
        """Return this CTA's tiles, as an object with a `step_count`. Each role calls it, to spare registers."""
        raise NotImplementedError

    def begin_load(self, schedule: Any, step: Int32) -> list[TileCopy]:
        """From the producer: return the copies that fill each stage of this step's tile."""
        raise NotImplementedError

    def run_auxiliary(self, schedule: Any, auxiliary_warp: Int32) -> None:
        """From auxiliary warps 0 to 2."""

    def init_carry(self, schedule: Any, step: Int32) -> Any:
        """From a consumer: return the values that it carries into its first tile."""
        return ()

    def begin_tile(self, schedule: Any, step: Int32, carry: Any) -> Any:
        """Before the MMAs: start the epilogue's loads, and return what `finish_tile` needs."""
        return carry

    def finish_tile(self, schedule: Any, step: Int32, accumulators: list[cute.Tensor], prefetched: Any) -> Any:
        """The epilogue. Return the carry for this warpgroup's next tile."""
        raise NotImplementedError


def launch_gemm(kernel: Any, cta_count: Any, cluster_size: int, stream: Any) -> None:
    """In a launcher. The kernel may start early, but `run_gemm` waits for its predecessor in the stream."""
    kernel.launch(
        grid=(cta_count, 1, 1),
        block=(_THREADS, 1, 1),
        cluster=(cluster_size, 1, 1),
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.jit
def run_gemm(mainloop: Mainloop, plugin: Any, warp: Int32) -> None:
    """The kernel's body, from every thread. `warp` is the thread's warp index."""
    if cute.arch.thread_idx()[0] == 0:
        plugin.init_barriers()
        mainloop.pipeline.init_barriers(producers=1, consumers=4 * mainloop.config.cluster_size)
    sync_barrier_init(mainloop.config.cluster_size)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if warp >= PRODUCER_WARP:
        cute.arch.setmaxregister_decrease(_REGISTERS - 2 * plugin.consumer_registers)
        schedule = plugin.make_schedule()
        if warp == PRODUCER_WARP:
            for step in cutlass.range(schedule.step_count, unroll=1):
                mainloop.load_tile(step, plugin.begin_load(schedule, step))
            mainloop.producer_tail(schedule.step_count)
        else:
            plugin.run_auxiliary(schedule, warp - PRODUCER_WARP - 1)
    else:
        cute.arch.setmaxregister_increase(plugin.consumer_registers)
        schedule = plugin.make_schedule()
        carry = plugin.init_carry(schedule, warp // 4)
        for step in cutlass.range(warp // 4, schedule.step_count, 2, unroll=1):
            carry = _compute_tile(mainloop, plugin, schedule, step, carry)


def _compute_tile(mainloop: Mainloop, plugin: GemmPlugin, schedule: Any, step: Int32, carry: Any) -> Any:
    prefetched = plugin.begin_tile(schedule, step, carry)
    accumulators = mainloop.multiply_tile(step, schedule.step_count, plugin.get_pause_flag())
    return plugin.finish_tile(schedule, step, accumulators, prefetched)
