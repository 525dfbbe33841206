"""Device time, host time and memory of one call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def measure_device_seconds(call: Callable[[], Any], milliseconds: float = 100) -> float:
    """The median over about `milliseconds` of calls. On a GPU, L2 is flushed before each."""
    if not ON_GPU:
        return measure_host_seconds(call, repeats=3)
    from triton.testing import do_bench

    return do_bench(call, warmup=milliseconds / 4, rep=milliseconds, return_mode="median") / 1e3


def measure_host_seconds(call: Callable[[], Any], repeats: int = 30) -> float:
    """The median time until a warm call returns. `repeats` is small, so that the launch queue never fills."""
    call()
    synchronize_device()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    synchronize_device()
    return statistics.median(times)


def measure_loop_seconds(call: Callable[[], Any], milliseconds: float) -> float:
    """Return the wall time per call of the fastest of three loops, which take about `milliseconds` in total."""

    def time_loop(call_count: int) -> float:
        synchronize_device()
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        synchronize_device()
        return (time.perf_counter() - start) / call_count

    call()
    call_count = max(2, round(milliseconds / 3e3 / time_loop(2)))
    return min(time_loop(call_count) for _ in range(3))


def measure_time_and_memory(
    call: Callable[[], Any], repeats: int, on_gpu: bool = ON_GPU, min_seconds: float = 0
) -> tuple[float, float | None]:
    """Return the median wall seconds of synchronised calls, and the peak GiB. The calls last `min_seconds` or more."""
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    seconds: list[float] = []
    while len(seconds) < repeats or sum(seconds) < min_seconds:
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None


def capture_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """Capture `call` in a CUDA graph. Return a function that replays it and returns its output."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = call()

    def replay_graph() -> Any:
        graph.replay()
        return output

    return replay_graph


def measure_peak_bytes(call: Callable[[], Any]) -> int:
    """Return the peak GPU memory that the call allocates, its result included."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - initial_bytes


def synchronize_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
