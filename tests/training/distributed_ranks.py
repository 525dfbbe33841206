"""One of two ranks over gloo: `distributed_ranks.py STORE_PATH CASE RANK`. CASE is "cpu", or a wrapper on a GPU."""

import datetime
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from avkernels import use_backend
from avkernels.dispatch.explain import record_calls
from tests.assertions import assert_relative_error_within
from tests.training.test_vae import build_pair, compute_loss
from tests.training.wrappers import MODELS, check_wrapped_step


def shard_model(vae, blocks=()):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*blocks, vae):
        fully_shard(module, mesh=mesh)
    return vae


def compute_weight_grads(model, x, is_fused):
    """Two steps, so that the second reads weights that the optimizer has changed."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(2):
        optimizer.zero_grad()
        with record_calls() as calls:
            loss = compute_loss(model(x).sample)
        assert bool(calls) == is_fused
        loss.backward()
        optimizer.step()
    grads = [weight.grad for weight in model.parameters()]
    return torch.cat([(grad.full_tensor() if hasattr(grad, "full_tensor") else grad).flatten() for grad in grads])


def check_steps_in_float32():
    generator = torch.Generator().manual_seed(dist.get_rank())
    small_wan = {"dim_mult": [1, 1, 1], "temperal_downsample": [True, True]}
    for family, changes, shape, wrap in (
        ("wan21", small_wan, (1, 3, 21, 4, 8), DistributedDataParallel),  # long enough to recompute a chunk
        ("wan21", small_wan, (1, 3, 21, 4, 8), shard_model),
        ("kl", {}, (2, 3, 8, 8), lambda vae: shard_model(vae, (vae.encoder, vae.decoder))),
        ("kl", {}, (2, 3, 8, 8), lambda vae: shard_model(vae, vae.decoder.up_blocks)),
    ):
        x, (stock, fast) = torch.randn(shape, generator=generator), build_pair(family, **changes)
        with use_backend("torch"):
            actual, expected = compute_weight_grads(wrap(fast), x, True), compute_weight_grads(wrap(stock), x, False)
        assert_relative_error_within(actual, expected, 2e-4, axes=())


def main(store_path, case, rank):
    store, timeout = dist.FileStore(store_path, 2), datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=2, timeout=timeout)
    if case == "cpu":
        check_steps_in_float32()
    else:
        torch.cuda.set_device(0)
        for model in MODELS:
            check_wrapped_step(model, case)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
