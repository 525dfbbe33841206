"""The Triton kernels compile for other GPUs and fit their shared memory."""

import pytest
import torch

from avkernels.kernels.problems.conformer_call import ConformerCall
from tests.conformer.oracle import make_inputs
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches

kernels = pytest.importorskip("avkernels.kernels.triton.conformer")


def launch_kernels(architecture):
    inputs = make_inputs(2, 40, 256, 9, torch.bfloat16, "cpu")
    call = dict.fromkeys(ConformerCall._fields) | inputs
    call |= {"lengths": torch.tensor([40, 3]), "cache": inputs["x"][:, :8], "eps": 1e-5, "mid_eps": 1e-5, "left": 8}
    call |= {"pre_norm": "layer", "mid_norm": "rms", "activation": "gelu", "residual": True}
    kernels.conformer_conv_module(ConformerCall(**call))


@pytest.mark.parametrize("architecture", [80, 86, 89, 100, 120])
def test_fits_and_uses_tensor_cores(architecture):
    launches = compile_launches(launch_kernels, architecture)
    assert max(compiled.shared for compiled in launches) <= SHARED_MEMORY_BYTES[architecture]
    assert sum("mma" in compiled.ptx and "cp.async.cg" in compiled.ptx for compiled in launches) == 2
