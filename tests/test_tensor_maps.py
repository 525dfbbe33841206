"""A failure to encode a TMA descriptor raises an exception. The DSL's default is to abort the process."""

import pytest
import torch

import avkernels
from avkernels.dispatch import compile_cache
from tests.fresh_process import run_python

pytest.importorskip("cutlass.cute")


def test_launcher_has_no_aborting_assertion():
    x = torch.empty(1, 64, 8, 96, 96, dtype=torch.bfloat16, device="meta")
    (spec,) = avkernels.precompile(avkernels.to_ndhwc, x).kernels
    code = compile_cache.get_entry_path(spec).read_bytes()
    assert b"cuTensorMapEncodeTiled" in code and b"assert_success" not in code


@pytest.mark.hopper
def test_missing_context_raises_or_runs():
    output = run_python(
        "import torch, avkernels\n"
        "from cuda.bindings import driver\n"
        "x = torch.randn(1, 64, 8, 96, 96, device='cuda').bfloat16()\n"
        "avkernels.to_ndhwc(x)\n"
        "context = driver.cuCtxGetCurrent()[1]\n"
        "driver.cuCtxSetCurrent(0)\n"
        "try:\n"
        "    avkernels.to_ndhwc(x)\n"
        "except Exception:\n"
        "    driver.cuCtxSetCurrent(context)\n"
        "print(torch.equal(avkernels.to_ndhwc(x), x.movedim(1, -1)))"
    )
    assert output.strip() == "True"
