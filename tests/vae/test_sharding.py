"""`accelerate(vae, process_group=...)` in three real processes, over gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avkernels.integrations.vae.row_shards import RowLayout
from tests.fresh_process import ROOT
from tests.vae.sharded_ranks import CHECK_NAMES

RANK_COUNT = 3


def run_ranks(rank_count, *arguments, **variables):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={rank_count}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-m", *launcher, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check_passes_on_every_rank(tmp_path, device_type):
    result = run_ranks(RANK_COUNT, "-m", "tests.vae.sharded_ranks", tmp_path, device_type)
    outcomes = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    failures = {name: outcome for rank in outcomes for name, outcome in rank.items() if outcome != "passed"}
    if failures or result.returncode:
        pytest.fail("\n".join([*(f"{name}: {text}" for name, text in failures.items()), result.stderr[-2000:]]))
    assert [list(rank) for rank in outcomes] == [CHECK_NAMES[device_type]] * RANK_COUNT


@given(st.integers(1, 50), st.integers(1, 12), st.sampled_from([1, 2]))
def test_windows_have_one_height_and_their_valid_rows_include_the_owned_rows(height, rank_count, factor):
    shards = RowLayout(height, -(-height // rank_count), 1).scale_rows(Fraction(factor))
    assert [row for rank in range(rank_count) for row in shards.get_owned_rows(rank)] == list(range(height * factor))
    assert len({len(shards.get_window(rank)) for rank in range(rank_count)}) == 1
    for rank in range(rank_count):
        assert set(shards.get_owned_rows(rank)) <= set(shards.get_valid_rows(rank, shards.halo_rows))
