import pytest
import torch

from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches
from tests.norm.oracle import CHANNELS_LAST, make_random_norm, make_video

kernel = pytest.importorskip("avkernels.kernels.triton.norm")


def launch_narrow_and_wide(architecture):
    for channels, groups, layout in [
        (96, 0, CHANNELS_LAST),
        (96, 8, torch.contiguous_format),
        (1024, 0, torch.contiguous_format),
        (8192, 0, CHANNELS_LAST),
        (8192, 32, CHANNELS_LAST),
    ]:
        x = make_video((1, channels, 2, 4, 4), "cpu", torch.bfloat16, layout)
        kernel.norm_silu(x, torch.empty_like(x), make_random_norm(groups, channels, "cpu", torch.bfloat16))
        if groups:
            kernel.norm_silu(x, torch.empty_like(x), make_random_norm(groups, channels, "cpu", torch.bfloat16), 256)


@pytest.mark.parametrize("architecture", [86, 120])
def test_fits_the_smallest_shared_memory(architecture):
    launches = compile_launches(launch_narrow_and_wide, architecture)
    assert launches and all(launch.shared <= SHARED_MEMORY_BYTES[architecture] for launch in launches)
