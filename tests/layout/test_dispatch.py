"""Kernel and tile selection on Hopper. Needs no GPU."""

import itertools

import pytest
import torch

from avkernels import conv3d_layout_transform, explain, to_ncdhw, to_ndhwc
from avkernels.dispatch.backend import TARGETS
from avkernels.dispatch.layout_heuristics import select_config
from avkernels.kernels.hopper.layout.config import (
    BoxTranspose,
    DirectTranspose,
    GatherTranspose,
    Realign,
)
from avkernels.kernels.problems.transposition import Transposition


def make_meta_tensor(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("x", "kernel"),
    [
        (make_meta_tensor(1, 128, 33, 224, 224), BoxTranspose("bfloat16")),
        (
            make_meta_tensor(1, 3, 81, 480, 832),
            GatherTranspose("bfloat16", is_source_unaligned=False, is_target_unaligned=False),
        ),
        (make_meta_tensor(1, 128, 3, 24, 24), DirectTranspose("bfloat16", to_ndhwc=True)),
        (
            make_meta_tensor(1, 128, 3, 48, 48),
            GatherTranspose("bfloat16", is_source_unaligned=False, is_target_unaligned=False),
        ),
        (make_meta_tensor(2, 100, 9, 400, 40)[:, :, 2:5], BoxTranspose("bfloat16")),
        (
            make_meta_tensor(1, 77, 33, 239, 241),
            GatherTranspose("bfloat16", is_source_unaligned=True, is_target_unaligned=False),
        ),
        (
            make_meta_tensor(1, 520, 9, 176, 200),
            GatherTranspose("bfloat16", is_source_unaligned=False, is_target_unaligned=False),
        ),
        (make_meta_tensor(1, 16, 3, 8, 8)[..., 1:], Realign("bfloat16")),
        (make_meta_tensor(1, 9, 176, 200, 22).movedim(-1, 1), Realign("bfloat16")),
    ],
)
def test_kernel_to_ndhwc(x, kernel):
    explanation = explain(to_ndhwc, x, target="H100")
    assert explanation.kernels == (kernel,) and "copy" not in explanation.reason


@pytest.mark.parametrize(
    ("g", "channels", "method"),
    [
        (make_meta_tensor(1, 81, 480, 832, 8), 3, "direct"),
        (make_meta_tensor(1, 2, 4, 28, 80), 76, "direct"),
        (make_meta_tensor(5000, 1, 3, 3, 256), 256, "direct"),
        (make_meta_tensor(1, 9, 480, 832, 8), 8, "tma"),
    ],
)
def test_kernel_to_ncdhw(g, channels, method):
    assert [kernel.method for kernel in explain(to_ncdhw, g, channels, target="H100").kernels] == [method]


def test_explain_reports_copies_of_strided_inputs():
    x = make_meta_tensor(1, 16, 3, 8, 8)
    assert (
        "contiguous copy first"
        in explain(to_ncdhw, make_meta_tensor(1, 3, 8, 8, 16)[..., 1:, :], 9, target="H100").reason
    )
    channels_last = x.contiguous(memory_format=torch.channels_last_3d)
    assert "nothing to transpose" in explain(to_ndhwc, channels_last, target="H100").reason


def test_backend_on_other_gpus():
    assert explain(to_ncdhw, make_meta_tensor(1, 2, 8, 8, 8), 5, target="A100").backend == "triton"
    assert explain(to_ncdhw, make_meta_tensor(999, 2, 3, 4, 8), 5, target="A100").backend == "torch"
    assert explain(to_ncdhw, make_meta_tensor(1, 2, 8, 8, 8), 5, target="T4").backend == "torch"


def test_int32_overflow_selects_another_kernel_or_backend():
    assert explain(to_ncdhw, make_meta_tensor(3, 1024, 1024, 1024, 8), 3, target="H100").kernels[0].method != "direct"
    assert explain(to_ndhwc, make_meta_tensor(2**31, 1, 1, 1, 1), target="H100").backend == "torch"


def test_six_kernels_cover_every_size():
    kernels = set()
    for channels, frames, width in itertools.product(range(1, 1100, 13), (1, 8, 17), (16, 45)):
        x, g = (
            make_meta_tensor(2, channels, frames, 7, width),
            make_meta_tensor(2, frames, 7, width, channels + -channels % 8),
        )
        kernels.update(explain(conv3d_layout_transform, x, g, target="H100").kernels)
    assert len(kernels) == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_tile_is_valid(dtype):
    vector_length = 16 // dtype.itemsize
    for channels, voxels in itertools.product(range(1, 2100), (8, 9, 4096, 2**16, 2**20, 2**20 + 1, 2**20 + 8)):
        padded_channels = channels + -channels % 8
        for problem in (
            Transposition(1, channels, voxels, padded_channels, channels * voxels, voxels, True),
            Transposition(1, voxels, channels, voxels, padded_channels * voxels, padded_channels, False),
        ):
            kernel, tile = select_config(problem, dtype, True, TARGETS["H100"])
            if isinstance(kernel, DirectTranspose):
                tile_channels, tile_voxels = tile[:2] if problem.rows_are_channels else tile[1::-1]
                assert (
                    kernel.to_ndhwc == problem.rows_are_channels
                    and tile_channels == kernel.channels
                    and tile_voxels % 64 == 0
                )
                continue
            assert tile.rows % 8 == tile.columns % 8 == 0
            assert tile.rows * tile.columns * dtype.itemsize <= 2**16
            if isinstance(kernel, BoxTranspose):
                assert max(tile.rows, tile.columns) <= 256 and tile.rows * tile.columns <= 1024 * vector_length**2
                assert problem.length % vector_length == problem.row_stride % vector_length == 0
            else:
                assert (
                    tile.rows % (2 * vector_length) if kernel.is_target_unaligned else problem.length % vector_length
                ) == 0
