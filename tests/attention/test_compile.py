"""The kernels compile with no GPU."""

import pytest
import torch

from avkernels.kernels.hopper.attention.config import AttentionSpec
from avkernels.kernels.problems.attention import AttentionCall
from avkernels.kernels.problems.distance_scores import DistanceScoresCall
from avkernels.kernels.problems.masked_attention import MaskedAttentionCall
from tests.assembly import compile_to_assembly
from tests.attention.oracle import make_inputs
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches


@pytest.mark.parametrize(("dtype", "head_size"), [("bfloat16", 128), ("float16", 64), ("bfloat16", 40)])
def test_hopper_kernel_overlaps_its_wgmmas_and_does_not_spill(dtype, head_size):
    assembly = compile_to_assembly(AttentionSpec(dtype, head_size))
    assert assembly.uses_wgmma and assembly.uses_tma and not assembly.spill_count
    assert assembly.sass.count("WARPGROUP.DEPBAR") == 7  # one for each `wait_group`, and none added by ptxas


def launch_largest_heads(architecture):
    from avkernels.kernels.triton import attention, distance_scores, masked_attention

    for head_size in (64, 128, 192):
        inputs = make_inputs(2, 40, 2, head_size, torch.bfloat16, "cpu", position_count=9)
        tensors = *inputs.values(), torch.tensor([40, 3]), None, None, torch.ones(2, 40)
        attention.make_launcher(AttentionCall(*tensors, 40, 8, 0, 2, 4, 0.1))(*tensors)
        x, mask = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((2, 48, 6 * head_size), (2, 1, 48, 48)))
        tensors = x, mask, *[None] * 4
        masked_attention.make_launcher(MaskedAttentionCall(*tensors, head_size, 0.0, 0.0))(*tensors)
    tensors = x.view(2, 48, 6, -1), x[0, :, :192], torch.zeros(48, 48, dtype=torch.long), x[..., 0].bool()
    distance_scores.make_launcher(DistanceScoresCall(*tensors))(*tensors)


@pytest.mark.parametrize("architecture", [80, 86, 100, 120])
def test_triton_kernel_fits_and_uses_tensor_cores(architecture):
    pytest.importorskip("triton")
    kernels = compile_launches(launch_largest_heads, architecture)
    assert [kernel.shared <= SHARED_MEMORY_BYTES[architecture] and "mma" in kernel.ptx for kernel in kernels] == [
        True
    ] * 7
