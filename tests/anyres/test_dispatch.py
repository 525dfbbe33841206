"""Kernel and strip selection on Hopper. Needs no GPU."""

import itertools
from typing import get_args

import pytest
import torch

from avkernels import any_res_image_split, explain
from avkernels.dispatch.anyres_heuristics import list_candidates, select_config
from avkernels.dispatch.backend import TARGETS
from avkernels.kernels.hopper.anyres.config import AnyResSplit, Method
from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES
from avkernels.kernels.problems.anyres import SplitProblem


def explain_call(gh, gw, tile_size, target="H100"):
    pixels = torch.empty(8000, gh * tile_size, gw * tile_size, 3, dtype=torch.uint8, device="meta")
    return explain(any_res_image_split, pixels, [0.5] * 3, [0.5] * 3, gh, gw, target=target)


def list_kernels_for_every_grid(*tile_sizes):
    sizes = itertools.product(range(1, 7), range(1, 7), tile_sizes)
    return {kernel for size in sizes for kernel in explain_call(*size).kernels}


def test_four_kernels_cover_every_grid_and_tile_size():
    assert list_kernels_for_every_grid(1, 5, 7, 14, 21, 37, 336, 337, 448, 2000) == {
        AnyResSplit("bfloat16", method, single) for method in get_args(Method) for single in (False, True)
    }


@pytest.mark.parametrize("tile_size", [1, 2, 6, 7, 14, 26, 378])
def test_tile_rows_that_are_not_whole_vectors_are_gathered(tile_size):
    assert {kernel.method for kernel in list_kernels_for_every_grid(tile_size)} == {"gathered"}


def test_rows_that_exceed_shared_memory_fall_back_to_triton():
    assert explain_call(6, 6, 2000).backend == "hopper"
    explanation = explain_call(6, 6, 2400)
    assert explanation.backend == "triton" and "shared memory" in explanation.reason


def test_backend_on_other_gpus():
    assert [explain_call(2, 2, 336, target).backend for target in ("A100", "T4")] == ["triton", "torch"]


@pytest.mark.parametrize(
    ("dtype", "is_aligned"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]
)
def test_every_strip_is_valid(dtype, is_aligned):
    tile_sizes, grids = [*range(1, 70), *range(70, 1900, 29)], itertools.product(range(1, 7), repeat=2)
    for batch, tile_size, grid in itertools.product((1, 10**5), tile_sizes, grids):
        problem = SplitProblem(batch, tile_size, *grid, dtype, is_aligned)
        candidates = list(list_candidates(problem, TARGETS["H100"]))
        assert select_config(problem, TARGETS["H100"]) in candidates
        method, strip = select_config(problem, TARGETS["H200"])
        assert (method, strip._replace(prefetch_distance=0)) in candidates
        for method, strip in candidates:
            assert 1 <= strip.thumbnail_rows <= tile_size and strip.shared_bytes <= SHARED_MEMORY_BYTES
            assert strip.threads % 32 == 0 and 64 <= strip.threads <= 1024  # the second warp reads mean and std
            assert method == "gathered" or (is_aligned and tile_size * dtype.itemsize % 16 == 0)
