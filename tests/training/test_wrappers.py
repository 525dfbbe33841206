"""Accelerated VAEs and speech encoders under autocast, gradient checkpointing, `torch.compile`, DDP and FSDP2."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from avkernels import accelerate
from avkernels.integrations import collectives
from tests.assertions import assert_relative_error_within
from tests.fresh_process import ROOT
from tests.training.wrappers import MODELS, check_wrapped_step
from tests.vae.models import build_vae, decode, make_latents

pytestmark = pytest.mark.filterwarnings("ignore:avkernels")


@pytest.fixture
def nccl_group(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.hopper
@pytest.mark.parametrize("wrapper", ["autocast", "checkpoint", "compile"])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_in_one_process(model, wrapper):
    torch.compiler.reset()
    check_wrapped_step(model, wrapper)


@pytest.mark.hopper
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_over_nccl(model, wrapper, nccl_group):
    check_wrapped_step(model, wrapper)


@pytest.mark.gpu
def test_a_shared_decode_over_nccl(nccl_group):
    stock, sharded = (build_vae("wan22", torch.float16, "cuda") for _ in range(2))
    accelerate(sharded, process_group=nccl_group)
    z = make_latents(3, 7, 2).to("cuda", torch.float16)
    assert_relative_error_within(decode(sharded, z), decode(stock, z), 2e-2)


@pytest.mark.gpu
def test_the_collectives_of_sharding_over_nccl(nccl_group):
    """A decode on one rank has no halo to exchange."""
    rows = torch.randn(6, 40, device="cuda", dtype=torch.bfloat16)
    assert collectives.agree_on_call(nccl_group, "decode", rows, True)
    assert collectives.gather_tensors(rows, nccl_group).equal(rows[None])
    assert collectives.start_all_to_all(rows, [6], [6], nccl_group)().view(rows.dtype).equal(rows)


@pytest.mark.parametrize("case", ["cpu", *(pytest.param(name, marks=pytest.mark.hopper) for name in ("ddp", "fsdp2"))])
def test_steps_on_two_ranks(case, tmp_path):
    command = [sys.executable, "-m", "tests.training.distributed_ranks", tmp_path / "store", case]
    environment, logs = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, tmp_path / "log"
    with logs.open("a") as log:
        ranks = [subprocess.Popen([*command, rank], cwd=ROOT, env=environment, stderr=log) for rank in "01"]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0], logs.read_text()[-4000:]
    finally:
        for rank in ranks:
            rank.kill()
