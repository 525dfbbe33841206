"""Time the first call in a new process: with an empty compile cache (cold), then with the filled one (warm).

    python -m perf.first_call [--op conv conformer ...]
    python -m perf.first_call --decode      # a Wan 2.1 VAE decodes 81 frames of 480x832

Importing the DSL, compiling, loading and running are timed. Importing PyTorch, starting CUDA and building the model
are not.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import avkernels
from avkernels.cli.samples import SAMPLES, TensorFactory

DECODE = "wan2.1 decode"
COLUMNS = ("call", "kernels", "cold start, s", "warm start, s", "second call, s")


def make_call(name: str, device: torch.device) -> Callable[[], Any]:
    factory = TensorFactory(torch.bfloat16, device)
    if name != DECODE:
        op, args = SAMPLES[name].build(factory, *SAMPLES[name].shape)
        return functools.partial(op, *args, **SAMPLES[name].options)
    from diffusers import AutoencoderKLWan

    with device:
        vae = torch.nn.Module.to(AutoencoderKLWan(), torch.bfloat16).eval()
    latents = torch.randn(1, 16, 21, 60, 104, dtype=torch.bfloat16, device=device)
    accelerate_once = functools.cache(lambda: avkernels.accelerate(vae))

    def decode() -> Any:
        accelerate_once()
        return vae.decode(latents)

    return decode


@torch.no_grad()
def time_two_calls(name: str, cache_directory: str) -> list[float]:
    """Return the seconds of the first and of the second call."""
    os.environ["AVKERNELS_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache_directory
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    call, synchronize = make_call(name, device), torch.get_device_module(device).synchronize
    durations = []
    for _ in range(2):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        durations.append(time.perf_counter() - start)
    return durations


def measure_row(name: str) -> tuple[Any, ...]:
    def run_new_process() -> list[float]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(time_two_calls, (name, cache_directory))

    with tempfile.TemporaryDirectory() as cache_directory:
        (cold_seconds, _), warm_durations = run_new_process(), run_new_process()
        return name, len(list(Path(cache_directory).glob("*.o"))), cold_seconds, *warm_durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--op", nargs="+", choices=list(SAMPLES), default=list(SAMPLES))
    subject.add_argument("--decode", action="store_true", help="time a Wan 2.1 decode instead of the ops")
    arguments = parser.parse_args()
    if arguments.decode and not torch.cuda.is_available():
        parser.error("--decode needs a CUDA GPU")
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 3)) as threads:
        rows = list(threads.map(measure_row, [DECODE] if arguments.decode else arguments.op))
    print(tabulate(rows, COLUMNS, floatfmt=".3f"))


if __name__ == "__main__":
    main()
