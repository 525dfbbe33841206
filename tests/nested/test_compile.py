import re

import pytest

from avkernels.dispatch.conv.nested import GEMM_SPECS
from avkernels.kernels.hopper.nested.config import FilterSpec, InputSpec, OutputSpec, TileInputSpec
from tests.assembly import compile_to_assembly


@pytest.mark.parametrize(
    "spec",
    [
        FilterSpec(GEMM_SPECS[0], 2048, "bfloat16", ""),
        FilterSpec(GEMM_SPECS[1], 72, "float32", "float64"),
        InputSpec(512, has_shift=False, silu=True),
        InputSpec(72, has_shift=True, silu=True),
        InputSpec(256, has_shift=True, silu=True, depth=1, norm="group"),
        OutputSpec(residual=True),
        FilterSpec(GEMM_SPECS[-2], 1024, "bfloat16", ""),
        TileInputSpec(512),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_a_pass_loads_sixteen_bytes_at_a_time_without_spills(spec):
    assembly = compile_to_assembly(spec)
    assert re.search(r"LDGSTS\.E\.BYPASS(\.LTC128B)?\.128|LDG\.E\.128", assembly.sass)
    assert assembly.spill_count == 0


@pytest.mark.parametrize("spec", GEMM_SPECS, ids=lambda spec: f"{spec.tile_m}x{spec.tile_n}-{spec.depth}-{spec.taps}")
def test_the_products_use_wgmma_and_tma_without_spills(spec):
    assembly = compile_to_assembly(spec)
    assert assembly.uses_wgmma and assembly.uses_tma and assembly.spill_count == 0
