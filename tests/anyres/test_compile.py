"""The split kernels' machine code. Needs no GPU."""

import pytest
import torch

from avkernels.kernels.hopper.anyres.config import AnyResSplit
from tests.assembly import compile_to_assembly
from tests.cross_compile import SHARED_MEMORY_BYTES, compile_launches


@pytest.mark.parametrize("method", ["aligned", "gathered"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_uses_bulk_loads_and_vector_stores(dtype, method):
    assembly = compile_to_assembly(AnyResSplit(dtype, method))
    assert assembly.uses_tma and assembly.sass.count("STG.E.128") >= 3
    assert not assembly.spill_count


def launch_many_grids(architecture):
    from avkernels.kernels.triton.anyres import split_images

    for tile_size in (32, 37):
        for gh, gw in ((1, 1), (2, 3), (16, 1)):
            pixels = torch.empty(1, gh * tile_size, gw * tile_size, 3, dtype=torch.uint8)
            tiles = torch.empty(1, gh * gw, 3, tile_size, tile_size, dtype=torch.bfloat16)
            split_images(pixels, tiles, torch.empty_like(tiles[:, 0]), torch.zeros(3), (1.0, 1.0, 1.0), gh, gw)


@pytest.mark.parametrize("architecture", SHARED_MEMORY_BYTES)
def test_triton_fits_and_the_grid_is_a_run_time_value(architecture):
    pytest.importorskip("triton")
    launches = compile_launches(launch_many_grids, architecture)
    assert max(compiled.shared for compiled in launches) <= SHARED_MEMORY_BYTES[architecture]
    assert len({compiled.ptx for compiled in launches}) == 2
