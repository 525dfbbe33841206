"""The examples and the benchmark of streaming and sharding, on the CPU."""

import os
import subprocess
import sys

import pytest
import torch

from perf import serving
from tests.fresh_process import ROOT
from tests.vae.test_sharding import run_ranks

pytest.importorskip("diffusers")


def test_the_streaming_example_writes_whole_frames():
    command, environment = [sys.executable, "examples/streaming_decode.py"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        len(subprocess.check_output(command, cwd=ROOT, env=environment | {"PYTHONPATH": str(ROOT)})) == 21 * 16 * 16 * 3
    )


def test_the_sharding_example_matches_one_rank():
    result = run_ranks(2, "examples/sharded_decode.py", CUDA_VISIBLE_DEVICES="", PYTHONPATH=str(ROOT))
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the full-size jobs")
def test_the_benchmark_counts_the_received_bytes():
    rows = serving.main(["--ranks", "2"])
    assert len(rows) == 5 and all(row[1] > 0 for row in rows) and rows[-1][3] > 0
