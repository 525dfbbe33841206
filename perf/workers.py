"""Run benchmark jobs in several processes that share the GPU under a lock.

Most of a benchmark's wall time goes to compilation. A job holds the GPU from its start to its end,
except while it compiles. So compiles overlap, and nothing that is timed or tuned ever shares the GPU.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch

_GPU_BYTES_PER_PROCESS = 9 * 2**30


class _GpuLease:
    """This process's ownership of the GPU lock, which is None with a single process."""

    def __init__(self) -> None:
        self.lock: Any = None
        self.release_depth = 1  # a process starts without the GPU

    def release_gpu(self) -> None:
        self.release_depth += 1
        if self.lock is not None and self.release_depth == 1:
            try:
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
            finally:
                self.lock.release()

    def acquire_gpu(self) -> None:
        self.release_depth -= 1
        if self.lock is not None and self.release_depth == 0:
            self.lock.acquire()


_gpu_lease = _GpuLease()


@contextlib.contextmanager
def release_gpu() -> Iterator[None]:
    """Let other jobs use the GPU during this block."""
    _gpu_lease.release_gpu()
    try:
        yield
    finally:
        _gpu_lease.acquire_gpu()


def reset_dynamo() -> None:
    """Clear Dynamo's caches, so that each shape compiles separately, and release the GPU while it traces."""
    with release_gpu():
        from torch._dynamo import callback, reset

        reset()

    def make_tracing_callback(action: Callable[[], None]) -> Callable[[Any], None]:
        return lambda event: action() if event.callback_trigger == callback.CallbackTrigger.DYNAMO else None

    callback.on_compile_start(make_tracing_callback(_gpu_lease.release_gpu))
    callback.on_compile_end(make_tracing_callback(_gpu_lease.acquire_gpu))


def get_default_process_count() -> int:
    if not torch.cuda.is_available():
        return 1
    memory_limit = torch.cuda.get_device_properties().total_memory // _GPU_BYTES_PER_PROCESS
    return max(1, min(8, memory_limit, (os.cpu_count() or 1) // 2))


def run_jobs[Result](jobs: Sequence[Callable[[], Result]], processes: int) -> Iterator[tuple[int, Result]]:
    """Yield each job's index and result in order of completion."""
    if processes == 1:
        yield from enumerate(map(_run_job, jobs))
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(min(processes, len(jobs)), context, _start_worker, (context.Lock(),))
    try:
        futures = {pool.submit(_run_job, job): index for index, job in enumerate(jobs)}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(lock: Any) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(2)
    _gpu_lease.lock = lock
    if torch.cuda.is_available():
        import triton

        triton.compile = triton.compiler.compile = release_gpu()(triton.compile)
        torch.cuda.synchronize()  # creates the context


def _run_job[Result](job: Callable[[], Result]) -> Result:
    _gpu_lease.acquire_gpu()
    try:
        return job()
    finally:
        _gpu_lease.release_gpu()
