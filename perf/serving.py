"""Time a streamed decode beside the whole clip's, and one rank's share of a sharded decode beside the unsharded one.

    python -m perf.serving [--stream-job wan21] [--shard-job wan22 wan22-long] [--ranks 8]

The rank runs alone: its sends and receives are counted, not performed, so its time includes no waiting for a link.
"""

import argparse
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate

import avkernels
from perf.timing import DEVICE, ON_GPU, capture_graph, measure_time_and_memory
from perf.vae import JOBS, MODELS, TINY_JOBS, Job, build_model, cast_model, make_input

_COLUMNS = ("call", "ms", "peak GiB", "MiB received")
_CHUNK_LATENTS = 3
_SHARD_JOBS = ["wan22", "wan22-long"] if ON_GPU else ["tiny"]


def prepare_job(job: Job) -> tuple[Any, torch.Tensor]:
    vae = cast_model(build_model(MODELS[job.model], DEVICE), torch.bfloat16)
    avkernels.accelerate(vae)
    return vae, make_input(job, DEVICE)


def measure_row(label: str, call: Callable[[], Any]) -> list[Any]:
    call()
    seconds, peak = measure_time_and_memory(call, 3, min_seconds=0.3 * ON_GPU)
    return [label, 1e3 * seconds, peak]


def measure_streaming(job: Job) -> list[list[Any]]:
    vae, latents = prepare_job(job)
    stream = avkernels.StreamingDecoder(vae)

    def decode_chunks() -> None:
        stream.reset()
        for chunk in latents.split(_CHUNK_LATENTS, 2):
            stream(chunk)

    def decode_one_latent() -> torch.Tensor:
        return stream(latents[:, :, :1])

    rows = [
        measure_row(str(job), lambda: vae.decode(latents)),
        measure_row(f"in chunks of {_CHUNK_LATENTS} latent frames", decode_chunks),
        measure_row("one latent frame, in steady state", decode_one_latent),
    ]
    return rows + [measure_row("the same in a CUDA graph", capture_graph(decode_one_latent))] if ON_GPU else rows


def measure_sharding(job: Job, rank_count: int) -> list[list[Any]]:
    vae, latents = prepare_job(job)
    whole_row = measure_row(str(job), lambda: vae.decode(latents))
    received_bytes: list[int] = []

    def record_transfer(received: torch.Tensor, *arguments: Any, async_op: bool) -> Any:
        received_bytes.append(received.zero_().nbytes)
        return SimpleNamespace(wait=lambda: None)

    def gather_copies(tensors: list[torch.Tensor], source: torch.Tensor, group: Any) -> None:
        for tensor in tensors:
            tensor.copy_(source)

    group = dist.ProcessGroup(dist.HashStore(), rank_count // 2, rank_count)  # it has no backend
    avkernels.accelerate(vae, process_group=group)
    replacements: dict[str, Any] = {"all_to_all_single": record_transfer, "all_gather": gather_copies}
    with mock.patch.multiple(dist, get_backend=lambda group: "none", **replacements):
        vae.decode(latents)
        mebibytes = sum(received_bytes) / 2**20
        return [whole_row, [*measure_row(f"a middle rank of {rank_count}", lambda: vae.decode(latents)), mebibytes]]


@torch.no_grad()
def main(arguments: list[str] | None = None) -> list[list[Any]]:
    jobs = {name: job for name, job in (JOBS | TINY_JOBS).items() if job.action == "decode"}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stream-job", choices=list(jobs), default="wan21" if ON_GPU else "tiny")
    parser.add_argument("--shard-job", nargs="+", choices=list(jobs), default=_SHARD_JOBS)
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args(arguments)
    rows = measure_streaming(jobs[options.stream_job])
    for name in options.shard_job:
        rows += measure_sharding(jobs[name], options.ranks)
    print(tabulate(rows, _COLUMNS, "github", floatfmt=".2f"))
    return rows


if __name__ == "__main__":
    main()
