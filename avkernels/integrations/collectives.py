"""Communication between the ranks that share one call of a model."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from avkernels.nn.layer_check import is_traced_or_transformed

_HEADER_BYTES = 2048
_SAMPLE_COUNT = 64
_MAX_SAMPLE_DIFFERENCE = 0.05  # relative; far above rounding, and far below that of unrelated inputs


def get_transfer_device(group: Any, device: torch.device) -> torch.device:
    """Return where a tensor of `device` must be to pass through `group`. Gloo sends from host memory only."""
    backend = dist.get_backend(group)
    if backend == "nccl" and device.type != "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if backend == "gloo" else device


def gather_tensors(tensor: Tensor, group: Any) -> Tensor:
    """Return every rank's `tensor`, stacked, on this one's device."""
    source = tensor.to(get_transfer_device(group, tensor.device))
    gathered = source.new_empty((group.size(), *source.shape))
    dist.all_gather(list(gathered), source, group)
    return gathered.to(tensor.device)


def start_all_to_all(
    rows: Tensor, sent_counts: list[int], received_counts: list[int], group: Any
) -> Callable[[], Tensor]:
    """Send consecutive rows of a contiguous matrix to each rank. The returned function waits for the received bytes."""
    device = rows.device
    sent = rows.view(torch.uint8).to(get_transfer_device(group, device))
    received = sent.new_empty((sum(received_counts), sent.shape[1]))
    work: Any = dist.all_to_all_single(received, sent, received_counts, sent_counts, group, async_op=True)

    def wait_for_rows() -> Tensor:
        work.wait()
        return received.to(device)

    return wait_for_rows


def agree_on_call(group: Any, name: str, x: Tensor, can_shard: bool) -> bool:
    """Return whether every rank can shard the call `name`. All ranks raise if their calls or inputs `x` differ."""
    modes = torch.is_grad_enabled(), x.requires_grad, torch.is_autocast_enabled(x.device.type)
    description = f"{name} of shape {tuple(x.shape)} and {x.dtype}"
    header = json.dumps([description, [can_shard, *modes], _sample_values(x)]).ljust(_HEADER_BYTES).encode()
    local = torch.frombuffer(bytearray(header), dtype=torch.uint8).to(get_transfer_device(group, x.device))
    gathered = gather_tensors(local, group).cpu()
    if gathered.equal(local.cpu().expand_as(gathered)):
        return can_shard
    descriptions, flags, samples = zip(*(json.loads(bytes(each)) for each in gathered.tolist()), strict=True)
    for rank in range(1, group.size()):
        if descriptions[rank] != descriptions[0]:
            raise ValueError(
                f"every rank of process_group must make the same call; rank 0 has {descriptions[0]}, "
                f"and rank {rank} has {descriptions[rank]}"
            )
        first, other = (torch.tensor(samples[index], dtype=torch.float64, device="cpu") for index in (0, rank))
        if first.shape == other.shape and (other - first).norm() > _MAX_SAMPLE_DIFFERENCE * first.norm():
            raise ValueError(f"every rank of process_group must pass the same values; ranks 0 and {rank} differ")
    return can_shard and all(each == flags[0] for each in flags)


def _sample_values(x: Tensor) -> list[float]:
    if x.numel() == 0 or is_traced_or_transformed():
        return []
    indices = (
        torch.arange(_SAMPLE_COUNT, device=x.device) * 2654435761 % x.numel()
    )  # a prime spreads them over all axes
    return x.detach().take(indices).double().tolist()
