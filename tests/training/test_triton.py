"""The Triton training kernels compile for other GPUs and fit their shared memory, and their launches are cached."""

import pytest
import torch

from avkernels.kernels.problems.conformer_stages import GRAD_NAMES, StagedCall, StagedGradCall
from tests.assertions import assert_same_bits
from tests.conformer.oracle import make_inputs
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches
from tests.norm.oracle import CHANNELS_LAST, make_random_norm, make_video

borders = pytest.importorskip("avkernels.kernels.triton.borders")
stages = pytest.importorskip("avkernels.kernels.triton.conformer_stages")
norm_backward = pytest.importorskip("avkernels.kernels.triton.norm_backward")


def make_staged_call(device, width=256, frames=4):
    call = dict.fromkeys(StagedCall._fields) | make_inputs(2, frames, width, 3, torch.bfloat16, device)
    call |= {"keep_mask": call["x"].mT.contiguous() > 0, "keep_scale": 2.0, "eps": 1e-5, "mid_eps": 1e-5, "left": 1}
    call |= {"pre_norm": "layer", "mid_norm": "batch", "activation": "silu", "gate": "sigmoid", "residual": True}
    return StagedCall(**call)


def run_step(call):
    y, *saved = stages.run_forward(call)
    names = ",".join(name for name in GRAD_NAMES if getattr(call, name) is not None)
    return [y, *(grad for grad in stages.run_backward(StagedGradCall(y, *saved, *call, names)) if grad is not None)]


def launch_kernels(architecture):
    run_step(make_staged_call("cpu"))
    x = make_video((1, 96, 1, 4, 4), "cpu", torch.bfloat16, CHANNELS_LAST)
    borders.fold_frames(borders.pad_frames(x, "reflect", 2, CHANNELS_LAST), "reflect", 2, CHANNELS_LAST)
    for channels, groups, layout in ((1024, 0, torch.contiguous_format), (128, 8, CHANNELS_LAST)):
        x = make_video((1, channels, 2, 4, 4), "cpu", torch.bfloat16, layout)
        norm = make_random_norm(groups, channels, "cpu", torch.bfloat16)
        norm_backward.compute_norm_grads(x, x, norm, *map(torch.empty_like, (x, norm.scale, norm.shift)))


# Each takes ten seconds, so a run without a GPU keeps only the oldest and the newest.
@pytest.mark.parametrize("architecture", [80, 120, *(pytest.param(sm, marks=pytest.mark.gpu) for sm in (86, 89, 100))])
def test_every_kernel_compiles_and_fits(architecture):
    launches = compile_launches(launch_kernels, architecture)
    names = (
        "forward",
        "backward",
        "statistics",
        "dropout",
        "reduce_partials",
        "norm_backward",
        "group_means",
        "pad",
        "fold",
    )
    assert {launch.name for launch in launches} >= {f"_{name}_kernel" for name in names}
    assert max(launch.shared for launch in launches) <= SHARED_MEMORY_BYTES[architecture]


@pytest.mark.gpu
def test_a_cached_launch_follows_the_alignment_and_dtype_of_each_tensor(device):
    call = make_staged_call(device, 64, 40)
    expected = run_step(call)
    shifted = {name: torch.cat([getattr(call, name)[:1], getattr(call, name)])[1:] for name in ("ln_w", "bn_b")}
    for changes in ({}, shifted, {"bn_w": call.bn_w.double()}):
        for actual, value in zip(run_step(call._replace(**changes)), expected, strict=True):
            assert_same_bits(actual.to(value.dtype), value)
